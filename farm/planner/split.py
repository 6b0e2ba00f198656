"""Splitting a graph into fusion scopes.

One pass from the outputs back puts each node in the scope of its readers, or starts a scope with it. In

    h = LayerNorm(x);  y = Relu(MatMul(h, w) + b) + h

the MatMul takes its epilogue up to `y`, and `h` ends a scope because a dense MatMul reads it many times.
Such scopes have one output each, so they cannot form a cycle. `merging` then joins those that go through the
same data. The compiler takes any scope: these rules only keep kernels small, and alike from layer to layer
so that few are built.
"""

from __future__ import annotations

from dataclasses import dataclass

from farm import ops
from farm.ir import Graph, Node, Op, Pattern, topological_order
from farm.ir.dims import typical
from farm.ir.subgraph import Subgraph
from farm.planner.concatenations import is_branch
from farm.planner.encodings import is_decoding
from farm.planner.merging import merge_scopes
from farm.planner.scopes import MAX_NODES, Boundary, Scope, room_for

MAX_REPEATED_VIEWS = 16  # in a row
MAX_REPEATED_STEPS, MIN_INFLATION = 24, 16  # of a formula that is repeated in place of being stored

_SIMPLE: tuple[Op, ...] = (ops.Add, ops.Sub, ops.Mul, ops.Minimum, ops.Maximum, ops.Select())
_SIMPLE += (ops.Equal, ops.Less, ops.LessEqual, ops.And, ops.Or, ops.Not)


@dataclass
class _Growing:
    """A scope while nodes are still joining it."""

    size: int = 0
    has_epilogue: bool = False
    has_dense: bool = False


@dataclass(frozen=True)
class _Use:
    """Who reads a node, and what lies between it and the output of their scope."""

    scope: _Growing | None  # None if there are several
    through_dense: bool = False
    through_reduction: bool = False

    def merged(self, other: _Use) -> _Use:
        return _Use(
            self.scope if self.scope is other.scope else None,
            self.through_dense or other.through_dense,
            self.through_reduction or other.through_reduction,
        )


def is_dense(node: Node) -> bool:
    return isinstance(node.op, ops.Contraction) and node.op.is_dense([x.type for x in node.inputs])


def _epilogue_ends(graph: Graph) -> set[Node]:
    """For each dense MatMul, the last node that all its uses reach through elementwise ops and reshapes."""

    def continues(node: Node, reader: Node) -> bool:
        in_step = reader.op.pattern is Pattern.ELEMENTWISE or isinstance(reader.op, ops.Reshape)
        return in_step and reader.type.size == node.type.size

    last: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        ends = {last[reader] if continues(node, reader) else node for reader in graph.readers[node]}
        end = ends.pop() if len(ends) == 1 and node not in graph.output_set else node
        # A reshape or a decoding at the very end belongs to whoever reads it.
        last[node] = node if isinstance(end.op, ops.Reshape | ops.Dequantize) else end
    return {last[node] for node in graph.nodes if is_dense(node)}


def _long_views(graph: Graph) -> set[Node]:
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        if node.op.pattern is Pattern.VIEW:
            depth[node] = depth.get(node.inputs[0], 0) + 1
    return {node for node, count in depth.items() if count % MAX_REPEATED_VIEWS == 0}


def _decoded_weights(graph: Graph) -> set[Node]:
    """Weights, and what views or decodes them. Each scope does that for itself, so that they stay narrow."""
    found = set(graph.weights)
    for node in graph.nodes:
        is_light = node.op.pattern is Pattern.VIEW or is_decoding(node)
        if isinstance(node.op, ops.Unpack | ops.Fields) or (is_light and node.inputs[0] in found):
            found.add(node)
    return found


def _outer_products(graph: Graph) -> set[Node]:
    """Simple formulas that are far larger than what they read, such as a causal mask of two ranges."""
    found: dict[Node, tuple[int, int]] = {}  # the size of the largest tensor behind each, and its steps
    for node in graph.nodes:
        if node.op in _SIMPLE or isinstance(node.op, ops.Cast) or node.op.pattern is Pattern.VIEW:
            behind = [found.get(x, (typical(x.type.size), 0)) for x in node.inputs]
            size, steps = max(size for size, _ in behind), 1 + sum(steps for _, steps in behind)
            if steps <= MAX_REPEATED_STEPS and typical(node.type.size) >= MIN_INFLATION * size:
                found[node] = size, steps
    return set(found)


def _boundaries(graph: Graph, fuse: bool) -> dict[Node, Boundary]:
    epilogue_ends, long_views = _epilogue_ends(graph), _long_views(graph)
    controls = [node for node in graph.nodes if node.op.pattern is Pattern.CONTROL]
    controlled = {x for node in controls for x in (node, *node.inputs)}
    weights, outer_products = _decoded_weights(graph), _outer_products(graph)
    uses: dict[Node, _Use] = {}

    def boundary(node: Node) -> Boundary | None:
        if node in graph.output_set:
            return Boundary.OUTPUT
        if node in controlled:
            return Boundary.CONTROL
        if node.op.pattern is Pattern.LEAF:
            return None
        if not fuse:
            return Boundary.UNFUSED
        if node.op.pattern is Pattern.VIEW:
            return Boundary.LONG_VIEW if node in long_views else None
        if is_branch(graph, node):
            return Boundary.WIDE
        use = uses[node]
        if node in weights or (
            isinstance(node.op, ops.Dequantize) and is_decoding(node) and not use.through_dense
        ):
            return None  # reading the narrow tensor again is quicker than storing the wide one
        if use.scope is None:
            is_light = node in outer_products or isinstance(node.op, ops.Pad)
            return None if is_light and not use.through_dense else Boundary.SHARED
        if use.through_dense:
            return Boundary.DENSE_OPERAND
        if node in epilogue_ends and use.through_reduction:
            return Boundary.EPILOGUE_REDUCED
        if (node in epilogue_ends and use.scope.has_epilogue) or (is_dense(node) and use.scope.has_dense):
            return Boundary.SECOND_DENSE
        # Where two quantised layers meet, one stores its bytes, and not its sums.
        if use.scope.has_dense and all(is_decoding(x) and x.inputs[0] is node for x in graph.readers[node]):
            return Boundary.SECOND_DENSE
        return Boundary.FULL if use.scope.size >= MAX_NODES else None

    boundaries = {}
    for node in reversed(graph.nodes):
        if reason := boundary(node):
            boundaries[node] = reason
            uses[node] = _Use(_Growing())
        use, dense = uses.pop(node), is_dense(node)
        if use.scope is not None:
            use.scope.size += room_for(node)
            use.scope.has_epilogue |= node in epilogue_ends
            use.scope.has_dense |= dense
        reduces = node.op.pattern in (Pattern.REDUCE, Pattern.CONTRACTION)
        onward = _Use(use.scope, use.through_dense or dense, use.through_reduction or reduces)
        for x in node.inputs:
            uses[x] = uses[x].merged(onward) if x in uses else onward
    return boundaries


def split(graph: Graph, *, fuse: bool = True) -> list[Scope]:
    """The scopes, in an order to run them in. Views and leaves are repeated in each that reads them."""
    boundaries = _boundaries(graph, fuse)
    in_memory = {*graph.parameters, *(node for node in boundaries if node.inputs)}
    scopes = [
        Scope((node,), Subgraph(graph, [*topological_order(node.inputs, in_memory), node]), reason)
        for node, reason in reversed(boundaries.items())
    ]
    return merge_scopes(graph, scopes) if fuse else scopes
