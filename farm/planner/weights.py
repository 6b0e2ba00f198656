"""Moving the work that depends only on weights out of every run, and into one that happens once."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cache

from farm import ops
from farm.ir import Graph, Node, Pattern, parameter, topological_order
from farm.ir.dims import typical
from farm.planner.convolutions import use_winograd
from farm.planner.transposes import sink_transposes

SMALL_TENSOR = 1 << 20  # elements
MAX_FOLDED_OPS = 8  # between a product and its scale


def prepare_constants(graph: Graph) -> tuple[Graph, set[Node]]:
    """The rewrites that make new work on weights, and so go before hoisting. Also gives what is packed."""
    graph = fold_scales(sink_transposes(graph))
    return pack_matrices(use_winograd(graph, _constants(graph)))


def _constants(graph: Graph, packed: Container[Node] = ()) -> set[Node]:
    """The nodes that can be computed before any run. What reads a `packed` tensor must not be."""
    constants = set(graph.weights)
    for node in graph.nodes:
        is_fixed = node.op.pattern is not Pattern.CONTROL and not any(node.op.dims())
        if is_fixed and all(x in constants and x not in packed for x in node.inputs):
            constants.add(node)
    return constants


def fold_scales(graph: Graph) -> Graph:
    """Move a constant factor for each column of a product into the constant matrix, and into any bias."""
    constants = _constants(graph)
    rewritten = {node: node for node in graph.parameters}

    def is_private(node: Node) -> bool:
        return len(graph.readers[node]) == 1 and node not in graph.output_set

    def scaled(old: Node, factor: Node, depth: int) -> Node | None:
        if not depth or not is_private(old) or old.shape[-1:] != factor.shape:
            return None
        match old.op, rewritten[old].inputs:
            case ops.MatMul(), (left, right) if old.inputs[1] in constants and is_private(old.inputs[1]):
                return old.op(left, right * factor, name=old.name)
            case ops.Reshape(), _:
                inner = scaled(old.inputs[0], factor, depth - 1)
                return inner and old.op(inner, name=old.name)
            case ops.Add, (_, bias) if old.inputs[1] in constants:
                inner = scaled(old.inputs[0], factor, depth - 1)
                return inner and old.op(inner, bias * factor, name=old.name)
        return None

    def rule(old: Node, node: Node) -> Node:
        rewritten[old] = node
        # Scaled weights of 16 bits would be rounded, or overflow.
        if old.op == ops.Mul and old not in constants and old.dtype is old.dtype.computed:
            for x, factor in (old.inputs, old.inputs[::-1]):
                if factor in constants and x.shape == old.shape and factor.shape[-1:] == (factor.type.size,):
                    folded = scaled(x, ops.reshape(rewritten[factor], factor.shape[-1:]), MAX_FOLDED_OPS)
                    return folded or node
        return node

    return graph.rewrite(rule)


def pack_matrices(graph: Graph) -> tuple[Graph, set[Node]]:
    """Have each MatMul read a constant matrix through a view of its panels, which are also returned."""
    constants = _constants(graph)
    packed: set[Node] = set()

    @cache
    def through_panels(matrix: Node) -> Node:
        panels = ops.pack_columns(matrix).named(matrix.name)
        packed.add(panels)
        return ops.unpack_columns(panels, matrix.shape[-1])

    def rule(old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.MatMul) and old not in constants:
            left, right = node.inputs
            # Padding each of many narrow matrices to a panel would multiply their size.
            is_wide = right.rank == 2 or typical(right.shape[-1]) >= ops.PANEL // 2
            if right in constants and is_wide and right.dtype.is_float and right.type.size:
                return node.with_inputs((left, through_panels(right)))
        if isinstance(node.op, ops.Nested):
            return _hoist_from_bodies(node, node.op, [x in constants for x in old.inputs], packed)
        return node

    return graph.rewrite(rule), packed


def _hoist_from_bodies(node: Node, op: ops.Nested, is_constant: Sequence[bool], packed: set[Node]) -> Node:
    """What its bodies would compute from constants alone, they are given as operands instead."""
    first, carried = (0, op.carried) if isinstance(op, ops.Loop) else (1, 0)
    operands = node.inputs[first:]
    fixed = [n for n in range(carried, len(operands)) if is_constant[first + n]]
    varying = sorted(set(range(len(operands))).difference(fixed))
    remainders: list[Graph] = []
    hoisted: list[Node] = []
    for body in op.bodies:
        inputs, weights = (tuple(body.inputs[n] for n in chosen) for chosen in (varying, fixed))
        rewritten, panels = prepare_constants(replace(body, inputs=inputs, weights=weights))
        remainder, stored = hoist_constants(rewritten, panels)
        actual = {body.inputs[n]: operands[n] for n in fixed}
        outside = Graph(weights, tuple(stored)).replace_tensors(actual).outputs
        packed.update(new for old, new in zip(stored, outside, strict=True) if old in panels)
        remainders.append(remainder)
        hoisted += outside
    taken = tuple(x for body in remainders for x in body.weights)
    bodies = tuple(replace(body, inputs=body.inputs + taken, weights=()) for body in remainders)
    kept = (*node.inputs[:first], *(operands[n] for n in varying))
    return replace(op, bodies=bodies)(*kept, *hoisted, name=node.name)


def hoist_constants(graph: Graph, packed: Container[Node]) -> tuple[Graph, list[Node]]:
    """The graph that is left for each run, and for each of its weights the node that gives the value."""

    constants = _constants(graph, packed)
    # The most elements of any weight behind each node: what a broadcast has multiplied is not worth storing.
    largest = {node: typical(node.type.size) for node in graph.weights}
    for node in graph.nodes:
        if node in constants:
            is_costly = node.op.pattern not in (Pattern.LEAF, Pattern.ELEMENTWISE, Pattern.VIEW)
            behind = max((largest[x] for x in node.inputs), default=0)
            largest[node] = typical(node.type.size) if is_costly else behind

    def is_free(node: Node) -> bool:
        """Whether storing it would take memory and save no time."""
        if node in graph.weight_set or node in packed:
            return False
        inflated = typical(node.type.size) > max(largest[node], SMALL_TENSOR)
        return inflated or not node.inputs or isinstance(node.op, ops.Broadcast | ops.Reshape)

    storable = {node for node in constants if not is_free(node)}
    needed = [
        *(x for node in topological_order(graph.roots, storable) for x in node.inputs),
        *graph.outputs,
    ]
    stored = [node for node in dict.fromkeys(needed) if node in storable]
    main = replace(graph, weights=tuple(stored))
    return main.replace_tensors({node: parameter(node.type, node.name) for node in stored}), stored
