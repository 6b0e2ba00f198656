"""Emitting a stage's loops, cut into tiles.

A tile is several points of the loop nest, each a scalar or a vector, that are computed together and share
one reduction loop. Equal loads are made once. With 6 rows by 4 vectors, a MatMul's tile is:

    24 accumulators = 0
    for k:  load 4 vectors of b[k], broadcast 6 scalars a[row, k], and make 24 multiply-adds
    apply the epilogue to each accumulator, and store it

So a register-blocked micro-kernel, a row sum with several accumulators, and a plain vector loop are all the
same code. Smaller tiles take the remainder of each axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import TypeAlias

from farm import ops
from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Evaluator, Point
from farm.compiler.codegen.long_sums import BLOCK_STEPS, is_long
from farm.compiler.codegen.memory import Memory
from farm.compiler.codegen.shuffles import folded, transposed
from farm.compiler.cpu import prefetch
from farm.compiler.cpu.schedule import CACHE_LINE, Tiling
from farm.compiler.loops.reuse import broadcast_loads
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import slope
from farm.compiler.loops.terms import (
    Apply,
    Dot,
    Inside,
    Load,
    Reduce,
    Store,
    Term,
    extent,
    unproved,
)
from farm.ir import Dim, DType, Expr, Symbol, dims
from farm.ir.dims import ceil_divide, substitute, terms_of

# Where a polynomial's constants must stay in registers, an epilogue has room for only this many vectors.
CROWDED_EPILOGUE_VECTORS = 2
MAX_REMAINDER = 5  # rows. Each smaller tile is more code to compile.

Span: TypeAlias = tuple[Dim, Dim]  # start and count


Body: TypeAlias = Callable[[list[Point], list[Value]], list[Value]]


class StageEmitter(Evaluator):
    def __init__(self, stage: Stage, tiling: Tiling, memory: Memory, arithmetic: Arithmetic) -> None:
        super().__init__(stage, memory, arithmetic)
        self._tiling = tiling
        self._lane = memory.lane(tiling.lanes)
        self._next_panels = prefetch.next_panels(stage, tiling)
        self._lines = [*stage.prefetches, *prefetch.further_on(stage, tiling)]
        self._epilogue = prefetch.epilogue(stage, tiling)
        self._rolled = next((x for x in stage.axes if tiling.rolled and x.name == tiling.order[-1]), None)

    def emit(self, spans: Mapping[Symbol, Span], failed: Value) -> Value:
        """Run the stage over these parts of its axes. Returns `failed`, or-ed with any bad index."""
        self._failed = failed
        axes = sorted(self._stage.axes, key=lambda along: self._tiling.order.index(along.name))
        self._nest(
            [(along, spans.get(along, (0, extent(along)))) for along in axes], [Point({})], [], self._tile
        )
        return self._failed

    def _fail(self, fault: Value, point: Point) -> None:
        self._failed |= fault

    def _nest(
        self, loops: Sequence[tuple[Symbol, Span]], points: list[Point], carried: list[Value], body: Body
    ) -> list[Value]:
        """Call `body` on each tile of the loops, threading `carried` through."""
        if not loops:
            return body(points, carried)
        along, (start, count) = loops[0]
        width = self._tiling.lanes if along.name == self._tiling.vector else 1
        lane = self._lane if width > 1 else 0
        end = start + count
        for size, trips, ragged in self._segments(along, count, width):

            def tile(
                first: Dim, carried: list[Value], size: int = size, ragged: bool = ragged
            ) -> list[Value]:
                copies = [
                    Point(
                        {along: first + n + lane},
                        unproved([(end - first - n if ragged else size - n) - 1 - lane]),
                    )
                    for n in range(0, size, width)
                ]
                # In this order a MatMul tile goes row by row, and holds one broadcast at a time.
                tiled = [point | copy for copy in copies for point in points]
                return self._nest(loops[1:], tiled, carried, body)

            if trips == 1:
                carried = tile(start, carried)
            elif trips != 0:
                with self._loop(trips, [self._failed, *carried]) as (loop, trip):
                    self._failed = loop.carried[0]
                    inner = tile(start + trip * size, loop.carried[1:])
                    loop.carried = [self._failed, *inner]
                self._failed, *carried = loop.carried
            start += trips * size
        return carried

    def _segments(self, along: Symbol, count: Dim, width: int) -> Iterator[tuple[int, Dim, bool]]:
        """Cut a loop into whole tiles and a remainder: (tile size, trips, whether it needs a mask) each."""
        step = self._tiling.step(along.name)
        # Tasks take whole tiles, so whichever is last has the axis's own remainder.
        whole = extent(along) if isinstance(count, Expr) and along in self._stage.axes else count
        if isinstance(whole, int):
            sizes = [step, whole % step] if whole % step else [step]
        elif width == 1:
            # A product's small tile waits on its few accumulators, so its remainder should be a single tile.
            most = MAX_REMAINDER if self._stage.contraction and along in self._stage.axes else 2
            sizes = [step, *range(min(step - 1, most), 0, -1)]
        else:
            yield step, count // step, False
            yield width, ceil_divide(count % step, width), True
            return
        for size in sizes:
            yield size, count // size, False
            count = count % size

    def _tile(self, points: list[Point], _: list[Value]) -> list[Value]:
        for point in points:
            self._prefetch(self._epilogue, point)
        for reduce in self._stage.reduces:
            self._reduce(reduce, points)
        self._load_transposed(points)
        row = self._rolled
        first = [point for point in points if not row or point.at[row] == points[0].at[row]]
        if row and len(first) < len(points):
            self._store_by_row(row, first, points)
        else:
            self._store(self._stage.final_stores, points)
        return []

    def _compute(self, term: Term, point: Point) -> Value:
        if not (load := _padded_load(term)):
            return super()._compute(term, point)
        # The load chooses between two addresses. LLVM would make a branch of a choice between two vectors.
        offset, *guard = (substitute(dim, point.at) for dim in load.dims)
        fill = self._value(term.args[2], point)
        return self._memory.load(load.buffer, offset, tuple(guard), point.tail, fill)

    def _store_by_row(self, row: Symbol, first: list[Point], points: list[Point]) -> None:
        """Emit the epilogue once, as a loop over the tile's rows that takes their sums from the stack."""
        f, (reduce,) = self._f, self._stage.reduces
        height, sums = len(points) // len(first), [self._value(reduce, point) for point in points]
        array = f.array(sums)
        width = len(first) if f.target.has_memory_operands else CROWDED_EPILOGUE_VECTORS
        for start in range(0, len(first), width):
            with self._loop(height, [self._failed]) as (loop, down):
                self._failed = loop.carried[0]
                moved = [point | Point({row: point.at[row] + down}) for point in first[start : start + width]]
                for n, point in enumerate(moved, start):
                    total = f.item(array, loop.counter * len(first) + n, sums[0])
                    self._known[self._key(reduce, point)] = total
                self._store(self._stage.final_stores, moved)
                loop.carried = [self._failed]
            (self._failed,) = loop.carried

    def _reduce(self, reduce: Reduce, tile: list[Point]) -> None:
        """One loop nest for all the tile's points."""
        f, tiling, body = self._f, self._tiling, reduce.args[0]
        points = list({self._key(reduce, point): point for point in tile}.values())
        horizontal = any(along.name == tiling.vector for along in reduce.binds)
        in_lanes = horizontal or any(along.name == tiling.vector for along in reduce.symbols)
        identity = f.constant(reduce.identity, reduce.dtype, tiling.lanes if in_lanes else 1)
        slots = tiling.unroll.get(tiling.vector or "", 1) if horizontal else 1
        combine = partial(self._arithmetic.apply, reduce.combine)

        def accumulate(steps: list[Point], totals: list[Value]) -> list[Value]:
            totals = list(totals)
            self._load_by_lane(points, steps)
            for n, step in enumerate(steps):
                self._prefetch(self._next_panels, points[0] | step)
                self._prefetch_lines([point | step for point in points])
                for m, point in enumerate(points):
                    slot = m * slots + n % slots
                    if isinstance(body, Dot) and not step.tail:
                        totals[slot] = self._dot(body, point | step, totals[slot])
                        continue
                    value = self._value(body, point | step)
                    if step.tail:
                        value = self._memory.holds(step.tail).select(value, identity)
                    totals[slot] = combine(value, totals[slot])
            if stores := self._stage.inner_stores:
                self._store(stores, [point | step for step in steps for point in tile])
            return totals

        loops = [
            (r, (0, substitute(count, points[0].at)))
            for r, count in zip(reduce.binds, reduce.dims, strict=True)
        ]
        zeros = [identity] * (len(points) * slots)
        if self._stage.contraction and is_long(reduce, dims.product(count for _, (_, count) in loops)):
            totals = self._nest_in_blocks(loops, zeros, accumulate)
        else:
            totals = self._nest(loops, [Point({})], zeros, accumulate)
        results = []
        for m in range(len(points)):
            parts = totals[m * slots : (m + 1) * slots]
            while len(parts) > 1:
                parts = [*parts[2:], combine(*parts[:2])]
            results += parts
        for point, result in zip(points, folded(results, combine) if horizontal else results, strict=True):
            self._known[self._key(reduce, point)] = result

    def _nest_in_blocks(
        self, loops: Sequence[tuple[Symbol, Span]], zeros: list[Value], body: Body
    ) -> list[Value]:
        """Run a long sum's loops. Inner ones stay whole while they fit in a block, and the next is cut."""
        counts = [count for _, (_, count) in loops]
        cut, size = len(loops) - 1, BLOCK_STEPS
        while cut and (most := dims.bounds(counts[cut])[1]) <= size:
            cut, size = cut - 1, size // max(int(most), 1)

        def blocks(steps: list[Point], _: list[Value]) -> list[Value]:
            with self._loop_over_blocks(counts[cut], size, [self._failed, *zeros]) as (loop, part):
                self._failed = loop.carried[0]
                inner = [(loops[cut][0], (part.first, part.count)), *loops[cut + 1 :]]
                totals = part.totals(self._nest(inner, steps, zeros, body))
                loop.carried = [self._failed, *totals]
            self._failed, *totals = loop.carried
            return totals

        def outer(steps: list[Point], totals: list[Value]) -> list[Value]:
            return [a + b for a, b in zip(totals, blocks(steps, totals), strict=True)]

        return self._nest(loops[:cut], [Point({})], zeros, outer if cut else blocks)

    def _prefetch(self, accesses: Sequence[Load | Store], point: Point) -> None:
        for access in accesses:
            first = {s: substitute(dim, {self._lane: 0}) for s, dim in point.at.items()}  # type: ignore[dict-item]
            self._memory.prefetch(access.buffer, substitute(access.offset, first))

    def _prefetch_lines(self, points: Sequence[Point]) -> None:
        """The stage's own prefetches, once for each line that the points' vectors lie in."""
        for load in self._lines:
            offsets = (substitute(substitute(load.offset, point.at), {self._lane: 0}) for point in points)  # type: ignore[dict-item]
            for offset in dict.fromkeys(offsets):
                if not terms_of(offset).get((), 0) * load.buffer.dtype.size % CACHE_LINE:
                    self._memory.prefetch(load.buffer, offset)

    def _load_by_lane(self, points: list[Point], steps: list[Point]) -> None:
        """Load the scalars that the next steps broadcast as one vector for each row, and pick its lanes."""
        named = {along.name: along for along in (*self._stage.axes, *steps[0].at)}
        depth, vector = named.get(self._tiling.by_lane or ""), named.get(self._tiling.vector or "")
        if not depth or not vector:
            return
        lanes = self._tiling.lanes
        start = steps[0].at[depth]
        count = len({step.at[depth] for step in steps})
        firsts = {start + n for n in range(0, count - lanes + 1, lanes)}
        for load, point, step in product(broadcast_loads(self._stage, vector, depth), points, steps):
            if (first := step.at[depth]) in firsts:
                row = self._value(load, Point({**point.at, **step.at, depth: first + self._lane}))
                for lane in range(lanes):
                    self._known[self._key(load, point | step | Point({depth: first + lane}))] = row.shuffle(
                        [lane]
                    )

    def _load_transposed(self, points: list[Point]) -> None:
        """Where a tile is square, read strided operands along their own rows, and transpose them."""
        named = {along.name: along for along in self._stage.axes}
        across, vector = named.get(self._tiling.transposed or ""), named.get(self._tiling.vector or "")
        if not across or not vector or len(points) != self._tiling.lanes or points[0].tail:
            return
        corner = points[0].at
        for load in self._stage.loads:
            placed = all(s in corner or s in self._memory.values for s in load.symbols)
            if placed and slope(load.offset, across) == 1 and slope(load.offset, vector) not in (0, 1):
                swapped = (
                    {across: corner[across] + self._lane, vector: corner[vector] - self._lane + n}
                    for n in range(len(points))
                )
                rows = [self._compute(load, points[0] | Point(at)) for at in swapped]
                for point, column in zip(points, transposed(rows), strict=True):
                    self._known[self._key(load, point)] = column


def _padded_load(term: Term) -> Load | None:
    """The load, if the term is that load where its guard holds and one plain number elsewhere."""
    match term:
        case Apply(op=ops.Select(), args=(Inside() as inside, Load(width=1) as load, fill)):
            is_plain = load.dtype is load.buffer.dtype is not DType.BOOL
            if is_plain and not fill.symbols and set(inside.dims) == set(load.guard):
                return load
    return None
