"""Shorthands for writing graphs. Each adds no node where none is needed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from farm.errors import FarmError
from farm.ir import Dim, DType, Node, Operand
from farm.ops.elementwise import Cast, Select
from farm.ops.leaves import Constant, DimValue
from farm.ops.movement import Broadcast, Fit, Pad, Reshape, Slice, Transpose


def constant(value: Any, dtype: DType) -> Node:
    return Constant.of(value, dtype)()


def like(value: Operand, other: Node) -> Node:
    """A number as a constant of `other`'s dtype."""
    return value if isinstance(value, Node) else constant(value, other.dtype)


def dim_value(dim: Dim, dtype: DType) -> Node:
    return constant(dim, dtype) if isinstance(dim, int) else cast(DimValue(dim)(), dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Node) -> Node:
    """`x` in the type that its arithmetic is done in."""
    return cast(x, x.dtype.computed)


def where(condition: Node, a: Operand, b: Operand) -> Node:
    typed = a if isinstance(a, Node) else b
    assert isinstance(typed, Node), "one branch must say what the dtype is"
    return Select()(condition, like(a, typed), like(b, typed))


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Reshape(tuple(shape))(x)


def transpose(x: Node, permutation: Sequence[int]) -> Node:
    return x if list(permutation) == list(range(x.rank)) else Transpose(tuple(permutation))(x)


def move_axis(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    return transpose(x, [*order[:target], source, *order[target:]])


def swap_last_axes(x: Node) -> Node:
    return transpose(x, (*range(x.rank - 2), x.rank - 1, x.rank - 2))


def broadcast(x: Node, shape: Sequence[Dim]) -> Node:
    return x if x.shape == tuple(shape) else Broadcast(tuple(shape))(x)


def fit(x: Node, shape: Sequence[Dim], *, broadcasts: bool = False) -> Node:
    return x if x.shape == tuple(shape) else Fit(tuple(shape), broadcasts)(x)


def tile(x: Node, repeats: Sequence[Dim]) -> Node:
    if len(repeats) != x.rank:
        raise FarmError(f"{list(repeats)} does not have one entry for each axis of {x.type}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = reshape(x, [dim for size in x.shape for dim in (1, size)])
    return reshape(
        broadcast(spaced, [dim for pair in pairs for dim in pair]), [n * size for n, size in pairs]
    )


def crop(x: Node, shape: Sequence[Dim]) -> Node:
    """The leading corner of `x`."""
    return x if x.shape == tuple(shape) else Slice((0,) * x.rank, (1,) * x.rank, tuple(shape))(x)


def pad(x: Node, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Node:
    return Pad(tuple(before), tuple(after))(x, like(fill, x)) if any((*before, *after)) else x


def pad_axis(x: Node, axis: int, before: Dim, after: Dim) -> Node:
    before_all, after_all = ([width * (n == axis) for n in range(x.rank)] for width in (before, after))
    return pad(x, before_all, after_all)


def axis_of(axis: int, rank: int) -> int:
    """Normalise an axis, which may be negative, to `0..rank-1`."""
    if not -rank <= axis < rank:
        raise FarmError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def axes_of(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))
