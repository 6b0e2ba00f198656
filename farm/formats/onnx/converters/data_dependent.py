"""Ops whose result's shape may depend on data.

Most of these override a converter of another module, and call it whenever the sizes can be folded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import common_shape
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters import generators, indexing, ranking, shapes
from farm.ir import Dim, DType, Node
from farm.ir.dims import minimum, product
from farm.ir.types import MAX_RANK

CONVERTERS: Table = Converters()


def _number(value: Dim | Node) -> Node:
    return value if isinstance(value, Node) else ops.dim_value(value, DType.INT64)


def _elements(call: Call, vector: Node) -> list[Dim | Node]:
    """The elements of a vector of sizes: a dimension for each that folds, and else an int64 scalar."""
    if vector.dtype not in ops.INTEGERS or vector.rank > 1 or not isinstance(vector.type.size, int):
        raise FarmError(f"sizes must be a list of integers of a fixed length, not a {vector.type}")
    if vector.type.size > MAX_RANK:
        raise FarmError(f"a list has {vector.type.size} sizes; the limit is {MAX_RANK}")
    elements: list[Dim | Node] = []
    for piece in vector.inputs if isinstance(vector.op, ops.Concat) else [vector]:
        if call.builder.can_fold(piece):
            elements += call.dims("sizes", piece)
        else:
            flat = ops.reshape(ops.cast(piece, DType.INT64), [piece.type.size])
            [count] = ops.static(piece.type.size)
            elements += [ops.reshape(ops.cut(flat, {0: (n, 1, 1)}), ()) for n in range(count)]
    return elements


def _sizes(call: Call, elements: Sequence[Dim | Node]) -> list[Dim]:
    return [call.builder.sizes.as_dim(x, call.name) for x in elements]


def _foldable(call: Call, vector: Node) -> Node:
    """A vector that always folds: each size that depends on data is replaced by a run-time symbol."""
    if call.builder.can_fold(vector) or not (sizes := _sizes(call, _elements(call, vector))):
        return vector if vector.type.size else ops.Iota(0)()
    return ops.Concat(0)(*(ops.reshape(_number(size), [1]) for size in sizes))


@CONVERTERS.add("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node) -> Node:
    return generators.constant_of_shape(call, _foldable(call, shape))


@CONVERTERS.add("Tile")
def tile(call: Call, x: Node, repeats: Node) -> Node:
    return shapes.tile(call, x, _foldable(call, repeats))


@CONVERTERS.add("TopK")
def top(call: Call, x: Node, count: Node | None = None) -> list[Node]:
    return ranking.top(call, x, count and _foldable(call, count))


@CONVERTERS.add("Reshape")
def reshape(call: Call, x: Node, shape: Node) -> Node:
    if call.builder.can_fold(shape) and not call.builder.sizes.depends_on_data(
        x.type.size * product(call.dims("shape", shape))
    ):
        return shapes.reshape(call, x, shape)
    asked = _elements(call, shape)
    if not call.integer("allowzero", 0):
        for axis, (size, old) in enumerate(zip(asked, x.shape, strict=False)):
            is_data = isinstance(size, Node)
            asked[axis] = (
                ops.where(_equals(_number(size), 0), _number(old), _number(size)) if is_data else size or old
            )
    if -1 not in asked:
        rest = _number(x.type.size) / -math.prod(map(_number, asked), start=_number(1))
        asked = [ops.where(_equals(n, -1), rest, n) if isinstance(n, Node) else n for n in asked]
    dims = _sizes(call, asked)
    if dims.count(-1) == 1 and 0 not in dims:
        dims[dims.index(-1)] = x.type.size // -product(dims)
    return call.builder.sizes.reshape(x, dims, call.name)


def _equals(x: Node, value: int) -> Node:
    return ops.Equal(x, ops.like(value, x))


@CONVERTERS.add("Expand")
def expand(call: Call, x: Node, shape: Node) -> Node:
    if call.builder.can_fold(shape):
        return shapes.expand(call, x, shape)
    asked = _elements(call, shape)
    for axis in range(-min(x.rank, len(asked)), 0):
        if isinstance(size := asked[axis], Node) and (old := x.shape[axis]) != 1:
            call.builder.sizes.require(ops.where(_equals(size, 1), _number(old), size), old, call.name)
            asked[axis] = old
    return ops.broadcast(x, common_shape(x.shape, tuple(_sizes(call, asked))))


@CONVERTERS.add("Range")
def arange(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    if all(map(call.builder.can_fold, (start, limit, delta))):
        return generators.arange(call, start, limit, delta)
    dtype = ops.common_dtype((start.type, limit.type, delta.type), ops.NUMBERS)
    wide = DType.FLOAT64 if dtype.is_float else DType.INT64
    first, last, step = (ops.cast(ops.reshape(x, ()), wide) for x in (start, limit, delta))
    [count] = _sizes(call, _elements(call, _range_length(first, last, step)))
    return ops.cast(first + ops.cast(ops.Iota(count)(), wide) * step, dtype)


def _range_length(first: Node, last: Node, step: Node) -> Node:
    """The length of `range(first, last, step)`."""
    if step.dtype.is_float:
        count = ops.cast(ops.Ceil((last - first) / step), DType.INT64)
    else:
        count = (last - first + ops.where(step < 0, step + 1, step - 1)) / step
    return ops.Maximum(count, _number(0))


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
        given = _number(index)
        from_start = ops.where(given < 0, given + _number(size), given)
        return ops.Minimum(ops.Maximum(from_start, _number(low)), _number(high))

    cuts: dict[int, ops.Cut] = {}
    for axis, start, end, step in indexing.slice_rows(
        call, x, _elements(call, starts), _elements(call, ends), axes, steps
    ):
        size = x.shape[axis]
        first = clamped(start, size, 0, size if step > 0 else size - 1)
        last = clamped(end, size, 0, size) if step > 0 else clamped(end, size, -1, size - 1)
        count = _range_length(first, last, _number(max(min(step, ops.FAR_END), -ops.FAR_END)))
        begin, length = _sizes(call, [ops.Maximum(first, _number(0)), count])
        cuts[axis] = begin, step, length
    return ops.cut(x, cuts)


def _true_positions(call: Call, mask: Node) -> Node:
    """The indices at which a boolean vector is true. A prefix sum gives each its place in the result."""
    ones = ops.cast(mask, DType.INT64)
    count = call.builder.sizes.as_dim(ops.ReduceSum((0,), False)(ones), call.name)
    places = ops.where(mask, ops.scan(ones, 0, ops.Combine.ADD) - 1, _number(count))
    blank = ops.broadcast(_number(0), [count])
    return ops.scatter(blank, places, ops.positions(mask, 0), ops.Combine.REPLACE, ops.OutOfRange.IGNORE)


@CONVERTERS.add("NonZero")
def non_zero(call: Call, x: Node) -> Node:
    flat = _true_positions(call, ops.reshape(ops.cast(x, DType.BOOL), [x.type.size]))
    row = ops.reshape(flat, [1, *flat.shape])
    indices = [ops.Rem(row / _number(product(x.shape[n + 1 :])), _number(x.shape[n])) for n in range(x.rank)]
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
