"""Running consecutive stages row by row, so that what passes between them stays in cache.

This one mechanism fuses Softmax and LayerNorm by row, and attention by head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from farm.compiler.loops.axes import split_axes
from farm.compiler.loops.lower import flat_axis, unravel
from farm.compiler.loops.row_blocks import Band, make_band
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import leading_axes
from farm.compiler.loops.terms import Buffer, axis, extent
from farm.ir import Dim, Symbol
from farm.ir.dims import bounds, common_factor, product

MIN_ROWS = 8  # fewer would leave threads idle
MAX_STAGES = 32


@dataclass(frozen=True)
class Group:
    """One parallel loop. With a `row`, every stage has it as its first axis, and a task runs all the
    stages on some rows; only those rows of the `private` buffers ever exist."""

    stages: tuple[Stage, ...]
    row: Symbol | None = None
    private: tuple[Buffer, ...] = ()
    band: Band | None = None


def make_groups(
    stages: Sequence[Stage],
    can_join: Callable[[Stage], bool] = lambda _: True,
) -> list[Group]:
    groups: list[Group] = []
    spare = cache(lambda n: _spare_axes(stages[n]))
    stop = len(stages)
    while stop:
        # Grow backwards from a consumer, which brings in only stages that feed the group.
        start = stop - 1
        leading: dict[int, list[Symbol]] = {}
        while (
            start > max(stop - MAX_STAGES, 0)
            and all(map(can_join, stages[start - 1 : start + 1]))
            and (grown := _grow(stages, start - 1, stop, leading, spare))
        ):
            start, leading = start - 1, grown
        if leading:
            elsewhere = {b for stage in (*stages[:start], *stages[stop:]) for b in stage.reads | stage.writes}
            written = dict.fromkeys(store.buffer for stage in stages[start:stop] for store in stage.stores)
            private = tuple(b for b in written if b.argument is None and b not in elsewhere)
            row = axis("row", _rows(leading))
            by_row = [_by_row(stages[n], leading[n], row) for n in range(start, stop)]
            members, band = make_band(by_row, row, private)
            groups.append(Group(members, row, private, band))
        else:
            groups.append(Group((stages[start],)))
        stop = start
    return groups[::-1]


def _grow(
    stages: Sequence[Stage],
    new: int,
    stop: int,
    leading: Mapping[int, list[Symbol]],
    spare: Callable[[int], list[Symbol]],
) -> dict[int, list[Symbol]] | None:
    """For each member once `new` has joined, the axes that select its row; None if it cannot join."""
    producer, members = stages[new], range(new + 1, stop)
    if producer.ordered or stages[new + 1].ordered:
        return None
    if any(buffer.overwrites in producer.reads for n in members for buffer in stages[n].writes):
        return None
    reads = [(n, x.buffer, x.offset) for n in members for x in stages[n].loads if x.buffer in producer.writes]
    if not reads:
        return None
    grown = dict(leading)
    for n, buffer, offset in [*reads, *((new, store.buffer, store.offset) for store in producer.stores)]:
        found = leading_axes(offset, buffer.size, spare(n))
        agreed = [a == b for a, b in zip(found, grown.get(n, found), strict=False)]
        grown[n] = found[: [*agreed, False].index(False)]
    return grown if bounds(_rows(grown))[1] >= MIN_ROWS else None


def _rows(leading: Mapping[int, list[Symbol]]) -> Dim:
    return reduce(common_factor, (product(map(extent, axes)) for axes in leading.values()))


def _spare_axes(stage: Stage) -> list[Symbol]:
    """The axes that can select a row, because no tile needs them."""
    if reuse := stage.contraction:
        return [along for along in stage.axes if along not in (*reuse.rows, *reuse.columns)]
    return [along for along in stage.axes if along != stage.vector or len(stage.axes) == 1]


def _by_row(stage: Stage, leading: list[Symbol], row: Symbol) -> Stage:
    shape = [extent(along) for along in leading]
    per_row = product(shape) // extent(row)
    within, position = flat_axis("j", per_row)
    values = dict(zip(leading, unravel(row * per_row + position, shape), strict=True))
    axes = (row, *within, *(along for along in stage.axes if along not in leading))
    return split_axes(stage.reindex(values, axes), keep=(row,))
