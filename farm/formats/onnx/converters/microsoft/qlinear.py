"""The QLinear ops. Each dequantises its operands, applies a float op, and quantises the result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.elementwise import leaky_relu
from farm.formats.onnx.converters.quantisation import (
    check_scale,
    dequantise,
    one_number,
    quantise,
    zero_point,
)
from farm.formats.onnx.converters.windows import averages, global_pool
from farm.ir import DType, Node

CONVERTERS: Table = Converters()


def dequantised(call: Call, x: Node, scale: Node, zero: Node | None) -> Node:
    zero = zero_point(zero and one_number(call, zero), x.dtype)
    return ops.Dequantize(check_scale(scale).dtype)(x, zero, one_number(call, scale))


def _quantised(call: Call, x: Node, scale: Node | None, zero: Node | None, dtype: DType) -> Node:
    if scale is None:
        raise FarmError("the result's scale is left out, but is not optional")
    steps = x / one_number(call, check_scale(scale))
    return ops.Quantize()(steps, zero_point(zero and one_number(call, zero), dtype))


@CONVERTERS.add("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def convert_linearly(call: Call, x: Node, scale: Node, zero: Node | None = None) -> Node:
    call.allow("axis")
    return (quantise if call.node.op_type == "QuantizeLinear" else dequantise)(call, x, scale, zero)


def _softmax(call: Call, x: Node) -> Node:
    axis = ops.axis_of(call.integer("axis", -1), x.rank)
    return ops.Softmax((axis,) if call.integer("opset") >= 13 else tuple(range(axis, x.rank)))(x)


def _pooled(pool: Callable[[Call, Node], Node], call: Call, x: Node) -> Node:
    if call.integer("channels_last", 0):
        return ops.channels_last(pool(call, ops.channels_first(x)))
    return pool(call, x)


# Each op's float formula, and its attributes.
_UNARY: dict[str, tuple[Callable[[Call, Node], Node], str]] = {
    "QLinearSigmoid": (lambda _, x: ops.Sigmoid()(x), ""),
    "QLinearLeakyRelu": (leaky_relu, "alpha"),
    "QLinearSoftmax": (_softmax, "axis opset"),
    "QLinearGlobalAveragePool": (partial(_pooled, global_pool), "channels_last"),
    "QLinearAveragePool": (
        partial(_pooled, partial(averages, pads_overhang=True)),
        "channels_last auto_pad ceil_mode count_include_pad kernel_shape pads strides",
    ),
}


@CONVERTERS.add(*(f"com.microsoft.{op}" for op in _UNARY))
def unary(
    call: Call,
    x: Node,
    x_scale: Node,
    x_zero: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    formula, attributes = _UNARY[call.node.op_type]
    call.allow(*attributes.split())
    return _quantised(call, formula(call, dequantised(call, x, x_scale, x_zero)), scale, zero, x.dtype)


@CONVERTERS.add("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node | None = None,
    b: Node | None = None,
    b_scale: Node | None = None,
    b_zero: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    call.allow()
    if b is None or b_scale is None:
        raise FarmError("B or its scale is left out, but is not optional")
    op = ops.Add if call.node.op_type == "QLinearAdd" else ops.Mul
    operands = call.broadcast(dequantised(call, a, a_scale, a_zero), dequantised(call, b, b_scale, b_zero))
    return _quantised(call, op(*operands), scale, zero, a.dtype)


@CONVERTERS.add("com.microsoft.QLinearWhere")
def where(
    call: Call,
    condition: Node,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    scale: Node,
    zero: Node,
) -> Node:
    call.allow()
    branches = dequantised(call, a, a_scale, a_zero), dequantised(call, b, b_scale, b_zero)
    return _quantised(call, ops.Select()(*call.broadcast(condition, *branches)), scale, zero, a.dtype)


@CONVERTERS.add("com.microsoft.QLinearConcat")
def concatenate(call: Call, scale: Node, zero: Node, *triples: Node) -> Node:
    call.allow("axis")
    if not triples or len(triples) % 3:
        raise FarmError("it needs at least one tensor, and a scale and a zero point after each")
    parts = [
        _quantised(call, dequantised(call, *triples[n : n + 3]), scale, zero, triples[n].dtype)
        for n in range(0, len(triples), 3)
    ]
    return ops.concatenate(ops.axis_of(call.integer("axis"), parts[0].rank), *parts)
