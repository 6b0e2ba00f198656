"""Products whose sums are too long for the cache, such as a weight's gradient over thousands of rows.

A task takes one tile of the result through one part of the sum:

    for each block of steps:
        copy the block of each operand, whatever view it is
        sums += left @ right

Nothing is packed whole, so a convolution's patches are never stored. A last stage adds up the parts.
"""

from __future__ import annotations

from collections.abc import Iterator

from farm import ops
from farm.compiler.loops.attention import product_along
from farm.compiler.loops.lower import Lowering, broadcast_index, ravel
from farm.compiler.loops.matmuls import LongMatMul
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.tasks import Task, load, position, where
from farm.compiler.loops.terms import Buffer, Inside, Number, Store, Term, axis, unproved
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide, minimum, typical

HEIGHT, WIDTH, BLOCK = 192, 384, 128  # the sums and both copies stay in a second-level cache of 512 KiB


def _even(size: Dim, most: int, step: int) -> int:
    """A multiple of `step` that cuts `size` into tiles of about one size."""
    count = -(-typical(size) // most)
    return -(-typical(size) // (count * step)) * step


def stages(node: Node, output: Buffer, lowering: Lowering) -> Iterator[Stage]:
    op = node.op
    assert isinstance(op, LongMatMul)
    (a, b), (*batch, _, rows, columns), dtype = node.inputs, node.shape, node.dtype
    height, width, steps = _even(rows, HEIGHT, ops.PANEL), _even(columns, WIDTH, ops.PANEL), a.shape[-1]
    outer = [axis(f"batch{n}", dim) for n, dim in enumerate(batch)]
    part, down = axis("part", op.parts), axis("down", ceil_divide(rows, height))
    across = axis("across", ceil_divide(columns, width))
    task = Task(output, *outer, part, down, across)
    i, panel, lane = axis("i", height), axis("panel", width // ops.PANEL), axis("lane", ops.PANEL)
    row, column = down * height + i, across * width + panel * ops.PANEL + lane

    def element(x: Node, index: tuple[Dim, Dim], inside: Dim) -> Term:
        value = lowering.element(x, broadcast_index((*outer, *index), x.shape), guard := unproved([inside]))
        return where(Inside(DType.BOOL, dims=guard), value, 0) if guard else value

    # An odd number of cache lines between a copy's rows, or its panels, spreads them over the cache's sets.
    pitch = ((height if op.is_transposed else BLOCK) // ops.PANEL | 1) * ops.PANEL
    left = task.buffer("left", dtype, pitch * (BLOCK if op.is_transposed else height))
    right, sums = task.buffer("right", dtype, (BLOCK + 1) * width), task.buffer("sums", dtype, height * width)
    at = (panel * height + i) * ops.PANEL + lane
    task.run((panel, i, lane), Store(sums, at, Number(dtype, 0)))
    blocks = ceil_divide(steps, BLOCK)
    first, stop = (blocks * (part + n) // op.parts for n in range(2))
    with task.repeat(position(stop - first)) as trip:
        start = task.let(position(first + trip), blocks - 1) * BLOCK
        count = BLOCK if steps % BLOCK == 0 else task.let(position(minimum(BLOCK, steps - start)), BLOCK)
        k = axis("k", count)
        in_left = k * pitch + i if op.is_transposed else i * pitch + k
        in_right = (panel * (BLOCK + 1) + k) * ops.PANEL + lane
        order = (k, i) if op.is_transposed else (i, k)
        task.run(order, Store(left, in_left, element(a, (row, start + k), rows - 1 - row)))
        task.run(
            (k, panel, lane), Store(right, in_right, element(b, (start + k, column), columns - 1 - column))
        )
        added = product_along(k, count, load(left, in_left), load(right, in_right))
        task.run((panel, i, lane), Store(sums, at, load(sums, at) + added))
    y, x = (
        axis("y", minimum(height, rows - down * height)),
        axis("x", minimum(width, columns - across * width)),
    )
    place = ravel((*outer, part, down * height + y, across * width + x), node.shape)
    task.run(
        (y, x), Store(output, place, load(sums, (x // ops.PANEL * height + y) * ops.PANEL + x % ops.PANEL))
    )
    yield from task.stages()
