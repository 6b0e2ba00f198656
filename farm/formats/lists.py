"""Lists of tensors and optional values. They exist only while a model is read: a graph has only tensors.

A list of known length is a tuple of nodes, and costs nothing. Any other is *packed* into two tensors. For the
list `[float32[2, 3], float32[1, 3]]`:

    data     float32[9]                 the items' elements, end to end
    sizes    [[2, 2, 3], [2, 1, 3]]     each item's rank, and its shape
    shape    (None, 3)                  what all items are known to share

If ranks differ, each shape is padded with leading axes of 1, as a branch's result is.
An optional value is a list with a flag that says whether it is there. An optional tensor is its only item.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from farm import ops
from farm.errors import FarmError
from farm.formats.builder import Builder, Ranks
from farm.ir import Dim, DType, Node
from farm.ir.dims import maximum, product
from farm.ir.lazy import cached_property

SharedShape: TypeAlias = "tuple[Dim | None, ...]"

pick = ops.Gather(0, ops.OutOfRange.ERROR)


def _number(dim: Dim) -> Node:
    return ops.dim_value(dim, DType.INT64)


def _flag(value: bool) -> Node:
    return ops.constant(value, DType.BOOL)


@dataclass(frozen=True)
class Pack:
    data: Node
    sizes: Node
    shape: SharedShape
    ranks: frozenset[int]  # that its items may have

    @classmethod
    def of(cls, x: Node) -> Pack:
        row = (ops.reshape(_number(dim), (1, 1)) for dim in (x.rank, *x.shape))
        return cls(ops.reshape(x, [x.type.size]), ops.concatenate(1, *row), x.shape, frozenset([x.rank]))

    @classmethod
    def joined(cls, packs: Sequence[Pack]) -> Pack:
        packs = _in_one_form(packs)
        data, sizes = zip(*((x.data, x.sizes) for x in packs), strict=True)
        return replace(packs[0], data=ops.concatenate(0, *data), sizes=ops.concatenate(0, *sizes))

    @property
    def count(self) -> Dim:
        return self.sizes.shape[0]

    @cached_property
    def starts(self) -> Node:
        """Where in `data` each item starts, and then where the last one ends."""
        lengths = ops.ReduceProd((1,), False)(ops.cut(self.sizes, {1: (1, 1, len(self.shape))}))
        return ops.pad(ops.scan(lengths, 0, ops.Combine.ADD), [1], [0])

    def emptied(self) -> Pack:
        sizes = ops.broadcast(_number(0), [0, len(self.shape) + 1])
        return replace(self, data=ops.broadcast(ops.like(0, self.data), [0]), sizes=sizes)

    def at_rank(self, rank: int) -> Pack:
        """With leading axes of 1 added to each shape, or dropped from it."""
        if (added := rank - len(self.shape)) == 0:
            return self
        kept = min(rank, len(self.shape))
        shapes = ops.cut(self.sizes, {1: (1 + len(self.shape) - kept, 1, kept)})
        sizes = ops.concatenate(
            1, ops.crop(self.sizes, [self.count, 1]), ops.pad(shapes, [0, rank - kept], [0, 0], 1)
        )
        return replace(self, sizes=sizes, shape=(*[1] * added, *self.shape[len(self.shape) - kept :]))

    def column(self, axis: int) -> Node:
        """Each item's size on an axis or, for the axis -1, its rank."""
        return ops.reshape(ops.cut(self.sizes, {1: (axis + 1, 1, 1)}), [self.count])

    def item(self, index: Node, builder: Builder, name: str) -> Node:
        def found(vector: Node) -> Dim:
            return builder.sizes.as_dim(pick(vector, index, name=name), name)

        shape = [found(self.column(axis)) if dim is None else dim for axis, dim in enumerate(self.shape)]
        start = found(ops.crop(self.starts, [self.count]))
        x = ops.reshape(ops.cut(self.data, {0: (start, 1, product(shape))}), shape)
        if len(self.ranks) > 1:
            builder.ranks[x] = Ranks(found(self.column(-1)), self.ranks)
        return x

    def between(self, first: Dim, last: Dim, builder: Builder, name: str) -> Pack:
        begin, end = (pick(self.starts, _number(n), name=name) for n in (first, last))
        start, length = (builder.sizes.as_dim(x, name) for x in (begin, end - begin))
        sizes = ops.cut(self.sizes, {0: (first, 1, maximum(last - first, 0))})
        return replace(self, data=ops.cut(self.data, {0: (start, 1, length)}), sizes=sizes)


def _in_one_form(packs: Sequence[Pack], is_local: Callable[[Dim], bool] = lambda _: False) -> list[Pack]:
    ops.common_dtype(tuple(x.data.type for x in packs))
    ranks = frozenset(rank for x in packs for rank in x.ranks)
    packs = [x.at_rank(max(ranks)) for x in packs]
    columns = (set(dims) for dims in zip(*(x.shape for x in packs), strict=True))
    shared = (dims.pop() if len(dims) == 1 else None for dims in columns)
    shape = tuple(None if dim is None or is_local(dim) else dim for dim in shared)
    return [replace(x, shape=shape, ranks=ranks) for x in packs]


