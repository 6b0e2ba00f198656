"""Sorting."""

from __future__ import annotations

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Node, Op, Pattern, TensorType
from farm.ir.dims import at_most, minimum
from farm.ops.build import pad, reshape
from farm.ops.indexing import positions, take
from farm.ops.movement import OutOfRange


class ArgSort(Op, pattern=Pattern.OPAQUE):
    """For each row of a matrix, the columns of the first `count` elements once it is sorted.

    Equal elements keep their order, and NaN is above every number.
    """

    count: Dim
    descending: bool = False

    def infer(self, x: TensorType) -> TensorType:
        if x.rank != 2:
            raise FarmError(f"it sorts the rows of a matrix, not a {x}")
        if not at_most(self.count, x.shape[1]):
            raise FarmError(f"the rows of {x} may not have {self.count} elements")
        return TensorType(DType.INT64, (x.shape[0], self.count))

    def reference(self, x: Array) -> Array:
        keys = x.astype(DType(x.dtype.name).computed.numpy)
        if not self.descending:
            return np.argsort(keys, kind="stable")[:, : self.count]
        backwards = np.argsort(keys[:, ::-1], kind="stable")[:, ::-1]
        return np.asarray(x.shape[1] - 1 - backwards[:, : self.count])


def sorting_order(x: Node) -> Node:
    """The indices that sort a vector."""
    return reshape(ArgSort(x.shape[0])(reshape(x, (1, *x.shape))), x.shape)


def top_k(x: Node, k: Dim, *, largest: bool) -> tuple[Node, Node]:
    """The first `k` of each row of a matrix once it is sorted, and the columns that they came from."""
    # The caller checks that the rows have `k` elements. The kernel must stay in bounds even if they do not.
    count = k if at_most(k, x.shape[1]) else minimum(k, x.shape[1])
    columns = pad(ArgSort(count, largest)(x), (0, 0), (0, k - count))
    return take(x, [positions(x, 0), columns], OutOfRange.IGNORE), columns
