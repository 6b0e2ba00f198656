"""Emitting untiled stages: each thread computes one point, or shares its reduction with neighbouring threads.

For the row sums of `x[64, 256]`, 32 threads share each sum, so a block of 256 takes a *batch* of 8 rows:

    total = 0
    for trip < 2:  total += the 4 elements from x[row, 128*trip + 4*(thread % 32)]
    add up the 4 lanes, and then the 32 threads' totals by shuffles
    the first of the 32 stores the result
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Point
from farm.compiler.codegen.long_sums import BLOCK_STEPS, is_long
from farm.compiler.codegen.shuffles import folded
from farm.compiler.codegen.sweeps import emit_sweep
from farm.compiler.gpu.block import Block, BlockEvaluator
from farm.compiler.gpu.schedule import THREADS, WARP, Rows, Swept, Walk
from farm.compiler.loops.terms import Load, Reduce, Term, extent, subterms, unproved
from farm.ir import Dim, Symbol
from farm.ir.dims import ceil_divide, product, substitute


def emit_walk(walk: Walk, block: Block) -> Dim:
    """Emit a walk as a whole launch. Returns the number of blocks, as each emitter does."""
    walker = _Walker(walk, block, THREADS, Point({}))
    blocks = ceil_divide(walker.points, walker.together)
    walker.emit_batch(block.number(blocks))
    return blocks


def emit_rows(rows: Rows, block: Block) -> Dim:
    count, teams = extent(rows.row), THREADS // rows.team
    blocks, team = ceil_divide(count, teams), block.thread // rows.team
    row = block.place(block.number(blocks) * teams + team, {rows.row: count})
    for buffer in rows.private:
        size = buffer.size // count
        block.share(buffer, size, teams, team, row.at[rows.row] * size)
    for n, walk in enumerate(rows.walks):
        if n:
            block.barrier()
        _Walker(walk, block, rows.team, row).emit_all_batches()
    return blocks


def emit_swept(swept: Swept, block: Block) -> Dim:
    sweep, memory = swept.sweep, block.memory
    blocks = product(map(extent, sweep.axes))
    task = block.number(blocks)
    for buffer in sweep.private:
        if swept.is_shared:
            block.share(buffer, buffer.size)
        else:  # the scratch has a copy for each block
            memory.bases[buffer] = memory.bases[buffer][0], -task * buffer.size
    walkers = [_Walker(walk, block, THREADS, Point({})) for walk in swept.walks]

    def emit(n: int, _: list[Value]) -> list[Value]:
        walkers[n].emit_all_batches()
        block.barrier()
        return []

    def evaluate(n: int, term: Term) -> Value:
        value = walkers[n].scalar(term)
        if any(isinstance(x, Load) for x in subterms([term])):
            block.barrier()  # every thread must have read it before one of them stores again
        return value

    stages = [walk.stage for walk in swept.walks]
    emit_sweep(sweep, stages, memory, task, emit, evaluate, [], [block.exchange.memory])
    return blocks


class _Walker(BlockEvaluator):
    """Emits one walk for a team of threads. `start` fixes some of the stage's axes."""

    def __init__(self, walk: Walk, block: Block, team: int, start: Point) -> None:
        super().__init__(walk.stage, block)
        self._walk, self._start, self._lane = walk, start, block.memory.lane(walk.lanes)
        free = [along for along in walk.stage.axes if along not in (*start.at, walk.stage.ordered)]
        self._counts = self._in_vectors(free, [extent(along) for along in free])
        self.points, self.together = product(self._counts.values()), team // walk.split
        # Neighbouring threads follow the vector axis, be it the stage's or the reduction's.
        self._apart = 1 if walk.is_horizontal else self.together
        self._member = block.thread // self._apart % walk.split
        self._slot = block.thread // (walk.split if walk.is_horizontal else 1) % self.together
        if walk.split > 1 and self._apart * walk.split > WARP:
            block.prepare_to_fold()

    def _in_vectors(self, axes: Sequence[Symbol], counts: Sequence[Dim]) -> dict[Symbol, Dim]:
        vector = self._walk.vector
        pairs = sorted(zip(axes, counts, strict=True), key=lambda pair: pair[0] == vector)
        return {along: count // self._walk.lanes if along == vector else count for along, count in pairs}

    def _spread(self, point: Point) -> Point:
        if (vector := self._walk.vector) is None or vector not in point.at:
            return point
        return point | Point({vector: point.at[vector] * self._walk.lanes + self._lane})

    def _repeat(
        self, trips: Dim, carried: list[Value], body: Callable[[Dim, list[Value]], list[Value]]
    ) -> list[Value]:
        if trips == 1:
            return body(0, carried)
        with self._loop(trips, carried, self._block.exchange) as (loop, trip):
            loop.carried = body(trip, loop.carried)
        return loop.carried

    def emit_all_batches(self) -> None:
        self._repeat(ceil_divide(self.points, self.together), [], lambda batch, _: self.emit_batch(batch))

    def emit_batch(self, batch: Dim) -> list[Value]:
        point = self._start | self._spread(
            self._block.place(batch * self.together + self._slot, self._counts)
        )
        if (ordered := self._stage.ordered) is None:
            return self._finish(point)
        return self._repeat(extent(ordered), [], lambda step, _: self._finish(point | Point({ordered: step})))

    def _finish(self, point: Point) -> list[Value]:
        for reduce in self._stage.reduces:
            self._known[self._key(reduce, point)] = self._reduce(reduce, point)
        self._store(self._stage.final_stores, [point | Point({}, unproved([-self._member]))])
        return []

    def _reduce(self, reduce: Reduce, point: Point) -> Value:
        walk, combine = self._walk, partial(self._arithmetic.apply, reduce.combine)
        counts = self._in_vectors(reduce.binds, [substitute(count, point.at) for count in reduce.dims])
        length = product(counts.values())
        lanes = walk.lanes if walk.vector in (*reduce.binds, *reduce.symbols) else 1

        def accumulate(trip: Dim, totals: list[Value]) -> list[Value]:
            number = self._block.named(trip * walk.split + self._member, length)
            step = point | self._spread(self._block.place(number, counts, is_inside=True))
            total = combine(self._value(reduce.args[0], step), totals[0])
            self._store(self._stage.inner_stores, [step])
            return [total]

        identity = self._f.constant(reduce.identity, reduce.dtype, lanes)
        trips = ceil_divide(length - self._member, walk.split)

        def summed(first: Dim, count: Dim) -> list[Value]:
            return self._repeat(count, [identity], lambda trip, totals: accumulate(first + trip, totals))

        if self._stage.contraction and is_long(reduce, length // walk.split):
            with self._loop_over_blocks(trips, BLOCK_STEPS, [identity], self._block.exchange) as (loop, part):
                loop.carried = part.totals(summed(part.first, part.count))
            (total,) = loop.carried
        else:
            (total,) = summed(0, trips)
        if walk.is_horizontal:
            (total,) = folded([total], combine)
        return self._block.fold(total, self._apart, walk.split, combine)
