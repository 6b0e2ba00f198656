"""Reading and writing by tensors of indices."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, Value, along, typed
from farm.ir import Dim, DType, Node, broadcast_shapes

CONVERTERS: Table = Converters()

_ERROR = ops.OutOfRange.ERROR
_COMBINES: dict[str | None, ops.Combine] = {
    **dict.fromkeys(("add", "sum", "mean"), ops.Combine.ADD),
    **dict.fromkeys(("multiply", "prod"), ops.Combine.MULTIPLY),
    "amax": ops.Combine.MAXIMUM,
    "amin": ops.Combine.MINIMUM,
    None: ops.Combine.REPLACE,
}


def _not_negative(indices: Node, size: Dim) -> Node:
    """Only `x[indices]` counts from the end. Elsewhere a negative index is out of range."""
    wide = ops.cast(indices, DType.INT64)
    return ops.where(wide < 0, ops.dim_value(size, DType.INT64), wide)


@CONVERTERS.add("embedding")
def embedding(call: Call, table: Node, indices: Node, *_: object) -> Node:
    return index_select(call, table, 0, indices)


@CONVERTERS.add("index_select")
def index_select(call: Call, x: Node, axis: int, indices: Node) -> Node:
    x, axis = along(x, axis)
    return ops.Gather(axis, _ERROR)(x, _not_negative(indices, x.shape[axis]))


@CONVERTERS.add("embedding_dense_backward")
def embedding_backward(call: Call, dy: Node, indices: Node, rows: Dim, padding: Dim, by_count: bool) -> Node:
    indices, dy = ops.cast(indices, DType.INT64), call.wide(dy)
    if padding != -1:
        indices = ops.where(ops.Equal(indices, typed(padding, DType.INT64)), -1, indices)

    def summed(x: Node) -> Node:
        zeros = ops.broadcast(ops.like(0, x), (rows, x.shape[-1]))
        return ops.put(zeros, [indices], x, ops.Combine.ADD, ops.OutOfRange.IGNORE)

    if not by_count:
        return summed(dy)
    one = ops.like(1, dy)
    return summed(dy) / ops.Maximum(summed(ops.broadcast(one, (*indices.shape, 1))), one)


def _coordinates(x: Node, axis: int, indices: Node) -> list[Node]:
    """Each index's own position, with the index itself along `axis`."""
    own = _not_negative(indices, x.shape[axis])
    return [own if n == axis else ops.positions(indices, n) for n in range(x.rank)]


@CONVERTERS.add("gather")
def gather(call: Call, x: Node, axis: int, indices: Node, _: bool) -> Node:
    if indices.type.size == 0:
        return ops.like(0, x)
    x, axis = along(x, axis)
    return ops.take(x, _coordinates(x, axis, along(indices, 0)[0]), _ERROR)


@CONVERTERS.add("scatter.*", "scatter_add", "scatter_reduce.two")
def scatter(
    call: Call,
    x: Node,
    axis: int,
    indices: Node,
    source: Value,
    how: str | None = None,
    with_self: bool = True,
) -> Node:
    if indices.type.size == 0:
        return x
    (x, axis), (indices, _) = along(x, axis), along(indices, 0)
    source, places = typed(source, x.dtype), _coordinates(x, axis, indices)
    updates = ops.crop(source, indices.shape) if source.rank else ops.broadcast(source, indices.shape)

    def combined(old: Node, new: Node, combine: ops.Combine) -> Node:
        if not with_self and combine.function:
            neutral = ops.broadcast(ops.like(ops.identity(combine.function, new.dtype), new), new.shape)
            old = ops.put(old, places, neutral, ops.Combine.REPLACE, _ERROR)
        return ops.put(old, places, new, combine, _ERROR)

    result = combined(x, updates, _COMBINES["add" if call.op == "scatter_add" else how])
    if how != "mean":
        return result
    old, new = (ops.broadcast(ops.like(1, x), y.shape) for y in (x, updates))
    counts = combined(old, new, ops.Combine.ADD)
    return result / counts if x.dtype.is_float else ops.floor_divide(result, counts)


class _Indexed:
    """`x[indices]`, with the indexed axes moved to the front of `x`."""

    def __init__(self, x: Node, indices: Sequence[Node | None]) -> None:
        axes = [n for n, index in enumerate(indices) if index]
        self.indices = [index for index in indices if index]
        if any(index.dtype in (DType.BOOL, DType.UINT8) for index in self.indices):
            raise FarmError("a mask selects as many elements as only a run can tell")
        self.order = [*axes, *(n for n in range(x.rank) if n not in axes)]
        self.x, self.shape = ops.transpose(x, self.order), broadcast_shapes(*(y.shape for y in self.indices))
        # The indices' axes take the place of neighbouring axes, and otherwise come first.
        first, rank = axes[0] if axes[-1] - axes[0] < len(axes) else 0, len(self.shape)
        self.results = [
            *range(rank, rank + first),
            *range(rank),
            *range(rank + first, rank + x.rank - len(axes)),
        ]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(n) for n in range(len(order))]


@CONVERTERS.add("index.Tensor", "_unsafe_index.Tensor")
def index(call: Call, x: Node, indices: Sequence[Node | None]) -> Node:
    found = _Indexed(x, indices)
    return ops.transpose(ops.take(found.x, found.indices, _ERROR), found.results)


@CONVERTERS.add("index_put", "_unsafe_index_put")
def index_put(call: Call, x: Node, indices: Sequence[Node | None], values: Node, accumulates: bool) -> Node:
    values = ops.cast(values, x.dtype)
    match indices:
        case [Node(dtype=DType.BOOL) as mask] if values.type.size == 1:
            mask, value = (
                ops.reshape(mask, (*mask.shape, *[1] * (x.rank - mask.rank))),
                ops.reshape(values, ()),
            )
            return ops.where(mask, x + value if accumulates else value, x)
    found = _Indexed(x, indices)
    shape = (*found.shape, *found.x.shape[len(found.indices) :])
    values = ops.reshape(values, values.shape[max(values.rank - len(shape), 0) :])
    updates = ops.transpose(ops.broadcast(values, [shape[n] for n in found.results]), _inverse(found.results))
    combine = ops.Combine.ADD if accumulates else ops.Combine.REPLACE
    return ops.transpose(ops.put(found.x, found.indices, updates, combine, _ERROR), _inverse(found.order))


@CONVERTERS.add("nll_loss_backward")
def nll_loss_backward(
    call: Call,
    dy: Node,
    x: Node,
    target: Node,
    weights: Node | None,
    reduction: int,
    ignored: Dim,
    count: Node,
) -> Node:
    """A formula for each element, which fuses with the softmax's gradient as a scatter would not."""
    target, dy = ops.reshape(ops.cast(target, DType.INT64), (*x.shape[:-1], 1)), call.wide(dy)
    factor = -ops.reshape(dy, target.shape if dy.rank else ())
    factor = factor / call.wide(count) if reduction == 1 else factor  # 1 is the mean
    if weights:
        factor *= ops.Gather(0, ops.OutOfRange.IGNORE)(call.wide(weights), target)
    whole = DType.INT32 if isinstance(x.shape[-1], int) and x.shape[-1] < 2**31 else DType.INT64
    chosen = ops.cast(ops.where(ops.Equal(target, typed(ignored, DType.INT64)), -1, target), whole)
    return ops.where(ops.Equal(ops.cast(ops.Iota(x.shape[-1])(), whole), chosen), factor, 0)
