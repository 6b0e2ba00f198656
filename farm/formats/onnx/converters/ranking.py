"""Ops that find the largest or the smallest elements."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import DType, Node
from farm.ir.dims import product

CONVERTERS: Table = Converters()


@CONVERTERS.add("ArgMax", "ArgMin")
def arg_extreme(call: Call, x: Node) -> Node:
    axis, largest = ops.axis_of(call.integer("axis", 0), x.rank), call.node.op_type == "ArgMax"
    size = x.shape[axis]
    call.require_at_most(1, size, f"axis {axis} must not be empty")
    if call.integer("select_last_index", 0):
        flipped = ops.cut(x, {axis: (size - 1, -1, size)})
        found = ops.dim_value(size - 1, DType.INT64) - ops.arg_extreme(flipped, axis, largest=largest)
    else:
        found = ops.arg_extreme(x, axis, largest=largest)
    kept = [1] if call.integer("keepdims", 1) else []
    return ops.reshape(found, (*x.shape[:axis], *kept, *x.shape[axis + 1 :]))


@CONVERTERS.add("Hardmax")
def hardmax(call: Call, x: Node) -> Node:
    flattens = call.opset < 13
    axis = ops.axis_of(call.integer("axis", 1 if flattens else -1), x.rank)
    rows = ops.reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if flattens else x
    first = ops.arg_extreme(rows, axis, largest=True)
    return ops.reshape(ops.one_hot(first, rows.shape[axis], axis, ops.like(1, x), ops.like(0, x)), x.shape)


@CONVERTERS.add("TopK")
def top(call: Call, x: Node, count: Node | None = None) -> list[Node]:
    axis = ops.axis_of(call.integer("axis", -1), x.rank)
    counts = [call.integer("k")] if count is None else call.dims("K", count, length=1)
    if len(counts) != 1:
        raise FarmError(f'"K" must be one number, not {counts}')
    k, size = counts[0], x.shape[axis]
    call.require_at_most(k, size, f"it asks for more elements than axis {axis} has")
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    outer = [x.shape[n] for n in order[:-1]]
    rows = ops.reshape(ops.transpose(x, order), (product(outer), size))
    return [
        ops.transpose(ops.reshape(y, (*outer, k)), [order.index(n) for n in range(x.rank)])
        for y in ops.top_k(rows, k, largest=bool(call.integer("largest", 1)))
    ]
