"""Choosing which nodes are materialised: written to memory by a stage of their own. The others are inlined.

An *anchor* is a reduction or a contraction, and a stage has at most one. In a Softmax:

    m = ReduceMax(x)        materialised: it is an anchor, and a whole row reads each element
    e = Exp(x - m)          materialised: it is expensive, and has two readers. `x - m` is inlined in it.
    s = 1 / ReduceSum(e)    materialised, like `m`. The sum is inlined in it.
    y = e * s               materialised: it is an output
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from farm import ops
from farm.ir import DType, Graph, Node, Pattern
from farm.ir.dims import bounds

EXPENSIVE = 8  # in simple instructions: beyond this, loading a value beats computing it again
MAX_DEPTH = 64
RESHAPE_DEPTH = 16  # each reshape on a path multiplies the length of the index
MAX_COPIES = 4  # of one node, under different indices
PACKING_ROWS = 16  # a MatMul with fewer rows cannot repay a copy of its right operand

_SIMPLE = (ops.Add, ops.Sub, ops.Mul, ops.Neg, ops.Abs, ops.Maximum, ops.Minimum, ops.Select())
_ANCHORS = (Pattern.REDUCE, Pattern.CONTRACTION)


def cost(op: object, dtype: DType) -> int:
    """Roughly how many instructions an elementwise op takes."""
    return 1 if op in _SIMPLE or isinstance(op, ops.Cast) or dtype is DType.BOOL else EXPENSIVE


def prepare_matmuls(graph: Graph, *, in_panels: bool) -> Graph:
    """Give each MatMul operands in the type that it computes in and, if `in_panels`, a packed right one."""

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.MatMul) or any(x.type.size == 0 for x in node.inputs):
            return node
        a, b = node.inputs
        wide = node.dtype.computed
        reused = bounds(node.type.size // (b.type.size // b.shape[-2]))[1] >= PACKING_ROWS
        if in_panels and reused and not isinstance(b.op, ops.Unpack) and not _is_one_panel(b):
            b = ops.Unpack(b.shape[-1])(ops.Pack(ops.PANEL)(b))
        return ops.cast(ops.MatMul()(ops.cast(a, wide), ops.cast(b, wide)), node.dtype)

    return graph.rewrite(rule)


def _is_one_panel(matrix: Node) -> bool:
    """Whether the matrix is already laid out as one panel, so that packing would only copy it."""
    source = matrix.inputs[0] if isinstance(matrix.op, ops.Reshape) else matrix
    is_dense = source.op.pattern is not Pattern.VIEW
    return matrix.shape[-1] == 1 or (is_dense and matrix.shape[-1] in range(ops.PANEL + 1))


@dataclass(frozen=True)
class _Inlined:
    """The reduction, the instructions and the depth that inlining a node adds to its reader."""

    anchor: Node | None = None
    work: int = 0
    depth: int = 0


def materialised_nodes(graph: Graph, required: Collection[Node]) -> set[Node]:
    """The nodes to write to memory, so that no stage has two anchors or repeats expensive work."""
    stored = {*graph.parameters, *graph.outputs, *required}
    inlined: dict[Node, _Inlined] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Concat | ops.Pack) or node.op.pattern is Pattern.OPAQUE:
            stored.add(node)
        anchor = node if node.op.pattern in _ANCHORS else None
        work = depth = 0
        for x in dict.fromkeys(node.inputs):
            if x in stored:
                continue
            operand = inlined[x]
            if operand.depth >= MAX_DEPTH or _must_store(x, operand, node, anchor):
                stored.add(x)
            else:
                anchor, work, depth = anchor or operand.anchor, work + operand.work, max(depth, operand.depth)
        if node.op.pattern in (Pattern.ELEMENTWISE, Pattern.MOVEMENT):
            work += cost(node.op, node.dtype) if node.op.pattern is Pattern.ELEMENTWISE else 1
        inlined[node] = _Inlined(
            anchor, min(work, EXPENSIVE * 2), depth + (RESHAPE_DEPTH if _regroups(node) else 1)
        )

    # A use is the stage that inlines a node, and the path of index changes that leads there.
    uses: dict[Node, set[Hashable]] = {}
    for node in reversed(graph.nodes):
        own, copies = inlined[node], len(uses.get(node, ()))
        heavy = own.anchor is not None or own.work >= EXPENSIVE
        if (copies > 1 and heavy) or (copies > MAX_COPIES and node.inputs and node.type.size != 1):
            stored.add(node)
        paths = {node} if node in stored else uses[node]
        for x in node.inputs:
            same_index = isinstance(node.op, ops.Reshape) or (
                node.op.pattern is Pattern.ELEMENTWISE and x.type.size == node.type.size
            )
            uses.setdefault(x, set()).update(paths if same_index else ((path, node) for path in paths))
    return stored


def _regroups(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape) and [dim for dim in node.shape if dim != 1] != [
        dim for dim in node.inputs[0].shape if dim != 1
    ]


def _must_store(x: Node, operand: _Inlined, reader: Node, anchor: Node | None) -> bool:
    if isinstance(reader.op, ops.Concat):
        return False  # each of its operands gets a stage anyway
    reads_once = reader.op.pattern is Pattern.REDUCE or isinstance(reader.op, ops.Slice | ops.Pad | ops.Pack)
    once = reads_once or x.type.size == reader.type.size
    if operand.anchor:
        return (
            not once
            or reader.op.pattern in (Pattern.MOVEMENT, Pattern.OPAQUE)
            or anchor not in (None, operand.anchor)
        )
    if reader.op.pattern is Pattern.CONTRACTION:
        # Widening the right operand is one instruction for each vector, which a copy would not save.
        widened = x is not reader.inputs[0] and isinstance(x.op, ops.Cast) and operand.work == 1
        return operand.work > 0 and not widened
    # The emitter hoists a lone element out of every loop, and a gather may skip most of its table.
    return (
        not once and operand.work >= EXPENSIVE and x.type.size != 1 and not isinstance(reader.op, ops.Gather)
    )
