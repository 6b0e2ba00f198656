"""Ops that keep some of their data, so that the data decides the size of their results."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats import control_flow
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, as_node
from farm.ir import DType, Node
from farm.ir.dims import minimum, product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

_I64 = DType.INT64
_IGNORE = ops.OutOfRange.IGNORE


def _pick(x: Node, *indices: Node) -> Node:
    return ops.take(x, indices, _IGNORE)


def _placed(x: Node, places: Node, like: Node) -> Node:
    """A vector as long as `like`, with each element of `x` at its place, if it has that place."""
    return ops.scatter(ops.broadcast(ops.like(0, x), like.shape), places, x, ops.Combine.REPLACE, _IGNORE)


def _true_positions(call: Call, mask: Node) -> tuple[Node, Node]:
    """The indices at which a vector is true; and for each element, the number of the last true one so far."""
    ones = ops.cast(mask, _I64)
    count = call.builder.sizes.as_dim(ops.ReduceSum((0,), False)(ones), call.name)
    numbers = ops.scan(ones, 0, ops.Combine.ADD) - 1
    return _placed(ops.positions(mask, 0), ops.where(mask, numbers, -1), ops.Iota(count)()), numbers


def _scalar(name: str, x: Node | None, dtype: DType) -> Node:
    if x is None:
        return ops.constant(0, dtype)
    equate(x.type.size, 1, f'"{name}" must be one number')
    return ops.cast(ops.reshape(x, ()), dtype)


@CONVERTERS.add("NonZero")
def non_zero(call: Call, x: Node) -> Node:
    flat, _ = _true_positions(call, ops.reshape(ops.cast(x, DType.BOOL), [x.type.size]))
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
    kept, _ = _true_positions(call, ops.crop(condition, [minimum(condition.shape[0], x.shape[axis])]))
    return ops.Gather(axis, ops.OutOfRange.ERROR)(x, kept)


@CONVERTERS.add("NonMaxSuppression")
def non_max_suppression(
    call: Call,
    boxes: Node,
    scores: Node,
    limit: Node | None = None,
    overlap: Node | None = None,
    least_score: Node | None = None,
) -> Node:
    ops.common_dtype((boxes.type, scores.type), ops.FLOATS)
    if boxes.rank != 3 or scores.rank != 3:
        raise FarmError("the boxes must be [batch, boxes, 4], and the scores [batch, classes, boxes]")
    batch, classes, size = scores.shape
    for given, wanted in zip(boxes.shape, (batch, size, 4), strict=True):
        equate(given, wanted, "there must be four numbers for each box that has scores")
    rows = ops.reshape(ops.widen(scores), (batch * classes, size))
    if least_score is None:
        counts, candidates = ops.broadcast(ops.dim_value(size, _I64), rows.shape[:1]), size
    else:
        passes = rows > _scalar("score_threshold", least_score, rows.dtype)
        rows, counts = (
            ops.where(passes, rows, float("-inf")),
            ops.ReduceSum((1,), False)(ops.cast(passes, _I64)),
        )
        most = ops.Maximum(ops.ReduceMax((0,), False)(counts), ops.like(0, counts))
        candidates = minimum(call.builder.sizes.as_dim(most, call.name), size)
    order = ops.ArgSort(candidates, descending=True)(rows)
    per_image = ops.dim_value(classes, _I64)
    ranked = _pick(_corners(call, ops.widen(boxes)), ops.positions(order, 0) / per_image, order)
    limit, overlap = (
        _scalar("max_output_boxes_per_class", limit, _I64),
        _scalar("iou_threshold", overlap, rows.dtype),
    )
    kept = ops.Suppress()(ranked, counts, limit, overlap)
    found, _ = _true_positions(call, ops.reshape(kept, [kept.type.size]))
    found = ops.reshape(found, (*found.shape, 1))
    row, box = found / ops.dim_value(candidates, _I64), _pick(ops.reshape(order, [order.type.size]), found)
    return ops.concatenate(1, row / per_image, ops.Rem(row, per_image), box)


def _corners(call: Call, boxes: Node) -> Node:
    """Each box as its least corner and then its greatest."""
    first, second = (ops.cut(boxes, {2: (start, 1, 2)}) for start in (0, 2))
    if call.integer("center_point_box", 0):
        return ops.concatenate(2, first - second / 2, first + second / 2)
    return ops.concatenate(2, ops.Minimum(first, second), ops.Maximum(first, second))


@CONVERTERS.add("Unique")
def unique(call: Call, x: Node) -> list[Node]:
    """NaNs equal each other here, and sort last."""
    if not call.has("axis"):
        x = ops.reshape(x, [x.type.size])
    axis = ops.axis_of(call.integer("axis", 0), x.rank)
    others = [n for n in range(x.rank) if n != axis]
    size = x.shape[axis]
    rows = ops.reshape(ops.transpose(x, [axis, *others]), (size, product(x.shape[n] for n in others)))
    order, place = _dictionary_order(call, rows), ops.Iota(size)()
    own, previous = _pick(rows, order), _pick(rows, _pick(order, place - 1))
    differs = ~ops.Equal(own, previous) & (ops.Equal(own, own) | ops.Equal(previous, previous))
    starts, groups = _true_positions(call, ops.ReduceMax((1,), False)(differs) | (place < 1))
    following, count = ops.positions(starts, 0) + 1, ops.dim_value(starts.shape[0], _I64)
    counts = ops.where(following < count, _pick(starts, following), ops.dim_value(size, _I64)) - starts
    firsts = _pick(order, starts)
    if not call.integer("sorted", 1):
        as_found = ops.sorting_order(firsts)
        firsts, counts = _pick(firsts, as_found), _pick(counts, as_found)
        groups = _pick(_placed(ops.positions(starts, 0), as_found, starts), groups)
    return [ops.Gather(axis, _IGNORE)(x, firsts), firsts, _placed(groups, order, order), counts]


def _dictionary_order(call: Call, rows: Node) -> Node:
    """The indices that sort a matrix's rows. The sort is stable, so it takes each column from the last."""
    size, width = rows.shape
    if width == 1:
        return ops.sorting_order(ops.reshape(rows, [size]))
    always, columns = ops.constant(1, DType.BOOL), ops.dim_value(width, _I64)

    def by_column(done: Node, state: Sequence[Node]) -> control_flow.Iteration:
        keys = _pick(rows, state[0], columns - 1 - done)
        return control_flow.Iteration(always, [_pick(state[0], ops.sorting_order(keys))])

    return control_flow.loop(call.builder, call.name, by_column, columns, always, [ops.Iota(size)()], [rows])[
        0
    ]
