"""Computing only the part of a tensor that is read, by moving each slice up towards the inputs.

A classifier reads one token of its last layer, so most of that layer need not run.
"""

from __future__ import annotations

from typing import NamedTuple

from farm import ops
from farm.ir import Dim, Graph, Node, Shape
from farm.ir.dims import at_most, product, symbols_of, typical
from farm.ops.simplify import simplify
from farm.planner.transposes import is_pointwise

MIN_SAVING = 2  # narrowed nodes need kernels of their own, which a thin border would not repay


class _Part(NamedTuple):
    """A range of one axis, with all of the others."""

    axis: int
    start: Dim
    length: Dim

    def shape(self, whole: Shape) -> Shape:
        return _with(whole, self.axis, self.length)

    def of(self, x: Node) -> Node:
        return ops.Slice(_with((0,) * x.rank, self.axis, self.start), (1,) * x.rank, self.shape(x.shape))(x)


def narrow(graph: Graph) -> Graph:
    """Takes and gives a simplified graph."""
    parts = _parts(graph)

    def rule(old: Node, operands: list[Node]) -> Node:
        op = old.op
        if part := parts.get(old):
            for n, (x, read) in enumerate(zip(old.inputs, _reads(old, part), strict=True)):
                if read and x not in parts:
                    operands[n] = read.of(operands[n])
            op = ops.Reshape(part.shape(old.shape)) if isinstance(op, ops.Reshape) else op
        elif isinstance(op, ops.Slice) and (part := parts.get(old.inputs[0])):
            op = ops.Slice(_with(op.starts, part.axis, 0), op.steps, op.shape)
        else:
            return old.with_inputs(tuple(operands))
        return op(*operands, name=old.name)

    if not parts:
        return graph
    new = {node: node for node in graph.parameters}
    for node in graph.nodes:
        new[node] = rule(node, [new[x] for x in node.inputs])
    return simplify(graph.through(new))


def _parts(graph: Graph) -> dict[Node, _Part]:
    """The nodes whose readers all want the same part, and which can compute it alone."""
    wanted: dict[Node, _Part | None] = dict.fromkeys(graph.roots)
    parts = {}
    for node in reversed(graph.nodes):
        part = wanted.get(node)
        if part and any(reads := _reads(node, part)):
            parts[node] = part
        else:
            reads = [_sliced(node)] * len(node.inputs)
        for x, read in zip(node.inputs, reads, strict=True):
            wanted[x] = read if wanted.get(x, read) == read else None
    return parts


def _sliced(node: Node) -> _Part | None:
    if not isinstance(op := node.op, ops.Slice):
        return None
    for axis, (start, step, length, dim) in enumerate(
        zip(op.starts, op.steps, op.shape, node.inputs[0].shape, strict=True)
    ):
        inside = at_most(0, start) and at_most(1, length) and at_most(start + length, dim)
        # Any other symbol may get its value only after the operand has been computed.
        known = set(symbols_of([start, length])) <= set(symbols_of([dim]))
        if step == 1 and inside and known and typical(length) * MIN_SAVING <= typical(dim):
            return _Part(axis, start, length)
    return None


def _reads(node: Node, part: _Part) -> list[_Part | None]:
    """What this part of a node needs of each operand. None is all of it."""
    axis, back = part.axis, part.axis - node.rank
    lined_up = [
        part._replace(axis=x.rank + back) if x.rank + back >= 0 and x.shape[back] != 1 else None
        for x in node.inputs
    ]
    match node.op:
        case ops.MatMul():
            return [None if back == -1 else lined_up[0], None if back == -2 else lined_up[1]]
        case ops.Transpose(permutation=permutation):
            return [part._replace(axis=permutation[axis])]
        case ops.Reshape():
            shape, before = node.inputs[0].shape, product(node.shape[:axis])
            kept = (
                n for n, dim in enumerate(shape) if (dim, product(shape[:n])) == (node.shape[axis], before)
            )
            return [next((part._replace(axis=n) for n in kept), None)]
        case ops.Softmax() | ops.LogSoftmax() | ops.LayerNorm() | ops.Reduction(keep_dims=True):
            if axis not in node.op.axes:
                return lined_up
    return lined_up if is_pointwise(node) else [None] * len(node.inputs)


def _with(values: Shape, axis: int, value: Dim) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
