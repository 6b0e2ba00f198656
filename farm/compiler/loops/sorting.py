"""The stages of `ArgSort`. A task sorts one row.

An element becomes an *entry*: an integer key that orders as the element does, and then its index. No two
entries are equal, so any sort of them is stable. To find the first 100 of 200,000 elements, a task:

1. cuts the row into about 2,000 blocks, and sorts the blocks by their least keys;
2. goes through the first 100 blocks, and keeps the entries that do not come after the 100th block's least;
3. sorts those, which are usually few more than 100.

If most of the row is wanted, it sorts every entry instead. A few entries are sorted by counting, for each,
those before it. More go through a bitonic network, whose steps are the same for any data and so vectorise.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from farm import ops
from farm.compiler.loops.lower import Lowering
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.tasks import Task, cast, greatest, least, load, position, where
from farm.compiler.loops.terms import Buffer, Checked, Number, Reduce, Store, Term, apply, axis
from farm.ir import Dim, DType, Node
from farm.ir.dims import at_most, minimum

Entry: TypeAlias = Sequence[Term]  # int64s that compare in turn. A 32-bit key shares one with its index.

FEW = 64  # entries, which are quicker to count than to pass through the network
SHORT_ROW = 24  # elements, which are quicker to sort than to cut into blocks
ONE_PASS = 1024  # elements, of which one reduction finds the first sooner than blocks do
LANE_BITS = 3
_I32, _I64 = DType.INT32, DType.INT64
_LAST = Number(_I64, 2**63 - 1)
_INDEX_BITS = 32


def stages(op: ops.ArgSort, x: Node, output: Buffer, lowering: Lowering) -> list[Stage]:
    return _Sorter(op, x, output, lowering).stages()


def _key(value: Term, dtype: DType) -> Term:
    """An int32 or int64 that orders as `value` does. The two zeros are equal, and NaNs are above all."""
    whole = _I64 if dtype.size == 8 else _I32
    if not dtype.is_float:
        flips = dtype.size == whole.size and not dtype.is_signed
        return cast(value, whole) ^ np.iinfo(whole.numpy).min if flips else cast(value, whole)
    if dtype is not dtype.computed:
        value = apply(ops.Cast(dtype), value)  # a 16-bit float may not have been rounded yet
    bits, top = apply(ops.BitCast(dtype.computed, whole), value), np.iinfo(whole.numpy).max
    key = where(bits < 0, bits.like(-top - 1) - bits, bits)
    return where(apply(ops.Equal, value, value), key, top)


def _precedes(a: Entry, b: Entry) -> Term:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | (apply(ops.Equal, a[0], b[0]) & (a[1] < b[1]))


def _in_order(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    choose = partial(where, _precedes(a, b))
    return list(map(choose, a, b)), list(map(choose, b, a))


def _bits_for(count: Term) -> Term:
    """The logarithm of a positive count to base 2, rounded up. It is read from a float's exponent."""
    return (apply(ops.BitCast(DType.FLOAT64, _I64), cast(count * 2 - 1, DType.FLOAT64)) >> 52) - 1023


def _power(bits: Term) -> Term:
    return bits.like(1) << bits


def _with_zero_at(x: Term, bit: Term) -> Term:
    """`x` with a zero inserted at the place of `bit`, a power of two."""
    return x + (x & (bit.like(0) - bit))


