"""The planner's rewrites, in their order.

Convolution and attention are first stated as ops, so that the later rewrites see them whole. The rewrites
that make new work on weights come last, and hoisting then takes that work out of each run.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from farm import ops
from farm.ir import Graph, Node
from farm.ops.simplify import simplify
from farm.planner.attention import skip_hidden_keys, state_attention
from farm.planner.branches import defer_index_checks
from farm.planner.concatenations import narrow_concatenations
from farm.planner.convolutions import lower_convolutions
from farm.planner.hoisting import constant_nodes, hoist_constants, wide_constants
from farm.planner.integers import use_integers
from farm.planner.packing import pack_matrices
from farm.planner.patches import state_convolutions
from farm.planner.requantising import fold_requantisation
from farm.planner.scales import fold_scales
from farm.planner.slices import narrow
from farm.planner.subnormals import flush_subnormals
from farm.planner.transposes import sink_transposes


def rewrite(graph: Graph) -> tuple[Graph, list[Node]]:
    """Takes a simplified graph. Gives what is left for each run, and the nodes that are its weights."""
    stated = state_convolutions(state_attention(graph, constant_nodes(graph)))
    graph = sink_transposes(narrow(graph if stated is graph else simplify(stated)))
    if not graph.exact and (ranged := skip_hidden_keys(graph)) is not graph:
        graph = simplify(ranged)
    if any(isinstance(node.op, ops.Dequantize) for node in graph.nodes):
        graph = simplify(use_integers(graph, constant_nodes(graph)))
    for each in () if graph.exact else (fold_requantisation, fold_scales, flush_subnormals):
        graph = each(graph, wide_constants(graph))
    graph = lower_convolutions(graph, constant_nodes(graph))
    for each in (pack_matrices, _rewrite_bodies):
        graph = each(graph, constant_nodes(graph))
    return hoist_constants(narrow_concatenations(graph))


def _rewrite_bodies(graph: Graph, constants: Container[Node]) -> Graph:
    """Rewrite each control op's bodies, and hoist their constant work out as new operands of the op."""

    def rule(old: Node, node: Node) -> Node:
        if not isinstance(op := node.op, ops.Nested):
            return node
        first, carried = (0, op.carried) if isinstance(op, ops.Loop) else (1, 0)
        operands = node.inputs[first:]
        fixed = [n for n in range(carried, len(operands)) if old.inputs[first + n] in constants]
        varying = sorted(set(range(len(operands))).difference(fixed))
        remainders: list[Graph] = []
        hoisted: list[Node] = []
        for body in op.bodies:
            inputs, weights = (tuple(body.inputs[n] for n in chosen) for chosen in (varying, fixed))
            weighted = replace(body, inputs=inputs, weights=weights, exact=graph.exact)
            remainder, stored = rewrite(defer_index_checks(weighted))
            actual = {body.inputs[n]: operands[n] for n in fixed}
            remainders.append(remainder)
            hoisted += Graph(weights, tuple(stored)).replace_tensors(actual).outputs
        taken = tuple(x for body in remainders for x in body.weights)
        bodies = tuple(replace(body, inputs=body.inputs + taken, weights=()) for body in remainders)
        kept = (*node.inputs[:first], *(operands[n] for n in varying))
        return replace(op, bodies=bodies)(*kept, *hoisted, name=node.name)

    return graph.rewrite(rule)
