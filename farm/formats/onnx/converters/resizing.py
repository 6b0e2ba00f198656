"""Resize, one axis at a time: each output is a weighted sum of a few gathered neighbours.

Sizes and scales are written as scalar nodes. The reader folds those that it can, and a run computes the
others by the same formula, so a dynamic build rounds as a fixed one does.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from onnx import numpy_helper

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import Dim, DType, Node
from farm.ir.types import equate

CONVERTERS: Table = Converters()

MAX_NUMERATOR = 256  # of a scale such as 3/2, whose product with a size leaves float32 nothing to round
TIE = 1e-6  # a coordinate this close to halfway is a tie that rounding moved, as in ONNX Runtime
_REACHES = {"linear": 1, "cubic": 2}  # in neighbours on each side


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Dim
    new: Dim
    scale: Node  # a scalar of the coordinates' dtype

    @property
    def known_scale(self) -> float | None:
        return self.scale.op.value if isinstance(self.scale.op, ops.Constant) else None


def _scalars(vector: Node, count: int) -> Iterator[Node]:
    """A vector's elements. A Concat is taken apart, so that each piece can fold by itself."""
    equate(vector.type.size, count, "it needs one entry for each axis, and the numbers differ")
    pieces = vector.inputs if isinstance(vector.op, ops.Concat) and vector.shape == (count,) else ()
    for piece in pieces or [ops.reshape(vector, (count,))]:
        [size] = ops.static(piece.type.size)
        for n in range(size):
            yield ops.reshape(ops.cut(piece, {0: (n, 1, 1)}), ())


def _folded(call: Call, x: Node) -> Node:
    return ops.like(call.value(x).item(), x) if call.builder.can_fold(x) else x


def _size(call: Call, x: Node) -> Dim:
    """A scalar, rounded towards zero, as a dimension."""
    x = _folded(call, x) if x.dtype.is_float else x
    # Folding takes arithmetic on a symbolic size as exact, so a float formula is left to the run.
    whole = ops.cast(x, DType.INT64)
    known = None if x.dtype.is_float and x.inputs else call.builder.fold_scalar(whole)
    return call.builder.sizes.as_dim(whole if known is None else known, call.name)


def _scaled(call: Call, number: int, old: Dim, scale: Node, dtype: DType) -> _Axis:
    scale = _folded(call, ops.cast(scale, DType.FLOAT32))
    product = ops.dim_value(old, DType.FLOAT32) * scale
    if not isinstance(scale.op, ops.Constant):
        return _Axis(number, old, _size(call, ops.where(scale > 0, product, -1)), ops.cast(scale, dtype))
    if not 0 < (factor := scale.op.value) < 2**31:
        raise FarmError(f"{factor} cannot be a scale")
    numerator, denominator = factor.as_integer_ratio()
    is_exact = numerator <= MAX_NUMERATOR or denominator == 1
    new = old * numerator // denominator if is_exact else _size(call, product)
    return _Axis(number, old, new, ops.constant(factor, dtype))


def _sized(call: Call, numbers: list[int], olds: list[Dim], news: list[Dim], dtype: DType) -> list[_Axis]:
    scales = [
        ops.constant(1, dtype) if old == new else ops.dim_value(new, dtype) / ops.dim_value(old, dtype)
        for old, new in zip(olds, news, strict=True)
    ]
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy != "stretch":
        scale = reduce(ops.Minimum if policy == "not_larger" else ops.Maximum, scales)
        scales = [scale] * len(olds)
        news = [_size(call, ops.cast(ops.dim_value(old, dtype) * scale, DType.FLOAT64) + 0.5) for old in olds]
    return list(map(_Axis, numbers, olds, news, (_folded(call, scale) for scale in scales)))


