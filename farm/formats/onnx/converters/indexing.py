"""Slicing, concatenation, gathers, scatters and padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, as_node
from farm.formats.onnx.converters.generators import range_length
from farm.formats.onnx.tensors import dtype_of
from farm.ir import Dim, DType, Node, Operand
from farm.ir.dims import at_most, ceil_divide, maximum, total
from farm.ir.types import equate

CONVERTERS: Table = Converters()

_CHECKED = ops.OutOfRange.ERROR
_COMBINES = {
    "none": ops.Combine.REPLACE,
    "add": ops.Combine.ADD,
    "mul": ops.Combine.MULTIPLY,
    "max": ops.Combine.MAXIMUM,
    "min": ops.Combine.MINIMUM,
}


@CONVERTERS.add("Slice")
def slice_(
    call: Call,
    x: Node,
    starts: Node | None = None,
    ends: Node | None = None,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    length = len(call.ints("axes", axes)) if axes else None
    first, last = (
        call.elements(name, given, length) if given else list(call.dims(name))
        for name, given in (("starts", starts), ("ends", ends))
    )
    along = [ops.axis_of(axis, x.rank) for axis in call.ints("axes", axes, range(len(first)))]
    strides = call.ints("steps", steps, [1] * len(first))
    if not len(first) == len(last) == len(strides) == len(along) == len(set(along)) or 0 in strides:
        raise FarmError(f"the starts {first}, ends {last}, axes {along} and steps {strides} make no slice")
    rows = zip(along, first, last, strides, strict=True)
    return ops.cut(
        x, {axis: _extent(call, start, end, step, x.shape[axis]) for axis, start, end, step in rows}
    )


def _extent(call: Call, start: Dim | Node, end: Dim | Node, step: int, size: Dim) -> ops.Cut:
    """What `start:end:step` takes of an axis. If the data gives either end, kernels work that out."""
    if not isinstance(start, Node) and not isinstance(end, Node):
        return ops.extent(start, end, step, size)

    def clamped(index: Dim | Node, low: int, high: Dim) -> Node:
        given = as_node(index)
        from_start = ops.where(given < 0, given + as_node(size), given)
        return ops.Minimum(ops.Maximum(from_start, as_node(low)), as_node(high))

    first = clamped(start, 0, size if step > 0 else size - 1)
    last = clamped(end, 0, size) if step > 0 else clamped(end, -1, size - 1)
    count = range_length(first, last, as_node(max(min(step, ops.FAR_END), -ops.FAR_END)))
    begin, length = (call.builder.sizes.as_dim(y, call.name) for y in (ops.Maximum(first, as_node(0)), count))
    return begin, step, length


@CONVERTERS.add("Split")
def split(call: Call, x: Node, lengths: Node | None = None) -> list[Node]:
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    size, parts = x.shape[axis], len(call.node.output)
    most = ceil_divide(size, parts)
    counts = call.dims("split", lengths, [*[most] * (parts - 1), size - most * (parts - 1)], parts)
    if len(counts) != parts:
        raise FarmError(f"it has {parts} outputs for the lengths {counts}")
    call.require_equal(total(counts), size, f"the lengths do not add up to axis {axis}")
    starts = accumulate(counts[:-1], initial=0)
    return [ops.cut(x, {axis: (start, 1, count)}) for start, count in zip(starts, counts, strict=True)]


@CONVERTERS.add("Concat")
def concat(call: Call, first: Node, *rest: Node) -> Node:
    return ops.concatenate(ops.axis_of(call.integer("axis"), first.rank), first, *rest)


@CONVERTERS.add("Gather")
def gather(call: Call, x: Node, indices: Node) -> Node:
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    picked = ops.Gather(axis, ops.OutOfRange.ERROR)(x, indices)
    if isinstance(indices.op, ops.Constant):
        index, size = int(indices.op.value), x.shape[axis]
        needed = max(index + 1, -index)
        if at_most(size, needed - 1):
            raise FarmError(f"the index {index} is out of range for an axis of {size}")
        if at_most(needed, size):  # the index is always in range, so a slice replaces the gather
            return ops.reshape(ops.cut(x, {axis: (ops.from_start(index, size), 1, 1)}), picked.shape)
    return picked


@CONVERTERS.add("GatherElements")
def gather_elements(call: Call, x: Node, indices: Node) -> Node:
    return ops.take(x, _element_addresses(call, x, indices), _CHECKED)


@CONVERTERS.add("ScatterElements", "Scatter")
def scatter_elements(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    return _scatter(call, x, _element_addresses(call, x, indices), updates)


def _element_addresses(call: Call, x: Node, indices: Node) -> list[Node]:
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    if indices.rank != x.rank:
        raise FarmError("the indices must have as many axes as the data")
    for n, (wanted, held) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if n != axis:
            call.require_at_most(wanted, held, f"the indices are longer than the data on axis {n}")
    return [indices if n == axis else ops.positions(indices, n) for n in range(x.rank)]


def _scatter(call: Call, x: Node, indices: list[Node], updates: Node) -> Node:
    if (reduction := call.choice("reduction", *_COMBINES, "mean")) != "mean":
        return ops.put(x, indices, updates, _COMBINES[reduction], _CHECKED)
    dtype = ops.common_dtype((x.type, updates.type), ops.NUMBERS)
    wide = DType.FLOAT64 if dtype.is_float else DType.INT64 if dtype.is_signed else DType.UINT64
    values = [ops.cast(y, wide) for y in (x, updates)]
    ones = [ops.broadcast(ops.like(1, y), y.shape) for y in values]
    sums, counts = (
        ops.put(first, indices, more, ops.Combine.ADD, _CHECKED) for first, more in (values, ones)
    )
    return ops.cast(sums / counts if dtype.is_float else ops.floor_divide(sums, counts), dtype)


@CONVERTERS.add("GatherND")
def gather_nd(call: Call, x: Node, indices: Node) -> Node:
    batch = call.integer("batch_dims", 0)
    if not 0 <= batch < min(x.rank, indices.rank):
        raise FarmError(f"the operands cannot share {batch} batch axes")
    for axis in range(batch):
        equate(x.shape[axis], indices.shape[axis], f"the operands differ on batch axis {axis}")
    given = ops.unstack(indices, x.rank - batch)
    return ops.take(x, [*(ops.positions(given[0], axis) for axis in range(batch)), *given], _CHECKED)


@CONVERTERS.add("ScatterND")
def scatter_nd(call: Call, x: Node, indices: Node, updates: Node) -> Node:
    return _scatter(call, x, ops.unstack(indices, x.rank), updates)


@CONVERTERS.add("TensorScatter")
def tensor_scatter(call: Call, cache: Node, update: Node, starts: Node | None = None) -> Node:
    axis = ops.axis_of(call.integer("axis", -2), cache.rank)
    if not axis or update.rank != cache.rank:
        raise FarmError(
            "the cache and the update must have the same axes, with the batch before the sequence"
        )
    *outer, place = (
        ops.reshape(ops.Iota(update.shape[n])(), (update.shape[n], *[1] * (axis - n)))
        for n in range(axis + 1)
    )
    for n in range(axis):
        equate(cache.shape[n], update.shape[n], f"the cache and the update differ on axis {n}")
    if starts is not None:
        place += _per_batch(starts, outer[0])
    size = ops.dim_value(cache.shape[axis], DType.INT64)
    if call.choice("mode", "linear", "circular") == "circular":
        place = ops.floor_modulo(place, size)
    return ops.put(cache, [*outer, ops.where(place < 0, size, place)], update, ops.Combine.REPLACE, _CHECKED)


@CONVERTERS.add("ReverseSequence")
def reverse_sequence(call: Call, x: Node, lengths: Node) -> Node:
    time_axis, batch_axis = call.integer("time_axis", 0), call.integer("batch_axis", 1)
    if {time_axis, batch_axis} != {0, 1} or x.rank < 2:
        raise FarmError("the batch and the time must be the first two axes")
    places = [ops.reshape(ops.Iota(x.shape[0])(), (x.shape[0], 1)), ops.Iota(x.shape[1])()]
    time, length = places[time_axis], _per_batch(lengths, places[batch_axis])
    places[time_axis] = ops.where(time < length, length - 1 - time, time)
    return ops.take(x, places, _CHECKED)


def _per_batch(numbers: Node, batch: Node) -> Node:
    equate(numbers.type.size, batch.type.size, "there must be one number for each item of the batch")
    return ops.reshape(numbers, batch.shape)


@CONVERTERS.add("Pad")
def pad(
    call: Call, x: Node, pads: Node | None = None, fill: Node | None = None, axes: Node | None = None
) -> Node:
    along = [ops.axis_of(axis, x.rank) for axis in call.ints("axes", axes, range(x.rank))]
    widths: Sequence[Dim | Node] = call.elements("pads", pads, 2 * len(along)) if pads else call.dims("pads")
    if len(widths) != 2 * len(along) or len(set(along)) < len(along):
        raise FarmError(f"the pads {widths} are not two for each of the axes {along}")
    mode, sizes = call.choice("mode", "constant", "edge", "reflect", "wrap"), call.builder.sizes
    value = call.real("value", 0) if fill is None else call.reshape(fill, ())

    def positive(width: Dim | Node) -> Dim:
        return (
            sizes.as_dim(ops.Maximum(width, as_node(0)), call.name)
            if isinstance(width, Node)
            else maximum(width, 0)
        )

    # What is added at each end of an axis, and what a negative width removes there.
    edges = {
        axis: _Edges(positive(before), positive(after), positive(-before), positive(-after))
        for axis, before, after in zip(along, widths, widths[len(along) :], strict=False)
    }
    if not any(isinstance(width, Node) for width in widths):
        return _padded(x, edges, mode, value)
    for axis, ends in edges.items():  # one at a time, as the product of such sums would be a huge formula
        x = _padded(x, {axis: ends}, mode, value)
        x = ops.fit(x, [sizes.named(dim, call.name) if n == axis else dim for n, dim in enumerate(x.shape)])
    return x


class _Edges(NamedTuple):
    before: Dim = 0
    after: Dim = 0
    cut_before: Dim = 0
    cut_after: Dim = 0


def _padded(x: Node, edges: Mapping[int, _Edges], mode: str, fill: Operand) -> Node:
    def cropped(y: Node) -> Node:
        return ops.cut(
            y, {n: (e.cut_before, 1, y.shape[n] - e.cut_before - e.cut_after) for n, e in edges.items()}
        )

    every = [edges.get(axis, _Edges()) for axis in range(x.rank)]
    if mode == "constant":
        return cropped(ops.pad(x, [e.before for e in every], [e.after for e in every], fill))
    x = cropped(x)
    for axis, (first, last, _, _) in enumerate(every):
        if first or last:
            place = ops.Iota(first + x.shape[axis] + last)() - as_node(first)
            x = ops.Gather(axis, _CHECKED)(x, _source_index(place, as_node(x.shape[axis]), mode))
    return x


def _source_index(place: Node, size: Node, mode: str) -> Node:
    """The index that a padding mode reads for `place`, which may lie outside an axis of `size`."""
    if mode == "wrap":
        return ops.floor_modulo(place, size)
    last = size - 1
    if mode == "edge":
        return ops.Minimum(ops.Maximum(place, ops.like(0, place)), last)
    return last - ops.Abs(ops.Rem(ops.Abs(place), last * 2) - last)


@CONVERTERS.add("OneHot")
def one_hot(call: Call, indices: Node, depth: Node, values: Node) -> Node:
    (classes,) = call.dims("depth", ops.reshape(ops.cast(depth, DType.INT64), (1,)))
    off, on = ops.unstack(ops.reshape(values, (2,)), 2)
    index = ops.cast(indices, DType.INT64)
    index = ops.where(index < 0, index + ops.dim_value(classes, DType.INT64), index)
    return ops.one_hot(index, classes, ops.axis_of(call.integer("axis", -1), indices.rank + 1), on, off)


@CONVERTERS.add("EyeLike")
def eye_like(call: Call, x: Node) -> Node:
    equate(x.rank, 2, "it needs a matrix: the ranks differ")
    ones = ops.Equal(ops.positions(x, 1), ops.positions(x, 0) + call.integer("k", 0))
    return ops.cast(ones, dtype_of(call.integer("dtype")) if call.has("dtype") else x.dtype)


@CONVERTERS.add("Trilu")
def triangle(call: Call, x: Node, diagonal: Node | None = None) -> Node:
    above = ops.positions(x, ops.axis_of(-1, x.rank)) - ops.positions(x, ops.axis_of(-2, x.rank))
    k = 0 if diagonal is None else ops.reshape(diagonal, ())
    return ops.where(above >= k if call.integer("upper", 1) else above <= k, x, 0)
