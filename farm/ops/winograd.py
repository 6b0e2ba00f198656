"""Convolution with fewer multiplications, by Winograd's method F(m x m, 3 x 3), where m is `tile`.

An input tile `d` and a filter `g` are evaluated at a few points, as polynomials, where convolving them is
multiplying. Interpolation then gives the tile of results, `Aᵀ ((G g Gᵀ) * (Bᵀ d B)) A`. Over many tiles and
channels, the products are one MatMul for each point. A 2x2 tile takes 16 products instead of 36.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import polynomial

from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Node, Op, Pattern, Shape, TensorType
from farm.ir.dims import ceil_divide, product, typical
from farm.ir.types import equate
from farm.ops.build import crop, pad, reshape, transpose
from farm.ops.contractions import Contraction, MatMul
from farm.ops.elementwise import common_dtype
from farm.ops.movement import Pad, Windows, check_axes

Matrix = tuple[tuple[float, ...], ...]

TAPS = 3
# The interpolation points for each tile size. They give a third of the error of the usual 1 and 2.
_POINTS = {2: (0.0, 1.0, -1.0), 4: (0.0, 0.625, -0.625, 1.5, -1.5)}
TILES = tuple(_POINTS)
MIN_TILES_APART = 48
_MAX_TRANSFORMED = 64  # elements, which a kernel holds all at once


class Transform(Op, pattern=Pattern.OPAQUE):
    """Multiplies by a small matrix along each of `axes`. A zero in it skips its element."""

    axes: tuple[int, ...]
    matrix: Matrix

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, *self.axes)
        common_dtype((x,), frozenset({DType.FLOAT32, DType.FLOAT64, DType.INT16, DType.INT32, DType.UINT32}))
        if not x.dtype.is_float and not all(
            float(c).is_integer() and abs(c) < 128 for row in self.matrix for c in row
        ):
            raise FarmError(f"a matrix for {x.dtype} must have small whole numbers")
        widths = {*map(len, self.matrix), *(x.shape[axis] for axis in self.axes)}
        if not self.axes or len(widths) != 1 or not self.matrix or not all(map(any, self.matrix)):
            raise FarmError(f"each row of the matrix must weigh the elements along axes {self.axes} of {x}")
        if max(len(self.matrix), len(self.matrix[0])) ** len(self.axes) > _MAX_TRANSFORMED:
            raise FarmError(f"at most {_MAX_TRANSFORMED} elements can be transformed together")
        return x.with_shape([len(self.matrix) if n in self.axes else dim for n, dim in enumerate(x.shape)])

    def reference(self, x: Array) -> Array:
        matrix = self.matrix if x.dtype.kind == "f" else np.array(self.matrix, np.int64).astype(x.dtype)
        for axis in self.axes:
            parts = np.moveaxis(x, axis, 0)
            rows = [sum(c * part for c, part in zip(row, parts, strict=True) if c) for row in matrix]
            x = np.stack(rows, axis)
        return x


def _transform_matrices(tile: int) -> list[Matrix]:
    """The input, filter and output transforms: Bᵀ, G and Aᵀ. The last point of each is infinity."""
    points = _POINTS[tile]
    others = [[q for q in points if q != p] for p in points]
    data = [[*polynomial.polyfromroots(roots), 0] for roots in others] + [polynomial.polyfromroots(points)]
    scales = [math.prod(p - q for q in roots) for p, roots in zip(points, others, strict=True)]
    taps = [[p**n / scale for n in range(TAPS)] for p, scale in zip(points, scales, strict=True)]
    results = [[*(p**n for p in points), n == tile - 1] for n in range(tile)]
    matrices = np.array(data), np.array([*taps, [0, 0, 1]]), np.array(results)
    return [tuple(map(tuple, matrix.tolist())) for matrix in matrices]


class Winograd(Contraction, pattern=Pattern.CONTRACTION):
    """A 3x3 `Conv` with a stride of 1, of `[batch, height, width, in]` and the result of `transform_filters`.

    It pads the image with zeros itself, since the transform of the tiles copies the image anyway.
    """

    tile: int
    before: Shape
    after: Shape

    def infer(self, x: TensorType, filters: TensorType) -> TensorType:
        common_dtype((x, filters), frozenset({DType.FLOAT32}))
        if self.tile not in TILES or x.rank != 4 or filters.shape[:-2] != ((self.tile + TAPS - 1) ** 2,):
            raise FarmError(f"{filters} are not filters for tiles of {self.tile} over {x}")
        batch, height, width, channels = Pad(self.before, self.after).infer(x, x.with_shape(())).shape
        equate(channels, filters.shape[1], "the channels of the data and of the filters differ")
        return x.with_shape((batch, height - (TAPS - 1), width - (TAPS - 1), filters.shape[2]))

    def products(self, operands: Sequence[TensorType]) -> Dim:
        batch, *space, _ = self.infer(*operands).shape
        return batch * product(ceil_divide(size, self.tile) for size in space) * operands[1].size

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        return True


def transform_filters(filters: Node, tile: int) -> Node:
    """A `Conv`'s filters `[out, 3, 3, in]` as a matrix for each point: `[points, in, out]`."""
    transformed = Transform((0, 1), _transform_matrices(tile)[1])(transpose(filters, (1, 2, 3, 0)))
    return reshape(transformed, (product(transformed.shape[:2]), *transformed.shape[2:]))


