"""Finding the convolutions that Winograd's method makes cheaper."""

from __future__ import annotations

from collections.abc import Container

from farm import ops
from farm.ir import DType, Graph, Node
from farm.ir.dims import ceil_divide, typical

# What else a convolution costs, in multiplications.
TRANSFORMED_ELEMENT = 40
FETCHED_WEIGHT = 12  # from memory, which the multiplications hide when there are enough of them
WORTHWHILE = 0.8  # of the plain method's cost, since the weights grow


def use_winograd(graph: Graph, constants: Container[Node]) -> Graph:
    def rule(old: Node, node: Node) -> Node:
        if not isinstance(old.op, ops.MatMul) or old in constants or old.inputs[1] not in constants:
            return node
        image, matrix = _image(node.inputs[0]), node.inputs[1]
        if image is None or matrix.rank != 2 or node.dtype is not DType.FLOAT32:
            return node
        filters = ops.reshape(matrix, (ops.TAPS, ops.TAPS, image.shape[-1], matrix.shape[-1]))
        tile = min(ops.TILES, key=lambda tile: _cost(image, filters, tile))
        if _cost(image, filters, tile) >= WORTHWHILE * _cost(image, filters, 1):
            return node
        return ops.Reshape(node.shape)(ops.convolve_by_tiles(image, filters, tile), name=node.name)

    return graph.rewrite(rule)


def _image(patches: Node) -> Node | None:
    """The padded, channels-last image, if each row of `patches` is one of its dense 3x3 windows."""
    views = (
        ops.Transpose((0, 1, 3, 2, 4, 5)),
        ops.Windows(3, ops.TAPS, 1, 1),
        ops.Windows(1, ops.TAPS, 1, 1),
    )
    if not isinstance(patches.op, ops.Reshape) or patches.rank != 2:
        return None
    node = patches.inputs[0]
    for view in views:
        if node.op != view:
            return None
        node = node.inputs[0]
    return node if patches.shape[1] == ops.TAPS**2 * node.shape[-1] else None


def _cost(image: Node, filters: Node, tile: int) -> int:
    """A tile of 1 is the plain method."""
    batch, height, width, _ = image.shape
    channels, count = map(typical, filters.shape[2:])
    down, across = (typical(ceil_divide(size - (ops.TAPS - 1), tile)) for size in (height, width))
    tiles, points = typical(batch) * down * across, (tile + ops.TAPS - 1) ** 2
    transforms = 0 if tile == 1 else tiles * (channels + count) * TRANSFORMED_ELEMENT
    return points * (max(tiles, FETCHED_WEIGHT) * channels * count + transforms)
