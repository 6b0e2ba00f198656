"""Products of 8-bit matrices, with their scales and biases, and the LSTM that is made of them."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.layers import matmul
from farm.formats.onnx.converters.microsoft.fused import biased
from farm.formats.onnx.converters.quantisation import (
    centred,
    check_scale,
    one_number,
    per_column,
    quantise_dynamically,
    scale_for,
)
from farm.formats.onnx.converters.recurrent import Product, layer
from farm.ir import Node

CONVERTERS: Table = Converters()


def _by_column(call: Call, factor: Node, b: Node) -> Node:
    if b.rank > 2 and factor.type.size != 1:
        shape = (*b.shape[:-2], 1, b.shape[-1])
        ops.check_shape(factor.type, shape, f"a {factor.type} does not have an entry for each column of B")
        return factor
    return per_column(call, factor, b.shape[-1] if b.rank > 1 else 1)


def _sums(call: Call, a: Node, a_zero: Node | None, b: Node, b_zero: Node | None) -> Node:
    left = centred(call, a, a_zero and one_number(call, a_zero))
    return matmul(call, left, centred(call, b, b_zero and _by_column(call, b_zero, b)))


def scaled_product(
    call: Call, a: Node, b: Node, a_scale: Node, b_scale: Node, a_zero: Node | None, b_zero: Node | None
) -> Node:
    """Spelt as `quantize_dynamic` spells it in standard ops."""
    sums = _sums(call, a, a_zero, b, b_zero)

    scale = scale_for(call, sums, a_scale) * scale_for(call, sums, b_scale)
    return ops.cast(sums, scale.dtype) * scale


def dynamic_product(call: Call, a: Node, b: Node, b_scale: Node, b_zero: Node | None) -> Node:
    values, scale, zero = quantise_dynamically(call, a)
    return scaled_product(call, values, b, scale, b_scale, zero, b_zero)


@CONVERTERS.add("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    call: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    call.allow()
    product = scaled_product(call, a, b, a_scale, b_scale, a_zero, b_zero)
    return ops.cast(biased(product, bias and ops.widen(bias)), a_scale.dtype)


@CONVERTERS.add("com.microsoft.DynamicQuantizeMatMul")
def dynamically_quantised_matmul(
    call: Call, a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None
) -> Node:
    call.allow()
    return biased(dynamic_product(call, a, b, b_scale, b_zero), bias)


@CONVERTERS.add("com.microsoft.QGemm")
def quantised_gemm(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    c: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    call.allow("alpha", "transA", "transB")
    if a.rank != 2 or b.rank != 2:
        raise FarmError("A and B must be matrices")
    a, b = (
        ops.swap_last_axes(x) if call.integer(flag, 0) else x for x, flag in ((a, "transA"), (b, "transB"))
    )
    sums = _sums(call, a, a_zero, b, b_zero)
    if c:
        sums = ops.broadcast(ops.Add(*call.broadcast(sums, call.builder.as_weight(c))), sums.shape)
    factor = one_number(call, check_scale(a_scale)) * _by_column(call, check_scale(b_scale), b)
    if (alpha := call.real("alpha", 1.0)) != 1:
        factor = factor * alpha
    if scale is None:
        if zero:
            raise FarmError("the result has a zero point, but no scale")
        return ops.cast(sums, factor.dtype) * factor
    steps = ops.cast(sums, factor.dtype) * (factor / one_number(call, check_scale(scale)))
    return ops.Quantize()(steps, one_number(call, zero) if zero else ops.constant(0, a.dtype))


@CONVERTERS.add("com.microsoft.DynamicQuantizeLSTM")
def dynamically_quantised_lstm(
    call: Call,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    hidden: Node | None = None,
    memory: Node | None = None,
    peepholes: Node | None = None,
    weight_scale: Node | None = None,
    weight_zero: Node | None = None,
    recurrence_scale: Node | None = None,
    recurrence_zero: Node | None = None,
) -> list[Node]:
    call.allow(
        "activations",
        "activation_alpha",
        "activation_beta",
        "clip",
        "direction",
        "hidden_size",
        "input_forget",
    )
    if weights.rank != 3 or recurrence.rank != 3:
        raise FarmError("W and R need three axes")

    def of_direction(way: int, factor: Node | None) -> Node:
        if factor is None or factor.shape[:1] != weights.shape[:1]:
            raise FarmError("W and R each need a scale and a zero point for each direction")
        return ops.reshape(ops.cut(factor, {0: (way, 1, 1)}), factor.shape[1:])

    def product(*factors: Node | None) -> Product:
        return lambda way, rows, matrix: dynamic_product(
            call, rows, ops.swap_last_axes(matrix), *(of_direction(way, factor) for factor in factors)
        )

    products = product(weight_scale, weight_zero), product(recurrence_scale, recurrence_zero)
    weights, recurrence = map(ops.swap_last_axes, (weights, recurrence))  # to an LSTM's layout
    return layer(call, "LSTM", products, x, weights, recurrence, (bias, lengths, hidden, memory, peepholes))
