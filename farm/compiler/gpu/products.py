"""MatMuls and convolutions on tensor cores. A block computes one tile of the result:

fetch the first tile of each operand
for each `depth` steps of the sum:
    barrier;  put the fetched tiles in shared memory;  barrier
    fetch the next ones
    each warp multiplies its fragments
pass the sums through shared memory, where neighbouring threads take them in vectors for the epilogue
"""

from __future__ import annotations

from itertools import product as pairs

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.long_sums import BLOCK_STEPS, is_long
from farm.compiler.gpu import fragments
from farm.compiler.gpu.block import ROLLED, Block
from farm.compiler.gpu.operands import Operand, Side
from farm.compiler.gpu.schedule import ACCESS_BYTES, WARP, TensorProduct, is_light
from farm.compiler.gpu.tensor_cores import FRAGMENT, PADDING, SHARED_BYTES, planes_of
from farm.compiler.gpu.tiles import Tiles
from farm.compiler.loops.terms import Buffer
from farm.ir import Dim, DType
from farm.ir.dims import bounds, ceil_divide, exact_quotient, minimum, product

_BATCH = 4  # vectors of a light epilogue whose loads are in flight together


class TensorMultiplier(Tiles):
    def __init__(self, schedule: TensorProduct, block: Block) -> None:
        self._tiling = tiling = schedule.tiling
        super().__init__(schedule.stage, block, schedule.rows, schedule.columns, tiling.rows, tiling.columns)
        (self._sum,) = schedule.stage.reduces
        self._dtype, self._length = schedule.dtype, product(self._sum.dims)
        steps = Side(dict(zip(self._sum.binds, self._sum.dims, strict=True)), tiling.depth)
        terms = sorted(self._sum.args[0].args, key=lambda x: schedule.columns[-1] in x.symbols)
        self._lines = [Side(*x) for x in zip(self._sides, (tiling.rows, tiling.columns), strict=True)]
        self._operands = [
            Operand(block, name, term, self._dtype, lines, steps)
            for name, term, lines in zip(("left", "right"), terms, self._lines, strict=True)
        ]
        self._buffers = [buffer for operand in self._operands for buffer in operand.buffers]
        # Warps take turns at the fragments along the rows, the columns and the steps.
        down, across, deep = tiling.warps
        warp = block.thread // WARP
        self._own = [
            block.named(n, count) * FRAGMENT
            for n, count in (
                (warp // (across * deep), down),
                (warp // deep % across, across),
                (warp % deep, deep),
            )
        ]
        self._rows, self._columns, self._steps = (
            range(0, size, FRAGMENT * warps)
            for size, warps in zip((tiling.rows, tiling.columns, tiling.depth), tiling.warps, strict=True)
        )

    def emit(self) -> Dim:
        depth = self._tiling.depth
        trips = ceil_divide(self._length, depth)
        zeros = [self._f.constant(0, DType.FLOAT32)] * (8 * len(self._rows) * len(self._columns))
        if is_long(self._sum, self._length) or bounds(trips)[0] < 1:  # an empty sum must fetch nothing
            with self._loop_over_blocks(trips, BLOCK_STEPS // depth, zeros, *self._buffers) as (loop, part):
                loop.carried = part.totals(self._summed(part.first, part.count, zeros))
            self._finish(loop.carried)
        else:
            self._finish(self._summed(0, trips, zeros))
        return self.blocks

    def _summed(self, first: Dim, count: Dim, zeros: list[Value]) -> list[Value]:
        block, depth, (left, right) = self._block, self._tiling.depth, self._operands

        def fetch(trip: Dim) -> list[Value]:
            start = block.named(first + trip, ceil_divide(self._length, depth)) * depth
            pairs = zip(self._operands, self._corner, strict=True)
            return [
                x for operand, line in pairs for x in operand.fetch(self._value, self._outer, line, start)
            ]

        with self._loop(count, [*zeros, *fetch(0)], *self._buffers) as (loop, trip):
            sums, fetched = loop.carried[: len(zeros)], iter(loop.carried[len(zeros) :])
            loop.metadata = ROLLED
            is_whole = exact_quotient(self._length, depth) is not None
            block.barrier()
            for operand in self._operands:
                operand.put(fetched, depth if is_whole else self._length - (first + trip) * depth)
            block.barrier()
            following = fetch(minimum(trip + 1, count - 1))
            row, column, step = self._own
            for k in self._steps:
                columns = [right.fragment(column + j, step + k) for j in self._columns]
                rows = (left.fragment(row + i, step + k, is_left=True) for i in self._rows)
                both = ((a, b) for a in rows for b in columns)
                sums = [
                    total
                    for n, (a, b) in enumerate(both)
                    for total in fragments.add_products(
                        sums[8 * n : 8 * n + 8], a, b, planes_of(self._dtype)[0]
                    )
                ]
            loop.carried = [*sums, *following]
        return loop.carried[: len(zeros)]

    def _finish(self, sums: list[Value]) -> None:
        """As many rows at a time as shared memory holds, with a copy for each warp that shared their sums."""
        block, memory, tiling = self._block, self._memory, self._tiling
        pitch, deep, height = tiling.columns + PADDING, tiling.warps[2], tiling.rows
        while deep * height * pitch * DType.FLOAT32.size > SHARED_BYTES:
            height //= 2
        block.reuse_shared()
        block.share(tile := Buffer("sums", DType.FLOAT32, deep * height * pitch), tile.size)
        row, column, step = self._own
        lane = block.thread % WARP
        own = (step // FRAGMENT * height + row + lane // 4) * pitch + column + lane % 4 * 2 + memory.lane(2)
        places = list(
            zip(pairs(self._rows, self._columns, (0, 8), (0, 8)), sums[::2], sums[1::2], strict=True)
        )
        for top in range(0, tiling.rows, height):
            block.barrier()
            for (i, j, right, down), *pair in places:
                if top <= i < top + height:
                    memory.store(tile, own + (i - top + down) * pitch + j + right, self._f.pack(pair), ())
            block.barrier()
            self._apply_epilogue(tile, top, height, pitch)

    def _apply_epilogue(self, tile: Buffer, top: int, height: int, pitch: int) -> None:
        block, memory, stores = self._block, self._memory, self._stage.stores
        (rows, columns), size = self._lines, height * self._tiling.columns
        lanes = columns.lanes(
            min(ACCESS_BYTES // max(x.buffer.dtype.size for x in stores), size // block.threads)
        )
        copies = self._tiling.warps[2]
        across, count = self._tiling.columns // lanes, size // lanes // block.threads
        batch = min(count, _BATCH if is_light(self._stage) else 1)
        with self._loop(count // batch, []) as (_, trip):
            points = []
            for n in range(batch):
                row, vector = (
                    block.thread // across + (trip * batch + n) * (block.threads // across),
                    block.thread % across,
                )
                point = self._outer | rows.place(block, self._corner[0] + top, row)
                points.append(point := point | columns.place(block, self._corner[1], vector, lanes))
                offset = row * pitch + vector * lanes + memory.lane(lanes)
                first, *others = (
                    memory.load(tile, offset + k, (), ())
                    for k in range(0, copies * height * pitch, height * pitch)
                )
                self._known[self._key(self._sum, point)] = sum(others, first)
            self._store(stores, points)
