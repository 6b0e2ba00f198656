"""The primitives of object detectors, which work on boxes."""

from __future__ import annotations

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, DType, Op, Pattern, TensorType
from farm.ops.elementwise import common_dtype

_WIDE_FLOATS = frozenset((DType.FLOAT32, DType.FLOAT64))


class Suppress(Op, pattern=Pattern.OPAQUE):
    """Which boxes greedy non-maximum suppression keeps, in each row of `boxes[rows, size, 4]`.

    A box is its top, left, bottom and right. The first `counts[row]` are tried in turn, until `limit` are
    kept. One is dropped if its intersection over union with a kept box is positive and above `threshold`.
    """

    def infer(
        self, boxes: TensorType, counts: TensorType, limit: TensorType, threshold: TensorType
    ) -> TensorType:
        common_dtype((boxes, threshold), _WIDE_FLOATS)
        common_dtype((counts, limit), frozenset([DType.INT64]))
        if boxes.shape[2:] != (4,) or counts.shape != boxes.shape[:1] or limit.rank or threshold.rank:
            raise FarmError("it takes rows of boxes, a count for each row, and two scalars")
        return TensorType(DType.BOOL, boxes.shape[:2])

    def reference(self, boxes: Array, counts: Array, limit: Array, threshold: Array) -> Array:
        kept = np.zeros(boxes.shape[:2], np.bool_)
        for row, count, chosen in zip(boxes, counts, kept, strict=True):
            low, high = row[:, :2], row[:, 2:]
            areas, waiting = (high - low).prod(1), np.arange(min(count, len(row)))
            for _ in range(min(int(limit), len(waiting))):
                if not waiting.size:
                    break
                best, waiting = waiting[0], waiting[1:]
                chosen[best] = True
                sides = np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])
                shared = np.maximum(sides, 0).prod(1)
                ratios = shared / (areas[best] + areas[waiting] - shared)
                waiting = waiting[~((shared > 0) & (ratios > threshold))]
        return kept


class PoolBoxes(Op, pattern=Pattern.OPAQUE):
    """RoiAlign of `x[batch, height, width, channels]`, which gives `[boxes, *cells, channels]`.

    A box is its top, left, height and width, in the image `images[box]`; it gives zeros if there is no such
    image. Each cell averages a grid of bilinear samples, of which those over a pixel outside are zero.
    """

    cells: tuple[int, ...]
    samples: int  # along each side of a cell; with 0, as many as the side is long, rounded up
    largest: bool = False  # take the largest weighted pixel of any sample, and not the average

    def infer(self, x: TensorType, boxes: TensorType, images: TensorType) -> TensorType:
        common_dtype((x, boxes), _WIDE_FLOATS)
        common_dtype((images,), frozenset([DType.INT64]))
        if x.rank != 4 or images.rank != 1 or boxes.shape != (*images.shape, 4):
            raise FarmError("it takes flat images, and four numbers and an image's index for each box")
        if len(self.cells) != 2 or min(self.cells) < 1 or self.samples < 0:
            raise FarmError(f"a box cannot have {list(self.cells)} cells of {self.samples} samples")
        return x.with_shape((*images.shape, *self.cells, x.shape[3]))

    def reference(self, x: Array, boxes: Array, images: Array) -> Array:
        result = np.zeros((len(boxes), *self.cells, x.shape[3]), x.dtype)
        for box, image, cells in zip(boxes, images, result, strict=True):
            (ys, down, near_y, high), (xs, across, near_x, wide) = (
                self._taps(box[n], box[n + 2], self.cells[n], x.shape[1 + n]) for n in range(2)
            )
            if not (0 <= image < len(x) and x.size and ys.size and xs.size):
                continue
            terms = x[image][ys][:, :, :, xs] * np.multiply.outer(down, across)[..., None]
            terms = np.where(np.logical_and.outer(near_y, near_x)[..., None], terms, 0)
            cells[:] = terms.max((1, 2, 4, 5)) if self.largest else terms.sum((1, 2, 4, 5)) / (high * wide)
        return result

    def _taps(self, start: Array, side: Array, cells: int, size: int) -> tuple[Array, Array, Array, Array]:
        """Pixels, weights and whether they count, as `[cells, samples, 2]`; and the samples in a cell."""
        length, dtype = side / cells, start.dtype
        count = dtype.type(self.samples) if self.samples else np.fmax(np.ceil(length), 0)
        starts = (start + np.arange(cells, dtype=dtype) * length)[:, None]
        # Of a box that is far larger than the image, only the samples around the image are taken.
        first = (
            0 if self.samples else np.fmax(np.minimum(count - 1, np.floor((-2 - starts) * count / length)), 0)
        )
        numbers = first + np.arange(self.samples or int(min(count, 2 * size + 12)), dtype=dtype)
        places = (starts + (numbers + 0.5) * length / count)[..., None]
        near = (places >= -1) & (places <= size) & (numbers < count)[..., None]
        inside = np.fmin(np.fmax(places, 0), size - 1)
        part = inside - np.floor(inside)
        pixels = np.minimum(inside.astype(np.int64) + np.arange(2), size - 1)
        return pixels, np.concatenate([1 - part, part], -1), near, np.asarray(count)
