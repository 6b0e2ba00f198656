"""Stages that pass tiles of their operands through shared memory: transposes, MatMuls and convolutions.

For `[1024, 512] @ [512, 1024]`, each block of 256 threads computes 64x64 results:

    for each 16 steps of the sum:
        together, copy 64x16 of the left operand and 16x64 of the right to shared memory;  barrier
        each thread adds 16 products to each of its 4x4 sums;  barrier
    each thread applies the epilogue to its sums, and stores them
"""

from __future__ import annotations

from collections.abc import Iterable

from farm import ops
from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Point
from farm.compiler.codegen.long_sums import BLOCK_STEPS, is_long
from farm.compiler.gpu.block import Block, BlockEvaluator
from farm.compiler.gpu.schedule import SIDE, THREADS, WARP, Product, Transposition
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import stride
from farm.compiler.loops.terms import Buffer, Load, Term, extent, subterms
from farm.ir import Dim, Symbol
from farm.ir.dims import ceil_divide, product


def _counts(axes: Iterable[Symbol]) -> dict[Symbol, Dim]:
    return {along: extent(along) for along in axes}


class Tiles(BlockEvaluator):
    """A block has a tile of rows and columns, at one point of the other axes."""

    def __init__(
        self, stage: Stage, block: Block, rows: Iterable[Symbol], columns: Iterable[Symbol], *sizes: int
    ) -> None:
        super().__init__(stage, block)
        self._sides = _counts(rows), _counts(columns)
        others = _counts(along for along in stage.axes if not any(along in axes for axes in self._sides))
        counts = (ceil_divide(product(x.values()), n) for x, n in zip(self._sides, sizes, strict=True))
        grid = [product(others.values()), *counts]
        self.blocks = product(grid)
        outer, *cells = map(block.named, unravel(block.number(self.blocks), grid), grid)
        self._outer = block.place(outer, others, is_inside=True)
        self._corner = [cell * size for cell, size in zip(cells, sizes, strict=True)]
        self._places: dict[tuple[int, Dim], Point] = {}

    def _along(self, side: int, distance: Dim) -> Point:
        """A row of the tile if `side` is 0, and a column if it is 1."""
        if (side, distance) not in self._places:
            place = self._block.place(self._corner[side] + distance, self._sides[side])
            self._places[side, distance] = self._outer | place
        return self._places[side, distance]

    def _tile(self, name: str, term: Term, size: int) -> Buffer:
        self._block.share(tile := Buffer(name, term.dtype, size), size)
        return tile

    def _put(self, tile: Buffer, offset: Dim, value: Value) -> None:
        self._memory.store(tile, offset, self._arithmetic.narrow(value, tile.dtype), ())

    def _get(self, tile: Buffer, offset: Dim) -> Value:
        return self._arithmetic.widen(self._memory.load(tile, offset, (), ()), tile.dtype)


