"""Ops that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable

from farm import ops
from farm.formats.converters import Converters, axes_or_all
from farm.formats.onnx.call import Call, Table
from farm.ir import DType, Node

CONVERTERS: Table = Converters()


def _same(x: Node) -> Node:
    return x


def _square(x: Node) -> Node:
    return x * x


# For each op: the function applied to each element, the reduction, and the function applied to the result.
_REDUCTIONS: dict[str, tuple[Callable[[Node], Node], type[ops.Reduction], Callable[[Node], Node]]] = {
    **{
        op.__name__: (_same, op, _same)
        for op in (ops.ReduceSum, ops.ReduceProd, ops.ReduceMax, ops.ReduceMin, ops.ReduceMean)
    },
    "ReduceSumSquare": (_square, ops.ReduceSum, _same),
    "ReduceL1": (ops.Abs, ops.ReduceSum, _same),
    "ReduceL2": (_square, ops.ReduceSum, ops.Sqrt),
    "ReduceLogSum": (_same, ops.ReduceSum, ops.Log),
}


def _axes(call: Call, x: Node, axes: Node | None) -> tuple[int, ...]:
    is_noop, listed = call.integer("noop_with_empty_axes", 0), call.ints("axes", axes, ())
    return () if is_noop and not listed else axes_or_all(listed, x.rank)


@CONVERTERS.add(*_REDUCTIONS)
def reduction(call: Call, x: Node, axes: Node | None = None) -> Node:
    before, combine, after = _REDUCTIONS[call.node.op_type]
    if x.dtype in ops.INTEGERS and after is not _same:
        wide = ops.cast(x, DType.FLOAT64)  # a root or a logarithm may fit the type where the sum does not
    elif x.dtype in ops.INTEGERS and combine is ops.ReduceMean and x.dtype.size < 8:
        wide = ops.cast(x, DType.INT64)  # and so may a mean
    else:
        wide = x if before is after is _same else ops.widen(x)
    combined = combine(_axes(call, x, axes), bool(call.integer("keepdims", 1)))(before(wide))
    return ops.cast(after(combined), x.dtype)


def log_sum_exp(x: Node, axes: tuple[int, ...], keep_dims: bool) -> Node:
    wide = ops.cast(x, x.dtype.computed if x.dtype.is_float else DType.FLOAT64)
    # Subtracting the maximum keeps exp finite, unless the maximum is itself infinite.
    peak = ops.ReduceMax(axes, True)(wide)
    shift = ops.where(ops.Abs(peak) < float("inf"), peak, 0)
    # The largest term is then 1. It is left out of the sum, so that log1p keeps a small result accurate.
    total, is_one = ops.ReduceSum(axes, keep_dims), ops.Equal(wide, shift)
    others = total(ops.where(is_one, 0, ops.Exp(wide - shift))) + (total(ops.cast(is_one, wide.dtype)) - 1)
    return ops.cast(ops.Log1p(others) + ops.reshape(shift, others.shape), x.dtype)


@CONVERTERS.add("ReduceLogSumExp")
def reduce_log_sum_exp(call: Call, x: Node, axes: Node | None = None) -> Node:
    return log_sum_exp(x, _axes(call, x, axes), bool(call.integer("keepdims", 1)))


@CONVERTERS.add("CumSum", "CumProd")
def cumulative(call: Call, x: Node, axis: Node) -> Node:
    call.scalar("axis", axis)
    (along,) = ops.axes_of(call.ints("axis", axis), x.rank)
    exclusive, reverse = (bool(call.integer(flag, 0)) for flag in ("exclusive", "reverse"))
    combine = ops.Combine.ADD if call.node.op_type == "CumSum" else ops.Combine.MULTIPLY
    return ops.cumulative(x, along, combine, exclusive=exclusive, reverse=reverse)
