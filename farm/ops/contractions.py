"""Sums of products that read each operand many times, and so do most of a model's arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farm.errors import FarmError
from farm.ir import Alignment, Array, Dim, DType, Node, Op, Pattern, TensorType, broadcast_shapes
from farm.ir.alignment import AxisMap, trailing
from farm.ir.dims import product
from farm.ir.types import equate
from farm.ops.elementwise import NUMBERS, common_dtype

BYTES = frozenset({DType.INT8, DType.UINT8})


class Contraction(Op):
    def products(self, operands: Sequence[TensorType]) -> Dim:
        """How many multiplications it makes."""
        raise NotImplementedError

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        """Whether every row of the first operand is multiplied by the same matrix, as in a dense layer."""
        return False

    @property
    def multiplies_bytes(self) -> bool:
        """Whether a CPU's dot-product instructions speed it up."""
        return False


def multiplies_bytes(node: Node) -> bool:
    return isinstance(node.op, Contraction) and node.op.multiplies_bytes


def batch_axes(x: TensorType, rank: int) -> AxisMap:
    return trailing(x.rank - 2, rank - 2)


class MatMul(Contraction, pattern=Pattern.CONTRACTION):
    """Over the last two axes of operands that have at least two; the others broadcast."""

    accumulator: DType | None = None  # int32, for exact sums of 8-bit operands of either sign

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        dtype = self.accumulator or common_dtype((a, b), NUMBERS)
        if self.accumulator and (dtype is not DType.INT32 or not {a.dtype, b.dtype} <= BYTES):
            raise FarmError(f"it cannot sum products of {a.dtype} and {b.dtype} in {dtype}")
        if min(a.rank, b.rank) < 2:
            raise FarmError("both operands need at least two axes")
        equate(a.shape[-1], b.shape[-2], "the inner dimensions differ")
        return TensorType(dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        a, b = operands
        rank = max(a.rank, b.rank)
        return Alignment(((*batch_axes(a, rank), a.rank - 2, None), (*batch_axes(b, rank), None, b.rank - 1)))

    def products(self, operands: Sequence[TensorType]) -> Dim:
        return self.infer(*operands).size * operands[0].shape[-1]

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        return operands[1].rank == 2

    @property
    def multiplies_bytes(self) -> bool:
        return self.accumulator is not None

    def reference(self, a: Array, b: Array) -> Array:
        if self.accumulator:  # float64 holds these sums exactly, and NumPy is far quicker with it
            return np.asarray(a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(np.int32)
        wide = DType(a.dtype.name).computed.numpy
        return np.asarray(np.ascontiguousarray(a, wide) @ np.ascontiguousarray(b, wide)).astype(a.dtype)


class Conv(Contraction, pattern=Pattern.CONTRACTION):
    """`[batch, *space, in]` and `[out, *window, in / groups]` give `[batch, *positions, out]`.

    Nothing is flipped, and any padding is a `Pad` before it.
    """

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int

    def infer(self, x: TensorType, filters: TensorType) -> TensorType:
        common_dtype((x, filters), NUMBERS)
        if not x.rank == filters.rank == len(self.strides) + 2 == len(self.dilations) + 2:
            raise FarmError(f"it needs a stride and a dilation for each axis of the windows of {filters}")
        count, *sizes, width = filters.shape
        if not all(isinstance(n, int) and n > 0 for n in (*sizes, *self.strides, *self.dilations)):
            raise FarmError("a window's size, stride and dilation must be fixed and positive")
        equate(x.shape[-1], width * self.groups, "the channels of the data and of the filters differ")
        group_size(count, self.groups)
        axes = zip(x.shape[1:-1], sizes, self.strides, self.dilations, strict=True)
        positions = ((dim - (size - 1) * dilation - 1) // stride + 1 for dim, size, stride, dilation in axes)
        return x.with_shape((x.shape[0], *positions, count))

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        last = operands[0].rank - 1
        mixes = range(1, last + (self.groups > 1))
        return Alignment(((0, *[None] * last), (*[None] * last, 0)), tuple(mixes))

    def products(self, operands: Sequence[TensorType]) -> Dim:
        return self.infer(*operands).size * product(operands[1].shape[1:])

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        return self.groups == 1


def group_size(channels: Dim, groups: int) -> Dim:
    if groups < 1 or channels // groups * groups != channels:
        raise FarmError(f"{channels} channels do not divide into {groups} groups")
    return channels // groups
