"""Integers that stand for real numbers, and the narrow fields that they are stored in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farm.errors import FarmError
from farm.ir import Alignment, Array, Dim, DType, Node, Op, Pattern, TensorType, broadcast_shapes
from farm.ir.dims import ceil_divide
from farm.ir.types import equate
from farm.ops.build import broadcast, cast, constant, crop, pad, reshape, where, widen
from farm.ops.contractions import Contraction, MatMul
from farm.ops.elementwise import FLOATS, INTEGERS, NUMBERS, Abs, common_dtype
from farm.ops.movement import check_axes
from farm.ops.reductions import ReduceMax

WORD = DType.UINT32
NARROW = frozenset(dtype for dtype in INTEGERS if dtype.size <= 2)


def integer_range(dtype: DType, bits: int = 0) -> tuple[int, int]:
    """The least and the greatest value of the dtype, or of its low `bits`."""
    bits = bits or 8 * dtype.size
    low = -(1 << (bits - 1)) if dtype.is_signed else 0
    return low, low + (1 << bits) - 1


class Quantize(Op, pattern=Pattern.ELEMENTWISE):
    """`Round(steps) + zero`, saturated to the type of `zero`. A NaN gives that type's least value."""

    bits: int = 0  # saturate to so many bits, and not to all of the type's

    def infer(self, steps: TensorType, zero: TensorType) -> TensorType:
        common_dtype((steps,), FLOATS)
        if zero.dtype not in NARROW or not 0 <= self.bits < 8 * zero.dtype.size:
            raise FarmError(f"it cannot quantise to {zero.dtype}" + f" in {self.bits} bits" * bool(self.bits))
        return TensorType(zero.dtype, broadcast_shapes(steps.shape, zero.shape))

    def reference(self, steps: Array, zero: Array) -> Array:
        low, high = integer_range(DType(zero.dtype.name), self.bits)
        nearest = np.rint(steps.astype(np.float64)) + zero
        return np.asarray(np.minimum(np.fmax(nearest, low), high)).astype(zero.dtype)


class Dequantize(Op, pattern=Pattern.ELEMENTWISE):
    """`(values - zero) * scale` in `dtype`. The scale is optional, and the zero point may be a float.

    The zero point and the scale broadcast to the values. With `blocks`, each has an entry for so many
    neighbouring values along each axis, and the last block may be partial.
    """

    dtype: DType
    blocks: tuple[int, ...] = ()

    def infer(self, values: TensorType, zero: TensorType, scale: TensorType | None = None) -> TensorType:
        common_dtype((values,), INTEGERS)
        common_dtype((zero,), NUMBERS if self.dtype.is_float else INTEGERS)
        if self.dtype not in (FLOATS if scale else FLOATS | {DType.INT32}) or (
            scale and not scale.dtype.is_float
        ):
            raise FarmError(
                f"it cannot give {self.dtype}" + (f" by a scale of {scale.dtype}" if scale else "")
            )
        blocks = self.blocks or (1,) * values.rank
        if len(blocks) != values.rank or min(blocks, default=1) < 1:
            raise FarmError(f"{list(blocks)} are not the sizes of blocks of {values}")
        counts = list(map(ceil_divide, values.shape, blocks))
        for factor in (zero, scale or zero):
            if factor.rank > values.rank:
                raise FarmError(f"{factor} has more axes than the values, {values}")
            for dim, count in zip(factor.shape[::-1], counts[::-1], strict=False):
                equate(
                    dim,
                    1 if dim == 1 else count,
                    f"{factor} cannot scale or centre {values}: the sizes differ",
                )
        return TensorType(self.dtype, values.shape)

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        mixes = (axis for axis, block in enumerate(self.blocks) if block > 1)
        return Alignment.broadcast(operands, mixes, ("blocks",) if self.blocks else ())


def spread_blocks(factor: Node, blocks: Sequence[int], shape: Sequence[Dim]) -> Node:
    """A factor with an entry for each block, as one that broadcasts to `shape`."""
    if not blocks:
        return factor
    counts = (*[1] * (len(shape) - factor.rank), *factor.shape)
    pairs = [(count, 1 if count == 1 else block) for count, block in zip(counts, blocks, strict=True)]
    spaced = reshape(factor, [dim for count in counts for dim in (count, 1)])
    repeated = reshape(broadcast(spaced, [dim for pair in pairs for dim in pair]), [a * b for a, b in pairs])
    return crop(repeated, [1 if count == 1 else dim for count, dim in zip(counts, shape, strict=True)])


def round_in_blocks(x: Node, block: int) -> Node:
    """`x` as int8 would hold it, with a scale for each block of its last axis that makes the largest 127."""
    *outer, length = x.shape
    count = ceil_divide(length, block)
    padded = pad(widen(x), (0,) * x.rank, (*(0 for _ in outer), count * block - length))
    blocks, zero = reshape(padded, (*outer, count, block)), constant(0, DType.INT8)
    largest = ReduceMax((x.rank,), True)(Abs(blocks))
    values = Quantize()(blocks * where(largest > 0, 127 / largest, 0), zero)
    values, scale = crop(reshape(values, padded.shape), x.shape), reshape(largest / 127, (*outer, count))
    return Dequantize(x.dtype, (*(1 for _ in outer), block))(values, zero, scale)