def _coordinates(mode: str, axis: _Axis, region: Sequence[Node]) -> Node:
    """For each output index along an axis, its fractional coordinate in the input."""
    scale, dtype = axis.scale, axis.scale.dtype
    old, new = ops.dim_value(axis.old, dtype), ops.dim_value(axis.new, dtype)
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
    if call.opset <= 10:
        return ops.where(axis.scale < 1, ops.Ceil(at), ops.Floor(at))
    match mode := _rounding(call):
        case "round_prefer_floor":
            return ops.Floor(at) + ops.cast(at - ops.Floor(at) > 0.5 + TIE, at.dtype)
        case "round_prefer_ceil":
            return ops.Floor(at) + ops.cast(at - ops.Floor(at) >= 0.5 - TIE, at.dtype)
        case "floor":
            return ops.Floor(at)
        case "ceil":
            return ops.Ceil(at)
    raise FarmError(f"the rounding {mode!r} is not supported")


def _weight(call: Call, axis: _Axis, position: Node, distance: Node) -> Node:
    """The weight of the neighbour at `position`, before the weights are normalised."""
    d, a = ops.Abs(distance), call.real("cubic_coeff_a", -0.75)
    if _mode(call) == "linear":
        value = ops.where(d < 1, 1 - d, 0)
    else:
        far = ops.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
        value = ops.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, far)
    return ops.where(_inside(position, axis), value, 0) if call.integer("exclude_outside", 0) else value


def _inside(position: Node, axis: _Axis) -> Node:
    return (position >= 0) & (position <= ops.dim_value(axis.old - 1, position.dtype))


def _gathered(x: Node, axis: _Axis, position: Node) -> Node:
    index = ops.Minimum(ops.cast(position, DType.INT64), ops.dim_value(axis.old - 1, DType.INT64))
    return ops.Gather(axis.number, ops.OutOfRange.IGNORE)(x, ops.Maximum(index, ops.like(0, index)))


def _along(values: Node, x: Node, axis: _Axis) -> Node:
    return ops.reshape(values, (*values.shape, *[1] * (x.rank - 1 - axis.number)))


def _weighted(call: Call, neighbours: Node, weight: Node) -> Node:
    term = neighbours * ops.cast(weight, neighbours.dtype)
    # Zero times an infinite neighbour would be NaN.
    return ops.where(ops.Equal(weight, ops.like(0, weight)), 0, term) if call.attempt.exact else term


def _interpolated(call: Call, x: Node, axis: _Axis, at: Node, *, of_integers: bool) -> Node:
    reach = _REACHES[_mode(call)]
    positions = [ops.Floor(at) + offset for offset in range(1 - reach, reach + 1)]
    weights = [_weight(call, axis, position, position - at) for position in positions]
    if call.integer("exclude_outside", 0):
        total = reduce(operator.add, weights)
        weights = [w / total for w in weights]
    values, weights = [_gathered(x, axis, p) for p in positions], [_along(w, x, axis) for w in weights]
    if of_integers:  # as differences, so that a flat region stays whole, and truncating cannot lower it
        steps = (_weighted(call, y - values[0], w) for y, w in zip(values[1:], weights[1:], strict=True))
        return reduce(operator.add, steps, values[0])
    return reduce(operator.add, (_weighted(call, y, w) for y, w in zip(values, weights, strict=True)))


def _antialiased(call: Call, x: Node, axis: _Axis, at: Node) -> Node:
    """The filter widens as the axis shrinks, so its taps are an axis of their own, of any length."""
    stretch = ops.Minimum(axis.scale, ops.like(1, at))
    reach = _size(call, ops.where(stretch > 0, ops.Ceil(_REACHES[_mode(call)] / stretch), 1))
    offsets = ops.cast(ops.Iota(2 * reach)(), at.dtype) - ops.dim_value(reach - 1, at.dtype)
    at = ops.reshape(at, (axis.new, 1))
    positions = ops.Floor(at) + offsets
    weights = ops.cast(_weight(call, axis, positions, (positions - at) * stretch), x.dtype)
    weights = _along(weights / ops.ReduceSum((1,), True)(weights), x, axis)
    return ops.ReduceSum((axis.number + 1,), False)(_weighted(call, _gathered(x, axis, positions), weights))


def _repeats(call: Call, axis: _Axis) -> int | None:
    """The whole factor, if the resizing only repeats each element."""
    centred = _transformation(call) in ("half_pixel", "pytorch_half_pixel") and "round" in _rounding(call)
    if _mode(call) != "nearest" or not (
        centred or (_transformation(call), _rounding(call)) == ("asymmetric", "floor")
    ):
        return None
    scale = axis.known_scale
    return int(scale) if scale and scale.is_integer() and axis.new == axis.old * int(scale) else None


