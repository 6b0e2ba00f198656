"""Choosing layouts across a graph, by moving each transpose down to the one that undoes it.

Readers write each convolution channels-last, between two transposes. In

    Conv -> Transpose(to channels first) -> Relu -> Transpose(to channels last) -> Conv

the first transpose sinks through the Relu, and the two cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from farm import ops
from farm.ir import Graph, Node
from farm.ir.alignment import trailing

T = TypeVar("T")
Permutation = tuple[int, ...]


def sink_transposes(graph: Graph) -> Graph:
    """Move each transpose down to an inverse that cancels it. One that would meet none stays put."""
    downstream = _downstream_transposes(graph)

    def rule(old: Node, node: Node) -> Node:
        if isinstance(node.op, ops.Transpose) and isinstance(node.inputs[0].op, ops.Transpose):
            return _transposed(node.inputs[0], node.op.permutation)
        for x in node.inputs if downstream[old] else ():
            if isinstance(x.op, ops.Transpose) and (order := _inverse(x.op.permutation)) in downstream[old]:
                return x.op(on_transposed(node, order))
        return node

    return graph.rewrite(rule)


def _downstream_transposes(graph: Graph) -> dict[Node, list[Permutation]]:
    """For each layout-agnostic node, a few of the transposes that its result reaches through such nodes."""
    downstream: dict[Node, list[Permutation]] = {}
    for node in reversed(graph.nodes):
        orders = dict.fromkeys(
            order
            for reader in graph.readers[node]
            for order in (
                [reader.op.permutation] if isinstance(reader.op, ops.Transpose) else downstream[reader]
            )
            if len(order) == node.rank
        )
        downstream[node] = list(orders)[: node.rank] if orders and _takes_any_layout(node) else []
    return downstream


def _takes_any_layout(node: Node) -> bool:
    """Whether the op works in any layout: its operands line up with it as in broadcasting.

    An operand other than the first may instead share no axis with the result.
    """
    if (alignment := node.alignment) is None:
        return False
    return all(
        axes == trailing(x.rank, node.rank) or (n > 0 and set(axes) == {None})
        for n, (x, axes) in enumerate(zip(node.inputs, alignment.operands, strict=True))
    )


def on_transposed(node: Node, order: Permutation) -> Node:
    """The transpose of a node that takes any layout, computed from transposed operands."""
    alignment = node.alignment
    assert alignment
    old = node.op.attributes
    new: dict[str, Any] = {name: _permuted(old[name], order) for name in alignment.per_axis}
    for name in alignment.numbering:
        axes = old[name]
        new[name] = order.index(axes) if isinstance(axes, int) else tuple(sorted(map(order.index, axes)))
    pairs = zip(node.inputs, alignment.operands, strict=True)
    operands = (x if set(axes) == {None} else _transposed(x, order) for x, axes in pairs)
    return type(node.op)(**old | new)(*operands, name=node.name)


def _transposed(x: Node, order: Permutation) -> Node:
    """An operand with fewer axes is lined up as broadcasting would."""
    if isinstance(x.op, ops.Transpose) and x.rank == len(order):
        return ops.transpose(x.inputs[0], _permuted(x.op.permutation, order))
    return ops.transpose(ops.reshape(x, (*[1] * (len(order) - x.rank), *x.shape)), order)


def _permuted(values: Sequence[T], order: Permutation) -> tuple[T, ...]:
    return tuple(values[axis] for axis in order)


def _inverse(order: Permutation) -> Permutation:
    return tuple(map(order.index, range(len(order))))
