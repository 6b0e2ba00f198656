"""Fusing consecutive stages row by row, so that their intermediate results stay in cache.

A Softmax of `x[64, 256]` has three stages, each of which reads only one row of the earlier ones' results:

    for row < 64:                              (the parallel loop)
        m[row] = Reduce(Maximum, k, x[row, k])
        s[row] = 1 / Reduce(Add, k, e[row, k] = Exp(x[row, k] - m[row]))
        for j < 256:  y[row, j] = e[row, j] * s[row]

`m`, `e` and `s` are *private*: a thread holds only the rows that it is working on. The same mechanism fuses
LayerNorm by row, and attention by head.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from farm import ops
from farm.compiler.loops.axes import split_axes
from farm.compiler.loops.lower import flat_axis, unravel
from farm.compiler.loops.row_blocks import RowBlocking, block_rows
from farm.compiler.loops.stage import Stage, Sweep
from farm.compiler.loops.strides import leading_axes
from farm.compiler.loops.terms import Buffer, axis, extent
from farm.ir import Dim, Symbol
from farm.ir.dims import bounds, common_factor, product, typical

MIN_ROWS = 8  # fewer would leave threads idle
MAX_STAGES = 32


@dataclass(frozen=True)
class Group:
    """Stages that run in one parallel loop.

    If there is a `row`, it is every stage's first axis, and a task runs all the stages on a few rows. Only
    those rows of the `private` buffers are allocated. The stages of a `Sweep` are a group without a row.
    """

    stages: tuple[Stage, ...]
    row: Symbol | None = None
    private: tuple[Buffer, ...] = ()
    blocking: RowBlocking | None = None

    @property
    def sweep(self) -> Sweep | None:
        return self.stages[0].sweep


def make_groups(
    stages: Sequence[Stage],
    can_join: Callable[[Stage], bool] = lambda _: True,
) -> list[Group]:
    groups: list[Group] = []
    spare = cache(lambda n: _spare_axes(stages[n]))
    stop = len(stages)
    while stop:
        if sweep := stages[stop - 1].sweep:
            groups.append(Group(tuple(x for x in stages if x.sweep is sweep), private=sweep.private))
            stop -= len(groups[-1].stages)
            continue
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
            members, blocking = block_rows(by_row, row, private)
            groups.append(Group(members, row, private, blocking))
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
    """Try to add stage `new` to the group. Returns each member's row axes, or None if it cannot join."""
    producer, members = stages[new], range(new + 1, stop)
    if producer.sweep or producer.ordered or stages[new + 1].ordered:
        return None
    if any(buffer.overwrites in producer.reads for n in members for buffer in stages[n].writes):
        return None
    reads = [(n, x.buffer, x.offset) for n in members for x in stages[n].loads if x.buffer in producer.writes]
    if not reads:
        return None
    grown = dict(leading)
    for n, buffer, offset in [*reads, *((new, store.buffer, store.offset) for store in producer.stores)]:
        reuse = stages[n].contraction
        # A task has whole panels, so decoded ones can pass from stage to stage like rows.
        panels = [x for x in reuse.columns if x != stages[n].vector] if reuse and buffer.is_by_panel else []
        found = leading_axes(offset, buffer.size, [*spare(n), *panels])
        agreed = [a == b for a, b in zip(found, grown.get(n, found), strict=False)]
        grown[n] = found[: [*agreed, False].index(False)]
    return grown if bounds(_rows(grown))[1] >= MIN_ROWS else None


def _rows(leading: Mapping[int, list[Symbol]]) -> Dim:
    return reduce(common_factor, (product(map(extent, axes)) for axes in leading.values()))


def _spare_axes(stage: Stage) -> list[Symbol]:
    """The axes that can select a row, because no tile needs them."""
    if reuse := stage.contraction:
        has_spare_rows = len(reuse.rows) > 1 and typical(extent(reuse.rows[-1])) >= ops.MIN_TILES_APART
        rows = reuse.rows[1:] if has_spare_rows else reuse.rows
        return [along for along in stage.axes if along not in (*rows, *reuse.columns)]
    return [along for along in stage.axes if along != stage.vector or len(stage.axes) == 1]


def _by_row(stage: Stage, leading: list[Symbol], row: Symbol) -> Stage:
    shape = [extent(along) for along in leading]
    per_row = product(shape) // extent(row)
    within, position = flat_axis("j", per_row)
    values = dict(zip(leading, unravel(row * per_row + position, shape), strict=True))
    axes = (row, *within, *(along for along in stage.axes if along not in leading))
    return split_axes(stage.reindex(values, axes), keep=(row,))
