"""Choosing each convolution's method: a MatMul over its patches, or Winograd's where that is cheaper."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from farm import ops
from farm.ir import DType, Graph, Node, Shape
from farm.ir.dims import ceil_divide, typical
from farm.ir.graph import named_after
from farm.planner.hoisting import decoded_nodes
from farm.planner.packing import through_panels
from farm.planner.transposes import on_transposed

# The costs of transforming an element and of fetching a weight, counted in multiplications.
TRANSFORMED_ELEMENT = 40
FETCHED_WEIGHT = 12  # from memory, which the multiplications hide when there are enough of them
WORTHWHILE = 0.8  # of the plain method's cost, since the weights grow


def lower_convolutions(graph: Graph, constants: Container[Node]) -> Graph:
    narrow = decoded_nodes(graph, constants)  # which Winograd's method would store wide

    def rule(old: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.Conv):
            return node
        image, filters = _padded_last(node.inputs[0]), node.inputs[1]
        is_plain = graph.exact or old in constants or old.inputs[1] in narrow
        tile = 1 if is_plain else _best_tile(node, is_live=old.inputs[1] not in constants)
        if tile == 1:
            return named_after(node.name, ops.convolve_by_patches(node.op, image, filters), [image, filters])
        before: Shape = (0,) * image.rank
        after = before
        match image:
            case Node(op=ops.Pad() as pad, inputs=(x, Node(op=ops.Constant(text="0.0")))):
                image, before, after = x, pad.before, pad.after
        matrices = ops.transform_filters(filters, tile)
        if old.inputs[1] not in constants:  # packed as constants will be, by the kernel that transforms them
            matrices = named_after(node.name, through_panels(matrices), [filters])
        return ops.Winograd(tile, before, after)(image, matrices, name=node.name)

    return graph.rewrite(rule)


def _padded_last(image: Node) -> Node:
    """A model may pad an image itself, channels first. That is the same as a `Conv`'s own padding."""
    match image:
        case Node(op=ops.Transpose(permutation=order), inputs=(Node(op=ops.Pad()) as padded,)):
            return on_transposed(padded, order)
    return image


def _best_tile(node: Node, *, is_live: bool) -> int:
    """The side of Winograd's tiles, or 1 for the plain method."""
    is_plain = node.op == ops.Conv((1, 1), (1, 1), 1) and node.inputs[1].shape[1:3] == (ops.TAPS, ops.TAPS)
    if not is_plain or node.dtype is not DType.FLOAT32:
        return 1
    cost = partial(_cost, node, is_live=is_live)
    tile = min(ops.TILES, key=cost)
    return tile if cost(tile) < WORTHWHILE * cost(1) else 1


def _cost(node: Node, tile: int, *, is_live: bool) -> int:
    batch, height, width, _ = node.shape
    channels, count = typical(node.inputs[0].shape[-1]), typical(node.shape[-1])
    tiles = typical(batch) * typical(ceil_divide(height, tile)) * typical(ceil_divide(width, tile))
    transforms = 0 if tile == 1 else tiles * (channels + count) * TRANSFORMED_ELEMENT
    if is_live and tile > 1:  # each run transforms and packs the filters too
        transforms += channels * count * 2 * TRANSFORMED_ELEMENT
    return (tile + ops.TAPS - 1) ** 2 * (max(tiles, FETCHED_WEIGHT) * channels * count + transforms)
