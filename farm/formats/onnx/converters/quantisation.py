"""Quantised ops. Scales and zero points are weights, so that calibrating again changes no kernel."""

from __future__ import annotations

from contextlib import suppress

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.layers import matmul
from farm.formats.onnx.narrow import NARROW_TYPES, bits_of, check_bits
from farm.formats.onnx.nodes import name_of
from farm.formats.onnx.tensors import dtype_of
from farm.ir import Dim, DType, Node, Pattern
from farm.ir.dims import ceil_divide

CONVERTERS: Table = Converters()


def _dtype(call: Call, name: str, default: DType) -> DType:
    code = call.integer(name, 0)
    return dtype_of(code) if code else default


def _blocks(call: Call, x: Node) -> tuple[int, ...]:
    if (block := call.integer("block_size", 0)) < 0:
        raise FarmError(f'"block_size" is {block}, and must not be negative')
    axis = ops.axis_of(call.integer("axis", 1), x.rank) if block else None
    return tuple(block if n == axis else 1 for n in range(x.rank)) if block else ()


def _factor(call: Call, role: str, factor: Node, x: Node) -> Node:
    """A per-tensor, per-axis or blocked scale or zero point, with its axes lined up with those of `x`."""
    factor = call.builder.as_weight(factor)
    if factor.type.size == 1:
        return ops.reshape(factor, ())
    axis = ops.axis_of(call.integer("axis", 1), x.rank)
    if blocks := _blocks(call, x):
        problem = (
            f"the {role} is a {factor.type}, which does not suit blocks of {blocks[axis]} on axis {axis}"
        )
        ops.check_shape(factor.type, tuple(map(ceil_divide, x.shape, blocks)), problem)
        return factor
    if factor.rank == 1 and not isinstance(factor.shape[0], int):  # it may turn out to be one number
        factor = call.broadcast_to(factor, (x.shape[axis],))
    wanted = f"with no block_size it must be one number, or {x.shape[axis]} for axis {axis}"
    ops.check_shape(factor.type, (x.shape[axis],), f"the {role} is a {factor.type}, but {wanted}")
    return ops.reshape(factor, [dim if n == axis else 1 for n, dim in enumerate(x.shape)])


def zero_point(zero: Node | None, dtype: DType) -> Node:
    """A zero point has the type of the integers that it goes with, and is 0 if it is left out."""
    if zero and zero.dtype is not dtype:
        raise FarmError(f"the zero point is {zero.dtype}, but the integers that it goes with are {dtype}")
    return zero or ops.constant(0, dtype)


def _unless_symmetric(call: Call, dequantised: Node) -> Node:
    """Symmetric quantisers write a zero point of 0 for each channel, which is the same as none."""
    values, zero, *scale = dequantised.inputs
    if zero.dtype.is_signed and zero.type.size != 1:
        with suppress(FarmError):  # it is no constant
            if not call.builder.folder.value(zero).any():
                return dequantised.op(values, ops.like(0, zero), *scale)
    return dequantised


def centred(call: Call, x: Node, zero: Node | None) -> Node:
    """`x` less its zero point, in int32."""
    return _unless_symmetric(call, ops.Dequantize(DType.INT32)(x, zero_point(zero, x.dtype)))


def factor_of(call: Call, x: Node, factor: Node) -> Node:
    """A Mul's `factor`, in terms of weights if `x` is an integer product, since it is then a scale."""
    if not isinstance(x.op, ops.Cast) or (sums := x.inputs[0]).dtype is not DType.INT32:
        return factor
    while sums.op.pattern is Pattern.VIEW:
        sums = sums.inputs[0]
    if not isinstance(sums.op, ops.Contraction):
        return factor
    if factor.op == ops.Mul:  # the scales of both operands
        return factor.with_inputs(tuple(map(call.builder.as_weight, factor.inputs)))
    return call.builder.as_weight(factor)