def _resize_axis(call: Call, x: Node, axis: _Axis, region: Sequence[Node], *, of_integers: bool) -> Node:
    if factor := _repeats(call, axis):
        before, after = x.shape[: axis.number], x.shape[axis.number + 1 :]
        copies = ops.broadcast(
            ops.reshape(x, (*before, axis.old, 1, *after)), (*before, axis.old, factor, *after)
        )
        return ops.reshape(copies, (*before, axis.new, *after))
    at = _coordinates(_transformation(call), axis, region)
    if axis.known_scale is None and not region:  # a scale of 1 leaves its axis alone
        at = ops.where(ops.Equal(axis.scale, ops.like(1, at)), ops.cast(ops.Iota(axis.new)(), at.dtype), at)
    if _mode(call) == "nearest":
        y = _gathered(x, axis, _nearest(call, axis, at))
    elif call.integer("antialias", 0):
        y = _antialiased(call, x, axis, at)
    else:
        y = _interpolated(call, x, axis, at, of_integers=of_integers)
    if not region:
        return y
    outside = ops.cast(ops.constant(call.real("extrapolation_value", 0.0), DType.FLOAT32), y.dtype)
    return ops.where(_along(_inside(at, axis), x, axis), y, outside)


def _mode(call: Call) -> str:
    if (mode := call.text("mode", "nearest")) not in ("nearest", *_REACHES):
        raise FarmError(f"the mode {mode!r} is not supported")
    return mode


def _rounding(call: Call) -> str:
    return call.text("nearest_mode", "round_prefer_floor" if call.opset > 10 else "floor")


def _transformation(call: Call) -> str:
    return call.text("coordinate_transformation_mode", "half_pixel" if call.opset > 10 else "asymmetric")


def _resized(call: Call, x: Node, axes: list[_Axis], roi: Node | None) -> Node:
    of_integers = _mode(call) != "nearest" and not x.dtype.is_float
    if of_integers:
        y = ops.cast(x, DType.FLOAT32 if x.dtype.size < 4 else DType.FLOAT64)
    else:
        y = x if _mode(call) == "nearest" else ops.widen(x)
    for n, axis in enumerate(axes):
        region = []
        if roi and _transformation(call) == "tf_crop_and_resize":
            ends = ops.reshape(ops.cast(roi, axis.scale.dtype), (2, len(axes)))
            region = [ops.reshape(ops.cut(ends, {0: (end, 1, 1), 1: (n, 1, 1)}), ()) for end in range(2)]
        if region or axis.known_scale != 1:
            y = _resize_axis(call, y, axis, region, of_integers=of_integers)
    # ONNX does not say how integers round. Like ONNX Runtime, we truncate only a plain linear result.
    if of_integers and (_mode(call) != "linear" or call.integer("antialias", 0)):
        y = ops.Round(y)
    return ops.cast(y, x.dtype)


@CONVERTERS.add("Resize", "Upsample")
def resize(
    call: Call, x: Node, roi: Node | None = None, scales: Node | None = None, sizes: Node | None = None
) -> Node:
    if call.opset <= 10:
        roi, scales = None, roi
    # Coordinates have the precision that exporters assume, which decides the ties between two neighbours.
    dtype = x.dtype.computed if x.dtype.is_float else DType.FLOAT32
    numbers = [ops.axis_of(axis, x.rank) for axis in call.ints("axes", None, range(x.rank))]
    olds = [x.shape[n] for n in numbers]
    if sizes and sizes.type.size:
        news = [_size(call, size) for size in _scalars(sizes, len(numbers))]
        return _resized(call, x, _sized(call, numbers, olds, news, dtype), roi)
    if not scales:
        scales = call.attempt.constant(numpy_helper.from_array(np.array(call.reals("scales"))), "scales")
    factors = zip(numbers, olds, _scalars(scales, len(numbers)), strict=True)
    return _resized(call, x, [_scaled(call, n, old, scale, dtype) for n, old, scale in factors], roi)