def convolve_by_tiles(op: Winograd, x: Node, filters: Node) -> Node:
    """A `Winograd` in primitives."""
    x = pad(x, op.before, op.after)
    input_transform, _, output_transform = _transform_matrices(op.tile)
    # Image by image, the transformed tiles stay in cache. That pays if each has enough to reuse the filters.
    is_apart = typical(product(_tile_counts(x, op.tile))) >= MIN_TILES_APART
    left, side = transform_tiles(x, input_transform, x.shape[0] if is_apart else 1), len(input_transform)
    products = reshape(
        transpose(MatMul()(left, filters), (0, 2, 1, 3)),
        (left.shape[0] * left.shape[2], side, side, filters.shape[-1]),
    )
    return join_tiles(Transform((1, 2), output_transform)(products), x)


def _tile_counts(x: Node, tile: Dim) -> list[Dim]:
    return [ceil_divide(size - (TAPS - 1), tile) for size in x.shape[1:3]]


def transform_tiles(x: Node, matrix: Matrix, groups: Dim = 1) -> Node:
    """The images' overlapping tiles, as a matrix for each point: `[groups, points, tiles, channels]`."""
    side, tile = len(matrix), len(matrix) - (TAPS - 1)
    (batch, height, width, channels), (rows, columns) = x.shape, _tile_counts(x, tile)
    x = pad(x, (0, 0, 0, 0), (0, rows * tile + TAPS - 1 - height, columns * tile + TAPS - 1 - width, 0))
    tiles, each = Windows(3, side, tile, 1)(Windows(1, side, tile, 1)(x)), batch // groups
    tiles = transpose(reshape(tiles, (groups, each, *tiles.shape[1:])), (0, 3, 5, 1, 2, 4, 6))
    return reshape(Transform((1, 2), matrix)(tiles), (groups, side * side, each * rows * columns, channels))


def join_tiles(tiles: Node, x: Node) -> Node:
    """Tiles of results, `[tiles, down, across, ...channels]`, as the convolution of the image `x`."""
    _, tile, _, *channels = tiles.shape
    (batch, height, width, _), (rows, columns), count = x.shape, _tile_counts(x, tile), product(channels)
    y = transpose(reshape(tiles, (batch, rows, columns, tile, tile, count)), (0, 1, 3, 2, 4, 5))
    y = reshape(y, (batch, rows * tile, columns * tile, count))
    return crop(y, (batch, height - (TAPS - 1), width - (TAPS - 1), count))
