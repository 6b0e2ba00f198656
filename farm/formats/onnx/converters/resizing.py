"""Resize, one axis at a time: each output is a weighted sum of a few gathered neighbours."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import Dim, DType, Node

CONVERTERS: Table = Converters()

MAX_TAPS = 512
MAX_DENOMINATOR = 10_000  # of the fraction that a scale is taken to mean, such as 1/3


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    scale: float | None  # None if it is `new / old` and one of those is symbolic

    def numbers(self, dtype: DType) -> tuple[Node, Node, Node]:
        old, new = ops.dim_value(self.old, dtype), ops.dim_value(self.new, dtype)
        return old, new, new / old if self.scale is None else ops.constant(self.scale, dtype)


def _scaled(number: int, old: Dim, scale: float) -> _Axis:
    if not 0 < scale < 2**31:
        raise FarmError(f"{scale} cannot be a scale")
    if isinstance(old, int):
        return _Axis(number, old, int(np.float32(old) * np.float32(scale)), scale)
    ratio = Fraction(scale).limit_denominator(MAX_DENOMINATOR)
    ratio = ratio if np.float32(ratio) == np.float32(scale) else Fraction(scale)
    return _Axis(number, old, old * ratio.numerator // ratio.denominator, scale)


def _sized(call: Call, numbers: list[int], olds: list[Dim], news: list[Dim]) -> list[_Axis]:
    scales = [
        new / old if isinstance(old, int) and isinstance(new, int) and old else 1.0 if old == new else None
        for old, new in zip(olds, news, strict=True)
    ]
    policy = call.text("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return list(map(_Axis, numbers, olds, news, scales))
    if policy not in ("not_larger", "not_smaller") or not all(isinstance(n, int) and n for n in olds + news):
        raise FarmError(f"the policy {policy!r} is not supported for resizing {olds} to {news}")
    scale = (min if policy == "not_larger" else max)(filter(None, scales))
    return [
        _Axis(n, old, int(old * scale + 0.5), scale)
        for n, old in zip(numbers, ops.static(*olds), strict=True)
    ]


def _coordinates(mode: str, axis: _Axis, dtype: DType, region: list[Node]) -> Node:
    """For each output index along an axis, its fractional coordinate in the input."""
    old, new, scale = axis.numbers(dtype)
    n = ops.cast(ops.Iota(axis.new)(), dtype)
    centred = (n + 0.5) / scale - 0.5
    match mode, region:
        case "asymmetric", _:
            return n / scale
        case "half_pixel", _:
            return centred
        case "pytorch_half_pixel", _:
            return ops.where(new > 1, centred, 0)
        case "half_pixel_symmetric", _:
            return centred + old / 2 * (1 - new / (scale * old))
        case "tf_half_pixel_for_nn", _:
            return (n + 0.5) / scale
        case "align_corners", _:
            return ops.where(new > 1, n * (old - 1) / (new - 1), 0)
        case "tf_crop_and_resize", [start, end]:
            spread = start * (old - 1) + n * (end - start) * (old - 1) / (new - 1)
            return ops.where(new > 1, spread, (start + end) / 2 * (old - 1))
    raise FarmError(f"the coordinate transformation {mode!r} is not supported")


def _nearest(call: Call, axis: _Axis, at: Node) -> Node:
    shrinks = axis.scale is not None and axis.scale < 1
    oldest = "ceil" if shrinks else "floor"
    match mode := call.text("nearest_mode", "round_prefer_floor" if call.opset > 10 else oldest):
        case "round_prefer_floor":
            return ops.Ceil(at - 0.5)
        case "round_prefer_ceil":
            return ops.Floor(at + 0.5)
        case "floor":
            return ops.Floor(at)
        case "ceil":
            return ops.Ceil(at)
    raise FarmError(f"the rounding {mode!r} is not supported")


def _weighted_taps(call: Call, mode: str, axis: _Axis, at: Node) -> tuple[list[Node], list[Node]]:
    """The neighbours' positions, and their weights."""
    antialias, exclude = call.integer("antialias", 0), call.integer("exclude_outside", 0)
    if mode not in ("linear", "cubic"):
        raise FarmError(f"the mode {mode!r} is not supported")
    if antialias and axis.scale is None:
        raise FarmError("antialiasing needs a fixed scale", hint="give the inputs' dimensions fixed sizes")
    stretch = min(axis.scale or 1, 1) if antialias else 1
    reach = math.ceil((1 if mode == "linear" else 2) / stretch)
    if 2 * reach > MAX_TAPS:
        raise FarmError(f"each output would read {2 * reach} inputs along an axis; the limit is {MAX_TAPS}")
    a = call.real("cubic_coeff_a", -0.75)

    def weight(position: Node) -> Node:
        d = ops.Abs(position - at) * stretch
        if mode == "linear":
            value = ops.where(d < 1, 1 - d, 0)
        else:
            far = ops.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
            value = ops.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
        return ops.where(_inside(position, axis), value, 0) if exclude else value

    positions = [ops.Floor(at) + offset for offset in range(1 - reach, reach + 1)]
    weights = list(map(weight, positions))
    total = reduce(operator.add, weights)
    return positions, [w / total for w in weights] if antialias or exclude else weights