class Transposer(Tiles):
    def __init__(self, schedule: Transposition, block: Block) -> None:
        super().__init__(schedule.stage, block, [schedule.across], [schedule.vector], WARP, WARP)
        self._loads = schedule.loads

    def emit(self) -> Dim:
        pitch, thread = WARP + 1, self._block.thread  # so that a column's elements are in different banks
        tiles = {load: self._tile(f"tile{n}", load, WARP * pitch) for n, load in enumerate(self._loads)}
        fast, slow = thread % WARP, [thread // WARP + n for n in range(0, WARP, THREADS // WARP)]
        for line in slow:
            for load, tile in tiles.items():
                self._put(
                    tile,
                    line * pitch + fast,
                    self._compute(load, self._along(0, fast) | self._along(1, line)),
                )
        self._block.barrier()
        points = [self._along(0, line) | self._along(1, fast) for line in slow]
        for line, point in zip(slow, points, strict=True):
            for load, tile in tiles.items():
                self._known[self._key(load, point)] = self._get(tile, fast * pitch + line)
        self._store(self._stage.stores, points)
        return self.blocks


class Multiplier(Tiles):
    """Emits a `Product`. A thread's columns are `SIDE` apart, so that a warp's stores are coalesced."""

    def __init__(self, schedule: Product, block: Block) -> None:
        super().__init__(schedule.stage, block, schedule.rows, schedule.columns, *[SIDE * schedule.side] * 2)
        self._side, self._depth, self._lanes = schedule.side, schedule.depth, min(schedule.side, 4)
        self._pitch = SIDE * self._side + self._lanes
        (self._sum,) = schedule.stage.reduces
        self._steps = dict(zip(self._sum.binds, self._sum.dims, strict=True))
        self._operands = sorted(self._sum.args[0].args, key=lambda x: schedule.columns[-1] in x.symbols)
        self._tiles = [
            self._tile(f"tile{n}", x, self._depth * self._pitch) for n, x in enumerate(self._operands)
        ]

    def emit(self) -> Dim:
        f, block, side, lanes = self._f, self._block, self._side, self._lanes
        trips = ceil_divide(product(self._sum.dims), self._depth)
        zeros = [f.constant(0, self._sum.dtype, lanes)] * (side * side // lanes)

        def summed(first: Dim, count: Dim) -> list[Value]:
            with self._loop(count, zeros, *self._tiles) as (loop, trip):
                for n in range(len(self._tiles)):
                    self._fetch(n, (first + trip) * self._depth)
                block.barrier()
                for step in range(self._depth):
                    loop.carried = self._accumulate(step, loop.carried)
                block.barrier()
            return loop.carried

        if is_long(self._sum, product(self._sum.dims)):
            with self._loop_over_blocks(trips, BLOCK_STEPS // self._depth, zeros, *self._tiles) as (
                loop,
                part,
            ):
                loop.carried = part.totals(summed(part.first, part.count))
            totals = loop.carried
        else:
            totals = summed(0, trips)
        sums = (vector.shuffle([lane]) for vector in totals for lane in range(lanes))
        for row in range(side):
            down = self._along(0, block.thread // SIDE * side + row)
            points = [down | self._along(1, block.thread % SIDE + SIDE * column) for column in range(side)]
            self._known.update((self._key(self._sum, point), next(sums)) for point in points)
            self._store(self._stage.stores, points)
        return self.blocks

    def _fetch(self, side: int, start: Dim) -> None:
        """Copy `depth` steps of one operand into its tile, with zeros past the end of the sum."""
        operand, width, last = self._operands[side], SIDE * self._side, self._sum.binds[-1]
        loads = [term for term in subterms([operand]) if isinstance(term, Load)]
        by_step = any(stride(load.offset, last) == 1 for load in loads)
        for first in range(0, width * self._depth, THREADS):
            number = self._block.thread + first
            line, step = (
                (number // self._depth, number % self._depth)
                if by_step
                else (number % width, number // width)
            )
            along = self._block.place(start + step, self._steps)
            value = self._value(operand, Point({**self._along(side, line).at, **along.at}))
            place = line % SIDE * self._side + line // SIDE if side else line
            self._put(
                self._tiles[side], step * self._pitch + place, self._memory.holds(along.tail).select(value, 0)
            )

    def _accumulate(self, step: int, sums: list[Value]) -> list[Value]:
        thread, lane, apply = self._block.thread, self._memory.lane(self._lanes), self._arithmetic.apply
        left, right = (
            [
                self._get(tile, step * self._pitch + own * self._side + first + lane)
                for first in range(0, self._side, self._lanes)
            ]
            for tile, own in zip(self._tiles, (thread // SIDE, thread % SIDE), strict=True)
        )
        factors = [vector.shuffle([n]) for vector in left for n in range(self._lanes)]
        products = [apply(ops.Mul, factor, vector) for factor in factors for vector in right]
        return [apply(ops.Add, *pair) for pair in zip(products, sums, strict=True)]
