"""The exponential, and the powers and hyperbolic functions that follow from it."""

from __future__ import annotations

import math

from farm.compiler.codegen.builder import Value
from farm.compiler.gpu.library.exact import LN2
from farm.compiler.gpu.library.floats import (
    clamped,
    has_sign,
    magnitude,
    polynomial,
    rounded,
    scaled,
    signed_as,
)
from farm.compiler.gpu.library.logarithms import log, precise_log
from farm.compiler.gpu.library.pairs import Pair

# The series of (exp(r) - 1 - r) / r**2, for |r| <= ln(2) / 2.
_EXP = [1 / math.factorial(k) for k in range(2, 15)]
_RANGE = 750  # beyond which exp overflows or rounds to zero
_SATURATED = 40  # beyond which exp(-x) is nothing beside 1


def _reduced(x: Pair) -> tuple[Pair, Value]:
    """`m` and the integer `n` such that `exp(x)` is `(1 + m) * 2**n`."""
    multiple, n = rounded(x.high, float(1 / LN2))
    rest = x + Pair.of(multiple) * -LN2
    rest = Pair.of(rest.high) + rest.low  # the sum has cancelled
    r = rest.high
    return rest + r * (r * polynomial(r, _EXP) + rest.low), n


def _exp(x: Pair, doublings: int = 0) -> Value:
    """Less than half an ulp off before its last rounding, so a result that float64 holds is exact."""
    high = clamped(x.high, -_RANGE, _RANGE)
    m, n = _reduced(Pair(high, high.equals(x.high).select(x.low, -0.0)))
    return scaled((m + 1).rounded(), n + doublings)


def exp(x: Value) -> Value:
    return _exp(Pair.of(x))


def expm1(x: Value) -> Value:
    m, n = _reduced(Pair.of(clamped(x, -_SATURATED, _RANGE)))
    offset = Pair.of(scaled(x.function.constant(-1, x.dtype), -n)) + 1
    return signed_as(x, scaled((m + offset).rounded(), n))


def power(x: Value, y: Value) -> Value:
    size = magnitude(x)
    # The rough exponent is right about zeros, infinities and NaN, which a pair cannot hold.
    rough, precise = log(size) * y, precise_log(size) * y
    result = _exp(Pair((magnitude(rough) < _RANGE).select(precise.high, rough), precise.low))
    result = (y.equals(0) | x.equals(1) | (x.equals(-1) & y.equals(y))).select(1, result)
    whole, even = y.intrinsic("floor").equals(y), (y * 0.5).intrinsic("floor").equals(y * 0.5)
    result = (has_sign(x) & whole & ~even).select(-result, result)
    return ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, result)


def _half_exp(x: Value) -> Value:
    """Finite a little further than `exp(x) / 2` is."""
    return _exp(Pair.of(x), -1)


def sinh(x: Value) -> Value:
    size = magnitude(x)
    x.function.return_if(size > _SATURATED, signed_as(x, _half_exp(size)))
    grown = expm1(size)
    return signed_as(x, 0.5 * (grown + grown / (grown + 1)))


def cosh(x: Value) -> Value:
    half = _half_exp(magnitude(x))
    return half + 0.25 / half


def tanh(x: Value) -> Value:
    shrunk = expm1(-2 * magnitude(x))
    return signed_as(x, shrunk / (shrunk + 2))
