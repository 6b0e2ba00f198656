"""Primitives that move elements without changing them. The compiler turns them into index expressions."""

from __future__ import annotations

from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from farm.errors import FarmError
from farm.ir import Alignment, Array, Dim, Op, Pattern, Shape, TensorType, broadcast_shapes
from farm.ir.dims import at_most, product, total
from farm.ir.types import Unequal
from farm.ops.elementwise import INTEGERS, common_dtype
from farm.ops.leaves import static


def check_axes(x: TensorType, *axes: int) -> None:
    """Axes are non-negative and ascending, so that equal ops have equal keys."""
    for axis in axes:
        if not 0 <= axis < x.rank:
            raise FarmError(f"axis {axis} is out of range for {x}")
    if list(axes) != sorted(set(axes)):
        raise FarmError(f"the axes {list(axes)} repeat or are out of order")


def _check_rank(x: TensorType, *lists: tuple[Dim, ...]) -> None:
    for values in lists:
        if len(values) != x.rank:
            raise FarmError(f"{list(values)} does not have one entry for each axis of {x}")


class Reshape(Op, pattern=Pattern.VIEW):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        result = x.with_shape(self.shape)
        if result.size != x.size:
            error = Unequal.of([(x.size, result.size)], "cannot reshape: the numbers of elements differ")
            error.message = f"cannot reshape {x.size} elements to {list(self.shape)}"
            raise error
        return result

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        """An axis is kept if it has the same size, and as many elements before it."""
        old, new = (
            [(dim, product(x[:n])) for n, dim in enumerate(x)] for x in (operands[0].shape, self.shape)
        )
        kept = tuple(old.index(axis) if axis in old else None for axis in new)
        return Alignment((kept,), tuple(n for n, source in enumerate(kept) if source is None), ("shape",))

    def reference(self, x: Array) -> Array:
        return x.reshape(static(*self.shape))


class Transpose(Op, pattern=Pattern.VIEW):
    permutation: tuple[int, ...]  # output axis n is input axis permutation[n]

    def infer(self, x: TensorType) -> TensorType:
        if sorted(self.permutation) != list(range(x.rank)):
            raise FarmError(f"{list(self.permutation)} is not a permutation of the axes of {x}")
        return x.with_shape([x.shape[axis] for axis in self.permutation])

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        return Alignment((self.permutation,))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.permutation)


class Broadcast(Op, pattern=Pattern.VIEW):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        if broadcast_shapes(x.shape, self.shape) != self.shape:
            raise FarmError(f"cannot broadcast {x} to {list(self.shape)}")
        return x.with_shape(self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, static(*self.shape))


class Fit(Op, pattern=Pattern.VIEW):
    """The operand in a shape that a run has checked it to have, but that cannot be proved.

    If it `broadcasts`, an axis may also be 1. To be safe at any sizes, a longer axis is cropped. A shorter
    one repeats its first element if it broadcasts, and else reads as zeros.
    """

    shape: Shape
    broadcasts: bool = False

    def infer(self, x: TensorType) -> TensorType:
        _check_rank(x, self.shape)
        return x.with_shape(self.shape)

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        mixes = (n for n, (a, b) in enumerate(zip(self.shape, operands[0].shape, strict=True)) if a != b)
        return Alignment.broadcast(operands, mixes, ("shape",))

    def reference(self, x: Array) -> Array:
        shape, least = static(*self.shape), 1 if self.broadcasts else None
        pairs = list(zip(x.shape, shape, strict=True))
        if any(size < min(wanted, least or wanted) for size, wanted in pairs):
            return np.zeros(shape, x.dtype)
        return np.broadcast_to(
            x[tuple(slice(wanted if size >= wanted else 1) for size, wanted in pairs)], shape
        )


class Slice(Op, pattern=Pattern.VIEW):
    """Element `i` of an axis is the operand's element `start + i * step`."""

    starts: Shape
    steps: tuple[int, ...]
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        _check_rank(x, self.starts, self.steps, self.shape)
        for start, step, count, dim in zip(self.starts, self.steps, self.shape, x.shape, strict=True):
            # What symbols leave open here is tested by the kernel, which reads zero out of range.
            for end in (start, start + (count - 1) * step):
                if at_most(1, count) and (at_most(end, -1) or at_most(dim, end)):
                    raise FarmError(f"the slice reaches element {end} of an axis of {dim}")
        return x.with_shape(self.shape)

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        cuts = enumerate(zip(self.starts, self.steps, self.shape, strict=True))
        mixes = (axis for axis, cut in cuts if cut != (0, 1, operands[0].shape[axis]))
        return Alignment.broadcast(operands, mixes, ("starts", "steps", "shape"))

    def reference(self, x: Array) -> Array:
        for axis, (start, count) in enumerate(zip(static(*self.starts), static(*self.shape), strict=True)):
            x = x.take(start + np.arange(count) * self.steps[axis], axis)
        return x


