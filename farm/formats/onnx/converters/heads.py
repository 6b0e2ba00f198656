"""What the converters of attention share: splitting into heads, and rotating them by their positions."""

from __future__ import annotations

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.ir import Dim, Node


def part(x: Node, axis: int, start: Dim, count: Dim) -> Node:
    return ops.cut(x, {axis % x.rank: (start, 1, count)})


def split_heads(x: Node, count: int) -> Node:
    """`[batch, length, hidden]` as `[batch, heads, length, size]`."""
    if x.rank != 3:
        raise FarmError(f"it needs a tensor with three axes, not a {x.type}")
    return ops.transpose(
        ops.reshape(x, (*x.shape[:2], count, ops.group_size(x.shape[2], count))), (0, 2, 1, 3)
    )


def merge_heads(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def default_scale(size: Dim) -> float:
    """The root is rounded as an exporter's constant is, so that the kernel is the same."""
    if not isinstance(size, int):
        raise FarmError(f"the size of a head is {size}, and must be fixed", hint="give it a size with --dim")
    return 1 / float(np.sqrt(np.float32(max(size, 1))))


def rotate(x: Node, positions: Node, cos: Node, sin: Node, rotated: Dim, *, is_interleaved: bool) -> Node:
    """Rotary embedding of the first `rotated` elements of each head. A position is a row of the tables."""
    batch, heads, length, size = x.shape
    if cos.rank != 2 or cos.shape != sin.shape:
        raise FarmError(f"it needs two tables of one shape, not a {cos.type} and a {sin.type}")
    half = cos.shape[1]
    if not (isinstance(size, int) and isinstance(half, int) and 2 * half == rotated and 2 * half <= size):
        raise FarmError(f"tables of {half} columns cannot rotate {rotated} elements of a head of {size}")
    positions = ops.reshape(positions, (positions.shape[0], 1, length))

    # The two elements of a pair lie along an axis of their own, so that reversing it swaps them.
    axis, pairs = (4, (half, 2)) if is_interleaved else (3, (2, half))
    paired = ops.reshape(ops.widen(part(x, 3, 0, rotated)), (batch, heads, length, *pairs))
    spaced = (*positions.shape, *((half, 1) if axis == 4 else (1, half)))
    cos, sin = (
        ops.reshape(ops.widen(ops.Gather(0, ops.OutOfRange.ERROR)(t, positions)), spaced) for t in (cos, sin)
    )
    is_first = ops.reshape(ops.Iota(2)(), (2, *[1] * (4 - axis))) < 1
    turned = paired * cos + ops.cut(paired, {axis: (1, -1, 2)}) * ops.where(is_first, -sin, sin)
    y = ops.cast(ops.reshape(turned, (batch, heads, length, rotated)), x.dtype)
    return y if rotated == size else ops.concatenate(3, y, part(x, 3, rotated, size - rotated))