class BlockMatMul(Contraction, pattern=Pattern.CONTRACTION):
    """A product in integers within each `block` of the sum, and in floats between blocks.

    It takes `a[M, K]` in int8 and its scales `[M, K / block]`; then `b[K, N]` in uint8, its zero points and
    its scales, which broadcast to `[K / block, N]`.
    """

    block: int
    multiplies_bytes = True

    def infer(
        self, a: TensorType, a_scale: TensorType, b: TensorType, b_zero: TensorType, b_scale: TensorType
    ) -> TensorType:
        sums = MatMul(DType.INT32).infer(a, b)
        common_dtype((b_zero,), INTEGERS)
        if sums.rank != 2 or self.block < 1 or b.shape[0] % self.block != 0:
            raise FarmError(f"the product of {a} and {b} does not divide into blocks of {self.block}")
        (rows, columns), count = sums.shape, b.shape[0] // self.block
        for factor, shape in (
            (a_scale, (rows, count)),
            (b_zero, (count, columns)),
            (b_scale, (count, columns)),
        ):
            if factor.rank != 2 or broadcast_shapes(factor.shape, shape) != shape:
                raise FarmError(f"{factor} does not broadcast to {list(shape)}")
        return TensorType(common_dtype((a_scale,), FLOATS).computed, sums.shape)

    def products(self, operands: Sequence[TensorType]) -> Dim:
        return operands[0].size * operands[2].shape[1]

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        return True


def field_shift(field: Dim, bits: int, container: DType) -> Dim:
    """Where a field starts in its container.

    Fields of less than a byte are dealt to the bytes in turn, so that one shift and one mask give four
    neighbours as the four bytes of a word. In a container of one byte, that is low bits first.
    """
    return field * bits if bits >= 8 else field % container.size * 8 + field // container.size * bits


class Fields(Op, pattern=Pattern.MOVEMENT):
    """Each byte or word as the integers of `bits` bits that it holds, one after another along `axis`."""

    axis: int
    bits: int
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        fits = self.dtype in NARROW and self.bits in (2, 4, 8, 16) and self.bits <= 8 * self.dtype.size
        if not fits or x.dtype not in (DType.UINT8, WORD) or self.bits > 8 * x.dtype.size:
            raise FarmError(f"{x} does not hold fields of {self.bits} bits of {self.dtype}")
        count = 8 * x.dtype.size // self.bits
        return TensorType(
            self.dtype, tuple(dim * count if n == self.axis else dim for n, dim in enumerate(x.shape))
        )

    def reference(self, x: Array) -> Array:
        count, (low, _) = 8 * x.itemsize // self.bits, integer_range(self.dtype, self.bits)
        shifts = (field_shift(n, self.bits, DType(x.dtype.name)) for n in range(count))
        fields = [((x >> shift) & ((1 << self.bits) - 1)).astype(self.dtype.numpy) for shift in shifts]
        stacked = np.stack(fields, self.axis + 1)
        if self.dtype.is_signed and self.bits < 8 * self.dtype.size:
            stacked = (stacked ^ -low) + low
        return stacked.reshape([dim * count if n == self.axis else dim for n, dim in enumerate(x.shape)])


class Words(Op, pattern=Pattern.MOVEMENT):
    """The inverse of `Fields`: the low `bits` of neighbours along `axis`, together in a word."""

    axis: int
    bits: int

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        if (
            x.dtype not in NARROW
            or self.bits not in (2, 4, 8, 16)
            or x.shape[self.axis] % (32 // self.bits) != 0
        ):
            raise FarmError(f"axis {self.axis} of {x} does not make whole words of {self.bits}-bit fields")
        count = 32 // self.bits
        return TensorType(
            WORD, tuple(dim // count if n == self.axis else dim for n, dim in enumerate(x.shape))
        )

    def reference(self, x: Array) -> Array:
        count, fields = (
            32 // self.bits,
            np.moveaxis(x, self.axis, 0).astype(WORD.numpy) & ((1 << self.bits) - 1),
        )
        words = sum(fields[n::count] << field_shift(n, self.bits, WORD) for n in range(count))
        return np.moveaxis(np.asarray(words), 0, self.axis)


def pad_axis_to(x: Node, axis: int, multiple: int) -> Node:
    """With zeros after it, up to a multiple of this length along the axis."""
    size = x.shape[axis]
    spare = ceil_divide(size, multiple) * multiple - size
    return pad(x, (0,) * x.rank, [spare if n == axis % x.rank else 0 for n in range(x.rank)])


def change_sign(x: Node, dtype: DType, bits: int = 8) -> Node:
    """Integers of `bits` bits, moved by half their range if `dtype` has the other sign."""
    if x.dtype is dtype:
        return x
    half = 1 << (bits - 1)
    return cast(x - half, dtype) if dtype.is_signed else cast(x, dtype) + half
