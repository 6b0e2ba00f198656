"""Folding a constant scale, such as a BatchNorm's, into the weights of the product before it.

(MatMul(x, w) + bias) * scale    becomes    MatMul(x, w * scale) + bias * scale
"""

from __future__ import annotations

from collections.abc import Container

from farm import ops
from farm.ir import Graph, Node

MAX_FOLDED_OPS = 8  # between a product and its scale


def fold_scales(graph: Graph, constants: Container[Node]) -> Graph:
    rewritten = {node: node for node in graph.parameters}

    def scaled(old: Node, factor: Node, depth: int) -> Node | None:
        if not depth or not graph.is_read_once(old) or old.shape[-1:] != factor.shape:
            return None
        match old.op, rewritten[old].inputs:
            case ops.MatMul() | ops.Conv(), (x, weights) if old.inputs[1] in constants and graph.is_read_once(
                old.inputs[1]
            ):
                if isinstance(old.op, ops.Conv):  # its filters have the columns first
                    factor = ops.reshape(factor, (*factor.shape, *[1] * (weights.rank - 1)))
                return old.op(x, weights * factor, name=old.name)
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
