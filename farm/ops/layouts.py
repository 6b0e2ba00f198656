"""The layout in which a MatMul reads its right operand at full speed: panels of a few columns.

[[a, b, c],      Pack(2)     [[[a, b], [d, e]],     a panel's rows lie together, so the sum
 [d, e, f]]    ---------->    [[c, 0], [f, 0]]]     reads memory in order
"""

from __future__ import annotations

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, Op, Pattern, TensorType
from farm.ir.dims import at_most, ceil_divide
from farm.ops.leaves import static

# One cache line of float32, and a whole number of vectors on every CPU: so they all share one packing.
PANEL = 16


class Pack(Op, pattern=Pattern.MOVEMENT):
    """`[..., K, N]` as panels `[..., ceil(N / width), K, width]`, padded with zeros."""

    width: int

    def infer(self, matrix: TensorType) -> TensorType:
        if matrix.rank < 2 or self.width < 1:
            raise FarmError(f"{matrix} cannot be cut into panels of {self.width} columns")
        *batch, rows, columns = matrix.shape
        return matrix.with_shape((*batch, ceil_divide(columns, self.width), rows, self.width))

    def reference(self, matrix: Array) -> Array:
        padded = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, -matrix.shape[-1] % self.width)])
        panels = padded.reshape(*matrix.shape[:-1], padded.shape[-1] // self.width, self.width)
        return panels.swapaxes(-2, -3)


class Unpack(Op, pattern=Pattern.VIEW):
    """The matrix that `Pack` was given, as a view of its panels."""

    columns: Dim

    def infer(self, panels: TensorType) -> TensorType:
        match panels.shape:
            case (*batch, count, rows, int(width)) if width and at_most(self.columns, count * width):
                return panels.with_shape((*batch, rows, self.columns))
        raise FarmError(f"{panels} are not the panels of {self.columns} columns")

    def reference(self, panels: Array) -> Array:
        *batch, count, rows, width = panels.shape
        return panels.swapaxes(-2, -3).reshape(*batch, rows, count * width)[..., : static(self.columns)[0]]
