"""Integers of 2 and 4 bits. They are no `DType`: a tensor of them is int8 or uint8, and its op has the width.

A constant stays packed, as `Fields` of its bytes, and QuantizeLinear gives a `Quantize` with `bits`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from farm import ops
from farm.errors import FarmError
from farm.ir import DType, Node, Pattern, TensorType

# For each of ONNX's codes, the type that holds a value, and its bits. Older packages lack the 2-bit ones.
NARROW_TYPES: dict[int, tuple[DType, int]] = {
    code: (DType.UINT8 if name.startswith("U") else DType.INT8, int(name[-1]))
    for name, code in TensorProto.DataType.items()
    if name in ("INT4", "UINT4", "INT2", "UINT2")
}
NARROW_HINT = "only weights and QuantizeLinear's results may be narrower than a byte; use 8 bits elsewhere"


def packed_type(shape: Sequence[int], bits: int) -> TensorType:
    """The bytes of a tensor. They are flat if a row may start in mid-byte."""
    if shape and not shape[-1] * bits % 8:
        return TensorType(DType.UINT8, (*shape[:-1], shape[-1] * bits // 8))
    return TensorType(DType.UINT8, (-(-math.prod(shape) * bits // 8),))


def unpacked(packed: Node, shape: Sequence[int], dtype: DType, bits: int) -> Node:
    fields = ops.Fields(packed.rank - 1, bits, dtype)(packed)
    return (
        fields if fields.shape == tuple(shape) else ops.reshape(ops.crop(fields, [math.prod(shape)]), shape)
    )


def bits_of(x: Node) -> int:
    """The width of the tensor's type if that is less than a byte, and otherwise 0."""
    while x.op.pattern is Pattern.VIEW or isinstance(x.op, ops.Gather | ops.Pad | ops.Concat):
        x = x.inputs[0]
    return x.op.bits % 8 if isinstance(x.op, ops.Fields | ops.Quantize) else 0


def _name(dtype: DType, bits: int) -> str:
    return str(dtype).replace("8", str(bits or 8))


def refuse_narrow(x: Node) -> None:
    if bits := bits_of(x):
        raise FarmError(f"the type {_name(x.dtype, bits)} is not supported here", hint=NARROW_HINT)


def check_bits(zero: Node | None, dtype: DType, bits: int) -> None:
    """Require a zero point to have the type of its integers, which are `bits` wide unless that is 0."""
    if zero and (zero.dtype, bits_of(zero)) != (dtype, bits):
        found, needed = _name(zero.dtype, bits_of(zero)), _name(dtype, bits)
        raise FarmError(f"the zero point is {found}, but the integers that it goes with are {needed}")
