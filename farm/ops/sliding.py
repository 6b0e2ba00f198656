"""Sliding windows over several axes. They are views, so neither convolution nor pooling copies its input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Graph, Node, Operand, Pattern, TensorType, parameter
from farm.ir.dims import ceil_divide, maximum, minimum, product
from farm.ir.types import equate
from farm.ops.build import broadcast, cast, crop, like, pad, pad_axis, reshape, transpose, widen
from farm.ops.contractions import Contraction, Conv, MatMul, group_size
from farm.ops.indexing import cut
from farm.ops.leaves import Iota
from farm.ops.movement import OutOfRange, Windows
from farm.ops.reductions import ReduceSum, Reduction
from farm.ops.reference import evaluate
from farm.ops.sequential import Combine, scatter

_MATMUL, _BYTE_MATMUL = MatMul(), MatMul(DType.INT32)


class Window(NamedTuple):
    """How a window moves along one axis, and the padding that it meets there."""

    size: Dim
    stride: int = 1
    dilation: int = 1
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1


def slide(x: Node, first: int, windows: Sequence[Window], fill: Operand = 0) -> Node:
    """From axis `first`, each window's axis becomes two: (position, tap)."""
    leading, trailing = [0] * first, [0] * (x.rank - first - len(windows))
    before, after = [window.before for window in windows], [window.after for window in windows]
    x = pad(x, [*leading, *before, *trailing], [*leading, *after, *trailing], fill)
    for n, window in enumerate(windows):
        if not isinstance(window.size, int):
            raise FarmError(f"a window's size must be fixed, and {window.size} is not")
        x = Windows(first + 2 * n, window.size, window.stride, window.dilation)(x)
    return x


def taps(first: int, count: int) -> tuple[int, ...]:
    """The axes of `slide`'s result that go through one window."""
    return tuple(range(first + 1, first + 2 * count, 2))


def pool(x: Node, first: int, windows: Sequence[Window], reduction: type[Reduction], fill: Operand) -> Node:
    return reduction(taps(first, len(windows)), False)(slide(x, first, windows, fill))


def channels_last(x: Node) -> Node:
    if x.rank < 2:
        raise FarmError(f"{x.type} has no axis of channels")
    return transpose(x, (0, *range(2, x.rank), 1))


def channels_first(x: Node) -> Node:
    return transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def convolve(x: Node, filters: Node, windows: Sequence[Window], groups: int = 1) -> Node:
    """A `Conv`, with the windows' padding before it."""
    _, strides, dilations, before, after = zip(*windows, strict=True)
    return Conv(strides, dilations, groups)(pad(x, (0, *before, 0), (0, *after, 0)), filters)


def _patches(x: Node, sizes: Sequence[Dim], strides: Sequence[int], dilations: Sequence[int]) -> Node:
    """A view of an image as `[batch, *positions, *taps, channels]`."""
    slid = slide(x, 1, list(map(Window, sizes, strides, dilations)))
    last = slid.rank - 1
    return transpose(slid, [0, *range(1, last, 2), *range(2, last, 2), last])


class ByteConv(Contraction, pattern=Pattern.CONTRACTION):
    """A `Conv` of bytes in one group, with int32 sums, whose filters are a matrix `[taps * in, out]`.

    It is a primitive, because its best method depends on the target's dot products.
    """

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    multiplies_bytes = True

    def by_patches(
        self, x: Node, matrix: Node, multiply: Callable[[Node, Node], Node] = _BYTE_MATMUL
    ) -> Node:
        patches = _patches(x, self.sizes, self.strides, self.dilations)
        places, depth = patches.shape[: x.rank - 1], product(patches.shape[x.rank - 1 :])
        return reshape(
            multiply(reshape(patches, (product(places), depth)), matrix), (*places, matrix.shape[-1])
        )

    def infer(self, x: TensorType, matrix: TensorType) -> TensorType:
        if matrix.rank != 2 or {len(self.sizes), len(self.strides), len(self.dilations)} != {x.rank - 2}:
            raise FarmError(f"it needs a matrix, and a window for each of the middle axes of {x}")
        return self.by_patches(parameter(x), parameter(matrix)).type

    def products(self, operands: Sequence[TensorType]) -> Dim:
        return self.infer(*operands).size * operands[1].shape[0]

    def is_dense(self, operands: Sequence[TensorType]) -> bool:
        return True

    def reference(self, x: Array, matrix: Array) -> Array:
        a, b = (parameter(TensorType(DType(y.dtype.name), y.shape)) for y in (x, matrix))
        return evaluate(Graph((a, b), (self.by_patches(a, b),)), [x, matrix])[0]


