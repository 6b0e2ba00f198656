"""An operand's way to the tensor cores: from memory to registers, to a shared tile, and out as fragments.

`fetch` and `put` are apart, so that the next tile is on its way while this one is multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Point
from farm.compiler.gpu import fragments
from farm.compiler.gpu.block import Block
from farm.compiler.gpu.schedule import ACCESS_BYTES, WARP
from farm.compiler.gpu.tensor_cores import PADDING, planes_of
from farm.compiler.loops.strides import stride
from farm.compiler.loops.terms import Buffer, Load, Term, subterms, unproved
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import exact_quotient


@dataclass(frozen=True)
class Side:
    """`size` neighbouring points of some axes. If it `is_aligned`, they start at a multiple of `size`."""

    counts: Mapping[Symbol, Dim]
    size: int
    is_aligned: bool = True

    def lanes(self, most: int) -> int:
        """The longest vector that never straddles the end of the last axis."""
        *_, count = self.counts.values()
        fitting = (n for n in (8, 4, 2) if n <= most and exact_quotient(count, n) is not None)
        return next(fitting, 1) if self.is_aligned else 1

    def is_contiguous(self, offsets: Sequence[Dim]) -> bool:
        return any(stride(offset, [*self.counts][-1]) == 1 for offset in offsets)

    def place(self, block: Block, start: Dim, vector: Dim, lanes: int = 1) -> Point:
        """The points of vector number `vector` from `start`. Past the end, they are the last vector's."""
        last = [*self.counts][-1]
        point = block.place(start // lanes + vector, {**self.counts, last: self.counts[last] // lanes})
        return point | Point({last: point.at[last] * lanes + block.memory.lane(lanes)})


class Operand:
    """A tile of `lines` by `steps`. It lies in shared memory as it does in global memory, row by row."""

    def __init__(self, block: Block, name: str, term: Term, dtype: DType, lines: Side, steps: Side) -> None:
        self._block, self._term, self._dtype = block, term, dtype
        offsets = [x.offset for x in subterms([term]) if isinstance(x, Load)]
        self._by_line = lines.is_contiguous(offsets) and not steps.is_contiguous(offsets)
        self._rows, self._columns = rows, columns = (steps, lines) if self._by_line else (lines, steps)
        most = min(ACCESS_BYTES // dtype.size, max(rows.size * columns.size // block.threads, 1))
        self._lanes = columns.lanes(most) if columns.is_contiguous(offsets) else 1
        self._pitch, self._narrow, planes = columns.size + PADDING, *planes_of(dtype)
        self._planes = [Buffer(f"{name}{n}", self._narrow, rows.size * self._pitch) for n in range(planes)]
        for plane in self._planes:
            block.share(plane, plane.size)
        across = columns.size // self._lanes
        count = rows.size * across
        # Spare threads repeat the work of others.
        numbers = [(block.thread + first) % count for first in range(0, count, block.threads)]
        self._vectors = [(number // across, number % across) for number in numbers]

    @property
    def buffers(self) -> list[Buffer]:
        return self._planes

    def fetch(self, value: Callable[[Term, Point], Value], outer: Point, line: Dim, step: Dim) -> list[Value]:
        """This thread's part of the tile that starts at a line and a step, as it is stored."""
        block, (down, along) = self._block, (step, line) if self._by_line else (line, step)
        points = [
            outer
            | self._rows.place(block, down, row)
            | self._columns.place(block, along, vector, self._lanes)
            for row, vector in self._vectors
        ]
        values = (block.arithmetic.narrow(value(self._term, Point(x.at)), self._dtype) for x in points)
        return [block.memory.function.splat(x, self._lanes) for x in values]

    def put(self, fetched: Iterator[Value], steps_left: Dim) -> None:
        """Fill the tile from the next of the `fetched` values, with zeros after so many steps."""
        memory, arithmetic = self._block.memory, self._block.arithmetic
        for (row, vector), bits in zip(self._vectors, fetched, strict=False):
            step = row if self._by_line else vector * self._lanes
            bits = memory.holds(unproved([steps_left - 1 - step])).select(bits, 0)
            value = arithmetic.widen(bits, self._dtype)
            parts = fragments.cut(value, self._narrow, len(self._planes), arithmetic)
            offset = row * self._pitch + vector * self._lanes + memory.lane(self._lanes)
            for plane, part in zip(self._planes, parts, strict=True):
                memory.store(plane, offset, part, ())

    def fragment(self, line: Dim, step: Dim, *, is_left: bool = False) -> fragments.Fragment:
        """The 16 lines and 16 steps from these, counted within the tile."""
        lane = self._block.thread % WARP
        down, along = (lane // 8 % 2, lane // 16) if is_left else (lane // 16, lane // 8 % 2)
        row, line, step = lane % 8, line + 8 * down, step + 8 * along
        offset = (step + row) * self._pitch + line if self._by_line else (line + row) * self._pitch + step
        addresses = (self._block.memory.address(plane, offset) for plane in self._planes)
        return [fragments.load_words(address, transposed=self._by_line) for address in addresses]
