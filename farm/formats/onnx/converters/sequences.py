"""Sequences and optionals. `farm.formats.lists` says how they become tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from farm import ops
from farm.errors import FarmError
from farm.formats.control_flow import by_rank
from farm.formats.converters import Converters
from farm.formats.list_loops import collect
from farm.formats.lists import Pack, TensorList, Value, absent, as_list, as_tensor, pick
from farm.formats.onnx.call import Call, Table, as_node
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide, maximum, minimum, total

CONVERTERS: Table = Converters()

MAX_UNROLLED = 256  # a longer split or map is a loop, which is quicker to compile


@CONVERTERS.add("Identity")
def identity(call: Call, value: Value) -> Value:
    return value


@CONVERTERS.add("Optional")
def optional(call: Call, value: Value | None = None) -> Value:
    """A value that is always there needs no flag."""
    return value or absent(is_tensor=not call.type("type").HasField("sequence_type"))


@CONVERTERS.add("OptionalHasElement")
def has_element(call: Call, value: Value | None = None) -> Node:
    flag = value.present if isinstance(value, TensorList) else None
    return flag or ops.constant(value is not None, DType.BOOL)


@CONVERTERS.add("OptionalGetElement")
def get_element(call: Call, value: Value) -> Value:
    if isinstance(value, Node) or not value.present:
        return value
    if call.builder.fold_scalar(value.present) == 0 or (value.is_tensor and not value.pack):
        raise FarmError("the optional has no value")
    call.builder.sizes.require(value.present, 1, call.name, "the optional has no value")
    return value.item(0, call.builder, call.name) if value.is_tensor else replace(value, present=None)


@CONVERTERS.add("SequenceEmpty", "SequenceConstruct")
def construct(call: Call, *items: Value) -> Value:
    return TensorList(tuple(map(as_tensor, items)))


@CONVERTERS.add("SequenceLength")
def length(call: Call, sequence: Value) -> Node:
    return as_node(as_list(sequence).length)


@CONVERTERS.add("SequenceAt")
def item_at(call: Call, sequence: Value, position: Value) -> Node:
    index = _index(call, position)
    known = call.builder.fold_scalar(index)
    return as_list(sequence).item(known if isinstance(known, int) else index, call.builder, call.name)


@CONVERTERS.add("SequenceInsert")
def insert(call: Call, sequence: Value, item: Value, position: Value | None = None) -> Value:
    added = TensorList((as_tensor(item),))
    if position is None:
        return as_list(sequence).extended(added)
    before, after = _around(call, as_list(sequence), _index(call, position), 0)
    return before.extended(added).extended(after)


@CONVERTERS.add("SequenceErase")
def erase(call: Call, sequence: Value, position: Value | None = None) -> Value:
    before, after = _around(call, as_list(sequence), _index(call, position or as_node(-1)), 1)
    return before.extended(after)


def _index(call: Call, position: Value) -> Node:
    if (x := as_tensor(position)).dtype not in ops.INTEGERS:
        raise FarmError(f"the position is {x.type}, and must be an integer")
    return ops.cast(call.reshape(x, ()), DType.INT64)


def _around(call: Call, items: TensorList, index: Node, skipped: int) -> tuple[TensorList, TensorList]:
    """The items before a position, and those from `skipped` places after it."""
    sizes, count = call.builder.sizes, items.length
    place = call.builder.as_dim(ops.where(index < 0, index + as_node(count), index), call.name)
    outside = maximum(maximum(-place, place + skipped - count), 0)
    sizes.check(outside, call.name, "the position is outside a sequence of {} tensors", [count])
    return items.between(0, place, call.builder, call.name), items.between(
        place + skipped, count, call.builder, call.name
    )


@CONVERTERS.add("SplitToSequence")
def split(call: Call, tensor: Value, lengths: Value | None = None) -> Value:
    x, given = as_tensor(tensor), as_node(1) if lengths is None else as_tensor(lengths)
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    size, drops_axis = x.shape[axis], lengths is None and not call.integer("keepdims", 1)

    def piece(start: Dim, count: Dim) -> Node:
        y = ops.cut(x, {axis: (start, 1, count)})
        return ops.reshape(y, y.shape[:axis] + y.shape[axis + 1 :]) if drops_axis else y

    problem = f"the lengths do not add up to axis {axis}"
    if not given.rank:
        [most] = call.dims("split", given)
        call.require_at_most(1, most, "a piece cannot be empty")
        count, outer = ceil_divide(size, most), [x]

        def nth(index: Node) -> Node:
            start = call.builder.as_dim(index, call.name) * most
            return piece(start, most if size % most == 0 else maximum(minimum(most, size - start), 0))

    elif isinstance(count := given.shape[0], int) and count <= MAX_UNROLLED:
        counts = call.dims("split", given)
        call.require_equal(total(counts), size, problem)
        return TensorList(tuple(map(piece, accumulate(counts, initial=0), counts)))
    else:
        given = ops.cast(given, DType.INT64)
        call.builder.sizes.require(ops.ReduceSum((0,), False)(given), size, call.name, problem)
        outer = [x, given, starts := ops.scan(given, 0, ops.Combine.ADD) - given]

        def nth(index: Node) -> Node:
            return piece(*(call.builder.as_dim(pick(vector, index), call.name) for vector in (starts, given)))

    if isinstance(count, int) and count <= MAX_UNROLLED:
        return TensorList(tuple(nth(as_node(n)) for n in range(count)))
    return collect(call.builder, call.name, count, 1, lambda index: [nth(index)], outer)[0]


@CONVERTERS.add("ConcatFromSequence")
def concat(call: Call, sequence: Value) -> Value:
    items, stacks = as_list(sequence).items, call.integer("new_axis", 0)
    if not items:
        raise FarmError("the sequence is empty")
    if isinstance(items, Pack) and len(items.ranks) > 1:
        return _concatenated_at_each_rank(call, items)
    rank = len(items.shape) if isinstance(items, Pack) else items[0].rank
    axis = ops.axis_of(call.integer("axis"), rank + stacks)
    if isinstance(items, Pack):
        return _concatenated(call, items, axis, stacks)

    def joined(tensors: Sequence[Node]) -> Node:
        if stacks:
            tensors = [ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in tensors]
        return ops.concatenate(axis, *tensors)

    return call.builder.sizes.checked(call.name, items, joined)


def _concatenated_at_each_rank(call: Call, pack: Pack) -> Value:
    def at_rank_of(first: Node) -> list[Value]:
        _require_all(call, pack.column(-1), first.rank, "in their number of axes")
        return [concat(call, TensorList(replace(pack.at_rank(first.rank), ranks=frozenset([first.rank]))))]

    first = pack.item(as_node(0), call.builder, call.name)
    return by_rank(call.builder, call.name, first, at_rank_of, [pack.data, pack.sizes])[0]


def _require_all(call: Call, column: Node, size: Dim, how: str) -> None:
    others = ops.ReduceSum((0,), False)(ops.cast(~ops.Equal(column, as_node(size)), DType.INT64))
    call.builder.sizes.require(others, 0, call.name, f"{{}} of the tensors differ from the first {how}")


def _concatenated(call: Call, pack: Pack, axis: int, stacks: int) -> Node:
    sizes, name = call.builder.sizes, call.name
    sizes.check(maximum(1 - pack.count, 0), name, "the sequence is empty")
    shape = list(pack.shape)
    for n in (n for n, dim in enumerate(shape) if dim is None and (stacks or n != axis)):
        column = pack.column(n)
        shape[n] = dim = sizes.as_dim(pick(column, as_node(0)), name)
        _require_all(call, column, dim, f"on axis {n}")
    known = [dim for dim in shape if dim is not None]
    if len(known) == len(shape):
        stacked = ops.move_axis(call.reshape(pack.data, [pack.count, *known]), 0, axis)
        known[axis : axis + 1] = [dim * pack.count for dim in known[axis : axis + 1]]
        return stacked if stacks else ops.reshape(stacked, known)
    data, whole = pack.data, sizes.as_dim(ops.ReduceSum((0,), False)(pack.column(axis)), name)
    if axis:  # the items' elements interleave, unless their ragged axis comes first
        ragged, outer = replace(pack, shape=tuple(shape)), [pack.data, pack.sizes]

        def moved(index: Node) -> list[Node]:
            return [ops.move_axis(ragged.item(index, call.builder, name), axis, 0)]

        [rows] = collect(call.builder, name, pack.count, 1, moved, [*outer, ragged.starts])
        assert rows.pack
        data = rows.pack.data
    return ops.move_axis(call.reshape(data, [whole, *known]), 0, axis)


@CONVERTERS.add("SequenceMap")
def mapped(call: Call, first: Value, *others: Value) -> Sequence[Value]:
    graph, count = call.graph("body"), as_list(first).length
    for x in others:
        if isinstance(x, TensorList):
            call.require_equal(x.length, count, "the sequences differ in length")

    def results(index: Node) -> Sequence[Node]:
        operands = [x if isinstance(x, Node) else item_at(call, x, index) for x in (first, *others)]
        return call.builder.of_one_rank([as_tensor(x) for x in call.inline(graph, operands)])

    if isinstance(count, int) and count <= MAX_UNROLLED:
        rows = [results(as_node(n)) for n in range(count)]
        return [TensorList(tuple(row[n] for row in rows)) for n in range(len(graph.output))]
    return collect(call.builder, call.name, count, len(graph.output), results, call.used_tensors())
