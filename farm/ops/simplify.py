"""Rewrites that change no value: merging equal nodes, folding scalars, and dropping needless movement."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from farm import ops
from farm.ir import Dim, Graph, Node, Op, Pattern
from farm.ir.dims import at_most

# A rule gives a simpler equal of a node whose operands are already simple, or None if it does not apply.
Rule = Callable[[Node], Node | None]


def _drop_identity(node: Node) -> Node | None:
    match node.op:
        case ops.Reshape() | ops.Broadcast() | ops.Fit() | ops.Cast() | ops.Pad() | ops.Concat():
            keeps_order = True
        case ops.Slice(starts=starts, steps=steps):
            keeps_order = not any(starts) and all(step == 1 for step in steps)
        case _:
            keeps_order = False
    return node.inputs[0] if keeps_order and node.type == node.inputs[0].type else None


def _merge_pair(node: Node) -> Node | None:
    """Merge two consecutive reshapes, broadcasts, transposes or casts into one."""
    inner = node.inputs[0]
    match node.op, inner.op:
        case (ops.Reshape(), ops.Reshape()) | (ops.Broadcast(), ops.Broadcast()):
            return node.op(*inner.inputs, name=node.name)
        case ops.Transpose(permutation=second), ops.Transpose(permutation=first):
            return ops.transpose(inner.inputs[0], [first[axis] for axis in second])
        case ops.Cast(), ops.Cast() if inner.dtype == inner.inputs[0].dtype.computed:
            return node.op(*inner.inputs, name=node.name)  # the first only widened, which is exact
    return None


def _prefer_plain_view(node: Node) -> Node | None:
    """A view of a broadcast constant is a broadcast, and a view that moves no element is a reshape."""
    if not isinstance(node.op, ops.Reshape | ops.Transpose | ops.Broadcast):
        return None
    x = node.inputs[0]
    if isinstance((scalar := _unbroadcast(x)).op, ops.Constant):
        is_fill = isinstance(node.op, ops.Broadcast) and scalar is x
        return None if is_fill else ops.broadcast(scalar, node.shape)
    if isinstance(node.op, ops.Transpose):
        moved = [axis for axis in node.op.permutation if x.shape[axis] != 1]
        return ops.reshape(x, node.shape) if moved == sorted(moved) else None
    if isinstance(node.op, ops.Broadcast) and node.type.size == x.type.size:
        return ops.reshape(x, node.shape)
    return None


def _slice_at_constant(node: Node) -> Node | None:
    """A gather at one index that is surely in range is a view."""
    match node.op, node.inputs:
        case ops.Gather(axis=axis, out_of_range=rule), (x, Node(op=ops.Constant() as index)):
            size, start = x.shape[axis], int(index.value)
            position = start + size if start < 0 and rule is ops.OutOfRange.ERROR else start
            if at_most(0, position) and at_most(position + 1, size):
                starts = tuple(position if n == axis else 0 for n in range(x.rank))
                shape = tuple(1 if n == axis else dim for n, dim in enumerate(x.shape))
                return ops.reshape(ops.Slice(starts, (1,) * x.rank, shape)(x, name=node.name), node.shape)
    return None


def _take_piece(node: Node) -> Node | None:
    """A slice that is exactly one operand of a concatenation is that operand."""
    if not isinstance(node.op, ops.Slice) or not isinstance(joined := node.inputs[0].op, ops.Concat):
        return None
    return _pieces(node.inputs[0], joined.axis).get(node.op)


@lru_cache(maxsize=4)  # or a Split of a Concat would take quadratic time
def _pieces(joined: Node, axis: int) -> dict[Op, Node]:
    """A concatenation's operands, by the slice that takes each."""
    pieces: dict[Op, Node] = {}
    start: Dim = 0
    for piece in joined.inputs:
        starts = tuple(start if n == axis else 0 for n in range(piece.rank))
        pieces.setdefault(ops.Slice(starts, (1,) * piece.rank, piece.shape), piece)
        start += piece.shape[axis]
    return pieces


def _broadcast_last(node: Node) -> Node | None:
    """Elementwise ops broadcast by themselves, and do less work before a broadcast than after it."""
    operands = tuple(map(_unbroadcast, node.inputs))
    if operands == node.inputs or not node.op.is_primitive:
        return None
    return ops.broadcast(node.op(*operands, name=node.name), node.shape)


def _fold_scalars(node: Node) -> Node | None:
    if not node.op.is_primitive or not all(isinstance(x.op, ops.Constant) for x in node.inputs):
        return None
    # NumPy's float32 functions differ from CPU to CPU in the last place, and a key must not.
    operands = [
        x.op.reference().astype(np.float64 if x.dtype.is_float else x.dtype.numpy) for x in node.inputs
    ]
    with np.errstate(all="ignore"):
        return ops.constant(node.op.reference(*operands).item(), node.dtype)


def _fold_dim_value(node: Node) -> Node | None:
    match node.op:
        case ops.DimValue(dim=int(value)):
            return ops.constant(value, node.dtype)
    return None


def _unbroadcast(node: Node) -> Node:
    return node.inputs[0] if isinstance(node.op, ops.Broadcast) else node


RULES: dict[Pattern, tuple[Rule, ...]] = {
    Pattern.LEAF: (_fold_dim_value,),
    Pattern.ELEMENTWISE: (_drop_identity, _merge_pair, _broadcast_last, _fold_scalars),
    Pattern.VIEW: (_drop_identity, _merge_pair, _prefer_plain_view, _take_piece),
    Pattern.MOVEMENT: (_drop_identity, _slice_at_constant),
}


def simplify(graph: Graph) -> Graph:
    """Apply `RULES` and merge equal nodes. Parameters, aliases and the number of outputs do not change."""
    simple = set(graph.parameters)
    known: dict[tuple[Op, tuple[Node, ...]], Node] = {}

    def settle(node: Node) -> Node:
        # This recurses only through the node or two that a rule has just made.
        if node in simple:
            return node
        node = node.with_inputs(tuple(map(settle, node.inputs)))
        key = node.op, node.inputs
        if key not in known:
            simpler = next(filter(None, (rule(node) for rule in RULES.get(node.op.pattern, ()))), None)
            if simpler is None:
                simple.add(node)
            known[key] = settle(simpler or node)
        return known[key]

    return graph.rewrite(lambda _, node: settle(ops.map_bodies(node, simplify)))
