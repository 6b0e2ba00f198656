"""Fourier transforms and filter banks. A transform of one frame is a product with a matrix."""

from __future__ import annotations

import math

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.tensors import dtype_of
from farm.ir import Dim, DType, Node
from farm.ir.dims import at_most, minimum, product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

MAX_LENGTH = 4096  # of one transform, whose matrix grows with the square


@CONVERTERS.add("DFT")
def fourier(call: Call, x: Node, length: Node | None = None, axis: Node | None = None) -> Node:
    default = call.integer("axis", 1 if call.opset < 20 else -2)
    along = ops.axis_of(default if axis is None else int(call.ints("axis", ops.reshape(axis, ()))[0]), x.rank)
    if along == x.rank - 1:
        raise FarmError("the last axis holds the real and imaginary parts, and cannot be transformed")
    inverse, onesided = (bool(call.integer(flag, 0)) for flag in ("inverse", "onesided"))
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    order = [*range(along), *range(along + 1, x.rank - 1), along, x.rank - 1]
    size = whole if length is None else _count(call, "dft_length", length)
    result = _transform(ops.transpose(x, order), size, inverse=inverse, onesided=onesided)
    return ops.transpose(result, [order.index(n) for n in range(x.rank)])


@CONVERTERS.add("STFT")
def short_time(
    call: Call, x: Node, step: Node, window: Node | None = None, length: Node | None = None
) -> Node:
    if x.rank not in (2, 3):
        raise FarmError("the signal must have the shape [batch, samples, 1 or 2]")
    x = ops.reshape(x, (*x.shape, 1)[:3])  # PyTorch leaves the last axis out of a real signal
    size = x.shape[1] if window is None else window.type.size
    size = size if length is None else _count(call, "frame_length", length)
    (stride,) = call.ints("frame_step", ops.reshape(step, ()))
    frames = ops.slide(x, 1, [ops.Window(size, stride)])
    if window is not None:
        frames *= ops.reshape(window, (size, 1))
    return _transform(frames, size, inverse=False, onesided=bool(call.integer("onesided", 1)))


def _count(call: Call, name: str, operand: Node) -> Dim:
    return call.dims(name, ops.reshape(operand, ()))[0]


def _transform(x: Node, length: Dim, *, inverse: bool, onesided: bool) -> Node:
    """The DFT of `[..., samples, parts]`, cropped or zero-padded to `length`."""
    ops.common_dtype((x.type,), ops.FLOATS)
    *outer, given, parts = x.shape
    if parts != 1:
        equate(parts, 2, "the last axis must hold a real part and at most an imaginary one")
    if at_most(length, 0) or not at_most(length, MAX_LENGTH):
        raise FarmError(f"the transform's length is {length}, and must be known to be 1 to {MAX_LENGTH}")
    half = length // 2 + 1
    to_real = inverse and onesided
    given = minimum(given, half if to_real else length)
    shape = (given, parts, half if onesided and not inverse else length, 1 if to_real else 2)
    # Angles are integers, in units of 2 pi / (4 * length), so that multiplying by i adds `length` to one.
    blank, n = ops.broadcast(ops.like(0, x), shape), ops.dim_value(length, DType.INT64)
    sample, part_in, frequency, part_out = (ops.positions(blank, axis) for axis in range(4))
    angle = sample * frequency * (4 if inverse else -4) + (part_in - part_out) * n
    table, wide = ops.Iota(4 * length)(), ops.cast(n, DType.FLOAT64)
    cosines = ops.Cos(ops.cast(table, DType.FLOAT64) / wide * (math.pi / 2))
    cosines = ops.cast(cosines / wide if inverse else cosines, x.dtype.computed)
    matrix = ops.take(cosines, [ops.floor_modulo(angle, n * 4)], ops.OutOfRange.IGNORE)
    if to_real:  # every frequency but zero and Nyquist also stands for its conjugate
        matrix = ops.where((sample > 0) & (sample * 2 < n), matrix * 2, matrix)
    rows = ops.reshape(ops.crop(ops.widen(x), (*outer, given, parts)), (product(outer), given * parts))
    result = ops.MatMul()(rows, ops.reshape(matrix, (given * parts, product(shape[2:]))))
    return ops.cast(ops.reshape(result, (*outer, *shape[2:])), x.dtype)


@CONVERTERS.add("MelWeightMatrix")
def mel_weights(call: Call, bands: Node, length: Node, rate: Node, lowest: Node, highest: Node) -> Node:
    count, size = _count(call, "num_mel_bins", bands), _count(call, "dft_length", length)
    rate, lowest, highest = (ops.cast(ops.reshape(x, ()), DType.FLOAT64) for x in (rate, lowest, highest))
    # The edges are evenly spaced in mels, which are a multiple of this logarithm.
    low, high = ops.Log1p(lowest / 700), ops.Log1p(highest / 700)
    step = (high - low) / ops.dim_value(count + 2, DType.FLOAT64)
    hertz = ops.Expm1(ops.cast(ops.Iota(count + 2)(), DType.FLOAT64) * step + low) * 700
    edges = ops.Floor(hertz * ops.dim_value(size + 1, DType.FLOAT64) / rate)
    left, centre, right = (ops.cut(edges, {0: (start, 1, count)}) for start in range(3))
    bin = ops.cast(ops.reshape(ops.Iota(size // 2 + 1)(), (size // 2 + 1, 1)), DType.FLOAT64)
    rising = ops.where(bin > left, (bin - left) / (centre - left), 0)
    falling = ops.where(bin < right, (right - bin) / (right - centre), 0)
    weights = ops.where(bin < centre, rising, ops.where(bin > centre, falling, 1))
    return ops.cast(weights, dtype_of(call.integer("output_datatype", 1)))
