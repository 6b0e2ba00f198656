"""Row blocking: a second level of fusion, for a group whose rows are too large for the cache.

A row is cut into *lines*, and the last stages run on a block of lines at a time. In attention over
`[12, 256, 64]`, a row is a head and a line is a query:

    for each head:
        pack the keys and the values
        for each block of 6 queries:           (the CPU's schedule picks the 6)
            scores = queries @ keys;  weights = Softmax(scores);  result = weights @ values

So each temporary holds 6 x 256 scores, and not 256 x 256.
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
class RowBlocking:
    """The group's stages from `first` on run block by block along their axis `line`.

    Only one block of each `private` buffer is allocated.
    """

    first: int
    line: Symbol
    private: tuple[Buffer, ...]


def block_rows(
    stages: Sequence[Stage], row: Symbol, private: Sequence[Buffer]
) -> tuple[tuple[Stage, ...], RowBlocking | None]:
    """The group's stages, with the blocked ones moved to the end, and their blocking if there is any."""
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
    return (*before, *members), RowBlocking(len(before), line, own)


def _members(stages: Sequence[Stage], row: Symbol) -> dict[int, Symbol]:
    """The last stage and those that feed it line by line, each with the axis that selects its line."""
    last = len(stages) - 1
    spare = [_spare_axes(stage) for stage in stages]
    lines: dict[int, Symbol] = {}
    for new in reversed(range(last)):
        producer, members = stages[new], {last, *lines}
        # Unblocked stages run before every block, so they cannot depend on a blocked one.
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
    """The axes that can be blocked. A block has enough lines for a tile's rows, but not for its columns."""
    reuse = stage.contraction
    return [along for along in stage.tileable if not reuse or along not in reuse.columns]
