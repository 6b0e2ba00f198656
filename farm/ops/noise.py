"""Random numbers as pure functions of a key and a position, so that no order of evaluation changes them."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from farm.ir import Array, DType, Node, Op, Pattern, Shape, TensorType, broadcast_shapes
from farm.ir.dims import product
from farm.ops.build import cast, like, reshape
from farm.ops.elementwise import Log, Not, ShiftLeft, ShiftRight, Sqrt, common_dtype
from farm.ops.leaves import Iota

_Word = TypeVar("_Word", bound=Any)

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_DIGITS = {DType.BFLOAT16: 8, DType.FLOAT16: 11, DType.FLOAT32: 24, DType.FLOAT64: 53}


class Threefry(Op, pattern=Pattern.ELEMENTWISE):
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). A uint64's low half is the first word of a pair."""

    def infer(self, key: TensorType, counter: TensorType) -> TensorType:
        dtype = common_dtype((key, counter), frozenset([DType.UINT64]))
        return TensorType(dtype, broadcast_shapes(key.shape, counter.shape))

    def reference(self, key: Array, counter: Array) -> Array:
        words = [(x >> shift).astype(np.uint32) for x in (key, counter) for shift in (0, 32)]
        with np.errstate(over="ignore"):
            low, high = threefry_rounds(*words)
        return np.asarray(high.astype(np.uint64) << 32 | low)


def threefry_rounds(key0: _Word, key1: _Word, a: _Word, b: _Word) -> tuple[_Word, _Word]:
    """The cipher on 32-bit words, which may be arrays or the compiler's values."""
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    a, b = a + key0, b + key1
    for group in range(1, 6):
        for turn in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def random_uniform(key: Node, shape: Shape, dtype: DType) -> Node:
    """Floats in [0, 1), as many evenly spaced ones as `dtype` holds exactly."""
    return _fraction(Threefry()(key, _counters(shape)), dtype)


def random_normal(key: Node, shape: Shape, dtype: DType) -> Node:
    """Standard normal float32 or float64 numbers, by the Box-Muller transform."""
    counters = _counters(shape)
    bits = Threefry()(key, counters)
    # Two float32 fractions fit in one block. A second block has a counter that no position reaches.
    more = ShiftLeft(bits, like(32, bits)) if dtype is DType.FLOAT32 else Threefry()(key, Not(counters))
    angle = (_fraction(more, dtype) - 0.5) * math.pi  # half a turn gives a sine every value
    return Sqrt(Log(1 - _fraction(bits, dtype)) * -2) * _sine(angle)


def _sine(x: Node) -> Node:
    """Taylor's series, for angles within a quarter turn of 0. Unlike `Sin`, it vectorises."""
    square, series = x * x, like(1, x)
    for n in range(12 if x.dtype is DType.FLOAT32 else 20, 0, -2):
        series = 1 - series * square * (1 / (n * (n + 1)))
    return x * series


def _counters(shape: Shape) -> Node:
    return cast(reshape(Iota(product(shape))(), shape), DType.UINT64)


def _fraction(bits: Node, dtype: DType) -> Node:
    digits = _DIGITS[dtype]
    whole = cast(ShiftRight(bits, like(64 - digits, bits)), DType.INT32 if digits < 32 else DType.INT64)
    return cast(cast(whole, dtype.computed) * 2.0**-digits, dtype)