class EarlierItemsNeeded(Exception):
    """A loop's body does more to a list than append to it. The argument is the list's `earlier`."""


@dataclass(frozen=True)
class TensorList:
    own: tuple[Node, ...] | Pack = ()
    present: Node | None = None  # a boolean scalar, if the value is optional
    is_tensor: bool = False
    earlier: object = None  # in a loop's body: stands for the items that came before this iteration's `own`

    @property
    def items(self) -> tuple[Node, ...] | Pack:
        if self.earlier:
            raise EarlierItemsNeeded(self.earlier)
        return self.own

    @property
    def length(self) -> Dim:
        return self.items.count if isinstance(self.items, Pack) else len(self.items)

    @cached_property
    def pack(self) -> Pack | None:
        """Its own items. None if there plainly are none, as they then have no dtype or rank."""
        if isinstance(self.own, Pack):
            return self.own
        return Pack.joined([Pack.of(x) for x in self.own]) if self.own else None

    def item(self, index: int | Node, builder: Builder, name: str) -> Node:
        """A negative index counts from the end."""
        if isinstance(self.items, tuple) and isinstance(index, int):
            if -len(self.items) <= index < len(self.items):
                return self.items[index]
        elif self.pack:
            return self.pack.item(index if isinstance(index, Node) else _number(index), builder, name)
        raise FarmError(f"the position is outside a sequence of {self.length} tensors")

    def extended(self, more: TensorList) -> TensorList:
        if isinstance(self.own, tuple) and isinstance(more.items, tuple):
            return replace(self, own=self.own + more.items)
        return replace(self, own=Pack.joined([x for x in (self.pack, more.pack) if x]))

    def between(self, first: Dim, last: Dim, builder: Builder, name: str) -> TensorList:
        if isinstance(self.items, tuple) and isinstance(first, int) and isinstance(last, int):
            return TensorList(self.items[first:last])
        return TensorList(self.pack.between(first, last, builder, name) if self.pack else ())

    def __str__(self) -> str:
        return "an optional" if self.present else "a sequence"


Value: TypeAlias = Node | TensorList


def absent(*, is_tensor: bool) -> TensorList:
    return TensorList((), _flag(False), is_tensor)


def as_tensor(value: Value) -> Node:
    if not isinstance(value, Node):
        raise FarmError(f"it needs a tensor, and is given {value}")
    return value


def as_list(value: Value) -> TensorList:
    if isinstance(value, Node) or value.is_tensor:
        raise FarmError("it needs a sequence, and is given a tensor")
    return value


def tensors_in(value: Value) -> list[Node]:
    """Every tensor of a value that a body may use, and should not compute again."""
    if isinstance(value, Node):
        return [value]
    own = [] if isinstance(value.own, Pack) else list(value.own)
    pack = value.pack if len({x.dtype for x in own}) <= 1 else None
    return [*filter(None, [value.present]), *own, *([pack.data, pack.sizes, pack.starts] if pack else [])]


def alike(values: Sequence[Value], is_local: Callable[[Dim], bool]) -> Sequence[Value]:
    """The values in one form, so that they `flatten` to tensors that can take each other's places.

    A dimension that `is_local` to a body means nothing outside of it, so the items do not share it.
    """
    if all(isinstance(x, Node) for x in values):
        return values
    lists = [TensorList((x,), _flag(True), True) if isinstance(x, Node) else x for x in values]
    if len({x.is_tensor for x in lists}) > 1:
        raise FarmError("a value is a tensor on one path, and a sequence on another")
    if len({x.earlier for x in lists}) > 1:
        raise EarlierItemsNeeded(next(x.earlier for x in lists if x.earlier))
    if any(x.present for x in lists):
        lists = [replace(x, present=x.present or _flag(True)) for x in lists]
    if not (some := next((x.pack for x in lists if x.pack), None)):
        return lists
    packs = _in_one_form([x.pack or some.emptied() for x in lists], is_local)
    return [replace(x, own=pack) for x, pack in zip(lists, packs, strict=True)]


def flatten(values: Sequence[Value]) -> list[Node]:
    """The tensors of values that `alike` has given."""

    def parts(x: Value) -> list[Node | None]:
        if isinstance(x, Node):
            return [x]
        return [x.present, x.pack.data, x.pack.sizes] if x.pack else [x.present]

    return [part for x in values for part in parts(x) if part]


def unflatten(forms: Sequence[Value], tensors: Iterator[Node]) -> list[Value]:
    """Values like `forms`, made of the next `tensors`."""

    def rebuilt(x: TensorList) -> TensorList:
        present = x.present and next(tensors)
        own = replace(x.pack, data=next(tensors), sizes=next(tensors)) if x.pack else ()
        return replace(x, own=own, present=present)

    return [next(tensors) if isinstance(x, Node) else rebuilt(x) for x in forms]


def form_of(value: Value) -> object:
    """What `unflatten` takes from a value."""
    return isinstance(value, Node) or (
        value.present is None,
        value.pack and (value.pack.shape, value.pack.ranks),
    )
