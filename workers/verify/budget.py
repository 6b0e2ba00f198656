"""What verifying one kernel may cost.

The NumPy reference is far slower than the kernel, and holds every intermediate tensor whole. If it would cost
too much, the kernel still runs in full, and only some boxes of its results are compared. For a pooling:

    ReduceMax(Windows(x))[0:8, 0:8]    is computed as    ReduceMax(Windows(x[0:107, 0:107]))
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

import numpy as np

from farm import ops
from farm.errors import Unverifiable
from farm.ir import Graph, Node
from farm.ops.cost import flops

MAX_ELEMENTS = 1 << 28  # that the reference computes in one run; and in the kernel's inputs and outputs
MAX_FLOPS = 1 << 37  # of the kernel itself: some seconds of one core
_FLOPS_PER_ELEMENT = 32  # that a BLAS does in the time of one element of other work

Box: TypeAlias = tuple[range, ...]


def check_affordable(graph: Graph) -> None:
    """Raise unless a kernel with no symbols can be run."""
    work, *sizes = ops.static(flops(graph), *(x.type.size for x in (*graph.inputs, *graph.outputs)))
    if work > MAX_FLOPS or sum(sizes) > MAX_ELEMENTS:
        raise Unverifiable("it is too large to run")


def excerpts(graph: Graph) -> Iterator[tuple[Graph, list[tuple[slice, ...]]]]:
    """Graphs that give parts of the outputs, and which part of each: all, or two corners and an inner box."""
    if _cost(graph) <= MAX_ELEMENTS:
        yield graph, [() for _ in graph.outputs]
        return
    shapes = [ops.static(*x.shape) for x in graph.outputs]
    for place in (0, 1, np.random.default_rng(0).random()):
        for side in (256, 64, 16, 4, 1):
            boxes = [tuple(_stretch(size, side, place) for size in shape) for shape in shapes]
            if _cost(excerpt := _excerpt(graph, boxes)) <= MAX_ELEMENTS // 8:
                break
        if _cost(excerpt) > MAX_ELEMENTS:
            raise Unverifiable("it is too large to compare, even in parts")
        yield excerpt, [tuple(slice(x.start, x.stop) for x in box) for box in boxes]


def _cost(graph: Graph) -> int:
    work, *sizes = ops.static(flops(graph), *(x.type.size for x in graph.nodes))
    return work // _FLOPS_PER_ELEMENT + sum(sizes)


def _stretch(size: int, side: int, place: float) -> range:
    start = round(max(size - side, 0) * place)
    return range(start, min(start + side, size))


def _whole(x: Node) -> Box:
    return tuple(map(range, ops.static(*x.shape)))


def _cut(x: Node, held: Box, box: Box) -> Node:
    """`x` is the part `held` of a tensor. Gives the part `box` of that tensor."""
    pairs = enumerate(zip(held, box, strict=True))
    return ops.cut(x, {n: (b.start - a.start, 1, len(b)) for n, (a, b) in pairs})


def _excerpt(graph: Graph, boxes: list[Box]) -> Graph:
    @cache
    def part(node: Node, box: Box) -> Node:
        op, whole = node.op, _whole(node)
        if box == whole or not node.inputs or not all(box):
            return _cut(node, whole, box)
        if isinstance(op, ops.Windows):
            positions, after = box[op.axis], box[op.axis + 2 :]
            read = range(
                positions[0] * op.stride, positions[-1] * op.stride + (op.size - 1) * op.dilation + 1
            )
            windows = op(part(node.inputs[0], (*box[: op.axis], read, *after)))
            return _cut(windows, (*box[: op.axis + 1], whole[op.axis + 1], *after), box)
        if (alignment := node.alignment) is None:
            return _cut(node, whole, box)
        has_shape, held, reads = (
            "shape" in alignment.per_axis,
            list(whole),
            [[*_whole(x)] for x in node.inputs],
        )
        for axis in set(range(node.rank)).difference(alignment.mixes):
            for read_box, sources in zip(reads, alignment.operands, strict=True):
                if (source := sources[axis]) is not None and read_box[source] == whole[axis]:
                    held[axis] = read_box[source] = box[axis]
            held[axis] = box[axis] if has_shape else held[axis]
        if has_shape:
            op = type(op)(**op.attributes | {"shape": tuple(map(len, held))})
        return _cut(op(*map(part, node.inputs, map(tuple, reads))), tuple(held), box)

    return Graph(graph.inputs, tuple(map(part, graph.outputs, boxes)))
