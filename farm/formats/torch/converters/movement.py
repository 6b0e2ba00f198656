"""Views, copies, and their gradients. A view is a value like any other, until it is a graph's output."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, Value, along, fixed, reshaped, typed
from farm.formats.torch.layouts import Layout
from farm.ir import Dim, DType, Node
from farm.ir.dims import at_most, maximum

CONVERTERS: Table = Converters()

_COPIES = "alias", "detach", "clone", "_to_copy", "lift_fresh", "lift_fresh_copy", "_conj_physical", "expand"
_RESHAPES = "view", "_unsafe_view", "_reshape_alias", "unsqueeze", "squeeze.*"


@CONVERTERS.add(*_COPIES, "prims.convert_element_type", "prims.clone", "prims.view_of")
def same(call: Call, x: Node, *_: object) -> Node:
    return x


@CONVERTERS.add("copy")
def copy(call: Call, _: Node, source: Value, *__: object) -> Node:
    return typed(source, call.dtype)


@CONVERTERS.add(*_RESHAPES, "prims.reshape", "prims.squeeze", "prims.split_dim", "prims.collapse_view")
def reshape(call: Call, x: Node, *_: object) -> Node:
    return reshaped(x, call.shape)


@CONVERTERS.add("view.dtype")
def view_as_dtype(call: Call, x: Node, _: object) -> Node:
    return ops.BitCast(x.dtype, call.dtype)(x)


@CONVERTERS.add("prims.broadcast_in_dim")
def broadcast_in_dim(call: Call, x: Node, shape: Sequence[Dim], axes: Sequence[int]) -> Node:
    sizes = dict(zip(axes, x.shape, strict=True))
    return ops.reshape(x, [sizes.get(n, 1) for n in range(len(shape))])


@CONVERTERS.add("permute", "prims.transpose")
def permute(call: Call, x: Node, order: Sequence[int]) -> Node:
    return ops.transpose(x, [ops.axis_of(n, x.rank) for n in order])


@CONVERTERS.add("transpose.int", "t")
def transpose(call: Call, x: Node, a: int = 0, b: int = -1) -> Node:
    (x, a), (_, b) = along(x, a), along(x, b)
    return ops.transpose(x, [{a: b, b: a}.get(n, n) for n in range(x.rank)])


@CONVERTERS.add("flip", "prims.rev")
def flip(call: Call, x: Node, axes: Sequence[int]) -> Node:
    return ops.cut(
        x, {n: (x.shape[n] - 1, -1, x.shape[n]) for n in ops.axes_of(axes if x.rank else (), x.rank)}
    )


@CONVERTERS.add("repeat")
def repeat(call: Call, x: Node, repeats: Sequence[Dim]) -> Node:
    return ops.tile(ops.reshape(x, (*[1] * (len(repeats) - x.rank), *x.shape)), repeats)


def _start(index: Dim | None, size: Dim) -> Dim:
    return maximum(ops.from_start(index or 0, size), 0)


@CONVERTERS.add("slice.Tensor")
def slice_of(call: Call, x: Node, axis: int, start: Dim | None, _: object, step: int) -> Node:
    x, axis = along(x, axis)
    return ops.cut(x, {axis: (_start(start, x.shape[axis]), fixed(step), call.shape[axis])})


@CONVERTERS.add("select.int")
def select(call: Call, x: Node, axis: int, index: Dim) -> Node:
    x, axis = along(x, axis)
    return ops.cut(x, {axis: (ops.from_start(index, x.shape[axis]), 1, 1)})


@CONVERTERS.add("split.Tensor", "unsafe_split.Tensor", "split_with_sizes", "unbind.int")
def split(call: Call, x: Node, *settings: int) -> list[Node]:
    x, axis = along(x, settings[-1])
    counts = [1 if call.op == "unbind" else call.sizes.dim(part.shape[axis]) for part in call.result]
    starts = accumulate(counts, initial=0)
    return [ops.cut(x, {axis: (start, 1, count)}) for start, count in zip(starts, counts, strict=False)]


@CONVERTERS.add("cat", "prims.cat", "stack")
def concatenate(call: Call, parts: Sequence[Node], axis: int) -> Node:
    shape, axis = call.shape, ops.axis_of(axis, len(call.shape))
    if call.op == "stack":
        parts = [ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts]
    # An empty vector may stand beside tensors of any shape.
    kept = [x for x in parts if x.rank == len(shape)]
    fitted = (ops.fit(x, (*shape[:axis], x.shape[axis], *shape[axis + 1 :])) for x in kept)
    return ops.concatenate(axis, *(ops.cast(x, call.dtype) for x in fitted))


@CONVERTERS.add("constant_pad_nd")
def pad(call: Call, x: Node, widths: Sequence[Dim], value: Value) -> Node:
    """A negative width crops."""
    before, after = ([*[0] * (x.rank - len(widths) // 2), *widths[n::2][::-1]] for n in range(2))
    wider = ops.pad(x, [maximum(n, 0) for n in before], [maximum(n, 0) for n in after], typed(value, x.dtype))
    return ops.cut(wider, {n: (maximum(-before[n], 0), 1, size) for n, size in enumerate(call.shape)})


def _spread(part: Node, axis: int, start: Dim, step: int, size: Dim) -> Node:
    """An axis of `size` zeros, but for `part` at `start`, `start + step` and so on."""
    count, outer, inner = part.shape[axis], part.shape[:axis], part.shape[axis + 1 :]
    if step != 1:
        spaced = ops.pad_axis(ops.reshape(part, (*outer, count, 1, *inner)), axis + 1, 0, step - 1)
        part = ops.reshape(spaced, (*outer, count * step, *inner))
    wider = ops.pad_axis(part, axis, start, maximum(size - start - count * step, 0))
    return ops.crop(wider, (*outer, size, *inner))


@CONVERTERS.add("slice_backward")
def slice_backward(call: Call, dy: Node, _: object, axis: int, start: Dim, __: object, step: int) -> Node:
    size = call.shape[axis]
    return _spread(dy, ops.axis_of(axis, dy.rank), _start(start, size), fixed(step), size)


@CONVERTERS.add("select_backward")
def select_backward(call: Call, dy: Node, shape: Sequence[Dim], axis: int, index: Dim) -> Node:
    axis = ops.axis_of(axis, len(shape))
    part = ops.reshape(dy, (*dy.shape[:axis], 1, *dy.shape[axis:]))
    return _spread(part, axis, ops.from_start(index, shape[axis]), 1, shape[axis])


@CONVERTERS.add("slice_scatter")
def slice_scatter(
    call: Call, x: Node, part: Node, axis: int, start: Dim | None, _: object, step: int
) -> Node:
    x, axis = along(x, axis)
    first, size, part = _start(start, x.shape[axis]), x.shape[axis], ops.cast(part, x.dtype)
    if part.type.size == 0:
        return x
    if step == 1:  # which can write in place
        return ops.UpdateSlice(axis)(x, part, ops.dim_value(first, DType.INT64))
    marks = ops.broadcast(ops.constant(1, DType.BOOL), part.shape)
    marks, part = (_spread(y, axis, first, fixed(step), size) for y in (marks, part))
    return ops.where(marks, part, x)


@CONVERTERS.add("select_scatter")
def select_scatter(call: Call, x: Node, part: Node, axis: int, index: Dim) -> Node:
    x, axis = along(x, axis)
    part = ops.reshape(part, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    return slice_scatter(call, x, part, axis, index, None, 1)


@CONVERTERS.add("diagonal")
def diagonal(call: Call, x: Node, offset: int, a: int, b: int) -> Node:
    a, b = ops.axis_of(a, x.rank), ops.axis_of(b, x.rank)
    last = ops.transpose(x, [*(n for n in range(x.rank) if n not in (a, b)), a, b])
    flat, width = ops.reshape(last, (*last.shape[:-2], x.shape[a] * x.shape[b])), x.shape[b]
    start = offset if fixed(offset) >= 0 else -offset * width
    return ops.Gather(flat.rank - 1, ops.OutOfRange.IGNORE)(
        flat, ops.Iota(call.shape[-1])() * typed(width + 1, DType.INT64) + typed(start, DType.INT64)
    )


@CONVERTERS.add("diagonal_scatter")
def diagonal_scatter(call: Call, x: Node, part: Node, offset: int, a: int, b: int) -> Node:
    a, b = ops.axis_of(a, x.rank), ops.axis_of(b, x.rank)
    order = [*(n for n in range(x.rank) if n not in (a, b)), a, b]
    last = ops.transpose(x, order)
    rows, columns = ops.positions(last, x.rank - 2), ops.positions(last, x.rank - 1)
    values = ops.Gather(part.rank - 1, ops.OutOfRange.IGNORE)(call.wide(part), ops.Minimum(rows, columns))
    result = ops.where(ops.Equal(columns - rows, typed(offset, DType.INT64)), values, call.wide(last))
    return ops.transpose(result, [order.index(n) for n in range(x.rank)])


@CONVERTERS.add("unfold")
def unfold(call: Call, x: Node, axis: int, size: int, step: int) -> Node:
    x, axis = along(x, axis)
    return ops.move_axis(ops.Windows(axis, fixed(size), fixed(step), 1)(x), axis + 1, x.rank)


def _addressed(call: Call, x: Node, view: Layout, offset: Dim | None) -> tuple[Layout, Node, Node]:
    """The operand's layout, its memory as a vector, and the place there of each element of the view."""
    given = call.arguments[0]
    layout = Layout.of(given, call.sizes)
    start = 0 if offset is None else offset - call.sizes.dim(given.storage_offset())
    last = start + sum((size - 1) * step for size, step in zip(view.shape, view.strides, strict=True))
    if not (layout.is_dense and (view.size == 0 or (at_most(0, start) and at_most(last + 1, layout.size)))):
        raise FarmError("it may reach memory outside its operand")
    return layout, ops.reshape(layout.stored(x), (layout.size,)), view.offsets() + typed(start, DType.INT64)


@CONVERTERS.add("as_strided", "prims.as_strided")
def as_strided(call: Call, x: Node, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None) -> Node:
    _, memory, places = _addressed(call, x, Layout(tuple(shape), tuple(strides)), offset)
    return ops.Gather(0, ops.OutOfRange.IGNORE)(memory, places)


@CONVERTERS.add("as_strided_scatter")
def as_strided_scatter(
    call: Call, x: Node, part: Node, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Node:
    layout, memory, places = _addressed(call, x, Layout(tuple(shape), tuple(strides)), offset)
    memory = ops.put(memory, [places], ops.cast(part, x.dtype), ops.Combine.REPLACE, ops.OutOfRange.IGNORE)
    return layout.view(ops.reshape(memory, layout.memory))
