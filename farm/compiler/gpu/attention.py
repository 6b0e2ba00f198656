"""Attention on tensor cores, by an online softmax whose scores never leave the registers.

A warp takes 16 queries. The block's warps share each tile of keys and of values:

    for each tile of the keys that any of the block's queries sees:
        scores = queries @ keysᵀ
        weights = Exp(scores - the top score so far)
        sums = sums * (what the new top shrinks them by) + weights @ values

A thread's sums of one product are, pair by pair, its words of the next product's left operand.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from farm import ops
from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.evaluator import Point
from farm.compiler.gpu import fragments
from farm.compiler.gpu.block import ROLLED, Block, BlockEvaluator
from farm.compiler.gpu.operands import Operand, Side
from farm.compiler.gpu.schedule import WARP, TensorAttention
from farm.compiler.gpu.tensor_cores import FRAGMENT, planes_of
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.terms import Decay, Larger, Number, extent
from farm.ir import Dim, DType
from farm.ir.dims import ceil_divide, product

_F32, _I64 = DType.FLOAT32, DType.INT64


class Attender(BlockEvaluator):
    """A thread has two queries, 8 apart. Its state is their tops, their totals, and then its sums."""

    def __init__(self, schedule: TensorAttention, block: Block) -> None:
        stage, self._attend, self._dtype = schedule.stage, schedule.term, schedule.dtype
        super().__init__(stage, block)
        assert stage.sweep
        (self._query, self._e), (self._key_axis, self._d) = stage.axes, self._attend.binds
        tasks, height = {x: extent(x) for x in stage.sweep.axes}, FRAGMENT * block.threads // WARP
        grid = [product(tasks.values()), ceil_divide(extent(self._query), height)]
        self.blocks = product(grid)
        task, cell = map(block.named, unravel(block.number(self.blocks), grid), grid)
        self._outer = block.place(task, tasks, is_inside=True)
        first = cell * height + block.thread // WARP * FRAGMENT + block.thread % WARP // 4
        self._rows = [
            self._outer | block.place(first + n, {self._query: extent(self._query)}) for n in (0, 8)
        ]
        self._column = block.thread % 4 * 2
        self._tile = Side({self._key_axis: self._attend.dims[0]}, schedule.keys, is_aligned=False)
        self._depth, self._width = (
            Side({x: extent(x)}, -(-ops.static(extent(x))[0] // FRAGMENT) * FRAGMENT)
            for x in (self._d, self._e)
        )
        _, keys, values, *_ = self._attend.args
        self._keys = Operand(block, "keys", keys, self._dtype, self._tile, self._depth)
        self._values = Operand(block, "values", values, self._dtype, self._width, self._tile)
        self._narrow, self._planes = planes_of(self._dtype)
        self._larger, self._decay = (partial(self._arithmetic.apply, op) for op in (Larger(), Decay()))

    def emit(self) -> Dim:
        f, block, size = self._f, self._block, self._tile.size
        (firsts, first), (stops, stop) = self._ends(4, "smin"), self._ends(5, "smax")
        queries = self._queries()
        sinks = [self._value(self._attend.args[6], row) for row in self._rows]
        # Were the top minus infinity, a tile of hidden keys would make the weights NaN.
        lowest = f.constant(float(np.finfo(np.float32).min), _F32)
        tops = [self._arithmetic.apply(ops.Maximum, lowest, sink) for sink in sinks]
        state = [*tops, *[f.constant(0, _F32)] * (2 + self._width.size // 2)]

        def fetch(start: Value) -> list[Value]:
            key = self._memory.bind(start, self._attend.dims[0] + size)
            keys = self._keys.fetch(self._value, self._outer, key, 0)
            return [*keys, *self._values.fetch(self._value, self._outer, 0, key)]

        writes = [x.memory for x in (*self._keys.buffers, *self._values.buffers)]
        known = dict(self._known)
        with f.loop(
            (first < stop).convert("zext", _I64), state, writes
        ) as once:  # with no keys, fetch nothing
            trips = (stop - first + (size - 1)) / size
            with f.loop(trips, [*state, *fetch(first + once.counter)], writes) as loop:
                loop.metadata = ROLLED
                start, fetched = first + loop.counter * size, iter(loop.carried[len(state) :])
                block.barrier()
                self._keys.put(fetched, extent(self._d))
                self._values.put(fetched, self._memory.bind((stop - start).intrinsic("smin", size), size))
                block.barrier()
                following = fetch((start + size < stop).select(start + size, start))
                scores = self._finished(self._scores(queries), start, firsts, stops)
                loop.carried = [*self._mixed(scores, loop.carried[: len(state)]), *following]
            once.carried = loop.carried[: len(state)]
        self._known = known
        self._finish(once.carried, sinks)
        return self.blocks

    def _ends(self, position: int, widest: str) -> tuple[list[Value], Value]:
        """One end of the keys that each query sees, and the widest of those in the block."""
        term, keys = self._attend.args[position], self._memory.index(self._attend.dims[0])
        ends = [self._value(term, row).intrinsic("smax", 0).intrinsic("smin", keys) for row in self._rows]
        if self._query not in term.symbols:
            return ends, ends[0]
        self._block.prepare_to_fold()
        own = ends[0].intrinsic(widest, ends[1])
        return ends, self._block.fold(own, 4, self._block.threads // 4, lambda a, b: a.intrinsic(widest, b))

    def _fragment(self, pairs: Sequence[Value], planes: int) -> fragments.Fragment:
        words = [fragments.cut(pair, self._narrow, planes, self._arithmetic) for pair in pairs]
        return [[bits.reinterpret(DType.UINT32) for bits in plane] for plane in zip(*words, strict=True)]

    def _queries(self) -> list[fragments.Fragment]:
        def element(row: Point, step: int) -> Value:
            along = self._depth.place(self._block, step, self._column)
            value = self._value(self._attend.args[0], Point((row | along).at))
            return self._memory.holds(along.tail).select(value, 0)

        def pairs(k: int) -> list[Value]:
            places = ((row, k + half) for half in (0, 8) for row in self._rows)
            return [self._f.pack([element(row, step), element(row, step + 1)]) for row, step in places]

        return [self._fragment(pairs(k), self._planes) for k in range(0, self._depth.size, FRAGMENT)]

    def _scores(self, queries: Sequence[fragments.Fragment]) -> list[Value]:
        """Four sums for each 8 keys."""
        scores = []
        for key in range(0, self._tile.size, FRAGMENT):
            sums = [self._f.constant(0, _F32)] * 8
            for k, left in enumerate(queries):
                sums = fragments.add_products(
                    sums, left, self._keys.fragment(key, k * FRAGMENT), self._narrow
                )
            scores += sums
        return scores

    def _finished(
        self, sums: Sequence[Value], start: Value, firsts: Sequence[Value], stops: Sequence[Value]
    ) -> list[list[Value]]:
        """Each query's scores, scaled, biased and masked."""
        op, bias, size = self._attend.op, self._attend.args[3], self._tile.size
        own = start + self._memory.index(self._column)
        own_key = self._memory.bind(own, self._attend.dims[0] + size)
        offsets = [n + m for n in range(0, size, 8) for m in range(2)]
        keys = [self._tile.place(self._block, own_key, n) for n in offsets]
        has_bias = not (isinstance(bias, Number) and bias.value == 0)
        rows = []
        for n, row in enumerate(self._rows):
            low, high = (
                (x[n] - own).intrinsic("smax", 0).intrinsic("smin", size).convert("trunc", DType.INT32)
                for x in (firsts, stops)
            )
            scores = []
            for offset, key in zip(offsets, keys, strict=True):
                score = sums[offset // 8 * 4 + 2 * n + offset % 2] * (op.scale / (op.softcap or 1))
                score = self._arithmetic.apply(ops.Tanh, score) * op.softcap if op.softcap else score
                score = score + self._value(bias, Point((row | key).at)) if has_bias else score
                scores.append(((low <= offset) & (high > offset)).select(score, -math.inf))
            rows.append(scores)
        return rows

    def _mixed(self, scores: Sequence[Sequence[Value]], state: Sequence[Value]) -> list[Value]:
        """The tops, the totals and the sums after one more tile. A total is of this thread's keys alone."""
        tops, totals, shrinks, weights = [], [], [], []
        for row, old, total in zip(scores, state[:2], state[2:4], strict=True):
            top = self._block.fold(reduce(self._larger, row, old), 1, 4, self._larger)
            weights.append([self._decay(score - top) for score in row])
            shrinks.append(self._decay(old - top))
            tops.append(top)
            totals.append(sum(weights[-1], total * shrinks[-1]))
        sums = [x * shrinks[n // 2 % 2] for n, x in enumerate(state[4:])]
        for key in range(0, self._tile.size, FRAGMENT):
            pairs = [self._f.pack(row[n : n + 2]) for n in (key // 4, key // 4 + 2) for row in weights]
            # The weights keep float32's precision. They are at most 1, so float16's range is enough.
            left = self._fragment(pairs, 2 if self._narrow is DType.FLOAT16 else 3)
            for n in range(0, len(sums), 8):
                right = self._values.fragment(2 * n, key)
                sums[n : n + 8] = fragments.add_products(sums[n : n + 8], left, right, self._narrow)
        return [*tops, *totals, *sums]

    def _finish(self, state: Sequence[Value], sinks: Sequence[Value]) -> None:
        lanes, points = self._width.lanes(2), []
        has_keys = self._memory.holds([self._attend.dims[0] - 1])
        for n, row in enumerate(self._rows):
            inverse = 1 / (
                self._block.fold(state[2 + n], 1, 4, Value.__add__) + self._decay(sinks[n] - state[n])
            )
            is_defined = inverse < math.inf if self._attend.op.zeroes_nans else has_keys
            for k in range(self._width.size // 8):
                pair = [x * inverse for x in state[4 + 4 * k + 2 * n :][:2]]
                for first, value in enumerate([self._f.pack(pair)] if lanes == 2 else pair):
                    along = self._width.place(self._block, 8 * k + first, self._column // lanes, lanes)
                    points.append(row | along)
                    self._known[self._key(self._attend, points[-1])] = is_defined.select(value, 0)
        self._store(self._stage.stores, points)
