"""Elementwise ops and their gradients. A 16-bit result is computed in float32 and rounded, as in eager."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

import torch

from farm import ops
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, Value, typed
from farm.formats.torch.sizes import dtype_of
from farm.ir import DType, Node

CONVERTERS: Table = Converters()


def _everywhere(names: Iterable[str]) -> list[str]:
    return [full for name in names for full in (f"{name}.*", f"prims.{name}")]


def _rounding(function: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: function(x) if x.dtype.is_float else x


def _truncated(x: Node) -> Node:
    return ops.where(x < 0, ops.Ceil(x), ops.Floor(x))


def _is_nan(x: Node) -> Node:
    return ~ops.Equal(x, x)


def _sign_bit(x: Node) -> Node:
    whole = DType.INT64 if x.dtype.size == 8 else DType.INT32
    return (ops.BitCast(x.dtype, whole)(x) if x.dtype.is_float else x) < 0


def _floor_divide(a: Node, b: Node) -> Node:
    if not a.dtype.is_float:
        return ops.floor_divide(a, b)
    # As in Python: the rounded quotient may be a whole number that the exact one falls short of.
    return ops.where(ops.Equal(b, ops.like(0, b)), a / b, ops.Round((a - ops.floor_modulo(a, b)) / b))


def _sum(a: Node, b: Node) -> Node:
    return a | b if a.dtype is DType.BOOL else a + b


def _product(a: Node, b: Node) -> Node:
    return a & b if a.dtype is DType.BOOL else a * b


_SAME_NAME = (
    "abs neg exp expm1 log log1p sqrt erf sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
)
_FORMULAS: dict[str, Callable[..., Node]] = {
    **{name: getattr(ops, name.capitalize()) for name in [*_SAME_NAME.split(), "maximum", "minimum", "pow"]},
    **{f"bitwise_{name}": getattr(ops, name.capitalize()) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__", "shift_left"), ops.ShiftLeft),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__", "shift_right_arithmetic"), ops.ShiftRight),
    "floor": _rounding(ops.Floor),
    "ceil": _rounding(ops.Ceil),
    "trunc": _rounding(_truncated),
    "mul": _product,
    "fmod": ops.Rem,
    "remainder": ops.floor_modulo,
    "floor_divide": _floor_divide,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.Sqrt(x),
    "exp2": lambda x: ops.Pow(ops.like(2, x), x),
    "log2": lambda x: ops.Log(x) * (1 / math.log(2)),
    "log10": lambda x: ops.Log(x) * (1 / math.log(10)),
    "sign": lambda x: x if x.dtype is DType.BOOL else ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
    "copysign": lambda x, sign: ops.where(_sign_bit(sign), -ops.Abs(x), ops.Abs(x)),
    "fmax": lambda a, b: ops.where(_is_nan(b) | (a > b), a, b),
    "fmin": lambda a, b: ops.where(_is_nan(b) | (a < b), a, b),
    "fma": lambda a, b, c: a * b + c,
    "clamp_min": ops.Maximum,
    "clamp_max": ops.Minimum,
    "hardtanh": lambda x, low, high: ops.Minimum(ops.Maximum(x, low), high),
    "relu": ops.Relu(),
    "sigmoid": ops.Sigmoid(),
    "silu": ops.SiLU(),
    "addcmul": lambda x, a, b, factor: x + _scaled(a, factor) * b,
    "addcdiv": lambda x, a, b, factor: x + _scaled(a, factor) / b,
    # Each end is exact.
    "lerp": lambda a, b, t: ops.where(ops.Abs(t) < 0.5, a + t * (b - a), b - (1 - t) * (b - a)),
    "sigmoid_backward": lambda dy, y: ops.SigmoidGrad()(y, dy),
    "tanh_backward": lambda dy, y: ops.TanhGrad()(y, dy),
    "silu_backward": ops.SiLUGrad(),
    "native_dropout_backward": lambda dy, mask, scale: dy * (mask * scale),
}
_TESTS: dict[str, Callable[..., Node]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": ops.Equal,
    "ne": lambda a, b: ~ops.Equal(a, b),
    "isnan": _is_nan,
    "isinf": lambda x: ops.Equal(ops.Abs(x), ops.like(math.inf, x)) if x.dtype.is_float else _is_nan(x),
    "isfinite": lambda x: ops.Abs(x) < math.inf if x.dtype.is_float else ~_is_nan(x),
    "signbit": _sign_bit,
}


def _scaled(x: Node, factor: Node) -> Node:
    return x if factor.op == ops.like(1, factor).op else _product(x, factor)


@CONVERTERS.add(*_everywhere(_FORMULAS))
def formula(call: Call, *operands: Value) -> Node:
    return _FORMULAS[call.op](*call.operands(*operands))


@CONVERTERS.add(*_everywhere(_TESTS))
def comparison(call: Call, *operands: Value) -> Node:
    given = [2 if isinstance(x, torch.SymInt) else x for x in call.arguments]
    dtype = dtype_of(torch.result_type(given[0], given[-1]))
    return _TESTS[call.op](*call.operands(*(typed(x, dtype) for x in operands), dtype=dtype))


@CONVERTERS.add("logical_and", "logical_or", "logical_xor", "logical_not")
def logical(call: Call, *operands: Node) -> Node:
    return _FORMULAS[call.op.replace("logical", "bitwise")](*call.operands(*operands))


@CONVERTERS.add(*_everywhere(["add", "sub", "rsub"]))
def add(call: Call, a: Value, b: Value, alpha: Value = 1) -> Node:
    first, second, factor = call.operands(*((b, a) if call.op == "rsub" else (a, b)), alpha)
    return _sum(first, _scaled(second, factor)) if call.op == "add" else first - _scaled(second, factor)


@CONVERTERS.add(*_everywhere(["div"]))
def divide(call: Call, a: Value, b: Value, rounding: str | None = None) -> Node:
    if rounding == "floor":
        return _floor_divide(*call.operands(a, b))
    quotient = ops.Div(*call.operands(a, b))
    return _rounding(_truncated)(quotient) if rounding else quotient


@CONVERTERS.add("round", "prims.round")
def round_to_even(call: Call, x: Node) -> Node:
    return _rounding(ops.Round)(call.wide(x))


@CONVERTERS.add("clamp.*")
def clamp(call: Call, x: Node, low: Value | None, high: Value | None) -> Node:
    for limit, function in ((low, ops.Maximum), (high, ops.Minimum)):
        x = x if limit is None else function(*call.operands(x, limit))
    return x


@CONVERTERS.add("where.self", "prims.where")
def where(call: Call, condition: Node, a: Value, b: Value) -> Node:
    return ops.where(*call.operands(condition, dtype=DType.BOOL), *call.operands(a, b))


@CONVERTERS.add("masked_fill.*")
def masked_fill(call: Call, x: Node, mask: Node, value: Value) -> Node:
    return where(call, mask, value, x)


@CONVERTERS.add("gelu")
def gelu(call: Call, x: Node, approximate: str) -> Node:
    return ops.GeLU(approximate == "tanh")(x)


@CONVERTERS.add("gelu_backward")
def gelu_backward(call: Call, dy: Node, x: Node, approximate: str) -> Node:
    dy, x = call.operands(dy, x)
    if approximate == "tanh":
        return ops.GeLUGrad()(dy, x)
    density = ops.Exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (0.5 * (1 + ops.Erf(x * math.sqrt(0.5))) + x * density)
