"""Restating a convolution that a graph has written out, as a MatMul over patches, as one `Conv` op.

Patches can be spelt in many ways: by windows or by concatenated slices, with their axes in any order. Each is
a strided view of an image, so we follow the strides, and not the spelling. For `x[10, 10, 64]`, the matrix
`[64, 576]` of its 3x3 patches has these factors, each of which is (axis of x, size, step):

    rows       (0, 8, 1)  (1, 8, 1)
    the sum    (0, 3, 1)  (1, 3, 1)  (2, 64, 1)

An axis with a factor among the rows and one in the sum has a window sliding along it. The other axes in the
sum are channels, and the other axes among the rows are the batch.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from farm import ops
from farm.ir import Dim, Graph, Node, Shape
from farm.ir.dims import at_most, product


class _Factor(NamedTuple):
    axis: int
    size: Dim
    step: int


_Factors = tuple[_Factor, ...]  # outermost first, and none of size 1


@dataclass(frozen=True)
class _View:
    source: Node
    origin: Shape  # the index of the view's first element
    axes: tuple[_Factors, ...]

    @classmethod
    def whole(cls, x: Node) -> _View:
        return cls(x, (0,) * x.rank, tuple(_factors(axis, dim, 1) for axis, dim in enumerate(x.shape)))


def _factors(axis: int, size: Dim, step: int) -> _Factors:
    return () if size == 1 else (_Factor(axis, size, step),)


def state_convolutions(graph: Graph) -> Graph:
    views: dict[Node, _View] = {}

    def rule(_: Node, node: Node) -> Node:
        if isinstance(node.op, ops.MatMul):
            return _as_convolution(node, [views.get(x) for x in node.inputs]) or node
        if isinstance(node.op, ops.Transpose | ops.Reshape | ops.Windows | ops.Slice | ops.Concat):
            whole = list(map(_View.whole, node.inputs))
            if view := _follow(node, [views.get(x.source, x) for x in whole]) or _follow(node, whole):
                views[node] = view
        return node

    has_patches = any(isinstance(node.op, ops.Windows | ops.Concat) for node in graph.nodes)
    return graph.rewrite(rule) if has_patches else graph


def _follow(node: Node, operands: Sequence[_View]) -> _View | None:
    """The node as a strided view of its operands' source, if it is one."""
    view = operands[0]
    axes = list(view.axes)
    match op := node.op:
        case ops.Transpose():
            return replace(view, axes=tuple(axes[n] for n in op.permutation))
        case ops.Reshape():
            return _regrouped(view, node.shape)
        case ops.Windows() if len(axes[op.axis]) == 1:
            [(axis, _, step)] = axes[op.axis]
            positions = _factors(axis, node.shape[op.axis], step * op.stride)
            axes[op.axis : op.axis + 1] = positions, _factors(axis, op.size, step * op.dilation)
            return replace(view, axes=tuple(axes))
        case ops.Slice():
            return _sliced(view, op, node.inputs[0].shape)
        case ops.Concat() if all((x.source, x.axes) == (view.source, view.axes) for x in operands):
            if (grid := _grid([x.origin for x in operands])) is not None:
                axes[op.axis] = grid + axes[op.axis]
                return replace(view, axes=tuple(axes))
    return None


def _regrouped(view: _View, shape: Shape) -> _View | None:
    rest, axes = list(chain(*view.axes)), []
    for dim in shape:
        count = next((n for n in range(len(rest) + 1) if product(x.size for x in rest[:n]) == dim), None)
        if count is None:
            return None
        axes.append(tuple(rest[:count]))
        del rest[:count]
    return None if rest else replace(view, axes=tuple(axes))


def _sliced(view: _View, op: ops.Slice, shape: Shape) -> _View | None:
    origin, axes = list(view.origin), list(view.axes)
    for n, (start, stride, count) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        if (start, stride, count) != (0, 1, shape[n]):
            if stride < 1 or len(axes[n]) != 1:
                return None
            [(axis, _, step)] = axes[n]
            origin[axis] += start * step
            axes[n] = _factors(axis, count, step * stride)
    return _View(view.source, tuple(origin), tuple(axes))


