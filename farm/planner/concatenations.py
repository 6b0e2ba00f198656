"""Cutting a Concat of many operands into a tree of narrow ones.

A kernel has a loop for each operand, and a GPU takes only so many parameters. With 1,000 operands of one
shape, the tree's first level is 31 launches of one kernel.
"""

from __future__ import annotations

from farm import ops
from farm.ir import Graph, Node

MAX_OPERANDS = 64  # each level copies the data again, so a DenseNet's Concats stay whole
BRANCH_OPERANDS = 32


def narrow_concatenations(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.Concat) or len(node.inputs) <= MAX_OPERANDS:
            return node
        pieces = list(node.inputs)
        while len(pieces) > BRANCH_OPERANDS:
            runs = (pieces[n : n + BRANCH_OPERANDS] for n in range(0, len(pieces), BRANCH_OPERANDS))
            pieces = [node.op(*run, name=node.name) if run[1:] else run[0] for run in runs]
        return node.op(*pieces, name=node.name)

    return graph.rewrite(rule) if any(len(node.inputs) > MAX_OPERANDS for node in graph.nodes) else graph


def is_branch(graph: Graph, node: Node) -> bool:
    """Whether the node is a full branch of such a tree. Each is a scope, so that they share a kernel."""
    return len(node.inputs) == BRANCH_OPERANDS and all(
        isinstance(x.op, ops.Concat) for x in (node, *graph.readers[node])
    )
