"""Ops whose result's shape may depend on data.

Range and Slice override the converters of other modules, and call those whenever the sizes can be folded.
"""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, as_node
from farm.formats.onnx.converters import generators, indexing
from farm.ir import Dim, DType, Node
from farm.ir.dims import minimum, product

CONVERTERS: Table = Converters()


@CONVERTERS.add("Range")
def arange(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    if all(map(call.builder.can_fold, (start, limit, delta))) and call.value(delta).dtype != object:
        return generators.arange(call, start, limit, delta)
    dtype = ops.common_dtype((start.type, limit.type, delta.type), ops.NUMBERS)
    wide = DType.FLOAT64 if dtype.is_float else DType.INT64
    first, last, step = (ops.cast(ops.reshape(x, ()), wide) for x in (start, limit, delta))
    count = call.builder.sizes.as_dim(_range_length(first, last, step), call.name)
    return ops.cast(first + ops.cast(ops.Iota(count)(), wide) * step, dtype)


def _range_length(first: Node, last: Node, step: Node) -> Node:
    """The length of `range(first, last, step)`."""
    if step.dtype.is_float:
        count = ops.cast(ops.Ceil((last - first) / step), DType.INT64)
    else:
        count = (last - first + ops.where(step < 0, step + 1, step - 1)) / step
    return ops.Maximum(count, as_node(0))


@CONVERTERS.add("Slice")
def slice_(
    call: Call,
    x: Node,
    starts: Node | None = None,
    ends: Node | None = None,
    axes: Node | None = None,
    steps: Node | None = None,
) -> Node:
    if starts is None or ends is None or (call.builder.can_fold(starts) and call.builder.can_fold(ends)):
        return indexing.slice_(call, x, starts, ends, axes, steps)

    def clamped(index: Dim | Node, size: Dim, low: int, high: Dim) -> Node:
        given = as_node(index)
        from_start = ops.where(given < 0, given + as_node(size), given)
        return ops.Minimum(ops.Maximum(from_start, as_node(low)), as_node(high))

    cuts: dict[int, ops.Cut] = {}
    for axis, start, end, step in indexing.slice_rows(
        call, x, call.elements("starts", starts), call.elements("ends", ends), axes, steps
    ):
        size = x.shape[axis]
        first = clamped(start, size, 0, size if step > 0 else size - 1)
        last = clamped(end, size, 0, size) if step > 0 else clamped(end, size, -1, size - 1)
        count = _range_length(first, last, as_node(max(min(step, ops.FAR_END), -ops.FAR_END)))
        begin, length = (
            call.builder.sizes.as_dim(y, call.name) for y in (ops.Maximum(first, as_node(0)), count)
        )
        cuts[axis] = begin, step, length
    return ops.cut(x, cuts)


def _true_positions(call: Call, mask: Node) -> Node:
    """The indices at which a boolean vector is true. A prefix sum gives each its place in the result."""
    ones = ops.cast(mask, DType.INT64)
    count = call.builder.sizes.as_dim(ops.ReduceSum((0,), False)(ones), call.name)
    places = ops.where(mask, ops.scan(ones, 0, ops.Combine.ADD) - 1, as_node(count))
    blank = ops.broadcast(as_node(0), [count])
    return ops.scatter(blank, places, ops.positions(mask, 0), ops.Combine.REPLACE, ops.OutOfRange.IGNORE)


@CONVERTERS.add("NonZero")
def non_zero(call: Call, x: Node) -> Node:
    flat = _true_positions(call, ops.reshape(ops.cast(x, DType.BOOL), [x.type.size]))
    row = ops.reshape(flat, [1, *flat.shape])
    indices = [ops.Rem(row / as_node(product(x.shape[n + 1 :])), as_node(x.shape[n])) for n in range(x.rank)]
    return ops.concatenate(0, *indices) if indices else ops.crop(row, [0, *flat.shape])


@CONVERTERS.add("Compress")
def compress(call: Call, x: Node, condition: Node) -> Node:
    if condition.dtype is not DType.BOOL or condition.rank != 1:
        raise FarmError(f"the condition is {condition.type}, and must be a vector of bool")
    if not call.has("axis"):
        x = ops.reshape(x, [x.type.size])
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    kept = _true_positions(call, ops.crop(condition, [minimum(condition.shape[0], x.shape[axis])]))
    return ops.Gather(axis, ops.OutOfRange.ERROR)(x, kept)