def _grid(points: Sequence[Shape]) -> _Factors | None:
    """The factors whose nested loops visit these points in order, if there are any."""
    if len(points) == 1:
        return ()
    match [(axis, b - a) for axis, (a, b) in enumerate(zip(points[0], points[1], strict=True)) if a != b]:
        case [(axis, int(step))] if step > 0:

            def moved(point: Shape, steps: int) -> Shape:
                return (*point[:axis], point[axis] + steps * step, *point[axis + 1 :])

            size = next((n for n, point in enumerate(points) if point != moved(points[0], n)), len(points))
            if [moved(point, n) for point in points[::size] for n in range(size)] == list(points):
                outer = _grid(points[::size])
                return None if outer is None else (*outer, _Factor(axis, size, step))
    return None


def _as_convolution(node: Node, views: Sequence[_View | None]) -> Node | None:
    (a, b), (left, right) = node.inputs, views
    if left and b.rank == 2 and (y := _convolved(left.source, left.origin, left.axes, b, node.name)):
        return ops.reshape(y, node.shape)
    if right and a.rank == 2:  # the filters are on the left, and each patch is a column
        axes = (*right.axes[:-2], right.axes[-1], right.axes[-2])
        if y := _convolved(right.source, right.origin, axes, ops.swap_last_axes(a), node.name):
            return ops.swap_last_axes(ops.reshape(y, (*node.shape[:-2], node.shape[-1], node.shape[-2])))
    return None


def _convolved(x: Node, origin: Shape, axes: Sequence[_Factors], matrix: Node, name: str) -> Node | None:
    """The view's product with `matrix`, with an axis for each factor of the rows, and then the columns."""
    rows, summed = ({factor.axis: factor for factor in factors} for factors in (chain(*axes[:-1]), axes[-1]))
    space = sorted(rows.keys() & summed.keys())
    is_simple = len(rows) + len(summed) == sum(map(len, axes)) and x.type.size != 0
    if not space or not is_simple:
        return None
    lengths = {n: _length_read(x.shape[n], origin[n], rows[n], summed[n]) for n in space}
    if None in lengths.values():
        return None
    channels = sorted(summed.keys() - rows.keys())
    batch = [n for n in range(x.rank) if n not in summed]

    def cut(n: int) -> ops.Cut:
        if (length := lengths.get(n)) is not None:
            return origin[n], 1, length
        _, size, step = rows.get(n) or summed.get(n) or (n, 1, 1)
        return origin[n], step, size

    image = _grouped(ops.cut(x, {n: cut(n) for n in range(x.rank)}), [batch, *zip(space), channels])
    position = {axis: n for n, axis in enumerate(summed)}
    filters = ops.reshape(matrix, (*(factor.size for factor in summed.values()), matrix.shape[1]))
    filters = _grouped(
        filters, [[len(summed)], *([position[n]] for n in space), map(position.__getitem__, channels)]
    )
    strides, dilations = (tuple(factors[n].step for n in space) for factors in (rows, summed))
    y = ops.Conv(strides, dilations, 1)(image, filters, name=name)
    order = [n for n in (*batch, *space) if n in rows]
    y = ops.reshape(y, (*(rows[n].size for n in order), matrix.shape[1]))
    return ops.transpose(y, [*map(order.index, rows), len(order)])


def _length_read(dim: Dim, start: Dim, positions: _Factor, taps: _Factor) -> Dim | None:
    """The length of an axis that a sliding window covers, or None if a `Conv` cannot slide it."""
    if not isinstance(taps.size, int) or taps.size < 1:
        return None
    span = (taps.size - 1) * taps.step + 1
    if start == 0 and (dim - span) // positions.step + 1 == positions.size:
        return dim
    # With no positions, this length would be negative or reach outside the axis.
    return (positions.size - 1) * positions.step + span if at_most(1, positions.size) else None


def _grouped(x: Node, groups: Iterable[Iterable[int]]) -> Node:
    """`x` with its axes in this order, and those of each group merged."""
    listed = list(map(list, groups))
    moved = ops.transpose(x, list(chain(*listed)))
    return ops.reshape(moved, [product(x.shape[n] for n in group) for group in listed])
