"""Quantised ops. Scales and zero points are weights, so their values change no kernel."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import broadcastable
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.layers import matmul
from farm.formats.onnx.nodes import name_of
from farm.formats.onnx.tensors import dtype_of
from farm.ir import DType, Node
from farm.ir.dims import ceil_divide

CONVERTERS: Table = Converters()


def _dtype(call: Call, name: str, default: DType) -> DType:
    code = call.integer(name, 0)
    return dtype_of(code) if code else default


def _broadcast_factor(call: Call, factor: Node, x: Node) -> Node:
    """Shape a per-tensor, per-axis or blocked scale or zero point so that it broadcasts against `x`."""
    factor = call.builder.as_weight(factor)
    if factor.type.size == 1:
        return ops.reshape(factor, ())
    axis, block = ops.axis_of(call.integer("axis", 1), x.rank), call.integer("block_size", 0)
    if not block:
        ops.check_shape(factor.type, (x.shape[axis],), f"axis {axis} cannot be scaled by a {factor.type}")
        return ops.reshape(factor, [dim if n == axis else 1 for n, dim in enumerate(x.shape)])
    if block < 0:
        raise FarmError(f'"block_size" is {block}, and must not be negative')
    before, count, after = x.shape[:axis], ceil_divide(x.shape[axis], block), x.shape[axis + 1 :]
    problem = f"blocks of {block} along axis {axis} cannot be scaled by a {factor.type}"
    ops.check_shape(factor.type, (*before, count, *after), problem)
    blocks = ops.broadcast(ops.reshape(factor, (*before, count, 1, *after)), (*before, count, block, *after))
    return ops.crop(ops.reshape(blocks, (*before, count * block, *after)), x.shape)


def _to_integers(steps: Node, zero: Node | None, dtype: DType) -> Node:
    if dtype not in ops.INTEGERS:
        raise FarmError(f"it cannot quantise to {dtype}")
    nearest = ops.Round(ops.widen(steps))
    return ops.cast(nearest + ops.cast(zero, nearest.dtype) if zero else nearest, dtype)  # a cast saturates


def _minus_zero_point(x: Node, zero: Node | None) -> Node:
    ops.common_dtype((x.type, (zero or x).type), ops.INTEGERS)
    wide = ops.cast(x, DType.INT32)
    return ops.Sub(*broadcastable(wide, ops.cast(zero, DType.INT32))) if zero else wide


@CONVERTERS.add("QuantizeLinear")
def quantise(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    precision = _dtype(call, "precision", scale.dtype if scale.dtype.is_float else DType.FLOAT32)
    top, bottom = (ops.widen(ops.cast(each, precision)) for each in (x, _broadcast_factor(call, scale, x)))
    dtype = zero.dtype if zero else _dtype(call, "output_dtype", DType.UINT8)
    return _to_integers(ops.cast(top / bottom, precision), zero and _broadcast_factor(call, zero, x), dtype)


@CONVERTERS.add("DequantizeLinear")
def dequantise(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    dtype = _dtype(call, "output_dtype", scale.dtype)
    steps = ops.cast(_minus_zero_point(x, zero and _broadcast_factor(call, zero, x)), dtype.computed)
    return ops.cast(steps * ops.cast(_broadcast_factor(call, scale, x), dtype.computed), dtype)


@CONVERTERS.add("DynamicQuantizeLinear")
def quantise_dynamically(call: Call, x: Node) -> list[Node]:
    axes, origin = tuple(range(x.rank)), ops.like(0, x)
    low = ops.Minimum(ops.ReduceMin(axes, False)(x), origin)
    high = ops.Maximum(ops.ReduceMax(axes, False)(x), origin)
    scale = ops.where(high > low, (high - low) / 255, 1).named(name_of(call.node))
    call.attempt.dynamic_scales.add(scale)
    zero = _to_integers(-low / scale, None, DType.UINT8)
    return [_to_integers(x / scale, zero, DType.UINT8), scale, zero]


def _by_row(call: Call, factor: Node) -> Node:
    """Shape a scale or zero point of a MatMul's left operand, where a vector has an entry for each row."""
    factor = _by_column(call, factor)
    return ops.reshape(factor, (*factor.shape, 1)) if factor.rank == 1 else factor


def _by_column(call: Call, factor: Node) -> Node:
    factor = call.builder.as_weight(factor)
    return ops.reshape(factor, ()) if factor.type.size == 1 else factor


@CONVERTERS.add("MatMulInteger")
def integer_matmul(
    call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    left, right = (
        _minus_zero_point(a, a_zero and _by_row(call, a_zero)),
        _minus_zero_point(b, b_zero and _by_column(call, b_zero)),
    )
    return matmul(call, left, right)


@CONVERTERS.add("QLinearMatMul")
def quantised_matmul(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    left, right, result = map(
        ops.widen, (_by_row(call, a_scale), _by_column(call, b_scale), _by_row(call, scale))
    )
    sums = ops.cast(integer_matmul(call, a, b, a_zero, b_zero), result.dtype)
    return _to_integers(sums * (left * right / result), _by_row(call, zero), zero.dtype)
