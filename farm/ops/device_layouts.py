"""MindSpore's device formats. Each is defined once, as a function from a logical tensor to its layout.

The device shape, its range and the inverse are all derived from that function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from farm.errors import FarmError
from farm.ir import Dim, DType, Node, Shape, Symbol, TensorType, parameter
from farm.ir.dims import at_most, bounds, ceil_divide, exact_quotient, substitute, symbols_of
from farm.ops.build import reshape
from farm.ops.leaves import static
from farm.ops.rearrange import rearrange, undo

Range: TypeAlias = tuple[int, int]  # the least and the greatest size
UNBOUNDED = -1
FRACTAL_ROWS = 16


@dataclass(frozen=True)
class _Options:
    block: int  # the width of a fractal, which depends on the element type
    groups: int = 1
    reshape_type: str = ""  # which axes a tensor of lower rank has, such as "NC"
    input_size: int = 0
    hidden_size: int = 0


_Layout: TypeAlias = Callable[[Node, _Options], Node]


def _with_axes(x: Node, axes: str, options: _Options) -> Node:
    """`x` with a 1 for each of `axes` that it lacks."""
    if x.rank > len(axes):
        raise FarmError(f"it holds the axes {axes}, and no more")
    named = axes if x.rank == len(axes) else options.reshape_type or axes[1 : x.rank + 1]
    if x.rank and (len(named) != x.rank or [axis for axis in axes if axis in named] != list(named)):
        raise FarmError(f'the reshape type "{named}" does not name {x.rank} of {axes}, in order')
    sizes = dict(zip(named, x.shape, strict=False))
    return reshape(x, [sizes.get(axis, 1) for axis in axes])


def _pattern(axes: str, pattern: str, **sizes: int) -> _Layout:
    return lambda x, options: rearrange(
        _with_axes(x, axes, options), pattern, r=FRACTAL_ROWS, c=options.block, **sizes
    )


def _unchanged(x: Node, _: _Options) -> Node:
    return x


def _channel_last(x: Node, _: _Options) -> Node:
    return x if x.rank < 2 else rearrange(x, "n i ... -> n ... i")


def _fractal_nz(x: Node, options: _Options) -> Node:
    if x.rank < 2:
        if x.type.size == 1 or exact_quotient(x.type.size, options.block) is not None:
            return x
        x = reshape(x, (1, *x.shape))
    return rearrange(x, "... (R r) (C c) -> ... C R r c", r=FRACTAL_ROWS, c=options.block)


def _fractal_z(x: Node, options: _Options) -> Node:
    x, groups, block = _with_axes(x, "NCHW", options), options.groups, options.block
    filters, channels = x.shape[:2]
    together = 1
    if groups != 1:
        if not (isinstance(filters, int) and isinstance(channels, int)) or groups < 1 or filters % groups:
            raise FarmError(f"{groups} groups need known channel counts, and the first a multiple of that")
        filters //= groups
        # Groups share a block-diagonal matrix: the fewest of them that fill whole fractals.
        fills = block // math.gcd(channels, block), FRACTAL_ROWS // math.gcd(filters, FRACTAL_ROWS)
        together = min(groups, math.lcm(*fills))
    sizes: dict[str, Dim] = {"G": ceil_divide(groups, together), "g": together, "n": filters}
    x = rearrange(x, "(G g n) i h w -> G (g n) (g' i) h w", **sizes)
    return rearrange(x, "G (N r) (C c) h w -> (G C h w) N r c", r=FRACTAL_ROWS, c=block)


def _fractal_z_c04(x: Node, options: _Options) -> Node:
    x = _with_axes(x, "NCHW", options)
    if not at_most(x.shape[1], 4):
        raise FarmError("it holds at most 4 channels")
    matrix = rearrange(x, "n i h w -> n (h w i)", i=4)
    return rearrange(matrix, "(N r) (K k) -> K N r k", r=FRACTAL_ROWS, k=FRACTAL_ROWS)


_LAYOUTS: dict[str, _Layout] = {
    "DefaultFormat": _unchanged,
    "ND": _unchanged,
    "NCHW": _unchanged,
    "NCDHW": _pattern("NCDHW", "... -> ..."),
    "NHWC": _pattern("NCHW", "n i h w -> n h w i"),
    "HWCN": _pattern("NCHW", "n i h w -> h w i n"),
    "NDHWC": _pattern("NCDHW", "n i d h w -> n d h w i"),
    "ChannelLast": _channel_last,
    "NC1HWC0": _pattern("NCHW", "n (C c) h w -> n C h w c"),
    "NC1HWC0_C04": _pattern("NCHW", "n (C k) h w -> n C h w k", k=4),
    "NDC1HWC0": _pattern("NCDHW", "n (C c) d h w -> n d C h w c"),
    "C1HWNCoC0": _pattern("NCHW", "n (C c) h w -> C h w n c c'"),
    "FRACTAL_NZ": _fractal_nz,
    "FRACTAL_Z": _fractal_z,
    "FracZ": _fractal_z,
    "FRACTAL_Z_C04": _fractal_z_c04,
    "FRACTAL_Z_3D": _pattern("NCDHW", "(N r) (C c) d h w -> (d C h w) N r c"),
}


def _fractals(rows: Dim) -> Dim:
    return ceil_divide(rows, FRACTAL_ROWS)


def _lstm_shape(shape: Shape, _: _Options) -> Shape:
    if len(shape) != 2 or at_most(shape[1] + 1, shape[0] // 4):
        raise FarmError("it holds a matrix [4 * hidden size, input size + hidden size]")
    hidden = shape[0] // 4
    return _fractals(shape[1] - hidden) + _fractals(hidden), 4 * _fractals(hidden), FRACTAL_ROWS, FRACTAL_ROWS


def _gate_blocks(shape: Shape, options: _Options) -> Dim:
    """The blocks along the last axis, where each gate has blocks of its own."""
    hidden = options.hidden_size
    if not shape or hidden < 1 or (isinstance(shape[-1], int) and shape[-1] % hidden):
        raise FarmError(f"the last axis must be a multiple of the hidden size, which is {hidden}")
    return ceil_divide(shape[-1], hidden) * ceil_divide(hidden, options.block)


def _rnn_bias_shape(shape: Shape, options: _Options) -> Shape:
    return *shape[:-1], _gate_blocks(shape, options) * options.block


def _rnn_shape(shape: Shape, options: _Options) -> Shape:
    columns, first, second = _gate_blocks(shape, options), options.input_size, options.hidden_size
    allowed = (first, second, first + second)
    if len(shape) < 2 or first < 1 or (isinstance(shape[-2], int) and shape[-2] not in allowed):
        raise FarmError(f"the rows must be the input size {first}, the hidden size {second}, or their sum")
    stacked = shape[-2] // (first + second)  # 1 if both matrices are there: each has fractals of its own
    rows = stacked * _fractals(first) + _fractals(shape[-2] - stacked * first)
    return *shape[:-2], rows, columns, FRACTAL_ROWS, options.block


# MindSpore gives these a shape, and leaves the place of each element to the vendor's kernels.
_SHAPES_ONLY: dict[str, Callable[[Shape, _Options], Shape]] = {
    "FRACTAL_ZN_LSTM": _lstm_shape,
    "FRACTAL_ZN_RNN": _rnn_shape,
    "ND_RNN_BIAS": _rnn_bias_shape,
}

DEVICE_FORMATS = (*_LAYOUTS, *_SHAPES_ONLY)


def check_format(format: str) -> None:
    if format not in DEVICE_FORMATS:
        raise FarmError(f"unknown layout {format!r}", hint=f"the layouts are {', '.join(DEVICE_FORMATS)}")


@contextmanager
def _laying_out(x: TensorType, format: str, options: dict[str, Any]) -> Iterator[_Options]:
    check_format(format)
    try:
        yield _Options(32 if x.dtype in (DType.INT8, DType.UINT8) else 16, **options)
    except FarmError as error:
        raise FarmError(f"cannot lay out {x} as {format}: {error.message}") from None


def to_device(x: Node, format: str, **options: Any) -> Node:
    """`x` in a device format, padded with zeros.

    Here and below, the options are `groups`, `reshape_type`, `input_size` and `hidden_size`.
    """
    with _laying_out(x.type, format, options) as given:
        if format in _SHAPES_ONLY:
            raise FarmError("only the shape of this layout is known, and not where its elements go")
        return _LAYOUTS[format](x, given)


def from_device(x: Node, format: str, logical_shape: Sequence[Dim], **options: Any) -> Node:
    """The tensor that `to_device` was given."""
    example = to_device(parameter(x.type.with_shape(logical_shape)), format, **options)
    if example.shape != x.shape:
        raise FarmError(f"{list(logical_shape)} as {format} is {example.type}, and not {x.type}")
    return undo(x, example)


def device_shape(shape: Sequence[Dim], dtype: DType, format: str, **options: Any) -> Shape:
    logical = TensorType(dtype, tuple(shape))
    if format not in _SHAPES_ONLY:
        return to_device(parameter(logical), format, **options).shape
    with _laying_out(logical, format, options) as given:
        return _SHAPES_ONLY[format](logical.shape, given)


def device_range(ranges: Sequence[Range], dtype: DType, format: str, **options: Any) -> list[Range]:
    """The device shapes of the least and of the greatest logical shape, paired axis by axis."""
    shape: list[Dim] = []
    for axis, (low, high) in enumerate(ranges):
        if low < 0 or (high < low and high != UNBOUNDED):
            raise FarmError(f"the range {[low, high]} of axis {axis} holds no size")
        shape.append(low if low == high else Symbol(f"axis{axis}", low, None if high == UNBOUNDED else high))
    return [_at_extremes(dim) for dim in device_shape(shape, dtype, format, **options)]


def dim_range(dim: Dim) -> Range:
    """A range that holds every size of a dimension, even one that falls as a symbol rises."""
    low, high = bounds(dim)
    return int(max(low, 0)), UNBOUNDED if math.isinf(high) else int(high)


def _at_extremes(dim: Dim) -> Range:
    """A dimension's sizes where its symbols are all least, and all greatest."""
    symbols = symbols_of([dim])
    low = substitute(dim, {symbol: symbol.low for symbol in symbols})
    high = substitute(dim, {symbol: symbol.high for symbol in symbols if symbol.high is not None})
    return static(low)[0], high if isinstance(high, int) else UNBOUNDED


def fake_logical_shape(shape: Sequence[Dim], format: str) -> Shape:
    """A logical shape for a device shape, with its padding. Only NHWC and FRACTAL_NZ are turned back."""
    check_format(format)
    match format, tuple(shape):
        case "NHWC", (n, h, w, channels):
            return n, channels, h, w
        case "FRACTAL_NZ", (*batch, column_blocks, row_blocks, rows, columns):
            return *batch, row_blocks * rows, column_blocks * columns
        case "FRACTAL_NZ", (size,) if size == 1 or size % FRACTAL_ROWS == 0:
            return (size,)
        case "NHWC" | "FRACTAL_NZ", _:
            raise FarmError(f"no tensor has the shape {list(shape)} as {format}")
    return tuple(shape)
