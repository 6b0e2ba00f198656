"""Lowering attention's gradients. A task takes one head, a block of queries at a time:

    for each block of queries, over the keys that any of them sees:
        weights = Softmax(scale * queries @ keysᵀ + bias)
        pulls = dy @ valuesᵀ
        d_scores = scale * weights * (pulls - ReduceSum(weights * pulls))
        d_queries = d_scores @ keys;  d_keys += d_scoresᵀ @ queries;  d_values += weightsᵀ @ dy

So it holds two rows of scores for each of the block's queries, which lie in the lanes.
"""

from __future__ import annotations

import math

import numpy as np

from farm import ops
from farm.compiler.loops.attention import block_height, is_plainly, over, product_along, weight_of
from farm.compiler.loops.lower import Lowering, broadcast_index, ravel
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.tasks import Task, cast, greatest, least, load, position, where
from farm.compiler.loops.terms import Buffer, Inside, Larger, Number, Store, Term, axis, unproved
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide, minimum

_I32, _I64 = DType.INT32, DType.INT64


class _Head:
    def __init__(self, node: Node, output: Buffer, lowering: Lowering) -> None:
        assert isinstance(node.op, ops.AttentionGrad)
        self._node, self._scale, self._output, self._lowering = node, node.op.scale, output, lowering
        batch, heads, self._queries, self._size = node.inputs[0].shape
        self._keys, self._dtype = node.inputs[1].shape[2], node.dtype.computed
        self._at = axis("batch", batch), axis("head", heads)
        self._task, self._height = Task(output, *self._at), block_height(self._queries)
        self._i, self._d = axis("i", self._height), axis("d", self._size)

    def _operand(self, n: int, row: Dim, column: Dim, guard: tuple[Dim, ...] = ()) -> Term:
        x = self._node.inputs[n]
        return self._lowering.element(x, broadcast_index((*self._at, row, column), x.shape), guard)

    def _buffer(self, name: str, size: Dim, dtype: DType | None = None) -> Buffer:
        return self._task.buffer(name, dtype or self._dtype, size)

    def _result(self, row: Dim, value: Term) -> Store:
        return Store(self._output, ravel((self._at[0], row, self._at[1], self._d), self._node.shape), value)

    def stages(self) -> list[Stage]:
        task, d, key, zero = self._task, self._d, axis("key", self._keys), Number(self._dtype, 0)
        names = "keys", "values", "d_keys", "d_values"
        held, at = [self._buffer(name, self._keys * self._size) for name in names], key * self._size + d
        for buffer, first in zip(
            held, (self._operand(1, key, d), self._operand(2, key, d), zero, zero), strict=True
        ):
            task.run((key, d), Store(buffer, at, first))
        with task.repeat(position(ceil_divide(self._queries, self._height))) as block:
            self._take_block(block * self._height, *held)
        for n, buffer in enumerate(held[2:]):
            task.run((key, d), self._result(self._queries + n * self._keys + key, load(buffer, at)))
        return task.stages()

    def _take_block(self, top: Dim, keys: Buffer, values: Buffer, d_keys: Buffer, d_values: Buffer) -> None:
        task, i, d, height, size = self._task, self._i, self._d, self._height, self._size
        guard = () if self._queries % height == 0 else (self._queries - 1 - top - i,)
        rows, columns = (
            [self._buffer(f"{x}_{way}", height * size) for x in ("queries", "dy")] for way in "rc"
        )
        for n, by_row, by_column in zip((0, 6), rows, columns, strict=True):
            padded = where(Inside(DType.BOOL, dims=guard), self._operand(n, top + i, d, guard), 0)
            task.run((i, d), Store(by_row, i * size + d, padded))
            task.run((d, i), Store(by_column, d * height + i, load(by_row, i * size + d)))
        first, count, sees = self._find_range(top, guard)
        j = axis("j", count)
        at, of_key = j * height + i, (first + j) * size + d
        weights, pulls = (self._buffer(name, self._keys * height) for name in ("weights", "pulls"))
        scores, products = (
            product_along(d, size, load(x, d * height + i), load(y, of_key))
            for x, y in zip(columns, (keys, values), strict=True)
        )
        scores, bias = scores * self._scale, self._operand(3, top + i, first + j, guard)
        if i in bias.symbols:  # it lies along the keys, so a stage of its own transposes it
            task.run((j, i), Store(weights, at, bias))
            bias = load(weights, at)
        scores, key = scores if is_plainly(bias, 0) else scores + bias, cast(position(first + j), _I32)
        if sees:
            scores = where(~(key < load(sees[0], i)) & (key < load(sees[1], i)), scores, -math.inf)
        task.run((j, i), Store(weights, at, scores))
        task.run((j, i), Store(pulls, at, products))

        largest, inverse, mean = (self._buffer(name, height) for name in ("largest", "inverse", "mean"))
        # Were the largest minus infinity, a query that sees no key would have weights of NaN.
        lowest = float(np.finfo(self._dtype.numpy).min)
        task.run((i,), Store(largest, i, greatest(over(j, count, Larger(), load(weights, at)), lowest)))
        weight = weight_of(load(weights, at), load(largest, i))
        total = over(j, count, ops.Add, weight)
        # The total is 0 if no key is seen, and otherwise at least 1 or else NaN, which must spread.
        share = total.like(1) / where(total < 1, total.like(1), total)
        task.run((i,), Store(weights, at, weight), Store(inverse, i, share))
        task.run(
            (i,),
            Store(mean, i, over(j, count, ops.Add, load(weights, at) * load(pulls, at)) * load(inverse, i)),
        )
        weight = load(weights, at) * load(inverse, i)
        d_score = weight * (load(pulls, at) - load(mean, i)) * self._scale
        task.run((j, i), Store(weights, at, weight), Store(pulls, at, d_score))

        for sums, left, right in ((d_keys, pulls, rows[0]), (d_values, weights, rows[1])):
            added = product_along(i, height, load(left, at), load(right, i * size + d))
            task.run((j, d), Store(sums, of_key, load(sums, of_key) + added))
        task.run(
            (i, d), Store(rows[0], i * size + d, product_along(j, count, load(pulls, at), load(keys, of_key)))
        )
        valid = axis("i", minimum(height, self._queries - top) if guard else height)
        task.run((valid, d), self._result(top + valid, load(rows[0], valid * size + d)))

    def _find_range(self, top: Dim, guard: tuple[Dim, ...]) -> tuple[Dim, Dim, list[Buffer]]:
        """The first key that any query sees, how many follow, and each query's own two ends if it has any."""
        task, i = self._task, self._i
        ends = [self._operand(n, top + i, 0, guard) for n in (4, 5)]
        if is_plainly(ends[0], 0) and is_plainly(ends[1], self._keys):
            return 0, self._keys, []
        own, limits = (
            [self._buffer(x, self._height, _I32) for x in ("first", "stop")],
            self._buffer("limits", 2, _I64),
        )
        for n, (end, widest) in enumerate(zip(ends, (ops.Minimum, ops.Maximum), strict=True)):
            end = least(greatest(end, 0), position(self._keys))
            end = where(Inside(DType.BOOL, dims=unproved(guard)), end, position(self._keys * (1 - n)))
            task.run((i,), Store(own[n], i, cast(end, _I32)))
            task.run((), Store(limits, n, cast(over(i, self._height, widest, load(own[n], i)), _I64)))
        first, stop = load(limits, 0), load(limits, 1)
        return task.let(first), task.let(greatest(stop - first, 0), self._keys), own


def stages(node: Node, buffer: Buffer, lowering: Lowering) -> list[Stage]:
    return _Head(node, buffer, lowering).stages()
