"""Picking and placing elements, in terms of the primitives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from farm.errors import FarmError
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide, less, maximum, minimum, product
from farm.ir.types import Unequal, equate
from farm.ops.build import cast, constant, crop, dim_value, pad, reshape, where
from farm.ops.elementwise import INTEGERS, Equal
from farm.ops.leaves import Iota
from farm.ops.movement import Concat, Gather, OutOfRange, Slice
from farm.ops.reductions import ReduceMax, ReduceMin, identity
from farm.ops.sequential import Combine, scan, scatter

Cut: TypeAlias = tuple[Dim, int, Dim]  # a start, a step and a count

FAR_END = 2**31 - 1  # files write the largest int32 or int64 for "to the end"


def positions(x: Node, axis: int) -> Node:
    """Each element's index along `axis`, in a shape that broadcasts against `x`."""
    return reshape(Iota(x.shape[axis])(), (x.shape[axis], *[1] * (x.rank - 1 - axis)))


def cut(x: Node, cuts: Mapping[int, Cut]) -> Node:
    """Slice `x` along the axes in `cuts`. The others stay whole."""
    whole = [(0, 1, dim) for dim in x.shape]
    chosen = [cuts.get(axis, kept) for axis, kept in enumerate(whole)]
    return x if chosen == whole else Slice(*zip(*chosen, strict=True))(x)


def from_start(index: Dim, size: Dim) -> Dim:
    """Normalise an index, which may be negative, so that it counts from the start."""
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= FAR_END:
        return size if index > 0 else -1
    return index + less(index, 0) * size


def extent(start: Dim, end: Dim, step: int, size: Dim) -> Cut:
    """What `start:end:step` takes of an axis."""
    start, end = from_start(start, size), from_start(end, size)
    # Clamping only what matters keeps counts simple, so that x[1:] and x[:-1] are plainly as long.
    if step > 0:
        end = minimum(end, size)
        start, distance = maximum(start, 0), minimum(end - start, end)
    else:
        start = minimum(maximum(start, 0), size - 1)
        distance = start - maximum(end, -1)
    return start, step, ceil_divide(maximum(distance, 0), abs(step))


def concatenate(axis: int, first: Node, *rest: Node) -> Node:
    for n, dim in enumerate(first.shape):
        others = dict.fromkeys(x.shape[n] for x in rest if n != axis and x.rank == first.rank)
        if pairs := [(dim, other) for other in others if other != dim]:
            raise Unequal.of(pairs, f"the operands differ on axis {n}")
    return Concat(axis)(first, *rest) if rest else first


def cumulative(x: Node, axis: int, combine: Combine, *, exclusive: bool, reverse: bool) -> Node:
    """A running sum or the like. An exclusive one leaves each element out of its own total."""
    flip = {axis: (x.shape[axis] - 1, -1, x.shape[axis])} if reverse else {}
    x = cut(x, flip)
    if exclusive and combine.function:
        before = [int(n == axis) for n in range(x.rank)]
        x = crop(pad(x, before, [0] * x.rank, identity(combine.function, x.dtype)), x.shape)
    return cut(scan(x, axis, combine), flip)


def arg_extreme(x: Node, axis: int, *, largest: bool) -> Node:
    """Where along `axis` the first maximum or minimum is, as int64. A NaN beats every number."""
    extreme = (ReduceMax if largest else ReduceMin)((axis,), True)(x)
    found = Equal(x, extreme) | ~Equal(x, x)
    nowhere = dim_value(x.shape[axis], DType.INT64)
    return ReduceMin((axis,), False)(where(found, positions(x, axis), nowhere))


def one_hot(indices: Node, depth: Dim, axis: int, on: Node, off: Node) -> Node:
    """`on` where the position on a new axis equals the index."""
    spaced = reshape(_wide(indices), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    classes = reshape(Iota(depth)(), (depth, *[1] * (indices.rank - axis)))
    return where(Equal(spaced, classes), on, off)


def take(x: Node, indices: Sequence[Node], out_of_range: OutOfRange) -> Node:
    """NumPy's `x[*indices]`: one tensor of indices for each leading axis, all broadcast together."""
    return Gather(0, out_of_range)(*_addressed(x, indices, out_of_range))


def put(x: Node, indices: Sequence[Node], updates: Node, combine: Combine, out_of_range: OutOfRange) -> Node:
    """`x` with `updates` combined in where `take` would read."""
    rows, row_numbers = _addressed(x, indices, out_of_range)
    expected, count = (*row_numbers.shape, *rows.shape[1:]), row_numbers.type.size
    problem = f"the updates must have the shape {list(expected)}"
    equate(updates.rank, len(expected), f"{problem}: the ranks differ")
    for given, wanted in zip(updates.shape, expected, strict=True):
        equate(given, wanted, f"{problem}: the sizes differ")
    flat = reshape(row_numbers, (count,)), reshape(updates, (count, *rows.shape[1:]))
    return reshape(scatter(rows, *flat, combine, out_of_range), x.shape)


def unstack(x: Node, most: int) -> list[Node]:
    """The coordinates that lie along the last axis, of which there may be up to `most`."""
    match x.shape:
        case (*outer, int(depth)) if 1 <= depth <= most:
            return [reshape(cut(x, {len(outer): (n, 1, 1)}), outer) for n in range(depth)]
    raise FarmError(f"the last axis of {x.type} must address 1 to {most} axes")


def gather_nd(x: Node, indices: Node) -> Node:
    """The last axis of `indices` addresses the leading axes of `x`. Out of range reads zero."""
    return take(x, unstack(indices, x.rank), OutOfRange.IGNORE)


def scatter_nd(x: Node, indices: Node, updates: Node, combine: Combine) -> Node:
    """`x` with `updates` combined in where `gather_nd` would read. Out of range is skipped."""
    return put(x, unstack(indices, x.rank), updates, combine, OutOfRange.IGNORE)


def _addressed(x: Node, indices: Sequence[Node], out_of_range: OutOfRange) -> tuple[Node, Node]:
    """`x` with the addressed axes merged, and each address as a row number."""
    if len(indices) == 1:
        return x, _wide(indices[0])
    row, inside = constant(0, DType.INT64), constant(1, DType.BOOL)
    for index, dim in zip(map(_wide, indices), x.shape, strict=False):
        size = dim_value(dim, DType.INT64)
        place = where(index < 0, index + size, index) if out_of_range is OutOfRange.ERROR else index
        row, inside = row * size + place, inside & (place >= 0) & (place < size)
    rows = product(x.shape[: len(indices)])
    # An index out of range must not land in the next row, so send it past the end.
    return reshape(x, (rows, *x.shape[len(indices) :])), where(inside, row, dim_value(rows, DType.INT64))


def _wide(indices: Node) -> Node:
    if indices.dtype not in INTEGERS:
        raise FarmError(f"the indices are {indices.dtype}, not integers")
    return cast(indices, DType.INT64)
