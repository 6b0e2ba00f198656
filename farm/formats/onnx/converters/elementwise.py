"""Arithmetic, comparisons, logic, casts and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from farm import ops
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.quantisation import factor_of
from farm.formats.onnx.converters.reductions import log_sum_exp
from farm.formats.onnx.narrow import bits_of, refuse_narrow
from farm.formats.onnx.tensors import dtype_of
from farm.ir import DType, Node, broadcast_shapes

CONVERTERS: Table = Converters()

_SAME_NAME = (
    *(ops.Neg, ops.Abs, ops.Not, ops.Floor, ops.Ceil, ops.Round, ops.Sqrt, ops.Exp, ops.Erf),
    *(ops.Expm1, ops.Log1p, ops.Sin, ops.Cos, ops.Tan, ops.Asin, ops.Acos, ops.Atan),
    *(ops.Sinh, ops.Cosh, ops.Tanh, ops.Asinh, ops.Acosh, ops.Atanh),
)
_UNARY: dict[str, Callable[[Node], Node]] = {
    **{op.name: op for op in (*_SAME_NAME, ops.Sigmoid(), ops.Softplus(), ops.Softsign())},
    "Sign": ops.sign,
    "BitwiseNot": ops.Not,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: ops.Maximum(x, ops.like(0, x)),
    "IsNaN": lambda x: ~ops.Equal(x, x),
}
_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    **{op.name: op for op in (ops.Equal, ops.Less)},
    **{prefix + op.name: op for op in (ops.And, ops.Or, ops.Xor) for prefix in ("", "Bitwise")},
    "LessOrEqual": ops.LessEqual,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
}
_ARITHMETIC = {op.name: op for op in (ops.Add, ops.Sub, ops.Mul, ops.Div)}
_VARIADIC = {"Sum": ops.Add, "Max": ops.Maximum, "Min": ops.Minimum}


@CONVERTERS.add(*_UNARY)
def unary(call: Call, x: Node) -> Node:
    return _UNARY[call.node.op_type](x)


@CONVERTERS.add(*_BINARY)
def binary(call: Call, a: Node, b: Node) -> Node:
    return _BINARY[call.node.op_type](*call.broadcast(a, b))


@CONVERTERS.add(*_ARITHMETIC)
def arithmetic(call: Call, a: Node, b: Node) -> Node:
    """The casts round a 16-bit result as the model declares, whatever it is fused with."""
    if call.node.op_type == "Mul":
        a, b = factor_of(call, b, a), factor_of(call, a, b)
    dtype = ops.common_dtype((a.type, b.type))
    return ops.cast(_ARITHMETIC[call.node.op_type](*map(ops.widen, call.broadcast(a, b))), dtype)


@CONVERTERS.add(*_VARIADIC)
def variadic(call: Call, first: Node, *rest: Node) -> Node:
    return reduce(_VARIADIC[call.node.op_type], call.broadcast(first, *rest))


@CONVERTERS.add("Mean")
def mean(call: Call, first: Node, *rest: Node) -> Node:
    total = reduce(ops.Add, map(ops.widen, call.broadcast(first, *rest)))
    return ops.cast(total / (1 + len(rest)), first.dtype)


@CONVERTERS.add("Log")
def log(call: Call, x: Node) -> Node:
    # As in a log-softmax written out. This form stays finite where the model's would overflow.
    if isinstance(x.op, ops.ReduceSum) and x.inputs[0].op == ops.Exp and not call.attempt.exact:
        return log_sum_exp(x.inputs[0].inputs[0], x.op.axes, x.op.keep_dims)
    return ops.Log(x)


@CONVERTERS.add("BitShift")
def bit_shift(call: Call, x: Node, amount: Node) -> Node:
    op = ops.ShiftLeft if call.choice("direction", "LEFT", "RIGHT") == "LEFT" else ops.ShiftRight
    return op(*call.broadcast(x, amount))


@CONVERTERS.add("LeakyRelu")
def leaky_relu(call: Call, x: Node) -> Node:
    return parametric_relu(call, x, ops.like(call.real("alpha", 0.01), x))


@CONVERTERS.add("PRelu")
def parametric_relu(call: Call, x: Node, slope: Node) -> Node:
    return ops.where(x < 0, x * call.broadcast_to(slope, x.shape), x)


@CONVERTERS.add("Pow")
def power(call: Call, base: Node, exponent: Node) -> Node:
    base, exponent = call.broadcast(base, exponent)
    dtype = DType.FLOAT64 if exponent.dtype.is_float and not base.dtype.is_float else base.dtype
    return ops.cast(ops.Pow(ops.cast(base, dtype), ops.cast(exponent, dtype)), base.dtype)


@CONVERTERS.add("Mod")
def mod(call: Call, a: Node, b: Node) -> Node:
    if call.integer("fmod", 0):
        return ops.Rem(*call.broadcast(a, b))
    a, b = call.broadcast(a, b)
    rest = ops.floor_modulo(a, b)
    # A float result takes the divisor's sign, even when it is zero.
    return ops.where(b < 0, -ops.Abs(rest), ops.Abs(rest)) if rest.dtype.is_float else rest


@CONVERTERS.add("Where")
def where(call: Call, condition: Node, a: Node, b: Node) -> Node:
    condition, a, b = call.broadcast(condition, a, b)
    shape = broadcast_shapes(condition.shape, a.shape, b.shape)
    return ops.broadcast(ops.Select()(condition, _as_fill(call, a), _as_fill(call, b)), shape)


def _as_fill(call: Call, x: Node) -> Node:
    """TorchScript writes a mask's 0 and minus infinity as vectors of one. As weights, they would hide it."""
    if x.dtype.is_float and x.type.size == 1 and x in call.builder.weights:
        value = float(call.builder.weights[x]().item())
        if value == 0 or value <= float(np.finfo(np.float32).min):
            return ops.like(value, x)
    return x


@CONVERTERS.add("Clip")
def clip(call: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    for name, limit, op in (("min", low, ops.Maximum), ("max", high, ops.Minimum)):
        if call.has(name):
            limit = ops.like(call.real(name), x)
        if limit is not None:
            x = op(x, ops.reshape(limit, ()))
    return x


@CONVERTERS.add("IsInf")
def is_inf(call: Call, x: Node) -> Node:
    signs = (("detect_positive", math.inf), ("detect_negative", -math.inf))
    tests = [ops.Equal(x, ops.like(value, x)) for name, value in signs if call.integer(name, 1)]
    return reduce(ops.Or, tests) if tests else x < x


def _cast(x: Node, dtype: DType) -> Node:
    if bits_of(x):  # so that a weight stays packed, and a result in bytes is no longer taken as narrow
        x = ops.Dequantize(dtype if dtype.is_float else DType.INT32)(x, ops.like(0, x))
    return ops.cast(x, dtype)


@CONVERTERS.add("Cast")
def cast(call: Call, x: Node) -> Node:
    return _cast(x, dtype_of(call.integer("to")))


@CONVERTERS.add("CastLike")
def cast_like(call: Call, x: Node, other: Node) -> Node:
    refuse_narrow(other)
    return _cast(x, other.dtype)


@CONVERTERS.add("Gelu")
def gelu(call: Call, x: Node) -> Node:
    return ops.GeLU(call.choice("approximate", "none", "tanh") == "tanh")(x)