def convolve_by_patches(
    op: Conv, x: Node, filters: Node, multiply: Callable[[Node, Node], Node] = _MATMUL
) -> Node:
    """A `Conv` in primitives: the filters times a view of the image that has a row for each window."""
    (count, *sizes, width), groups = filters.shape, op.groups
    each, depth = group_size(count, groups), product(sizes) * width
    patches = _patches(x, sizes, op.strides, op.dilations)
    last, places = patches.rank - 1, patches.shape[: x.rank - 1]
    if groups == 1:
        columns = transpose(reshape(filters, (count, depth)), (1, 0))
        result = multiply(reshape(patches, (product(places), depth)), columns)
    elif width == 1:  # depthwise: groups share no work, so vectors run along them
        weights = reshape(transpose(filters, (*range(1, x.rank), 0)), (*sizes, groups, each))
        terms = widen(reshape(patches, (*patches.shape, 1))) * widen(weights)
        result = cast(ReduceSum(tuple(range(len(places), last)), False)(terms), x.dtype)
    else:
        rows = transpose(reshape(patches, (product(places), product(sizes), groups, width)), (2, 0, 1, 3))
        columns = transpose(reshape(filters, (groups, each, depth)), (0, 2, 1))
        result = transpose(multiply(reshape(rows, (groups, product(places), depth)), columns), (1, 0, 2))
    return reshape(result, (*places, count))


def filter_gradient(x: Node, dy: Node, windows: Sequence[Window], groups: int) -> Node:
    """Of `convolve(x, filters, windows, groups)`, whose result has the gradient `dy`."""
    sizes, strides, dilations, before, after = zip(*windows, strict=True)
    patches = _patches(pad(x, (0, *before, 0), (0, *after, 0)), sizes, strides, dilations)
    places, count = dy.shape[:-1], dy.shape[-1]
    each, width, pixels = group_size(count, groups), group_size(x.shape[-1], groups), product(places)
    patches = crop(patches, (*places, *sizes, x.shape[-1]))
    if width == 1 and groups > 1:  # depthwise
        shared = reshape(widen(dy), (*places, *[1] * len(sizes), groups, each))
        sums = ReduceSum(tuple(range(len(places))), False)(
            widen(reshape(patches, (*patches.shape, 1))) * shared
        )
        return transpose(reshape(sums, (*sizes, count, 1)), (len(sizes), *range(len(sizes)), len(sizes) + 1))
    rows = transpose(reshape(patches, (pixels, product(sizes), groups, width)), (2, 1, 3, 0))
    columns = transpose(reshape(dy, (pixels, groups, each)), (1, 0, 2))
    sums = _MATMUL(reshape(rows, (groups, product(sizes) * width, pixels)), columns)
    return reshape(transpose(sums, (0, 2, 1)), (count, *sizes, width))