class Windows(Op, pattern=Pattern.VIEW):
    """Sliding windows: `axis` becomes two, (position, tap), reading `position * stride + tap * dilation`.

    A pooling is a reduction over this view, and a convolution is lowered to a MatMul over it.
    """

    axis: int
    size: int
    stride: int
    dilation: int

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        if min(self.size, self.stride, self.dilation) < 1:
            raise FarmError("a window's size, stride and dilation must be positive")
        count = (x.shape[self.axis] - (self.size - 1) * self.dilation - 1) // self.stride + 1
        return x.with_shape((*x.shape[: self.axis], count, self.size, *x.shape[self.axis + 1 :]))

    def reference(self, x: Array) -> Array:
        positions = np.arange(0, x.shape[self.axis] - (self.size - 1) * self.dilation, self.stride)
        return x.take(positions[:, None] + np.arange(self.size) * self.dilation, self.axis)


class Pad(Op, pattern=Pattern.MOVEMENT):
    """Surrounds the first operand with the second, a scalar."""

    before: Shape
    after: Shape

    def infer(self, x: TensorType, fill: TensorType) -> TensorType:
        _check_rank(x, self.before, self.after)
        common_dtype((x, fill))
        if fill.rank or any(at_most(width, -1) for width in self.before + self.after):
            raise FarmError("padding needs a scalar to fill with, and widths that are not negative")
        return x.with_shape([total(parts) for parts in zip(self.before, x.shape, self.after, strict=True)])

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        mixes = (axis for axis, widths in enumerate(zip(self.before, self.after, strict=True)) if any(widths))
        return Alignment.broadcast(operands, mixes, ("before", "after"))

    def reference(self, x: Array, fill: Array) -> Array:
        widths = list(zip(static(*self.before), static(*self.after), strict=True))
        return np.pad(x, widths, constant_values=fill) if widths else x


class Concat(Op, pattern=Pattern.MOVEMENT):
    axis: int

    def infer(self, first: TensorType, *rest: TensorType) -> TensorType:
        check_axes(first, self.axis)
        common_dtype((first, *rest))
        before, after = first.shape[: self.axis], first.shape[self.axis + 1 :]
        for x in rest:
            if (x.rank, x.shape[: self.axis], x.shape[self.axis + 1 :]) != (first.rank, before, after):
                raise FarmError(f"{first} and {x} differ off axis {self.axis}")
        return first.with_shape((*before, total(x.shape[self.axis] for x in (first, *rest)), *after))

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        return Alignment.broadcast(operands, [self.axis], numbering=("axis",))

    def reference(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


class OutOfRange(StrEnum):
    """What an index from data means when it is not in `0..size-1`."""

    ERROR = "error"  # once negative indices have counted from the end, as in ONNX
    IGNORE = "ignore"  # it reads zero and writes nothing, as in AKG


def checked_indices(indices: Array, size: int, out_of_range: OutOfRange) -> tuple[Array, Array]:
    """The indices as int64, and which of them count."""
    inside = (indices >= (-size if out_of_range is OutOfRange.ERROR else 0)) & (indices < size)
    if out_of_range is OutOfRange.ERROR and not inside.all():
        raise FarmError("an index is out of range")
    return indices.astype(np.int64), np.asarray(inside)


class Gather(Op, pattern=Pattern.MOVEMENT):
    """`numpy.take`."""

    axis: int
    out_of_range: OutOfRange

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        check_axes(x, self.axis)
        if indices.dtype not in INTEGERS:
            raise FarmError(f"the indices are {indices.dtype}, not integers")
        return x.with_shape((*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def align(self, operands: Sequence[TensorType]) -> Alignment | None:
        x, indices = operands
        return (
            Alignment((tuple(range(x.rank)), (None,) * x.rank), (self.axis,), numbering=("axis",))
            if indices.rank == 1
            else None
        )

    def reference(self, x: Array, indices: Array) -> Array:
        size = x.shape[self.axis]
        positions, inside = checked_indices(indices, size, self.out_of_range)
        if not inside.all():
            x = np.pad(x, [(0, int(axis == self.axis)) for axis in range(x.ndim)])
        return np.asarray(x.take(np.where(inside, positions, size), self.axis))
