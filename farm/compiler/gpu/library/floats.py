"""Steps on float64 values that the functions share, and the exact remainder."""

from __future__ import annotations

import math
from collections.abc import Sequence

from farm.compiler.codegen.builder import Operand, Value
from farm.ir import DType

FRACTION_BITS = 52
FRACTION_MASK = (1 << FRACTION_BITS) - 1
_BIAS = 1023  # of an exponent
# Adding this rounds to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**FRACTION_BITS
_SPARE_BITS = 11  # above a significand in 64 bits


def fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.intrinsic("fma", b, c)


def magnitude(x: Value) -> Value:
    return x.intrinsic("fabs")


def signed_as(x: Value, size: Value) -> Value:
    return size.intrinsic("copysign", x)


def has_sign(x: Value) -> Value:
    """Unlike `x < 0`, true of a negative zero."""
    return x.bitcast(DType.INT64) < 0


def clamped(x: Value, low: float, high: float) -> Value:
    """Written so that NaN passes through."""
    return (x < low).select(low, (x > high).select(high, x))


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.function.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def rounded(a: Value, b: float) -> tuple[Value, Value]:
    """The whole number nearest to a moderate `a * b`, as a float and as an integer."""
    shifted = fma(a, b, _ROUNDER)
    return shifted - _ROUNDER, shifted.bitcast(DType.INT64) << 32 >> 32


def scaled(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, in two factors, as one alone may overflow or be subnormal."""
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x *= ((part + _BIAS) << FRACTION_BITS).bitcast(DType.FLOAT64)
    return x


def decomposed(x: Value) -> tuple[Value, Value]:
    """Integers such that a finite `abs(x)` is `significand * 2**exponent`."""
    bits = magnitude(x).bitcast(DType.INT64)
    field = (bits >> FRACTION_BITS).intrinsic("smax", 1)  # subnormals share the least normal exponent
    significand = bits - ((field - 1) << FRACTION_BITS)
    return significand.bitcast(DType.UINT64), field - (_BIAS + FRACTION_BITS)


def fmod(x: Value, y: Value) -> Value:
    """Long division of the significands, in under 200 steps."""
    f = x.function
    f.return_if(~((magnitude(x) < math.inf) & (magnitude(y) > 0)), f.constant(math.nan, x.dtype))
    f.return_if(magnitude(x) < magnitude(y), x)
    (dividend, top), (divisor, bottom) = decomposed(x), decomposed(y)
    with f.loop((top - bottom) / _SPARE_BITS + 1, [dividend, top - bottom]) as loop:
        rest, gap = loop.carried
        step = gap.intrinsic("smin", _SPARE_BITS)
        rest <<= step
        loop.carried = [rest - rest / divisor * divisor, gap - step]
    return signed_as(x, scaled(loop.carried[0].convert("sitofp", x.dtype), bottom))
