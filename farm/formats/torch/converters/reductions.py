"""Reductions, scans, sorting and products of matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from farm import ops
from farm.formats.converters import Converters, axes_or_all
from farm.formats.torch.call import Call, Table, Value, along, typed
from farm.ir import Dim, DType, Node
from farm.ir.dims import product

CONVERTERS: Table = Converters()

Axes: TypeAlias = Sequence[int] | int | None

_REDUCTIONS = {
    "sum": ops.ReduceSum,
    "mean": ops.ReduceMean,
    "prod": ops.ReduceProd,
    **dict.fromkeys(("amax", "max", "any"), ops.ReduceMax),
    **dict.fromkeys(("amin", "min", "all"), ops.ReduceMin),
}


def _axes(x: Node, axes: Axes) -> tuple[int, ...]:
    return axes_or_all([axes] if isinstance(axes, int) else axes or (), x.rank) if x.rank else ()


@CONVERTERS.add("sum", "mean", "prod", "max", "min", "any", "all")
def reduce_all(call: Call, x: Node, *_: object) -> Node:
    return reduce(call, x, None)


@CONVERTERS.add("sum.dim_IntList", "mean.dim", "prod.dim_int", "amax", "amin", "any.dim", "all.dim")
def reduce(call: Call, x: Node, axes: Axes, *_: object) -> Node:
    x = ops.cast(x, DType.BOOL) if call.op in ("any", "all") else call.wide(x)
    return _REDUCTIONS[call.op](_axes(x, axes), True)(x)


@CONVERTERS.add("any.dims", "all.dims", "prims.sum", "prims.prod", "prims.amax", "prims.amin")
def reduce_listed(call: Call, x: Node, axes: Axes, *_: object) -> Node:
    """For these, an empty list means no axis."""
    return reduce(call, ops.reshape(x, (*x.shape, 1)), -1) if axes == [] else reduce(call, x, axes)


@CONVERTERS.add("var.correction", "var_mean.correction", "prims.var")
def variance(call: Call, x: Node, axes: Axes, correction: Value | None, *_: object) -> Node | list[Node]:
    chosen, x = _axes(x, axes), call.wide(x)
    mean, result = (ops.Moments(n, chosen)(x) for n in range(2))
    if correction != 0:
        count = call.wide(product(x.shape[n] for n in chosen))
        result *= count / ops.Relu()(count - call.wide(1 if correction is None else correction))
    return [result, mean] if call.op == "var_mean" else result


@CONVERTERS.add("argmax", "argmin")
def arg_extreme(call: Call, x: Node, axis: int | None, _: bool) -> Node:
    x, axis = along(ops.reshape(x, (x.type.size,)), 0) if axis is None else along(x, axis)
    return ops.arg_extreme(x, axis, largest=call.op.endswith("max"))


@CONVERTERS.add("max.dim", "min.dim")
def extreme(call: Call, x: Node, axis: int, keeps: bool) -> list[Node]:
    return [reduce(call, x, axis), arg_extreme(call, x, axis, keeps)]


@CONVERTERS.add("cumsum", "cumprod")
def cumulative(call: Call, x: Node, axis: int, _: object) -> Node:
    return ops.scan(
        *along(call.wide(x), axis), ops.Combine.ADD if call.op == "cumsum" else ops.Combine.MULTIPLY
    )


@CONVERTERS.add("topk")
def top_k(call: Call, x: Node, count: Dim | None, axis: int, largest: bool, *_: object) -> list[Node]:
    x, axis = along(x, axis)
    *outer, size = (last := ops.move_axis(x, axis, x.rank - 1)).shape
    count = size if count is None else count
    found = ops.top_k(ops.reshape(last, (product(outer), size)), count, largest=largest)
    return [ops.move_axis(ops.reshape(y, (*outer, count)), x.rank - 1, axis) for y in found]


@CONVERTERS.add("sort", "sort.stable")
def sort(call: Call, x: Node, *settings: int) -> list[Node]:
    return top_k(call, x, None, settings[-2], bool(settings[-1]))


def _unflattened(rows: Node) -> Node:
    """A Linear flattens its operand. With its own axes it is ONNX's kernel, and slices pass through."""
    x = rows
    while isinstance(x.op, ops.Reshape):
        [x] = x.inputs
        if x.rank > 2 and x.shape[-1] == rows.shape[-1]:
            return x
    return rows


@CONVERTERS.add("mm", "bmm")
def matmul(call: Call, a: Node, b: Node) -> Node:
    b = ops.fit(b, (*a.shape[:-2], a.shape[-1], b.shape[-1]))
    return ops.MatMul()(_unflattened(a) if a.rank == 2 else a, b)


@CONVERTERS.add("addmm", "baddbmm")
def add_matmul(call: Call, x: Node, a: Node, b: Node, beta: Value, alpha: Value) -> Node:
    [x], result = call.operands(x), call.wide(matmul(call, a, b))
    result = result if x.rank < 2 else ops.reshape(result, call.shape)
    result = result if alpha == 1 else result * typed(alpha, result.dtype)
    return result if beta == 0 else result + (x if beta == 1 else x * typed(beta, x.dtype))
