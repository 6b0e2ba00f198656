"""Writing new rows into a cache, such as a decoder's keys and values."""

from __future__ import annotations

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Op, Pattern, TensorType, broadcast_shapes
from farm.ir.dims import at_most
from farm.ir.types import equate
from farm.ops.elementwise import common_dtype
from farm.ops.movement import check_axes


def _check_update(axis: int, x: TensorType, rows: TensorType, starts: TensorType) -> None:
    check_axes(x, axis)
    common_dtype((x, rows))
    equate(rows.rank, x.rank, f"the rows, {rows}, and the cache, {x}, differ in their numbers of axes")
    for n, (a, b) in enumerate(zip(x.shape, rows.shape, strict=True)):
        if n != axis:
            equate(a, b, f"the cache and the new rows differ on axis {n}")
    if starts.dtype is not DType.INT64 or broadcast_shapes(x.shape[:axis], starts.shape) != x.shape[:axis]:
        raise FarmError(f"the starts, {starts}, must be int64 and broadcast to {list(x.shape[:axis])}")


class UpdateSlice(Op, pattern=Pattern.OPAQUE):
    """`x` with `rows` written along `axis` from `starts` on, which broadcast to the axes before that one.

    A start at which the rows do not fit is an index out of range.
    """

    axis: int

    def infer(self, x: TensorType, rows: TensorType, starts: TensorType) -> TensorType:
        _check_update(self.axis, x, rows, starts)
        return x

    def reference(self, x: Array, rows: Array, starts: Array) -> Array:
        result, count = x.copy(), rows.shape[self.axis]
        for index, start in np.ndenumerate(
            np.broadcast_to(starts, x.shape[: self.axis]) if rows.size else []
        ):
            if not 0 <= start <= x.shape[self.axis] - count:
                raise FarmError("an index is out of range")
            result[index][start : start + count] = rows[index]
        return result


class Append(Op, pattern=Pattern.OPAQUE):
    """Along `axis`: `past` up to `starts`, then `rows`, and then zeros up to `length`.

    So each sequence of a batch may have a length of its own. In a session, what follows the rows is not
    cleared, and the next run must start at these `ends`, after which any rows are padding.
    """

    axis: int
    length: Dim

    def infer(self, past: TensorType, rows: TensorType, starts: TensorType, ends: TensorType) -> TensorType:
        _check_update(self.axis, past, rows, starts)
        if ends != starts:
            raise FarmError(f"the starts and the ends differ, {starts} and {ends}")
        if not at_most(past.shape[self.axis], self.length):
            raise FarmError(f"a length of {self.length} may not hold the past, {past}")
        return past.with_shape((*past.shape[: self.axis], self.length, *past.shape[self.axis + 1 :]))
