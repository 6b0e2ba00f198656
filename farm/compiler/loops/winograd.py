"""A 3x3 convolution of bytes by Winograd's method, for targets that multiply bytes only as 16-bit integers.

Their operands are widened anyway, and the transformed ones still fit in 16 bits. So a tile of 2x2 results
takes 16 products and not 36, and the sums are exact. The filters stay narrow, and are transformed
a panel at a time.
"""

from __future__ import annotations

from farm import ops
from farm.ir import DType, Node
from farm.ir.dims import typical

# For the points 0, 1, 2 and infinity. The filters' matrix has no negative entry, so two 16-bit weights can be
# transformed together in one word, with no borrow between them.
_INPUT = ((2, -3, 1, 0), (0, -2, 1, 0), (0, -1, 1, 0), (0, 2, -3, 1))
_FILTER = ((1, 0, 0), (1, 1, 1), (1, 2, 4), (0, 0, 1))
_OUTPUT = ((1, -2, 1, 0), (0, -2, 2, 2))  # twice the true one, so the results are 4 times too large
MAX_DEPTH = 2**31 // (4 * 128 * 255)  # of a sum, for 4 times its result to fit
MIN_CHANNELS, MIN_SIDE = 32, 6  # with fewer, the transforms cost more than they save


def pays(op: ops.ByteConv, x: Node, matrix: Node) -> bool:
    if op != ops.ByteConv((3, 3), (1, 1), (1, 1)) or (x.dtype, matrix.dtype) != (DType.INT8, DType.UINT8):
        return False
    channels, count = x.shape[-1], matrix.shape[-1]
    fits = channels % 2 == 0 and count % ops.PANEL == 0 and matrix.shape[0] in range(MAX_DEPTH + 1)
    is_large = min(map(typical, (channels, count))) >= MIN_CHANNELS and x.type.size != 0
    return fits and is_large and min(map(typical, x.shape[1:3])) - 2 >= MIN_SIDE


def transformed_image(x: Node) -> Node:
    """`[points, tiles, in]`, in int16."""
    tiles = ops.transform_tiles(ops.cast(x, DType.INT16), _INPUT)
    return ops.reshape(tiles, tiles.shape[1:])


def transformed_filters(matrix: Node) -> tuple[Node, Node]:
    """`[panels, points, in / 2, PANEL]`, in words of 2 weights; and the transform that this is a view of."""
    pairs, panels = matrix.shape[0] // 18, matrix.shape[1] // ops.PANEL
    words = ops.reshape(ops.Words(0, 16)(ops.cast(matrix, DType.INT16)), (3, 3, pairs, panels, ops.PANEL))
    # Two spare rows, or the 16 points would often lie a whole number of pages apart, in the same cache sets.
    spaced = ops.pad(ops.transpose(words, (3, 0, 1, 2, 4)), (0,) * 5, (0, 0, 0, 2, 0))
    transform = ops.Transform((1, 2), _FILTER)(spaced)
    by_point = ops.reshape(transform, (panels, 16, pairs + 2, ops.PANEL))
    return ops.crop(by_point, (panels, 16, pairs, ops.PANEL)), transform


def results(products: Node, x: Node) -> Node:
    """The convolution of `x`, from the products of the two: `[panels, points, tiles, PANEL]`."""
    panels, _, tiles, _ = products.shape
    scaled = ops.Transform((1, 2), _OUTPUT)(ops.reshape(products, (panels, 4, 4, tiles, ops.PANEL)))
    return ops.ShiftRight(ops.join_tiles(ops.transpose(scaled, (3, 1, 2, 0, 4)), x), ops.like(2, scaled))
