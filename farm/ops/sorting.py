"""The largest or smallest elements, in order. The number of steps does not grow with a dynamic size."""

from __future__ import annotations

import math

from farm.ir import Dim, DType, Node
from farm.ir.dims import bounds, ceil_divide, minimum
from farm.ops.build import broadcast, constant, dim_value, pad, reshape, where
from farm.ops.elementwise import Equal, Maximum, Minimum, Rem
from farm.ops.indexing import concatenate, positions, take
from farm.ops.leaves import Iota
from farm.ops.movement import Gather, OutOfRange
from farm.ops.reductions import ReduceMax, ReduceMin, ReduceSum, identity
from farm.ops.sequential import Combine, scatter

_FEW = 8  # elements, which are quicker to pick one by one than to sort out
_FAN_IN = 8  # runs that one round merges
_MOST_ROUNDS = 7  # the last merges however many runs are left, which is few below 2**21 elements


def top_k(x: Node, k: Dim, *, largest: bool) -> tuple[Node, Node]:
    """The first `k` of each row of a matrix once it is sorted, and the columns that they came from.

    Equal elements keep their order, and NaN is above every number.
    """
    return (
        _by_selection(x, k, largest)
        if isinstance(k, int) and 0 < k <= _FEW
        else _by_merge_sort(x, k, largest)
    )


def _by_selection(x: Node, k: int, largest: bool) -> tuple[Node, Node]:
    combine, extreme = (Maximum, ReduceMax) if largest else (Minimum, ReduceMin)
    column, size = positions(x, 1), dim_value(x.shape[1], DType.INT64)
    free, chosen = constant(1, DType.BOOL), []
    for _ in range(k):
        candidates = where(free if largest else free & Equal(x, x), x, identity(combine, x.dtype))
        found = Equal(x, extreme((1,), True)(candidates))
        found = found | ~Equal(x, x) if largest else found
        # If only NaNs are left, none is found and the first is taken.
        first = ReduceMin((1,), True)(where(free, where(found, column, column + size), size * 2))
        chosen.append(Rem(first, size))
        free &= ~Equal(column, chosen[-1])
    columns = concatenate(1, *chosen)
    return take(x, [positions(x, 0), columns], OutOfRange.IGNORE), columns


def _by_merge_sort(x: Node, k: Dim, largest: bool) -> tuple[Node, Node]:
    """A merge sort that cuts each run to `k`, and in which every element finds its own place."""
    rows, runs = x.shape
    last = (
        math.nan if x.dtype.is_float and not largest else identity(Maximum if largest else Minimum, x.dtype)
    )
    keys, columns = (reshape(y, (rows, runs, 1)) for y in (x, broadcast(Iota(runs)(), x.shape)))
    for done in range(_MOST_ROUNDS):
        final = bounds(runs)[1] <= _FAN_IN or done == _MOST_ROUNDS - 1
        groups, fan_in = (1, runs) if final else (ceil_divide(runs, _FAN_IN), _FAN_IN)
        length = keys.shape[2]
        kept = k if final else minimum(_FAN_IN ** (done + 1), k)
        keys, columns = (
            reshape(pad(y, (0, 0, 0), (0, groups * fan_in - runs, 0), fill), (rows * groups, fan_in, length))
            for y, fill in ((keys, last), (columns, 0))
        )
        ranks, room = _ranks(keys, largest), dim_value(kept, DType.INT64)
        places = where(ranks < room, positions(ranks, 0) * room + ranks, -1)
        keys, columns = (_placed(y, places, (rows, groups, kept)) for y in (keys, columns))
        if final:
            break
        runs = groups
    return reshape(keys, (rows, k)), reshape(columns, (rows, k))


def _ranks(keys: Node, largest: bool) -> Node:
    """For sorted runs `[groups, runs, length]`, how many of its group go before each element."""
    groups, runs, length = keys.shape
    flat, own = reshape(keys, (keys.type.size,)), reshape(keys, (groups, 1, runs * length))
    size = dim_value(length, DType.INT64)
    group = positions(own, 0) * dim_value(runs * length, DType.INT64)
    own_place, run_start = group + positions(own, 2), group + positions(keys, 1) * size
    # A binary search of every run for every element.
    count = constant(0, DType.INT64)
    for bit in reversed(range(max(int(bounds(length)[1]), 1).bit_length())):
        more = count + (1 << bit)
        place = run_start + more - 1
        other = Gather(0, OutOfRange.IGNORE)(flat, place)
        low, high = (own, other) if largest else (other, own)
        ahead = where(place < own_place, ~_below(high, low), _below(low, high))
        count = where((more <= size) & ahead, more, count)
    return ReduceSum((1,), False)(count)


def _below(a: Node, b: Node) -> Node:
    return ~(a >= b) & Equal(a, a) if a.dtype.is_float else a < b


def _placed(x: Node, places: Node, shape: tuple[Dim, Dim, Dim]) -> Node:
    blank = broadcast(constant(0, x.dtype), (shape[0] * shape[1] * shape[2],))
    places, x = (reshape(y, (x.type.size,)) for y in (places, x))
    return reshape(scatter(blank, places, x, Combine.REPLACE, OutOfRange.IGNORE), shape)