def check_scale(scale: Node) -> Node:
    if not scale.dtype.is_float:
        raise FarmError(f"a scale must be a float, not {scale.dtype}")
    return scale


def one_number(call: Call, factor: Node) -> Node:
    """A scale or zero point for a whole tensor."""
    if factor.type.size != 1:
        raise FarmError(f"a scale or zero point for a whole tensor must be one number, not a {factor.type}")
    return ops.reshape(call.builder.as_weight(factor), ())


def scale_for(call: Call, sums: Node, scale: Node) -> Node:
    """A scale that broadcasts to the `sums`, in the type that it is computed in."""
    if check_scale(scale).type.size == 1:
        return ops.widen(one_number(call, scale))
    fitting = tuple(
        1 if dim == 1 else size for dim, size in zip(scale.shape[::-1], sums.shape[::-1], strict=False)
    )
    ops.check_shape(
        scale.type, fitting[::-1], f"a scale that is a {scale.type} does not suit sums of {list(sums.shape)}"
    )
    return ops.widen(scale)


def per_column(call: Call, factor: Node, count: Dim) -> Node:
    """A scale or zero point that is one number, or has one for each of `count` columns or channels."""
    if factor.type.size == 1:
        return one_number(call, factor)
    problem = f"a scale or zero point must be one number or {count}, not a {factor.type}"
    ops.check_shape(factor.type, (count,), problem)
    return factor


@CONVERTERS.add("QuantizeLinear")
def quantise(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    def spread(role: str, factor: Node) -> Node:
        return ops.spread_blocks(_factor(call, role, factor, x), _blocks(call, x), x.shape)

    precision = _dtype(call, "precision", scale.dtype if scale.dtype.is_float else DType.FLOAT32)
    top, bottom = (ops.widen(ops.cast(each, precision)) for each in (x, spread("scale", scale)))
    dtype, bits = (zero.dtype, bits_of(zero)) if zero else (DType.UINT8, 0)
    if code := call.integer("output_dtype", 0):
        dtype, bits = NARROW_TYPES.get(code) or (dtype_of(code), 0)
    check_bits(zero, dtype, bits)
    return ops.Quantize(bits)(
        ops.cast(top / bottom, precision), zero_point(zero and spread("zero point", zero), dtype)
    )


@CONVERTERS.add("DequantizeLinear")
def dequantise(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    check_bits(zero, x.dtype, bits_of(x))
    op = ops.Dequantize(_dtype(call, "output_dtype", scale.dtype), _blocks(call, x))
    zero = zero_point(zero and _factor(call, "zero point", zero, x), x.dtype)
    return _unless_symmetric(call, op(x, zero, _factor(call, "scale", check_scale(scale), x)))


@CONVERTERS.add("DynamicQuantizeLinear")
def quantise_dynamically(call: Call, x: Node) -> list[Node]:
    axes, origin = tuple(range(x.rank)), ops.like(0, x)
    low = ops.Minimum(ops.ReduceMin(axes, False)(x), origin)
    high = ops.Maximum(ops.ReduceMax(axes, False)(x), origin)
    scale = ops.where(high > low, (high - low) / 255, 1).named(name_of(call.node))
    zero = ops.Quantize()(-low / scale, ops.constant(0, DType.UINT8))
    return [ops.Quantize()(x / scale, zero), scale, zero]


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
        centred(call, a, a_zero and _by_row(call, a_zero)),
        centred(call, b, b_zero and _by_column(call, b_zero)),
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
    sums = integer_matmul(call, a, b, a_zero, b_zero)
    left, right, result = (
        scale_for(call, sums, x) for x in (_by_row(call, a_scale), b_scale, _by_row(call, scale))
    )
    y = ops.Quantize()(ops.cast(sums, result.dtype) * (left * right / result), _by_row(call, zero))
    ops.check_shape(y.type, sums.shape, f"the zero point does not broadcast to a {sums.type}")
    return y
