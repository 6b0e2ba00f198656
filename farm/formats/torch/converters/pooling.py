"""Pooling and its gradients, all channels last.

A gradient is a pooling too, so that nothing is scattered: each pixel sums over the windows that cover it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from farm import ops
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, typed
from farm.formats.torch.converters.convolutions import windows_of
from farm.ir import Dim, DType, Node, Shape
from farm.ir.dims import bounds, ceil_divide, maximum, product

CONVERTERS: Table = Converters()


class _Pool:
    """Windows over the last axes of `image`, which give `positions` results along each."""

    def __init__(self, call: Call, image: Node, result: Shape, *settings: Sequence[int]) -> None:
        size, strides, padding, dilations = settings
        self.rank = rank = 3 if "3d" in call.op else 2
        self.space, self.positions = image.shape[-rank:], result[-rank:]
        self.windows = windows_of(list(size) * (rank // len(size)), strides or size, padding, dilations)
        # With ceil_mode, the last window may reach past the padding.
        self.reaching = [
            w._replace(after=maximum((count - 1) * w.stride + w.span - w.before - dim, w.after))
            for w, dim, count in zip(self.windows, self.space, self.positions, strict=True)
        ]
        self.taps = ops.taps(1, rank)

    def last(self, x: Node) -> Node:
        """Channels last, and with a batch even if it had none."""
        return ops.channels_last(x if x.rank == self.rank + 2 else ops.reshape(x, (1, *x.shape)))

    def slid(self, x: Node, fill: float) -> Node:
        slid = ops.slide(x, 1, self.reaching, fill)
        return ops.cut(slid, {1 + 2 * n: (0, 1, count) for n, count in enumerate(self.positions)})

    def covering(self, y: Node, fill: float) -> Node:
        """Of results, `[batch, *(block, window, 1), channels]`: the windows that may cover a block of pixels.

        A block is one stride of the padded image, and the axes of size 1 stand for its pixels.
        """
        counts = [ceil_divide(w.span, w.stride) for w in self.windows]
        blocks = [
            ceil_divide(dim + w.before, w.stride) for w, dim in zip(self.windows, self.space, strict=True)
        ]
        rows = list(zip(counts, blocks, self.positions, strict=True))
        slid = ops.slide(
            y, 1, [ops.Window(n, before=n - 1, after=maximum(b - p, 0)) for n, b, p in rows], fill
        )
        slid = ops.crop(slid, (y.shape[0], *(size for n, b, _ in rows for size in (b, n)), y.shape[-1]))
        return ops.reshape(slid, (y.shape[0], *(size for n, b, _ in rows for size in (b, n, 1)), y.shape[-1]))

    def within_block(self, covering: Node, axis: int) -> Node:
        """The positions of a block's pixels, along one of the image's axes."""
        stride = self.windows[axis].stride
        return ops.reshape(ops.Iota(stride)(), (stride, *[1] * (covering.rank - 4 - 3 * axis)))

    def gathered(self, shares: Node) -> Node:
        """The image whose pixels are the sums of their windows' shares."""
        sums = ops.ReduceSum(tuple(range(2, shares.rank - 1, 3)), False)(shares)
        sizes = [product(sums.shape[n : n + 2]) for n in range(1, sums.rank - 1, 2)]
        padded = ops.reshape(sums, (sums.shape[0], *sizes, sums.shape[-1]))
        cuts = {
            n: (w.before, 1, dim) for n, (w, dim) in enumerate(zip(self.windows, self.space, strict=True), 1)
        }
        return ops.channels_first(ops.cut(padded, cuts))

    def number(self, coordinates: Sequence[Node]) -> Node:
        """A pixel's row-major number, in as few bits as hold it."""
        dtype = DType.INT32 if bounds(product(self.space))[1] < 2**30 else DType.INT64
        steps = (product(self.space[n + 1 :]) for n in range(self.rank))
        return reduce(
            ops.Add, (ops.cast(x * typed(n, x.dtype), dtype) for x, n in zip(coordinates, steps, strict=True))
        )

    def divisor(self, dtype: DType, counts_padding: bool, override: int | None) -> Node:
        """Of each window of an average."""
        if override or (
            self.reaching == self.windows and (counts_padding or not any(w.before for w in self.windows))
        ):
            return typed(override or product(w.size for w in self.windows), dtype)
        counts = []
        for n, (w, dim, count) in enumerate(zip(self.windows, self.space, self.positions, strict=True)):
            start = ops.reshape(ops.Iota(count)(), (count, *[1] * (self.rank - n))) * w.stride - typed(
                w.before, DType.INT64
            )
            low, high = (
                typed(x, DType.INT64) for x in ((-w.before, dim + w.after) if counts_padding else (0, dim))
            )
            counts.append(ops.Minimum(start + typed(w.size, DType.INT64), high) - ops.Maximum(start, low))
        return ops.cast(reduce(ops.Mul, counts), dtype)