def _inside(position: Node, axis: _Axis) -> Node:
    return (position >= 0) & (position <= ops.dim_value(axis.old - 1, position.dtype))


def _resize_axis(call: Call, x: Node, axis: _Axis, region: list[Node], dtype: DType) -> Node:
    def gathered(position: Node) -> Node:
        index = ops.Minimum(ops.cast(position, DType.INT64), ops.dim_value(axis.old - 1, DType.INT64))
        return ops.Gather(axis.number, ops.OutOfRange.IGNORE)(x, ops.Maximum(index, ops.like(0, index)))

    def along(vector: Node) -> Node:
        return ops.reshape(vector, (axis.new, *[1] * (x.rank - 1 - axis.number)))

    def weighted(position: Node, weight: Node) -> Node:
        term = gathered(position) * along(weight)
        # Zero times an infinite neighbour would be NaN.
        return (
            ops.where(along(ops.Equal(weight, ops.like(0, weight))), 0, term) if call.attempt.exact else term
        )

    at = _coordinates(_transformation(call), axis, dtype, region)
    if (mode := call.text("mode", "nearest")) == "nearest":
        y = gathered(_nearest(call, axis, at))
    else:
        y = reduce(operator.add, map(weighted, *_weighted_taps(call, mode, axis, at)))
    return ops.where(along(_inside(at, axis)), y, call.real("extrapolation_value", 0.0)) if region else y


def _transformation(call: Call) -> str:
    return call.text("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")


def _resized(call: Call, x: Node, axes: list[_Axis], roi: Node | None = None) -> Node:
    # Coordinates have the precision that exporters assume, which decides the ties between two neighbours.
    dtype = x.dtype.computed if x.dtype.is_float else DType.FLOAT32
    y = x if call.text("mode", "nearest") == "nearest" else ops.cast(x, dtype)
    for n, axis in enumerate(axes):
        if roi and _transformation(call) == "tf_crop_and_resize":
            ends = ops.reshape(ops.cast(roi, dtype), (2, len(axes)))
            region = [ops.reshape(ops.cut(ends, {0: (end, 1, 1), 1: (n, 1, 1)}), ()) for end in range(2)]
            y = _resize_axis(call, y, axis, region, dtype)
        elif axis.scale != 1:
            y = _resize_axis(call, y, axis, [], dtype)
    return ops.cast(y, x.dtype)


def _check_count(values: list[float] | list[Dim], numbers: list[int]) -> None:
    if len(values) != len(numbers):
        raise FarmError(f"{values} does not have one entry for each of the axes {numbers}")


@CONVERTERS.add("Resize", "Upsample")
def resize(
    call: Call, x: Node, roi: Node | None = None, scales: Node | None = None, sizes: Node | None = None
) -> Node:
    if call.opset <= 10:
        roi, scales = None, roi
    numbers = [ops.axis_of(axis, x.rank) for axis in call.ints("axes", None, range(x.rank))]
    olds = [x.shape[n] for n in numbers]
    if sizes and sizes.type.size:
        news = call.dims("sizes", sizes)
        _check_count(news, numbers)
        return _resized(call, x, _sized(call, numbers, olds, news), roi)
    factors = call.value(scales).ravel().tolist() if scales else call.reals("scales")
    _check_count(factors, numbers)
    return _resized(call, x, list(map(_scaled, numbers, olds, factors)), roi)
