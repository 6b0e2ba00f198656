"""Packing constant matrices: `MatMul(x, w)` becomes `MatMul(x, Unpack(Pack(w)))`, and the Pack is hoisted."""

from __future__ import annotations

from collections.abc import Container
from functools import cache

from farm import ops
from farm.ir import Graph, Node
from farm.ir.dims import typical


def pack_matrices(graph: Graph, constants: Container[Node]) -> Graph:
    @cache
    def packed(matrix: Node) -> Node:
        return ops.Unpack(matrix.shape[-1])(ops.Pack(ops.PANEL)(matrix, name=matrix.name))

    def rule(old: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.MatMul | ops.Winograd) or old in constants:
            return node
        left, right = node.inputs
        # Padding each of many narrow matrices to a panel would multiply their size.
        is_wide = right.rank == 2 or typical(right.shape[-1]) >= ops.PANEL // 2
        if old.inputs[1] in constants and is_wide and right.dtype.is_float and right.type.size:
            return node.with_inputs((left, packed(right)))
        return node

    return graph.rewrite(rule)
