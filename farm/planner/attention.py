"""Restating attention that a model has written out as one `Attention` op.

    MatMul(Softmax(MatMul(q, kᵀ) / 8 + mask), v)    becomes    Attention<scale=0.125>(q, k, v, mask)

A form that this does not match still fuses, by the general rules of `split`.
"""

from __future__ import annotations

from collections.abc import Container

from farm import ops
from farm.ir import Graph, Node
from farm.planner.names import Merged

SCALES = 1e-6, 1e6  # within these, neither a scale nor its reciprocal overflows or is subnormal


def state_attention(graph: Graph, constants: Container[Node]) -> Graph:
    rewritten = {node: node for node in graph.parameters}

    def is_batched(node: Node) -> bool:
        """A product with a constant or a shared matrix is a dense layer, whose weights are packed once."""
        return isinstance(node.op, ops.MatMul) and node.inputs[1].rank > 2 and node.inputs[1] not in constants

    def matched(mixed: Node) -> Node | None:
        if not is_batched(mixed) or (weights := mixed.inputs[0]).op != ops.Softmax((weights.rank - 1,)):
            return None
        [biased] = weights.inputs
        splits = [(biased, ())] if biased.op != ops.Add else [(a, (b,)) for a, b in _both_ways(biased)]
        for scaled, bias in splits:
            scores, scale = _unscaled(scaled)
            inner = list(dict.fromkeys((scores, scaled, biased, weights)))
            rounds = graph.exact and scaled.op == ops.Div
            if (
                not rounds
                and is_batched(scores)
                and scores.shape == weights.shape
                and all(map(graph.is_read_once, inner))
            ):
                queries, keys, *rest = (rewritten[x] for x in (*scores.inputs, mixed.inputs[1], *bias))
                name = Merged.of([*inner, mixed])
                return ops.Attention(scale)(queries, ops.swap_last_axes(keys), *rest, name=name)
        return None

    def rule(old: Node, node: Node) -> Node:
        rewritten[old] = matched(old) or node
        return rewritten[old]

    return graph.rewrite(rule)


def _both_ways(node: Node) -> list[tuple[Node, Node]]:
    a, b = node.inputs
    return [(a, b), (b, a)]


def _unscaled(node: Node) -> tuple[Node, float]:
    """What the node multiplies by a number, and that number."""
    orders = _both_ways(node)[: 2 if node.op == ops.Mul else 1] if node.op in (ops.Mul, ops.Div) else []
    for x, factor in orders:
        if isinstance(factor.op, ops.Constant) and SCALES[0] < factor.op.value < SCALES[1]:
            return x, factor.op.value if node.op == ops.Mul else 1 / factor.op.value
    return node, 1.0
