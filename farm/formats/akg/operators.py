"""MindSpore's arithmetic and reductions. The TBE reader uses these converters too."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce

from farm import ops
from farm.formats.akg.call import Call, Table, at_least_1d
from farm.formats.akg.matrices import align_formats
from farm.formats.converters import Converters, axes_or_all
from farm.ir import DType, Node, broadcast_shapes

CONVERTERS: Table = Converters()


def _truth(x: Node) -> Node:
    return ops.cast(x, DType.BOOL)


_SAME_NAME = (
    *(ops.Neg, ops.Abs, ops.Sqrt, ops.Exp, ops.Expm1, ops.Log, ops.Tanh, ops.Erf, ops.Floor, ops.Round),
    *(ops.Sin, ops.Cos, ops.Asin, ops.Atan, ops.Asinh, ops.Acosh),
    *(ops.Ceil, ops.Log1p, ops.Tan, ops.Sinh, ops.Cosh, ops.Atanh),
)
_UNARY: dict[str, Callable[[Node], Node]] = {
    **{op.name: op for op in _SAME_NAME},
    "ACos": ops.Acos,
    "Invert": ops.Not,
    "Sign": ops.sign,
    "EquivFormat": lambda x: x,
    "Rsqrt": lambda x: 1 / ops.Sqrt(x),
    "Reciprocal": lambda x: 1 / x,
    "IsNan": lambda x: ~ops.Equal(x, x),
    "IsInf": lambda x: ops.Equal(ops.Abs(x), ops.like(math.inf, x)),
    "IsFinite": lambda x: ops.Abs(x) < math.inf,
    "LogicalNot": lambda x: ~_truth(x),
    "ZerosLike": lambda x: ops.broadcast(ops.like(0, x), x.shape),
}
_BINARY: dict[str, Callable[[Node, Node], Node]] = {
    **{op.name: op for op in (ops.Add, ops.Sub, ops.Mul, ops.Div, ops.Pow, ops.Maximum, ops.Minimum)},
    **{op.name: op for op in (ops.Atan2, ops.Equal, ops.Less, ops.LessEqual)},
    **{f"Bitwise{op.name}": op for op in (ops.And, ops.Or, ops.Xor)},
    "TensorAdd": ops.Add,
    "RealDiv": ops.Div,
    "Mod": ops.Rem,
    "FloorMod": ops.floor_modulo,
    "FloorDiv": ops.floor_divide,
    "Greater": lambda a, b: a > b,
    "GreaterEqual": lambda a, b: a >= b,
    "NotEqual": lambda a, b: ~ops.Equal(a, b),
    "LogicalAnd": lambda a, b: _truth(a) & _truth(b),
    "LogicalXor": lambda a, b: ops.Xor(_truth(a), _truth(b)),
    "LogicalOr": lambda a, b: _truth(a) | _truth(b),
}
_SELECTS = {"SelectGT": "Greater", "SelectGE": "GreaterEqual", "SelectLT": "Less", "SelectLE": "LessEqual"}
_REDUCTIONS = {op.__name__: op for op in (ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin)}


@CONVERTERS.add(*_UNARY)
def unary(call: Call, x: Node) -> Node:
    return _UNARY[call.name](x)


@CONVERTERS.add(*_BINARY)
def binary(call: Call, a: Node, b: Node) -> Node:
    result = _BINARY[call.name](*align_formats(call, a, b))
    # A comparison may be declared to give a number, meaning 0 or 1.
    return ops.cast(result, call.result.dtype) if result.dtype is DType.BOOL else result


@CONVERTERS.add("AddN")
def add_n(call: Call, first: Node, *rest: Node) -> Node:
    terms = align_formats(call, first, *rest)
    broadcast_shapes(*(x.shape for x in terms))  # finds all the dimensions to unify in one go
    return reduce(ops.Add, terms)


@CONVERTERS.add("Select")
def select(call: Call, condition: Node, a: Node, b: Node) -> Node:
    return ops.where(*align_formats(call, _truth(condition), a, b))


@CONVERTERS.add(*_SELECTS)
def compare_and_select(call: Call, a: Node, b: Node, x: Node, y: Node) -> Node:
    a, b, x, y = align_formats(call, a, b, x, y)
    return ops.where(_BINARY[_SELECTS[call.name]](a, b), x, y)


@CONVERTERS.add("Cast")
def cast(call: Call, x: Node) -> Node:
    return ops.cast(x, call.result.dtype)


@CONVERTERS.add(*_REDUCTIONS)
def reduction(call: Call, x: Node) -> Node:
    x, axes = at_least_1d(x), call.ints("axis")
    if not axes and call.flag("skip_mode"):
        return x
    op = _REDUCTIONS[call.name](axes_or_all(axes, x.rank), call.result.rank == x.rank)
    return at_least_1d(op(x))


@CONVERTERS.add("ElemAny", "ElemAll")
def any_or_all(call: Call, x: Node) -> Node:
    fold = ops.ReduceMax if call.name == "ElemAny" else ops.ReduceMin
    return ops.cast(at_least_1d(fold(tuple(range(x.rank)), False)(_truth(x))), call.result.dtype)


@CONVERTERS.add("Argmax", "Argmin")
def arg_extreme(call: Call, x: Node) -> Node:
    x = at_least_1d(x)
    found = ops.arg_extreme(x, ops.axis_of(call.integer("axis"), x.rank), largest=call.name == "Argmax")
    return ops.cast(found, call.result.dtype)


@CONVERTERS.add("CumSum", "CumProd")
def cumulative(call: Call, x: Node) -> Node:
    x, combine = at_least_1d(x), ops.Combine.ADD if call.name == "CumSum" else ops.Combine.MULTIPLY
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    return ops.cumulative(x, axis, combine, exclusive=call.flag("exclusive"), reverse=call.flag("reverse"))


@CONVERTERS.add("Assign")
def assign(call: Call, destination: Node, value: Node) -> Node:
    call.assign(0, value)
    return value


@CONVERTERS.add("InplaceAssign")
def inplace_assign(call: Call, destination: Node, value: Node, other: Node) -> Node:
    call.assign(0, value)
    return other
