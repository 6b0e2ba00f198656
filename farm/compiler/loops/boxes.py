"""The stages of the ops on boxes: `Suppress` and `PoolBoxes`."""

from __future__ import annotations

from functools import partial, reduce
from itertools import product
from typing import NamedTuple

from farm import ops
from farm.compiler.loops.lower import Lowering, ravel
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.tasks import Task, cast, greatest, least, load, position, where
from farm.compiler.loops.terms import Buffer, Number, Reduce, Store, Term, apply, axis
from farm.ir import Dim, DType, Node
from farm.ir.dims import maximum

_I32, _I64 = DType.INT32, DType.INT64


def suppress(node: Node, output: Buffer, lowering: Lowering) -> list[Stage]:
    """A task takes one row's boxes in turn, and compares each with a vector of the kept ones at a time."""
    boxes, counts, limit, threshold = node.inputs
    rows, size = node.shape
    row, i, dtype = axis("row", rows), axis("i", size), boxes.dtype
    task = Task(output, row)
    kept = [task.buffer(name, dtype, size) for name in ("top", "left", "bottom", "right", "area")]
    tried, most, taken = (task.buffer(name, _I64, 1) for name in ("tried", "most", "taken"))
    overlaps = task.buffer("overlaps", _I32, 1)
    task.run((i,), Store(output, row * size + i, Number(DType.BOOL, 0)))
    task.run(
        (),
        Store(tried, 0, least(lowering.element(counts, (row,)), position(size))),
        Store(most, 0, lowering.element(limit, ())),
        Store(taken, 0, position(0)),
    )
    with task.repeat(load(tried, 0)) as step, task.when(load(taken, 0) < load(most, 0)):
        # The box goes after the kept ones, where the next overwrites it unless it is kept too.
        free = task.let(load(taken, 0))
        top, left, bottom, right = corners = [lowering.element(boxes, (row, step, n)) for n in range(4)]
        fields = zip(kept, (*corners, (bottom - top) * (right - left)), strict=True)
        task.run((), *(Store(buffer, free, x) for buffer, x in fields))
        j = axis("j", free)
        a, b = ([load(buffer, n) for buffer in kept] for n in (j, free))
        height, width = (greatest(least(a[n + 2], b[n + 2]) - greatest(a[n], b[n]), 0) for n in range(2))
        shared = height * width
        is_close = (shared > 0) & (shared / (a[4] + b[4] - shared) > lowering.element(threshold, ()))
        count = Reduce(_I32, ops.Add, args=(cast(is_close, _I32),), dims=(free,), binds=(j,))
        task.run((), Store(overlaps, 0, count))
        stays = load(overlaps, 0) < 1
        task.run(
            (), Store(output, row * size + step, stays), Store(taken, 0, position(free) + cast(stays, _I64))
        )
    return task.stages()


class _Side(NamedTuple):
    """One cell of a box, along one axis of the image."""

    start: Term
    length: Term
    samples: Term  # a whole number, as a float
    pixels: Dim

    @property
    def first(self) -> Term:
        """The number of a sample that lies before the image, or else 0."""
        before = apply(ops.Floor, (self.start.like(-2) - self.start) * self.samples / self.length)
        return greatest(least(self.samples - 1, before), 0)

    def taps(self, sample: Term) -> tuple[Term, list[tuple[Term, Term]]]:
        """Whether the sample is near the image, and the two pixels that it lies between, with weights."""
        place = self.start + (sample + 0.5) * self.length / self.samples
        is_near = apply(ops.LessEqual, place.like(-1), place)
        is_near &= apply(ops.LessEqual, place, cast(position(self.pixels), place.dtype))
        last = position(maximum(self.pixels - 1, 0))
        inside = least(greatest(place, 0), cast(last, place.dtype))
        whole = apply(ops.Floor, inside)
        pixel, part = least(cast(whole, _I64), last), inside - whole
        return is_near, [(pixel, part.like(1) - part), (least(pixel + 1, last), part)]


def pool(op: ops.PoolBoxes, node: Node, output: Buffer, lowering: Lowering) -> list[Stage]:
    """A task takes one row of a box's cells. It adds each sample to the totals of all the channels."""
    x, boxes, images = node.inputs
    batch, *space, channels = x.shape
    box, line, c = axis("box", node.shape[0]), axis("line", op.cells[0]), axis("c", channels)
    task, zero = Task(output, box, line), Number(x.dtype, 0)
    place, totals = task.buffer("place", x.dtype, 4), task.buffer("totals", x.dtype, channels)
    image = task.buffer("image", _I64, 1)
    stores = (Store(place, n, lowering.element(boxes, (box, n))) for n in range(4))
    task.run((), *stores, Store(image, 0, lowering.element(images, (box,))))
    exists = (load(image, 0) > -1) & (load(image, 0) < position(batch)) & (position(x.type.size) > 0)
    chosen = task.let(where(exists, load(image, 0), 0))

    def side(n: int, cell: Dim) -> _Side:
        length = load(place, n + 2) / op.cells[n]
        samples = zero.like(op.samples) if op.samples else greatest(apply(ops.Ceil, length), 0)
        return _Side(load(place, n) + cast(position(cell), x.dtype) * length, length, samples, space[n])

    def trips(side: _Side) -> Term:
        # Samples are over half a pixel apart, so these span the image, however large the box is.
        enough = position(op.samples or 2 * side.pixels + 12)
        return where(exists, least(cast(side.samples - skipped(side), _I64), enough), 0)

    def skipped(side: _Side) -> Term:
        return zero if op.samples else side.first

    combine = partial(apply, ops.Maximum if op.largest else ops.Add)
    with task.repeat(position(op.cells[1])) as column:
        sides = side(0, line), side(1, column)
        is_sampled = (trips(sides[0]) > 0) & (trips(sides[1]) > 0)
        start = where(is_sampled, zero.like(float("-inf")), 0) if op.largest else zero
        task.run((c,), Store(totals, c, start))
        with task.repeat(trips(sides[0])) as down, task.repeat(trips(sides[1])) as across:
            (near_y, ys), (near_x, xs) = (
                side.taps(skipped(side) + cast(position(n), x.dtype))
                for side, n in zip(sides, (down, across), strict=True)
            )
            rows, columns = ([(task.let(pixel), weight) for pixel, weight in taps] for taps in (ys, xs))
            terms = [
                lowering.element(x, (chosen, i, j, c)) * (a * b) for (i, a), (j, b) in product(rows, columns)
            ]
            sample = where(near_y & near_x, reduce(combine, terms), 0)
            task.run((c,), Store(totals, c, combine(load(totals, c), sample)))
        total = load(totals, c)
        result = total if op.largest else total / greatest(sides[0].samples * sides[1].samples, 1)
        task.run((c,), Store(output, ravel((box, line, column, c), node.shape), result))
    return task.stages()
