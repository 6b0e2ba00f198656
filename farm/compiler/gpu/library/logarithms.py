"""The logarithm, and the inverse hyperbolic functions that follow from it."""

from __future__ import annotations

import math
from fractions import Fraction

from farm.compiler.codegen.builder import Value
from farm.compiler.gpu.library.exact import LN2
from farm.compiler.gpu.library.floats import (
    FRACTION_BITS,
    FRACTION_MASK,
    fma,
    magnitude,
    polynomial,
    signed_as,
)
from farm.compiler.gpu.library.pairs import Pair
from farm.ir import DType

# The series of 2 * atanh(s) from s**5 on, in powers of s**2.
_ATANH = [2 / k for k in range(5, 27, 2)]
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_HUGE = 2.0**60  # adding 1 to this changes nothing, yet its square is finite


def precise_log(x: Value) -> Pair:
    """The logarithm of a positive finite number, to 64 bits: `pow` magnifies its error up to 745 times."""
    subnormal = x < 2.0**-1022
    bits = subnormal.select(x * 2.0**FRACTION_BITS, x).bitcast(DType.INT64) - _SQRT_HALF_BITS
    exponent = (bits >> FRACTION_BITS).convert("sitofp", x.dtype)
    exponent = subnormal.select(exponent - FRACTION_BITS, exponent)
    m = ((bits & FRACTION_MASK) + _SQRT_HALF_BITS).bitcast(x.dtype)
    # log(m) = 2 * atanh(s), and m is within a factor sqrt(2) of 1.
    s = Pair.of(m - 1) / (Pair.of(m) + 1)
    square = s * s
    tail = Pair.of(square.rounded() * polynomial(square.high, _ATANH)) + Fraction(2, 3)
    return s * (square * tail + 2) + Pair.of(exponent) * LN2


def _or_special(x: Value, logarithm: Pair) -> Value:
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(logarithm.rounded(), special)


def log(x: Value) -> Value:
    return _or_special(x, precise_log(x))


def log1p(x: Value) -> Value:
    total = Pair.of(x) + 1
    return signed_as(x, _or_special(total.high, precise_log(total.high) + total.low / total.high))


def _log1p_or_doubled(x: Value, moderate: Value) -> Value:
    """`log1p(moderate)`, or `log(2 * x)` where `x` is huge."""
    result = log1p((x > _HUGE).select(x, moderate))
    return (x > _HUGE).select(result + float(LN2), result)


def asinh(x: Value) -> Value:
    size = magnitude(x)
    hypotenuse = fma(x, x, 1).intrinsic("sqrt")
    return signed_as(x, _log1p_or_doubled(size, fma(size, size / (1 + hypotenuse), size)))


def acosh(x: Value) -> Value:
    return (x < 1).select(math.nan, _log1p_or_doubled(x, x - 1 + fma(x, x, -1).intrinsic("sqrt")))


def atanh(x: Value) -> Value:
    size = magnitude(x)
    return signed_as(x, 0.5 * log1p(2 * size / (1 - size)))