@CONVERTERS.add("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(call: Call, x: Node, *settings: Sequence[int]) -> list[Node]:
    pool = _Pool(call, x, call.shape, *settings[:4])
    slid = pool.slid(pool.last(x), ops.identity(ops.Maximum, x.dtype))
    largest = ops.ReduceMax(pool.taps, True)(slid)
    coordinates = [
        ops.positions(slid, tap - 1) * w.stride
        + ops.positions(slid, tap) * w.dilation
        - typed(w.before, DType.INT64)
        for tap, w in zip(pool.taps, pool.windows, strict=True)
    ]
    number = pool.number(coordinates)
    nowhere = ops.identity(ops.Minimum, number.dtype)
    is_inside = reduce(
        ops.And, ((y >= 0) & (y < typed(n, y.dtype)) for y, n in zip(coordinates, pool.space, strict=True))
    )
    # Eager takes the first of equal maxima, but the last of NaNs, so those count down from -1.
    found = ops.where(ops.Equal(slid, largest) & is_inside, number, nowhere)
    least = ops.ReduceMin(pool.taps, False)(ops.where(ops.Equal(slid, slid), found, -1 - number))
    first = ops.where(least < 0, -1 - least, least)
    return [ops.channels_first(ops.reshape(y, first.shape)) for y in (largest, first)]


@CONVERTERS.add("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def max_pool_backward(call: Call, dy: Node, x: Node, *settings: Sequence[int]) -> Node:
    pool, indices = _Pool(call, x, dy.shape, *settings[:4]), settings[-1]
    assert isinstance(indices, Node)
    shares = pool.covering(pool.last(call.wide(dy)), 0)
    number = pool.number(
        [
            ops.positions(shares, 1 + 3 * n) * w.stride
            + pool.within_block(shares, n)
            - typed(w.before, DType.INT64)
            for n, w in enumerate(pool.windows)
        ]
    )
    chosen = ops.cast(pool.covering(pool.last(indices), 0), number.dtype)
    return pool.gathered(ops.where(ops.Equal(chosen, number), shares, 0))


@CONVERTERS.add("avg_pool2d", "avg_pool3d")
def average_pool(
    call: Call, x: Node, size: list[int], strides: list[int], padding: list[int], _: bool, *divisor: int
) -> Node:
    pool = _Pool(call, x, call.shape, size, strides, padding, [1])
    sums = ops.ReduceSum(pool.taps, False)(pool.slid(pool.last(call.wide(x)), 0))
    return ops.channels_first(sums / pool.divisor(sums.dtype, bool(divisor[0]), divisor[1]))


@CONVERTERS.add("avg_pool2d_backward", "avg_pool3d_backward")
def average_pool_backward(
    call: Call,
    dy: Node,
    x: Node,
    size: list[int],
    strides: list[int],
    padding: list[int],
    _: bool,
    *divisor: int,
) -> Node:
    pool, dy = _Pool(call, x, dy.shape, size, strides, padding, [1]), call.wide(dy)
    shares = pool.covering(pool.last(dy) / pool.divisor(dy.dtype, bool(divisor[0]), divisor[1]), 0)
    for n, w in enumerate(pool.windows):
        earlier = typed(shares.shape[2 + 3 * n] - 1, DType.INT64) - ops.positions(shares, 2 + 3 * n)
        shares = ops.where(
            earlier * w.stride + pool.within_block(shares, n) < typed(w.size, DType.INT64), shares, 0
        )
    return pool.gathered(shares)


def _adapted(x: Node, axis: int, size: Dim, *, is_backward: bool) -> Node:
    """Along one axis: the averages of `size` windows, or the gradient of the `size` pixels under them."""
    pixels, count = (size, x.shape[axis]) if is_backward else (x.shape[axis], size)
    outer, inner, ones = x.shape[:axis], x.shape[axis + 1 :], [1] * (x.rank - axis - 1)
    if not is_backward and pixels % count == 0:
        return ops.ReduceMean((axis + 1,), False)(ops.reshape(x, (*outer, count, pixels // count, *inner)))
    window, pixel = (
        ops.reshape(ops.Iota(count)(), (count, 1, *ones)),
        ops.reshape(ops.Iota(pixels)(), (pixels, *ones)),
    )
    length, parts = (typed(n, DType.INT64) for n in (pixels, count))
    start, stop = window * length / parts, ((window + 1) * length + parts - 1) / parts
    spaced = ops.reshape(x, (*outer, *((count, 1) if is_backward else (1, pixels)), *inner))
    shares = ops.where((start <= pixel) & (pixel < stop), spaced / ops.cast(stop - start, x.dtype), 0)
    return ops.ReduceSum((axis + (not is_backward),), False)(shares)


@CONVERTERS.add(*(f"_adaptive_avg_pool{n}d{end}" for n in (2, 3) for end in ("", "_backward")))
def adaptive_average_pool(call: Call, x: Node, _: object) -> Node:
    x = call.wide(x)
    for axis in range(x.rank - (3 if "3d" in call.op else 2), x.rank):
        x = _adapted(x, axis, call.shape[axis], is_backward=call.op.endswith("backward"))
    return x
