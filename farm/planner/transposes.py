"""Choosing layouts across a graph, by moving each transpose down to the one that undoes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from farm import ops
from farm.ir import Graph, Node, Op, Pattern

T = TypeVar("T")
Permutation = tuple[int, ...]


def sink_transposes(graph: Graph) -> Graph:
    """A transpose that would meet no inverse stays where it is, and so costs no more than it did."""
    awaited = _awaited(graph)

    def rule(old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.Transpose) and isinstance(node.inputs[0].op, ops.Transpose):
            return _transposed(node.inputs[0], node.op.permutation)
        for x in node.inputs if awaited[old] else ():
            if isinstance(x.op, ops.Transpose) and (order := _inverse(x.op.permutation)) in awaited[old]:
                op = _in_order(node, order)
                assert op is not None
                moved = 1 if isinstance(op, ops.Gather) else len(node.inputs)
                operands = [_transposed(operand, order) for operand in node.inputs[:moved]]
                return x.op(op(*operands, *node.inputs[moved:], name=node.name))
        return node

    return graph.rewrite(rule)


def _awaited(graph: Graph) -> dict[Node, list[Permutation]]:
    """For each node that works in any layout, a few of the transposes that it reaches through such nodes."""
    awaited: dict[Node, list[Permutation]] = {}
    for node in reversed(graph.nodes):
        orders: list[Permutation] = []
        if _in_order(node, tuple(range(node.rank))):
            for reader in graph.readers[node]:
                orders += [reader.op.permutation] if isinstance(reader.op, ops.Transpose) else awaited[reader]
        awaited[node] = [order for order in dict.fromkeys(orders) if len(order) == node.rank][: node.rank]
    return awaited


def _in_order(node: Node, order: Permutation) -> Op | None:
    """The op that does the same to transposed operands, if there is one."""
    match node.op:
        case ops.Concat(axis=axis):
            return ops.Concat(order.index(axis))
        case ops.Pad(before=before, after=after):
            return ops.Pad(_permuted(before, order), _permuted(after, order))
        case ops.Slice(starts=starts, steps=steps, shape=shape):
            return ops.Slice(_permuted(starts, order), _permuted(steps, order), _permuted(shape, order))
        case ops.Gather(axis=axis, out_of_range=out_of_range) if node.inputs[1].rank == 1:
            return ops.Gather(order.index(axis), out_of_range)
        case ops.Reduction(axes=axes, keep_dims=True):
            return type(node.op)(tuple(sorted(map(order.index, axes))), True)
    return node.op if is_pointwise(node) else None


def is_pointwise(node: Node) -> bool:
    """A composite with several operands is not, as it may line them up along an axis."""
    return node.op.pattern is Pattern.ELEMENTWISE and (node.op.is_primitive or len(node.inputs) == 1)


def _transposed(x: Node, order: Permutation) -> Node:
    """An operand with fewer axes is lined up as broadcasting would."""
    if not x.rank:
        return x
    if isinstance(x.op, ops.Transpose) and x.rank == len(order):
        return ops.transpose(x.inputs[0], _permuted(x.op.permutation, order))
    return ops.transpose(ops.reshape(x, (*[1] * (len(order) - x.rank), *x.shape)), order)


def _permuted(values: Sequence[T], order: Permutation) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def _inverse(order: Permutation) -> Permutation:
    return tuple(map(order.index, range(len(order))))