def convolve_transposed(x: Node, filters: Node, windows: Sequence[Window], groups: int) -> Node:
    """`[batch, *space, in]` and `[in, out / groups, *window]`. Padding is cut from the result.

    Outputs a stride apart meet the same taps. So it is a plain convolution with a filter for each such
    phase, whose results are interleaved, and no work is spent on zeros between the inputs.
    """
    rank, strides = len(windows), [window.stride for window in windows]
    width, each = group_size(filters.shape[0], groups), filters.shape[1]
    for axis, window in reversed(list(enumerate(windows, 2))):
        filters = _phases(filters, axis, window)
    sizes, end = filters.shape[2::2], 3 + 2 * rank
    grouped = reshape(filters, (groups, width, *filters.shape[1:]))
    ordered = transpose(grouped, (0, *range(4, end, 2), 2, *range(3, end, 2), 1))
    plain = reshape(ordered, (groups * product(strides) * each, *sizes, width))
    # With a stride of 1, the padding that would be cut from the result is not computed at all.
    spared = [
        [minimum(maximum(n, 0), size - 1) * (w.stride == 1) for n in (w.before, w.after)]
        for w, size in zip(windows, sizes, strict=True)
    ]
    inner = [
        Window(size, 1, 1, size - 1 - a, size - 1 - b) for size, (a, b) in zip(sizes, spared, strict=True)
    ]
    y = convolve(x, plain, inner, groups)

    batch, *places, _ = y.shape
    pairs = [axis for n in range(1, rank + 1) for axis in (n, rank + 1 + n)]
    y = transpose(reshape(y, (batch, *places, groups, *strides, each)), (0, *pairs, rank + 1, end - 1))
    y = reshape(y, (batch, *(n * stride for n, stride in zip(places, strides, strict=True)), groups * each))
    return _cut_padding(y, x, windows, [a for a, _ in spared])


def scatter_transposed(x: Node, filters: Node, windows: Sequence[Window], groups: int) -> Node:
    """The same as `convolve_transposed`, but slower, and without the zeros that fill up its phases.

    Each input is multiplied by the whole window, and the products are added where they land.
    """
    (batch, *places, channels), (inputs, each, *sizes) = x.shape, filters.shape
    equate(channels, inputs, "the channels of the data and of the filters differ")
    width, pixels, count = group_size(inputs, groups), product(places), product(sizes)
    rows = transpose(reshape(widen(x), (batch * pixels, groups, width)), (1, 0, 2))
    columns = transpose(reshape(widen(filters), (groups, width, each, count)), (0, 1, 3, 2))
    products = _MATMUL(rows, reshape(columns, (groups, width, count * each)))
    updates = transpose(reshape(products, (groups, batch, pixels, count, each)), (2, 3, 1, 0, 4))

    # Sliding the windows over the results' numbers gives the place of each product.
    space = [(n - 1) * window.stride + window.span for n, window in zip(places, windows, strict=True)]
    slid = slide(reshape(Iota(product(space))(), space), 0, [w._replace(before=0, after=0) for w in windows])
    numbers = transpose(slid, [*range(0, slid.rank, 2), *range(1, slid.rank, 2)])
    row = batch * groups * each
    y = scatter(
        broadcast(like(0, products), (product(space), row)),
        reshape(numbers, (pixels * count,)),
        reshape(updates, (pixels * count, row)),
        Combine.ADD,
        OutOfRange.IGNORE,
    )
    y = transpose(reshape(y, (product(space), batch, groups * each)), (1, 0, 2))
    return _cut_padding(
        cast(reshape(y, (batch, *space, groups * each)), x.dtype), x, windows, [0] * len(windows)
    )


def _cut_padding(y: Node, x: Node, windows: Sequence[Window], starts: Sequence[Dim]) -> Node:
    """`y` is the transposed convolution of `x`, from `starts` on. Negative padding adds zeros."""
    for axis, (window, start) in enumerate(zip(windows, starts, strict=True), 1):
        length = (x.shape[axis] - 1) * window.stride + window.span - window.before - window.after
        early = maximum(-window.before, 0)
        y = pad_axis(y, axis, early, maximum(window.before - start + length - y.shape[axis], 0))
        y = cut(y, {axis: (window.before - start + early, 1, length)})
    return y


def _phases(filters: Node, axis: int, window: Window) -> Node:
    """A window's axis as two, (tap, phase), with its dilation written out and its taps flipped."""
    outer, inner = filters.shape[:axis], filters.shape[axis + 1 :]
    count = ceil_divide(window.span, window.stride)
    spaced = pad_axis(reshape(filters, (*outer, window.size, 1, *inner)), axis + 1, 0, window.dilation - 1)
    dense = crop(
        reshape(spaced, (*outer, window.size * window.dilation, *inner)), (*outer, window.span, *inner)
    )
    whole = pad_axis(dense, axis, 0, count * window.stride - window.span)
    return cut(reshape(whole, (*outer, count, window.stride, *inner)), {axis: (count - 1, -1, count)})
