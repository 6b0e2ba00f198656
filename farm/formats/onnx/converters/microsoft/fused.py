"""Activations with a bias before them, and products with a transpose or an activation fused in."""

from __future__ import annotations

import math

from farm import ops
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.activations import activation
from farm.formats.onnx.converters.layers import gemm, matmul
from farm.formats.onnx.converters.windows import convolution
from farm.ir import Node

CONVERTERS: Table = Converters()


def vector_for(name: str, vector: Node, x: Node) -> Node:
    """The vector unchanged, after requiring that it has an entry for each index of the last axis of `x`."""
    ops.check_shape(vector.type, x.shape[-1:], f"{name} is a {vector.type}, and does not fit a {x.type}")
    return vector


def biased(x: Node, bias: Node | None) -> Node:
    return vector_for("the bias", bias, x) + x if bias else x


@CONVERTERS.add("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(call: Call, x: Node, bias: Node | None = None) -> Node:
    call.allow()
    x, approximate = biased(x, bias), call.node.op_type == "FastGelu"
    if approximate or call.opset >= 20:
        return ops.GeLU(approximate)(x)
    wide = ops.widen(x)  # the original had no Gelu op, so this is how an exporter wrote it
    return ops.cast(wide * (ops.Erf(wide / math.sqrt(2)) + 1) * 0.5, x.dtype)


@CONVERTERS.add("com.microsoft.QuickGelu")
def quick_gelu(call: Call, x: Node) -> Node:
    call.allow("alpha")
    alpha = call.real("alpha", 1.702)
    return x * ops.Sigmoid()(x if alpha == 1 else x * alpha)


@CONVERTERS.add("com.microsoft.FusedMatMul")
def fused_matmul(call: Call, a: Node, b: Node) -> Node:
    call.allow("alpha", "transA", "transB", "transBatchA", "transBatchB")

    def oriented(x: Node, side: str) -> Node:
        if call.integer(f"transBatch{side}", 0) and x.rank > 2:
            x = ops.transpose(x, (*range(1, x.rank - 1), 0, x.rank - 1))
        return ops.swap_last_axes(x) if call.integer(f"trans{side}", 0) and x.rank > 1 else x

    product, alpha = matmul(call, oriented(a, "A"), oriented(b, "B")), call.real("alpha", 1.0)
    return product if alpha == 1 else product * alpha


@CONVERTERS.add("com.microsoft.FusedGemm")
def fused_gemm(call: Call, a: Node, b: Node, c: Node | None = None) -> Node:
    keys = "activation_alpha", "activation_beta", "activation_gamma"
    call.allow("alpha", "beta", "transA", "transB", "activation", *keys)
    alpha, *second = ([call.real(key)] if call.has(key) else [] for key in keys)
    return activation(call.text("activation", ""), iter(alpha), iter(second[0] + second[1]))(
        gemm(call, a, b, c)
    )


@CONVERTERS.add("com.microsoft.FusedConv")
def fused_convolution(
    call: Call, x: Node, filters: Node, bias: Node | None = None, residual: Node | None = None
) -> Node:
    call.allow(
        "activation", "activation_params", "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"
    )
    y = convolution(call, x, filters, bias)
    if residual:
        ops.check_shape(residual.type, y.shape, f"Z is a {residual.type}, and the result is a {y.type}")
        y = y + residual
    if not call.has("activation"):
        return y
    given = iter(call.reals("activation_params") if call.has("activation_params") else ())
    return activation(call.text("activation", ""), given, given)(y)
