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
from farm.compiler.loops.lower import APPROXIMATED
from farm.compiler.loops.matmuls import LongMatMul, WordMatMul
from farm.ir import DType, Graph, Node, Op, Pattern
from farm.ir.dims import typical

EXPENSIVE = 8  # in simple instructions: beyond this, loading a value beats computing it again
MAX_DEPTH = 64
RESHAPE_DEPTH = 16  # each reshape on a path multiplies the length of the index
GATHER_DEPTH = 8  # the terms that check an index, which the emitter recurses through
FUNCTION_DEPTH = 3  # with the casts around it, if it is computed in float64
MAX_COPIES = 4  # of one node, under different indices
MIN_INFLATION = 16  # a simple formula this much larger than what it reads is computed again, not stored

_SIMPLE: tuple[Op, ...] = (
    ops.Add,
    ops.Sub,
    ops.Mul,
    ops.Neg,
    ops.Abs,
    ops.Maximum,
    ops.Minimum,
    ops.Select(),
)
_SIMPLE += (ops.And, ops.Or, ops.Xor, ops.ShiftLeft, ops.ShiftRight)
_ANCHORS = (Pattern.REDUCE, Pattern.CONTRACTION)


def cost(op: object, dtype: DType) -> int:
    """Roughly how many instructions an elementwise op takes."""
    return 1 if op in _SIMPLE or isinstance(op, ops.Cast | ops.BitCast) or dtype is DType.BOOL else EXPENSIVE


@dataclass(frozen=True)
class _Inlined:
    """The reduction, the instructions and the depth that inlining a node adds to its reader."""

    anchor: Node | None = None
    work: int = 0
    depth: int = 0
    unpacks: bool = False  # it decodes a packed matrix, which `matmuls` has chosen not to copy
    read: int = 0  # the typical size of the largest tensor that it loads, or computes by more than simple ops

    def is_heavy(self, node: Node) -> bool:
        """An outer product, such as a causal mask, never is: its memory would be quadratic in the length."""
        return self.work >= EXPENSIVE and typical(node.type.size) < MIN_INFLATION * self.read


def materialised_nodes(graph: Graph, required: Collection[Node]) -> set[Node]:
    """The nodes to write to memory, so that no stage has two anchors or repeats expensive work."""
    stored = {*graph.parameters, *graph.outputs, *required}
    inlined: dict[Node, _Inlined] = {}
    for node in graph.nodes:
        if (
            isinstance(node.op, ops.Concat | ops.Pack | ops.AttentionGrad)
            or node.op.pattern is Pattern.OPAQUE
        ):
            stored.add(node)
        is_unrolled = isinstance(node.op, WordMatMul) and node.op.is_unrolled
        anchor = node if node.op.pattern in _ANCHORS and not is_unrolled else None
        work = depth = 0
        unpacks = isinstance(node.op, ops.Unpack)
        for x in dict.fromkeys(node.inputs):
            if x in stored:
                continue
            operand = inlined[x]
            if operand.depth >= MAX_DEPTH or _must_store(x, operand, node, anchor):
                stored.add(x)
            else:
                anchor, work, depth = anchor or operand.anchor, work + operand.work, max(depth, operand.depth)
                unpacks |= operand.unpacks
        if node.op.pattern in (Pattern.ELEMENTWISE, Pattern.MOVEMENT):
            work += cost(node.op, node.dtype) if node.op.pattern is Pattern.ELEMENTWISE else 1
        depth = 0 if is_unrolled else depth + _depth(node)
        read = typical(node.type.size)
        if _is_simple(node):
            read = max(typical(x.type.size) if x in stored else inlined[x].read for x in node.inputs)
        inlined[node] = _Inlined(anchor, min(work, EXPENSIVE * 2), depth, unpacks and not anchor, read)

    # A use is the stage that inlines a node, and the path of index changes that leads there.
    uses: dict[Node, set[Hashable]] = {}
    for node in reversed(graph.nodes):
        own, copies = inlined[node], len(uses.get(node, ()))
        heavy = own.anchor is not None or own.is_heavy(node)
        if (copies > 1 and heavy) or (copies > MAX_COPIES and node.inputs and node.type.size != 1):
            stored.add(node)
        paths = {node} if node in stored else uses[node]
        for x in node.inputs:
            same_index = isinstance(node.op, ops.Reshape) or (
                node.op.pattern is Pattern.ELEMENTWISE and x.type.size == node.type.size
            )
            uses.setdefault(x, set()).update(paths if same_index else ((path, node) for path in paths))
    return stored


def _is_simple(node: Node) -> bool:
    is_cheap = node.op.pattern is Pattern.ELEMENTWISE and cost(node.op, node.dtype) < EXPENSIVE
    return is_cheap or node.op.pattern is Pattern.VIEW


def _depth(node: Node) -> int:
    if isinstance(node.op, ops.Gather):
        return GATHER_DEPTH
    return FUNCTION_DEPTH if node.op in APPROXIMATED else RESHAPE_DEPTH if _regroups(node) else 1


def _regroups(node: Node) -> bool:
    return isinstance(node.op, ops.Reshape) and [dim for dim in node.shape if dim != 1] != [
        dim for dim in node.inputs[0].shape if dim != 1
    ]


def _shifts_rows(reader: Node, product: _Inlined) -> bool:
    """Whether it trims a reshaped product. Its elements would then not fall into the product's tiles."""
    is_offset = isinstance(reader.op, ops.Slice) and any(reader.op.starts) and product.depth >= RESHAPE_DEPTH
    return is_offset and 2 * typical(reader.type.size) > typical(reader.inputs[0].type.size)


def _must_store(x: Node, operand: _Inlined, reader: Node, anchor: Node | None) -> bool:
    if isinstance(reader.op, ops.Concat):
        return False  # each of its operands gets a stage anyway
    if isinstance(reader.op, ops.PoolBoxes) and x is reader.inputs[0]:
        return True  # each pixel is read many times, as a vector of channels
    reads_once = reader.op.pattern is Pattern.REDUCE or isinstance(
        reader.op, ops.Slice | ops.Pad | ops.Pack | ops.Words
    )
    once = reads_once or x.type.size == reader.type.size
    if operand.anchor:
        return (
            not once
            or reader.op.pattern in (Pattern.MOVEMENT, Pattern.OPAQUE)
            or anchor not in (None, operand.anchor)
            or (operand.anchor.op.pattern is Pattern.CONTRACTION and _shifts_rows(reader, operand))
        )
    # Each tap of a window would repeat the work, but for one instruction of it, which padding may be.
    if isinstance(op := reader.op, ops.Windows) and (operand.work - 1) * op.size >= 2 * EXPENSIVE * op.stride:
        return True
    if isinstance(reader.op, ops.Attention) and x is not reader.inputs[0]:
        # A cache may be widened as it is read. A mask has an element for each score, so it is never stored.
        return x in reader.inputs[1:3] and operand.work > 1
    if isinstance(reader.op, ops.AttentionGrad | LongMatMul):
        return operand.work >= EXPENSIVE  # a task copies its operands anyway
    if reader.op.pattern is Pattern.CONTRACTION:
        # Widening the right operand is one instruction for each vector, which a copy would not save.
        widened = isinstance(x.op, ops.Cast) and operand.work == 1
        return operand.work > 0 and (x is reader.inputs[0] or not (widened or operand.unpacks))
    # The emitter hoists a lone element out of every loop, and a gather may skip most of its table.
    return not once and operand.is_heavy(x) and x.type.size != 1 and not isinstance(reader.op, ops.Gather)
