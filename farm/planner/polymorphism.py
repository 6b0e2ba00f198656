"""Turning a scope's numbers into symbols, so that many scopes share one kernel.

A kernel of the `init` routine takes longer to build than to run. So its large sizes become symbols:

    Pack(w[384, 1536])    becomes    Pack(w[16*a, 16*b]),  launched with a = 24 and b = 96

So do the starts of the slices of a tensor that is cut into very many, as by a wide Split.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from farm import ops
from farm.errors import FarmError
from farm.ir import Dim, Graph, Node, Parameter, Pattern, Shape, Symbol
from farm.ir.dims import at_most, exact_quotient, product

MAX_SLICES = 64  # of one tensor, that may each have a kernel of their own
_STREAMING = (Pattern.LEAF, Pattern.VIEW, Pattern.ELEMENTWISE, Pattern.MOVEMENT)


def with_symbolic_sizes(scope: Graph) -> tuple[Graph, dict[Symbol, int]]:
    """The scope with a symbol in place of each large size, and the values of those symbols.

    The sizes stay multiples of a panel, so that no loop gains a remainder. A scope that is well typed only at
    its own sizes is returned unchanged.
    """
    sizes = [n for x in scope.parameters for n in ops.static(*x.shape) if n > ops.PANEL and not n % ops.PANEL]
    symbols = {size: Symbol(f"panels{size}", 1) for size in sizes}
    dims: dict[Dim, Dim] = {size: symbol * ops.PANEL for size, symbol in symbols.items()}
    new: dict[Node, Node] = {}
    with suppress(FarmError):
        for node in (*scope.parameters, *scope.nodes):
            op, operands = node.op, [new[x] for x in node.inputs]
            if isinstance(op, ops.Reshape):
                op = ops.Reshape(tuple(_regrouped(node, operands[0].shape, dims)))
            elif isinstance(op, Parameter | ops.Broadcast | ops.Slice):
                op = replace(op, shape=tuple(dims.get(size, size) for size in op.shape))
            new[node] = op(*operands, name=node.name)
            if isinstance(op, ops.Slice) and not _always_fits(op, operands[0].shape):
                return scope, {}
        return scope.through(new), {symbol: size // ops.PANEL for size, symbol in symbols.items()}
    return scope, {}


def widely_sliced(graph: Graph) -> set[Node]:
    """The tensors of which there are too many slices to give each a kernel."""
    counts = Counter(node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Slice))
    return {node for node, count in counts.items() if count > MAX_SLICES}


def with_symbolic_starts(scope: Graph, sliced: Container[Node]) -> tuple[Graph, dict[Symbol, Dim]]:
    """The scope with a symbol for each start of a slice of these parameters, and those symbols' values.

    Such a slice must test its bounds, which only a scope that just streams through its data can afford.
    """
    values: dict[Symbol, Dim] = {}

    def symbolic(start: Dim, count: Dim, size: Dim) -> Dim:
        if count == size or not at_most(0, start):
            return start
        values[symbol := Symbol(f"start#{len(values)}", 0)] = start
        return symbol

    def rule(_: Node, node: Node) -> Node:
        if not isinstance(op := node.op, ops.Slice) or (x := node.inputs[0]) not in sliced:
            return node
        return replace(op, starts=tuple(map(symbolic, op.starts, op.shape, x.shape)))(x, name=node.name)

    is_light = all(node.op.pattern in _STREAMING for node in scope.nodes)
    return scope.rewrite(rule) if is_light else scope, values


def _always_fits(cut: ops.Slice, operand: Shape) -> bool:
    return all(
        at_most(0, end) and at_most(end + 1, size)
        for start, step, count, size in zip(cut.starts, cut.steps, cut.shape, operand, strict=True)
        for end in (start, start + (count - 1) * step)
    )


def _regrouped(reshape: Node, operand: Shape, dims: Mapping[Dim, Dim]) -> Iterator[Dim]:
    """The reshape's target shape, given its operand's symbolic shape."""
    old, sizes = ops.static(*reshape.inputs[0].shape), ops.static(*reshape.shape)
    start = first = 0
    for end in range(1, len(old) + 1):
        for last in range(len(sizes), first, -1):
            if math.prod(old[start:end]) == math.prod(sizes[first:last]):
                yield from _shared(product(operand[start:end]), sizes[first:last], dims)
                start, first = end, last
                break
    yield from sizes[first:]


def _shared(elements: Dim, sizes: tuple[int, ...], dims: Mapping[Dim, Dim]) -> Shape:
    """Symbolic `sizes` whose product is `elements`. The outermost axis that can takes the quotient."""
    for others in (tuple(dims.get(size, size) for size in sizes), sizes):
        for n in (n for n, size in enumerate(sizes) if size > 1):
            if rest := exact_quotient(elements, product(others[:n] + others[n + 1 :])):
                return (*others[:n], rest, *others[n + 1 :])
    return sizes
