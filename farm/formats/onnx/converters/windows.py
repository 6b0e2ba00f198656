"""Convolution and pooling. Each works channels-last, and the planner cancels the transposes between them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.quantisation import centred, check_scale, one_number, per_column
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide, maximum, minimum, product
from farm.ir.types import equate

CONVERTERS: Table = Converters()


def _per_axis(call: Call, name: str, count: int, default: int, least: int) -> list[int]:
    values = call.ints(name, None, ()) or [default] * count
    if len(values) != count or min(values) < least:
        raise FarmError(f'"{name}" is {values}, and must be {count} numbers of at least {least}')
    return values


def _auto_pad(call: Call) -> str:
    mode = call.text("auto_pad", "NOTSET") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise FarmError(f'"auto_pad" is {mode!r}, and must be NOTSET, VALID, SAME_UPPER or SAME_LOWER')
    return mode


def stated_windows(call: Call, x: Node, sizes: Sequence[Dim]) -> list[ops.Window]:
    count = len(sizes)
    if not count or x.rank != count + 2 or any(not isinstance(size, int) or size < 1 for size in sizes):
        raise FarmError(f"a window of {list(sizes)} cannot slide over a {x.type}")
    strides, dilations = (_per_axis(call, name, count, 1, 1) for name in ("strides", "dilations"))
    pads = _per_axis(call, "pads", 2 * count, 0, 0) if _auto_pad(call) == "NOTSET" else [0] * 2 * count
    return list(map(ops.Window, sizes, strides, dilations, pads[:count], pads[count:]))


def _leading_half(call: Call, padding: Dim) -> Dim:
    return padding // 2 if _auto_pad(call) == "SAME_UPPER" else padding - padding // 2


def _windows(call: Call, x: Node, sizes: Sequence[Dim]) -> list[ops.Window]:
    def same(window: ops.Window, length: Dim) -> ops.Window:
        needed = (ceil_divide(length, window.stride) - 1) * window.stride + window.span - length
        before = _leading_half(call, maximum(needed, 0))
        # This may pad more than is needed. No window reads the excess, and the output size's formula
        # stays short.
        return window._replace(before=before, after=window.span - 1 - before)

    windows = stated_windows(call, x, sizes)
    return list(map(same, windows, x.shape[2:])) if _auto_pad(call).startswith("SAME") else windows


def _convolved(call: Call, x: Node, filters: Node, bias: Node | None) -> Node:
    """The convolution with its bias. The operands are channels-first, and the result is channels-last."""
    windows = _windows(call, x, filters.shape[2:])
    y = ops.convolve(ops.channels_last(x), ops.channels_last(filters), windows, call.integer("group", 1))
    return _biased(y, bias)


def _biased(y: Node, bias: Node | None) -> Node:
    return y + ops.reshape(bias, y.shape[-1:]) if bias else y


@CONVERTERS.add("Conv")
def convolution(call: Call, x: Node, filters: Node, bias: Node | None = None) -> Node:
    return ops.channels_first(_convolved(call, x, filters, bias))


def _centred(call: Call, x: Node, filters: Node, x_zero: Node | None, filter_zero: Node | None) -> list[Node]:
    """The image and the filters less their zero points, in int32. Each filter may have its own."""
    zeros = (
        x_zero and one_number(call, x_zero),
        filter_zero and per_column(call, filter_zero, product(filters.shape[:1])),
    )
    return [
        centred(call, y, zero and ops.reshape(zero, (zero.type.size, *[1] * (y.rank - 1))))
        for y, zero in zip((x, filters), zeros, strict=True)
    ]


@CONVERTERS.add("ConvInteger")
def integer_convolution(
    call: Call, x: Node, filters: Node, x_zero: Node | None = None, filter_zero: Node | None = None
) -> Node:
    return convolution(call, *_centred(call, x, filters, x_zero, filter_zero))


@CONVERTERS.add("QLinearConv")
def quantised_convolution(
    call: Call,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    filters: Node,
    filter_scale: Node,
    filter_zero: Node,
    y_scale: Node,
    y_zero: Node,
    bias: Node | None = None,
) -> Node:
    x, filters = _centred(call, x, filters, x_zero, filter_zero)
    sums = _convolved(call, x, filters, bias)
    x_scale, y_scale = (one_number(call, check_scale(scale)) for scale in (x_scale, y_scale))
    filter_scale = per_column(call, check_scale(filter_scale), sums.shape[-1])
    steps = ops.cast(sums, x_scale.dtype) * (x_scale * filter_scale / y_scale)
    return ops.channels_first(ops.Quantize()(steps, one_number(call, y_zero)))


@CONVERTERS.add("ConvTranspose")
def transposed_convolution(call: Call, x: Node, filters: Node, bias: Node | None = None) -> Node:
    windows = stated_windows(call, x, filters.shape[2:])
    wanted = call.dims("output_shape", None, ())[-len(windows) :]
    if not wanted and _auto_pad(call).startswith("SAME"):
        wanted = [length * window.stride for length, window in zip(x.shape[2:], windows, strict=True)]
    if len(wanted) not in (0, len(windows)):
        raise FarmError(f'"output_shape" is {wanted}, and must have {len(windows)} numbers')
    for n, extra in enumerate(_per_axis(call, "output_padding", len(windows), 0, 0)):
        window = windows[n]
        before, after = window.before, window.after
        if wanted:
            excess = (x.shape[2 + n] - 1) * window.stride + window.span + extra - wanted[n]
            before = _leading_half(call, maximum(excess, 0))
            after = excess - before
        windows[n] = window._replace(before=before, after=after - extra)
    method = ops.scatter_transposed if call.attempt.exact else ops.convolve_transposed
    y = method(ops.channels_last(x), filters, windows, call.integer("group", 1))
    return ops.channels_first(_biased(y, bias))


def _pool_windows(call: Call, x: Node) -> tuple[list[ops.Window], list[ops.Window]]:
    """The windows as the attributes state them, and the same with the extra padding of `ceil_mode`."""
    stated = _windows(call, x, call.ints("kernel_shape"))
    # SAME states the output's size outright, so there is nothing to round.
    if not call.integer("ceil_mode", 0) or _auto_pad(call).startswith("SAME"):
        return stated, stated
    # A window may not start beyond the data.
    return stated, [w._replace(after=minimum(w.after + w.stride - 1, w.span - 1)) for w in stated]


@CONVERTERS.add("MaxPool")
def max_pool(call: Call, x: Node) -> list[Node]:
    _, windows = _pool_windows(call, x)
    slid = ops.slide(ops.channels_last(x), 1, windows, ops.identity(ops.Maximum, x.dtype))
    taps = ops.taps(1, len(windows))
    results = [ops.ReduceMax(taps, False)(slid)]
    if len(call.node.output) > 1:
        order = (0, 1, *range(2, x.rank)[:: -1 if call.integer("storage_order", 0) else 1])
        numbers = ops.transpose(ops.reshape(ops.Iota(x.type.size)(), [x.shape[n] for n in order]), order)
        nowhere = ops.identity(ops.Minimum, DType.INT64)
        found = ops.Equal(slid, ops.ReduceMax(taps, True)(slid)) | ~ops.Equal(slid, slid)
        candidates = ops.where(found, ops.slide(ops.channels_last(numbers), 1, windows, nowhere), nowhere)
        results.append(ops.ReduceMin(taps, False)(candidates))
    return list(map(ops.channels_first, results))


def _window_sums(x: Node, windows: Sequence[ops.Window]) -> Node:
    return ops.pool(ops.channels_last(x), 1, windows, ops.ReduceSum, 0)


@CONVERTERS.add("AveragePool")
def average_pool(call: Call, x: Node) -> Node:
    return averages(call, x, pads_overhang=False)


def averages(call: Call, x: Node, *, pads_overhang: bool) -> Node:
    """With `pads_overhang`, the extra padding of `ceil_mode` counts like any other."""
    stated, windows = _pool_windows(call, x)
    stated = windows if pads_overhang else stated
    sums = _window_sums(ops.widen(x), windows)
    counted, rest = list(x.shape[2:]), list(windows)
    if call.integer("count_include_pad", 0):
        for n, window in enumerate(windows):
            added = maximum(window.after - stated[n].after, 0)
            if added and window.dilation > 1:
                # ONNX's reference counts that padding and ONNX Runtime does not. PyTorch settles it for
                # plain windows, but has no dilated ones.
                raise FarmError("ceil_mode with count_include_pad is ambiguous for a dilated window")
            counted[n] += window.before + window.after - added
            rest[n] = window._replace(before=0, after=added)
    if any(w.before or w.after for w in rest):
        counts = _window_sums(ops.broadcast(ops.like(1, sums), (1, 1, *counted)), rest)
    else:
        counts = ops.like(math.prod(call.ints("kernel_shape")), sums)
    return ops.channels_first(ops.cast(sums / counts, x.dtype))


@CONVERTERS.add("LpPool", "GlobalLpPool")
def norm_pool(call: Call, x: Node) -> Node:
    power = call.integer("p", 2)
    if power < 1:
        raise FarmError(f'"p" is {power}, and must be at least 1')
    wide = ops.widen(x)
    terms = ops.Pow(ops.Abs(wide), ops.like(power, wide))
    if call.node.op_type == "LpPool":
        sums = _window_sums(terms, _pool_windows(call, x)[1])
    else:
        sums = _over_space(ops.ReduceSum, terms)
    return ops.channels_first(ops.cast(ops.Pow(sums, ops.like(1 / power, sums)), x.dtype))


def _over_space(reduction: type[ops.Reduction], x: Node) -> Node:
    return reduction(tuple(range(1, x.rank - 1)), True)(ops.channels_last(x))


@CONVERTERS.add("GlobalAveragePool", "GlobalMaxPool")
def global_pool(call: Call, x: Node) -> Node:
    reduction = ops.ReduceMax if call.node.op_type == "GlobalMaxPool" else ops.ReduceMean
    return ops.channels_first(_over_space(reduction, x))


@CONVERTERS.add("MaxUnpool")
def max_unpool(call: Call, x: Node, indices: Node, output_shape: Node | None = None) -> Node:
    windows = stated_windows(call, x, call.ints("kernel_shape"))
    space = [
        (n - 1) * w.stride + w.span - w.before - w.after for n, w in zip(x.shape[2:], windows, strict=True)
    ]
    shape = call.dims("output_shape", output_shape) if output_shape else [*x.shape[:2], *space]
    equate(indices.type.size, x.type.size, "the numbers of indices and of values differ")
    zeros = ops.broadcast(ops.like(0, x), [x.type.with_shape(shape).size])
    places, values = (ops.reshape(operand, [x.type.size]) for operand in (indices, x))
    return ops.reshape(ops.scatter(zeros, places, values, ops.Combine.REPLACE, ops.OutOfRange.ERROR), shape)
