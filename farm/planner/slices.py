"""If only a slice of a result is used, only that slice is computed: slices move up towards the inputs.

    Slice(Relu(MatMul(x, w)), row 0)    becomes    Relu(MatMul(Slice(x, row 0), w))

A classifier reads one token of its last layer, so most of that layer need not run.
"""

from __future__ import annotations

from typing import NamedTuple

from farm import ops
from farm.ir import Dim, Graph, Node, Shape
from farm.ir.dims import at_most, symbols_of, typical
from farm.ops.simplify import simplify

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
    """Move slices towards the inputs. Both the argument and the result are simplified graphs."""
    parts = _parts(graph)

    def rule(old: Node, operands: list[Node]) -> Node:
        op = old.op
        if part := parts.get(old):
            for n, (x, read) in enumerate(zip(old.inputs, _reads(old, part), strict=True)):
                if read and x not in parts:
                    operands[n] = read.of(operands[n])
            if old.alignment and "shape" in old.alignment.per_axis:
                op = type(op)(**op.attributes | {"shape": part.shape(old.shape)})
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
        part, own = wanted.get(node), _sliced(node)
        if part and not own and any(reads := _reads(node, part)):
            parts[node] = part
        else:
            reads = [own] * len(node.inputs)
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
    alignment = node.alignment
    if alignment is None or part.axis in alignment.mixes:
        return [None] * len(node.inputs)
    sources = (axes[part.axis] for axes in alignment.operands)
    return [
        None if axis is None or x.shape[axis] == 1 else part._replace(axis=axis)
        for x, axis in zip(node.inputs, sources, strict=True)
    ]


def _with(values: Shape, axis: int, value: Dim) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
