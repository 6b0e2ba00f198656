"""Expanders of the ops on quantised tensors."""

from __future__ import annotations

import math

from farm import ops
from farm.ir import Dim, DType, Node
from farm.workers.expanders.registry import expander

DOT_LENGTH = 32  # the longest integer sum that the compiler unrolls within a sum of floats


@expander(ops.Dequantize, widen=False)
def dequantize(op: ops.Dequantize, values: Node, zero: Node, scale: Node | None = None) -> Node:
    wide = op.dtype.computed

    def spread(factor: Node, dtype: DType) -> Node:
        return ops.spread_blocks(ops.cast(factor, dtype), op.blocks, values.shape)

    exact = wide if zero.dtype.is_float else DType.INT32
    centred = ops.cast(ops.cast(values, exact) - spread(zero, exact), wide)
    return centred * spread(scale, wide) if scale else centred


@expander(ops.BlockMatMul, widen=False)
def block_matmul(op: ops.BlockMatMul, a: Node, a_scale: Node, b: Node, b_zero: Node, b_scale: Node) -> Node:
    (rows, depth), columns, wide = a.shape, b.shape[1], a_scale.dtype.computed
    length = math.gcd(op.block, DOT_LENGTH)
    count = depth // length

    def by_part(factor: Node, dtype: DType, size: Dim) -> Node:
        """A factor with a row for each block, as one with a row for each of the shorter sums."""
        return ops.spread_blocks(ops.cast(factor, dtype), (op.block // length, 1), (count, size))

    def of_b(factor: Node, dtype: DType) -> Node:
        spread = by_part(factor, dtype, columns)
        return ops.reshape(spread, (spread.shape[0], 1, spread.shape[1]))

    parts = ops.reshape(a, (rows, count, length))
    sums = ops.MatMul(DType.INT32)(ops.transpose(parts, (1, 0, 2)), ops.reshape(b, (count, length, columns)))
    totals = ops.transpose(ops.ReduceSum((2,), True)(ops.cast(parts, DType.INT32)), (1, 0, 2))
    centred = ops.cast(sums - totals * of_b(b_zero, DType.INT32), wide)
    left = by_part(ops.swap_last_axes(a_scale), wide, rows)
    return ops.ReduceSum((0,), False)(centred * of_b(b_scale, wide) * ops.reshape(left, (*left.shape, 1)))
