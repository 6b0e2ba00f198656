"""Packing constant matrices: `MatMul(x, w)` becomes `MatMul(x, Unpack(Pack(w)))`, and the Pack is hoisted.

A quantised or 16-bit matrix is packed as it is, and decoded by the kernel. Integers are first gathered into
32-bit words down each column, so that a lane is a column at any width:

    Dequantize(q, zero, scale)    becomes    Dequantize(Fields(Unpack(Pack(Words(q)))), zero, scale)
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import cache

from farm import ops
from farm.ir import Graph, Node
from farm.ir.dims import typical
from farm.planner.encodings import find_encoding


def pack_matrices(graph: Graph, constants: Container[Node]) -> Graph:
    packed = cache(_packed)

    def rule(old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.Transpose) and old in constants and (found := find_encoding(node)):
            return found.decoded(node.dtype)  # so that the narrow tensor's transpose is hoisted
        if not isinstance(node.op, ops.MatMul | ops.Winograd) or old in constants:
            return node
        left, right = node.inputs
        # Padding each of many narrow matrices to a panel would multiply their size.
        is_wide = right.rank == 2 or typical(right.shape[-1]) >= ops.PANEL // 2
        if old.inputs[1] in constants and is_wide and right.dtype.is_float and right.type.size:
            return node.with_inputs((left, packed(right)))
        return node

    return _gather_from_panels(graph.rewrite(rule))


def _gather_from_panels(graph: Graph) -> Graph:
    """A table of embeddings that is also the last layer's matrix is stored once, in that matrix's panels."""
    packed: dict[Node, Node] = {}  # each matrix, as it is read from its panels
    for node in graph.nodes:
        unpacked = node.inputs[0] if isinstance(node.op, ops.Fields) else node
        if isinstance(unpacked.op, ops.Unpack) and isinstance(unpacked.inputs[0].op, ops.Pack):
            [matrix] = unpacked.inputs[0].inputs
            matrix = matrix.inputs[0] if node is not unpacked and isinstance(matrix.op, ops.Words) else matrix
            if matrix.rank == 2 and matrix.type == node.type:
                packed[matrix] = node
    # An exporter stores either the table or the matrix, and transposes it to get the other.
    tables: dict[Node, Node] = {}
    for node in (x for x in graph.nodes if x.op == ops.Transpose((1, 0))):
        for table, matrix in ((node, node.inputs[0]), (node.inputs[0], node)):
            if matrix in packed:
                tables[table] = ops.swap_last_axes(packed[matrix])

    def rule(old: Node, node: Node) -> Node:
        is_tied = isinstance(node.op, ops.Gather) and old.inputs[0] in tables
        return node.with_inputs((tables[old.inputs[0]], node.inputs[1])) if is_tied else node

    return graph.rewrite(rule) if tables else graph


def _packed(matrix: Node) -> Node:
    found = find_encoding(matrix)
    if found is None:
        return through_panels(matrix)
    if not found.factors:
        return replace(found, values=through_panels(found.values)).decoded(matrix.dtype)
    values = ops.crop(in_words(found.values, found.bits), matrix.shape)
    return replace(found, values=values, factors=tuple(map(in_panels, found.factors))).decoded(matrix.dtype)


def through_panels(matrix: Node) -> Node:
    return ops.Unpack(matrix.shape[-1])(ops.Pack(ops.PANEL)(matrix, name=matrix.name))


def in_panels(factor: Node) -> Node:
    """A scale or a zero point for each block is read along with the weights, so it is packed as they are."""
    return factor if 1 in factor.shape[-2:] else through_panels(factor)


def in_words(matrix: Node, bits: int) -> Node:
    """A view of the integer matrix once it is packed, with rows of zeros after it to fill the last words."""
    rows = matrix.rank - 2
    words = ops.Words(rows, bits)(ops.pad_axis_to(matrix, rows, 32 // bits), name=matrix.name)
    return ops.Fields(rows, bits, matrix.dtype)(through_panels(words))
