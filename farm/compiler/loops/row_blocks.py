"""A second level of grouping, for rows too large for the cache: a few lines of a row at a time.

In attention a row is a head and a line is a query. Keys and values are packed once for the head, and then
only the scores of a few queries ever exist.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import leading_axes
from farm.compiler.loops.terms import Buffer, axis, extent
from farm.ir import Dim, Symbol
from farm.ir.dims import bounds

CACHED_ELEMENTS = 1 << 13  # so many of a row's temporaries stay in the first-level cache anyway


@dataclass(frozen=True)
class Band:
    """A group's stages from `first` on, which have the axis `line`. Only some lines of `private` exist."""

    first: int
    line: Symbol
    private: tuple[Buffer, ...]


def make_band(
    stages: Sequence[Stage], row: Symbol, private: Sequence[Buffer]
) -> tuple[tuple[Stage, ...], Band | None]:
    """A group's stages, with those of its band moved to the end."""
    if bounds(sum((buffer.size // extent(row) for buffer in private), 0))[1] <= CACHED_ELEMENTS:
        return tuple(stages), None
    lines = _members(stages, row)
    before = [stage for n, stage in enumerate(stages) if n not in lines]
    elsewhere = {buffer for stage in before for buffer in stage.reads | stage.writes}
    own = tuple(buffer for buffer in private if buffer not in elsewhere)
    if not lines or not own:
        return tuple(stages), None
    line = axis("line", extent(lines[len(stages) - 1]))
    members = (
        stages[n].reindex({old: line}, (line if along == old else along for along in stages[n].axes))
        for n, old in sorted(lines.items())
    )
    return (*before, *members), Band(len(before), line, own)


def _members(stages: Sequence[Stage], row: Symbol) -> dict[int, Symbol]:
    """The last stage and those that feed it line by line, each with the axis that selects its line."""
    last = len(stages) - 1
    spare = [_spare_axes(stage) for stage in stages]
    lines: dict[int, Symbol] = {}
    for new in reversed(range(last)):
        producer, members = stages[new], {last, *lines}
        # The others run before the whole band, so they cannot wait for a part of it.
        others = (stages[n] for n in range(new + 1, last) if n not in members)
        if any(producer.writes & (other.reads | other.writes) for other in others):
            continue
        accesses: list[tuple[int, Buffer, Dim]] = [
            *(
                (n, x.buffer, x.offset)
                for n in members
                for x in stages[n].loads
                if x.buffer in producer.writes
            ),
            *((new, store.buffer, store.offset) for store in producer.stores),
        ]
        grown = dict(lines)
        for n, buffer, offset in accesses:
            found = leading_axes(offset, buffer.size, [row, *spare[n]])
            if len(found) < 2 or found[0] != row or grown.setdefault(n, found[1]) != found[1]:
                break
        else:
            if last in grown and len(set(map(extent, grown.values()))) == 1:
                lines = grown
    return lines


def _spare_axes(stage: Stage) -> list[Symbol]:
    """A band is tall enough for a contraction's rows, but too narrow for its columns."""
    reuse = stage.contraction
    return [along for along in stage.tileable if not reuse or along not in reuse.columns]