class _Sorter:
    def __init__(self, op: ops.ArgSort, x: Node, output: Buffer, lowering: Lowering) -> None:
        self._op, self._x, self._output, self._lowering = op, x, output, lowering
        self._row, self._size = axis("row", x.shape[0]), x.shape[1]
        self._task = task = Task(output, self._row)
        room = self._size * (1 if at_most(self._size, FEW) else 2)  # the network pads to a power of two
        self._entries = [task.buffer(f"entries{n}", _I64, room) for n in range(1 + (x.dtype.size == 8))]
        self._order = task.buffer("order", _I64, self._size)

    def stages(self) -> list[Stage]:
        task, size, wanted = self._task, self._size, self._op.count
        if wanted == 1 and len(self._entries) == 1 and at_most(size, ONE_PASS):
            return [self._least_of_each_row()]
        if at_most(size, SHORT_ROW) or at_most(size, 2 * wanted):
            self._take_all()
            self._sort(size)
        else:
            self._sort(self._take_candidates())
        i = axis("i", wanted)
        index = load(self._order, i)
        if len(self._entries) == 1 and not at_most(size, 2**_INDEX_BITS):
            index = Checked(_I64, args=(position(size) > 2**_INDEX_BITS, index))
        task.run((i,), Store(self._output, self._row * wanted + i, index))
        return task.stages()

    def _key(self, column: Dim) -> Term:
        key = _key(self._lowering.element(self._x, (self._row, column)), self._x.dtype)
        return ~key if self._op.descending else key

    def _entry(self, key: Term, index: Dim | Term) -> Entry:
        index = index if isinstance(index, Term) else position(index)
        return [key, index] if len(self._entries) == 2 else [cast(key, _I64) << _INDEX_BITS | index]

    def _index(self, entry: Entry) -> Term:
        return entry[1] if len(entry) == 2 else entry[0] & 2**_INDEX_BITS - 1

    def _load(self, offset: Dim) -> Entry:
        return [load(buffer, offset) for buffer in self._entries]

    def _load_at(self, index: Term, width: int = 1, lane: Dim = 0) -> Entry:
        def field(buffer: Buffer) -> Term:
            return self._task.at(index, buffer.size, lambda found: load(buffer, found * width + lane))

        return list(map(field, self._entries))

    def _stores(self, offset: Dim, entry: Entry) -> list[Store]:
        return [Store(buffer, offset, x) for buffer, x in zip(self._entries, entry, strict=True)]

    def _stores_at(self, index: Term, entry: Entry, width: int = 1, lane: Dim = 0) -> list[Store]:
        pairs = zip(self._entries, entry, strict=True)
        return [self._task.store_at(buffer, index, x, width, lane) for buffer, x in pairs]

    def _least_of_each_row(self) -> Stage:
        j = axis("j", self._size)
        [entry] = self._entry(self._key(j), j)
        first = Reduce(_I64, ops.Minimum, args=(entry,), dims=(self._size,), binds=(j,))
        return Stage((self._row,), (Store(self._output, self._row, self._index([first])),))

    def _take_all(self) -> None:
        i = axis("i", self._size)
        self._task.run((i,), *self._stores(i, self._entry(self._key(i), i)))

    def _take_candidates(self) -> Dim:
        """Store some entries, among which are all the wanted ones. Returns their number."""
        task, size, wanted = self._task, position(self._size), position(self._op.count)
        taken = task.buffer("taken", _I64, 1)
        # About sqrt(size * wanted / 8) blocks make sorting them cost as much as going through the best.
        bits = greatest((_bits_for(size) + _bits_for(wanted) - 3) >> 1, _bits_for(wanted + (wanted >> 2) + 1))
        length = greatest(((size - 1) >> bits) + 1, 1)
        blocks = (size + length - 1) / length
        pays = (size > SHORT_ROW) & (length > 2) & (blocks > wanted)
        with task.when(pays):
            self._take_from_best_blocks(task.let(blocks), task.let(length), taken)
        with task.when(~pays):
            self._take_all()
            task.run((), Store(taken, 0, size))
        return task.let(load(taken, 0))

    def _take_from_best_blocks(self, blocks: Dim, length: Dim, taken: Buffer) -> None:
        task, wanted = self._task, self._op.count
        block = axis("block", blocks)
        count = minimum(length, self._size - block * length)
        j = axis("j", count)
        key = self._key(block * length + j)
        best = Reduce(key.dtype, ops.Minimum, args=(key,), dims=(count,), binds=(j,))
        bests = task.buffer("bests", key.dtype, self._size)
        task.run((block,), Store(bests, block, best))
        task.run((block,), *self._stores(block, self._entry(load(bests, block), block)))
        self._sort(blocks)
        task.run((), Store(taken, 0, position(0)))
        with task.repeat(position(wanted)) as rank:
            last, chosen = (task.let(load(self._order, n)) for n in (wanted - 1, rank))
            j = axis("j", task.let(position(minimum(length, self._size - chosen * length))))
            key, free = self._key(chosen * length + j), load(taken, 0)
            is_late = _precedes(self._entry(load(bests, last), last), self._entry(key, chosen))
            # Every entry is stored, and the next overwrites one that is not kept. That needs no branch.
            stores = self._stores_at(free, self._entry(key, chosen * length + j))
            task.run((j,), *stores, Store(taken, 0, free + cast(~is_late, _I64)), ordered=j)

    def _sort(self, count: Dim) -> None:
        """Put the indices of the first `count` entries into `order`, sorted as far as they are wanted."""
        if at_most(self._size, FEW):
            self._sort_by_counting(count)
            return
        is_few = position(count) < FEW + 1
        with self._task.when(is_few):
            self._sort_by_counting(self._task.let(position(count)))
        with self._task.when(~is_few):
            self._sort_by_network(count)

    def _sort_by_counting(self, count: Dim) -> None:
        i, j = axis("i", count), axis("j", count)
        before = cast(_precedes(self._load(j), self._load(i)), _I64)
        rank = Reduce(_I64, ops.Add, args=(before,), dims=(count,), binds=(j,))
        ranks = self._task.buffer(f"ranks{count}", _I64, FEW)
        self._task.run((i,), Store(ranks, i, rank))
        index = self._index(self._load(i))
        self._task.run((i,), self._task.store_at(self._order, load(ranks, i), index), ordered=i)

    def _sort_by_network(self, count: Dim) -> None:
        """A place's highest bits choose its lane. So all but four of the passes compare whole vectors."""
        task = self._task
        bits = position(task.let(_bits_for(greatest(position(count), 1))))
        padded, low_bits = task.let(_power(bits)), bits - LANE_BITS

        def address(place: Term) -> Term:
            return (place & _power(low_bits) - 1) << LANE_BITS | place >> low_bits

        i = axis("i", padded - count)
        task.run((i,), *self._stores(count + i, [_LAST] * len(self._entries)))
        # Each phase merges pairs of sorted runs, by comparing along each bit of a place from its own down.
        with task.repeat(bits) as phase, task.repeat(position(phase // 2 + 1)) as done:
            top = greatest(position(phase - 2 * done), 1)
            high, low = address(_power(top)), address(_power(top - 1))
            # A phase first compares each run with the mirror image of the next.
            partner = where(apply(ops.Equal, top, position(phase)), address(_power(top + 1) - 1), high)
            for width, applies in ((1 << LANE_BITS, top < low_bits), (1, ~(top < low_bits))):
                with task.when(applies):
                    masks = (position(task.let(x >> width.bit_length() - 1)) for x in (high, low, partner))
                    self._exchange(padded // (4 * width), width, *masks)
        i = axis("i", self._op.count)
        task.run((i,), Store(self._order, i, self._index(self._load_at(address(position(i))))), ordered=i)

    def _exchange(self, fours: Dim, width: int, high: Term, low: Term, partner: Term) -> None:
        """Two levels of the network, on four vectors at a time. The masks are bits of a vector's address."""
        four, lane = axis("four", fours), axis("lane", width)
        first = _with_zero_at(_with_zero_at(position(four), least(high, low)), greatest(high, low))
        second, third = first | low, (first ^ partner) & ~low
        a, b, c, d = (
            self._load_at(x, width, lane) for x in (first, second, first ^ partner, second ^ partner)
        )
        (a, c), (b, d) = _in_order(a, c), _in_order(b, d)
        results = zip((first, second, third, third | low), (*_in_order(a, b), *_in_order(c, d)), strict=True)
        self._task.run(
            (four, lane), *(x for at, entry in results for x in self._stores_at(at, entry, width, lane))
        )
