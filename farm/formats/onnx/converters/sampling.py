"""Ops that sample an image at computed coordinates, and Col2Im."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product as combinations
from typing import TypeAlias

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.windows import stated_windows
from farm.ir import DType, Node
from farm.ir.dims import product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

Taps: TypeAlias = Sequence[tuple[Node, Node]]  # along one axis, the pixels that are read and their weights

MAX_SPATIAL_AXES = 3  # the most spatial axes, as the number of taps is exponential in them
_CUBIC = -0.75


def _nearest(place: Node) -> Taps:
    return [(ops.Round(place), ops.like(1, place))]


def _linear(place: Node) -> Taps:
    low = ops.Floor(place)
    return [(low, 1 - (place - low)), (low + 1, place - low)]


def _cubic(place: Node) -> Taps:
    def near(x: Node) -> Node:
        return ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1

    def far(x: Node) -> Node:
        return ((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC

    low = ops.Floor(place)
    t = place - low
    return [(low - 1, far(1 + t)), (low, near(t)), (low + 1, near(1 - t)), (low + 2, far(2 - t))]


_MODES: dict[str, Callable[[Node], Taps]] = {
    "linear": _linear,
    "bilinear": _linear,
    "nearest": _nearest,
    "cubic": _cubic,
    "bicubic": _cubic,
}


def _weighted(x: Node, leading: Sequence[Node], taps: Sequence[Taps]) -> list[Node]:
    """The terms of an interpolation in `x`, which is `[*leading, channels, *space]`.

    Each term is one neighbouring pixel times its weight, channels-last. A pixel outside the image is zero.
    """
    first = len(leading)
    pixels = ops.transpose(ops.widen(x), [*range(first), *range(first + 1, x.rank), first])
    terms = []
    for corner in combinations(*taps):
        places = [ops.cast(place, DType.INT64) for place, _ in corner]
        weight = ops.cast(reduce(ops.Mul, (weight for _, weight in corner)), pixels.dtype)
        read = ops.take(pixels, [*leading, *places], ops.OutOfRange.IGNORE)
        terms.append(read * ops.reshape(weight, (*weight.shape, 1)))
    return terms


def _channels_first(x: Node) -> Node:
    return ops.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])


def _clamped(place: Node, size: Node) -> Node:
    return ops.Minimum(ops.Maximum(place, ops.like(0, place)), size - 1)


def _check_image(x: Node, *others: Node) -> int:
    """Check the operands, and return the number of spatial axes."""
    for operand in (x, *others):
        ops.common_dtype((operand.type,), ops.FLOATS)
    if not 1 <= x.rank - 2 <= MAX_SPATIAL_AXES:
        raise FarmError(f"the image must have a batch, channels and 1 to {MAX_SPATIAL_AXES} more axes")
    return x.rank - 2


@CONVERTERS.add("GridSample")
def grid_sample(call: Call, x: Node, grid: Node) -> Node:
    space = _check_image(x, grid)
    equate(grid.rank, x.rank, "the ranks of the grid and the image differ")
    equate(grid.shape[0], x.shape[0], "the batches of the grid and the image differ")
    equate(grid.shape[-1], space, "the grid must have a coordinate for each axis of space")
    interpolate = _MODES[call.choice("mode", *_MODES)]
    padding = call.choice("padding_mode", "zeros", "border", "reflection")
    margin = 0 if call.integer("align_corners", 0) else 0.5

    def along(unit: Node, size: Node) -> Taps:
        span = size - (1 - 2 * margin)
        place = ((unit + 1) * span - 2 * margin) / 2
        if padding == "zeros":
            return interpolate(place)

        def inside(pixel: Node) -> Node:
            if padding == "reflection":
                turn = ops.Rem(ops.Abs(pixel + margin), span * 2)
                pixel = ops.where(span > 0, span - ops.Abs(turn - span) - margin, 0)
            return _clamped(pixel, size)

        return [(inside(pixel), weight) for pixel, weight in interpolate(place)]

    units = ops.unstack(ops.widen(grid), space)[::-1]
    taps = [along(unit, ops.dim_value(dim, unit.dtype)) for unit, dim in zip(units, x.shape[2:], strict=True)]
    return ops.cast(
        _channels_first(reduce(ops.Add, _weighted(x, [ops.positions(units[0], 0)], taps))), x.dtype
    )


@CONVERTERS.add("RoiAlign")
def roi_align(call: Call, x: Node, boxes: Node, images: Node) -> Node:
    equate(_check_image(x, boxes), 2, "it needs a flat image: the axes of space differ")
    count = images.type.size
    modes = ("half_pixel", "output_half_pixel")
    centred = call.opset >= 16 and call.choice("coordinate_transformation_mode", *modes) == "half_pixel"
    equate(boxes.type.size, 4 * count, "there must be four numbers for each batch index")
    pixels = ops.transpose(ops.widen(x), (0, 2, 3, 1))
    scaled = ops.reshape(ops.cast(boxes, pixels.dtype), (count, 4)) * call.real("spatial_scale", 1.0)
    # The file's corners have x before y.
    start, end = (ops.cut(scaled - 0.5 * centred, {1: (y, -1, 2)}) for y in (1, 3))
    sides = end - start if centred else ops.Maximum(end - start, ops.like(1, start))
    # Gathering from an Iota changes no index, but checks that each is in range.
    image = ops.take(ops.Iota(x.shape[0])(), [ops.reshape(images, [count])], ops.OutOfRange.ERROR)
    pool = ops.PoolBoxes(
        (call.integer("output_height", 1), call.integer("output_width", 1)),
        call.integer("sampling_ratio", 0),
        largest=call.choice("mode", "avg", "max") == "max",
    )
    pooled = pool(pixels, ops.concatenate(1, start, sides), image)
    return ops.cast(_channels_first(pooled), x.dtype)


@CONVERTERS.add("DeformConv")
def deformable_convolution(
    call: Call, x: Node, filters: Node, offsets: Node, bias: Node | None = None, mask: Node | None = None
) -> Node:
    space = _check_image(x, filters, offsets)
    equate(filters.rank, x.rank, "the ranks of the filters and the image differ")
    (batch, channels), (count, depth, *kernel) = x.shape[:2], filters.shape
    groups, offset_groups = call.integer("group", 1), call.integer("offset_group", 1)
    if min(groups, offset_groups) < 1 or count % groups != 0 or channels % offset_groups != 0:
        raise FarmError(f"the channels do not divide into {groups} groups and {offset_groups} offset groups")
    equate(channels, depth * groups, "the channels of the data and of the filters differ")
    windows, taps = stated_windows(call, x, kernel), product(kernel)
    places = ops.slide(x, 2, windows).shape[2::2]
    for operand, width in ((offsets, space), (mask, 1)):
        if operand is not None:
            equate(operand.rank, x.rank, "the ranks of the image and of the offsets or mask differ")
            for given, wanted in zip(
                operand.shape, (batch, offset_groups * taps * width, *places), strict=True
            ):
                equate(given, wanted, "the offsets or the mask do not fit the output")
    moves = ops.reshape(ops.widen(offsets), (batch, offset_groups, *kernel, space, *places))
    shifts = ops.unstack(ops.transpose(moves, sorted(range(moves.rank), key=lambda n: n == 2 + space)), space)
    reads = []
    for axis, (shift, window) in enumerate(zip(shifts, windows, strict=True), 2):
        tap, place = ops.positions(shift, axis), ops.positions(shift, axis + space)
        usual = place * window.stride + tap * window.dilation - ops.dim_value(window.before, DType.INT64)
        reads.append(_linear(ops.cast(usual, shift.dtype) + shift))
    grouped = ops.reshape(x, (batch, offset_groups, channels // offset_groups, *x.shape[2:]))
    patches = reduce(ops.Add, _weighted(grouped, [ops.positions(shifts[0], n) for n in (0, 1)], reads))
    if mask is not None:
        patches *= ops.reshape(ops.widen(mask), (*shifts[0].shape, 1))
    patches = ops.transpose(patches, [0, 1, patches.rank - 1, *range(2, patches.rank - 1)])
    rows = ops.reshape(ops.widen(filters), (groups, count // groups, depth * taps))
    result = ops.MatMul()(rows, ops.reshape(patches, (batch, groups, depth * taps, product(places))))
    result = ops.reshape(result, (batch, count, *places))
    if bias is not None:
        result += ops.reshape(ops.widen(bias), (count, *[1] * space))
    return ops.cast(result, x.dtype)


@CONVERTERS.add("Col2Im")
def columns_to_image(call: Call, x: Node, image: Node, block: Node) -> Node:
    sizes, kernel = call.dims("image_shape", image), call.ints("block_shape", block)
    if x.rank != 3 or len(sizes) != len(kernel):
        raise FarmError("the columns must have three axes, and the block as many as the image")
    # Sliding the windows over the pixels' flat indices gives the destination of each column element.
    numbered = ops.reshape(ops.Iota(product(sizes))(), (1, 1, *sizes))
    slid = ops.slide(numbered, 2, stated_windows(call, numbered, kernel), -1)
    pixels = ops.transpose(slid, [*range(1, slid.rank, 2), *range(0, slid.rank, 2)])
    batch, channels = x.shape[0], x.shape[1] // product(kernel)
    equate(x.shape[1], channels * product(kernel), "the columns do not hold whole blocks")
    equate(x.shape[2], product(slid.shape[::2]), "there must be a column for each block")
    updates = ops.transpose(ops.reshape(x, (batch * channels, pixels.type.size)), (1, 0))
    blank = ops.broadcast(ops.like(0, x), (product(sizes), batch * channels))
    numbers = ops.reshape(pixels, (pixels.type.size,))
    summed = ops.scatter(blank, numbers, updates, ops.Combine.ADD, ops.OutOfRange.IGNORE)
    return ops.reshape(ops.transpose(summed, (1, 0)), (batch, channels, *sizes))
