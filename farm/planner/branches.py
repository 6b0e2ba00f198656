"""Making a body's work on weights safe to hoist, since that work runs even if the body never does.

Only an index can make it fail. So `Gather(w, i)` becomes a gather that ignores bad indices and a count of
them. Both are hoisted, and the body keeps a check that the count is zero.
"""

from __future__ import annotations

from dataclasses import replace

from farm import ops
from farm.ir import Dim, DType, Graph, Node
from farm.planner.hoisting import constant_nodes


def defer_index_checks(body: Graph) -> Graph:
    constants = constant_nodes(body)
    checks: list[Node] = []

    def check(valid: Node, name: str) -> None:
        flat = ops.reshape(ops.cast(~valid, DType.INT64), (valid.type.size,))
        count = ops.ReduceSum((0,), False)(flat)
        checks.append(ops.Match(0, "an index is out of range")(count, name=name))

    def rule(old: Node, node: Node) -> Node:
        if old not in constants:
            return node
        match op := node.op:
            case ops.Gather() | ops.Scatter() if op.out_of_range is ops.OutOfRange.ERROR:
                x, indices, *updates = node.inputs
                size = x.shape[op.axis if isinstance(op, ops.Gather) else 0]
                places = ops.cast(indices, DType.INT64)
                if indices.dtype.is_signed:
                    places = ops.where(places < 0, places + ops.dim_value(size, DType.INT64), places)
                check(_below(places, size), node.name)
                return replace(op, out_of_range=ops.OutOfRange.IGNORE)(x, places, *updates, name=node.name)
            case ops.UpdateSlice() if node.inputs[1].type.size != 0:
                x, rows, starts = node.inputs
                room = x.shape[op.axis] - rows.shape[op.axis] + 1
                check(valid := _below(starts, room), node.name)
                safe = ops.where(valid, starts, ops.constant(0, starts.dtype))
                return op(x, rows, safe, name=node.name) if ops.static(room)[0] > 0 else x
        return node

    rewritten = body.rewrite(rule)
    return replace(rewritten, effects=(*checks, *rewritten.effects)) if checks else body


def _below(indices: Node, size: Dim) -> Node:
    return (indices >= 0) & (indices < ops.dim_value(size, DType.INT64))
