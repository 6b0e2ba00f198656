"""Inline float32 `exp`, `log`, `tanh` and `erf`, within 4 ulp everywhere, with or without FMA.

Each polynomial is a minimax fit, weighted by its effect on the result's relative error.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from farm.compiler.codegen.builder import Operand, Value
from farm.ir import DType

# (exp(r) - 1 - r) / r**2 for |r| <= ln(2) / 2.
_EXP = (0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696)
# (log(1 + f) - f) / f**2 for 1 + f between sqrt(1/2) and sqrt(2).
_LOG = (-0.4999999, 0.33333948, -0.25001782, 0.19962151, -0.16570109, 0.14916925, -0.1430936, 0.087394305)
# (2**r - 1) / r for |r| <= 1/2.
_EXP2 = (0.6931472, 0.24022649, 0.055503674, 0.009618309, 0.0013387388, 0.00015382853)
# log2(erfc(x)) / x for x up to 3.95, beyond which erf rounds to 1.
_ERF = (
    -1.627907,
    -0.9184447,
    -0.14832157,
    0.027852211,
    -2.6511739e-4,
    -1.82816e-3,
    5.5735034e-4,
    -5.975325e-5,
)

# ln(2) in two parts; the first has few enough bits that its multiples are exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, and leaves that number in the low bits.
_ROUNDER = 1.5 * 2**23
_BIAS = 127  # of an exponent
_SQRT_HALF_BITS = 0x3F3504F3


def _held(x: Operand, like: Value) -> Operand:
    """Keep a constant in a vector register. Unless it is hidden, LLVM would rebuild it at each use."""
    if isinstance(x, Value) or like.function.target.has_memory_operands:
        return x
    return like.function.constant(x, like.dtype, like.lanes).intrinsic("arithmetic.fence")


def _fma(a: Value, b: Operand, c: Operand) -> Value:
    return a.intrinsic("fmuladd", _held(b, a), _held(c, a))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = _fma(result, x, coefficient)
    return result


def _capped(x: Value, limit: float) -> Value:
    """Written so that NaN passes through."""
    if x.function.target.has_nan_minimum:
        return x.intrinsic("minimum", _held(limit, x))
    return (x > limit).select(limit, x)


def _floored(x: Value, limit: float) -> Value:
    if x.function.target.has_nan_minimum:
        return x.intrinsic("maximum", _held(limit, x))
    return (x < limit).select(limit, x)


def _rounded(a: Value, b: Operand, bias: int) -> tuple[Value, Value]:
    """The whole number nearest to `a * b`; and an integer whose low bits are that plus `bias`."""
    shifted = _fma(a, b, _ROUNDER + bias)
    return shifted - _held(_ROUNDER + bias, a), shifted.bitcast(DType.INT32)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).bitcast(DType.FLOAT32)


def _exp2m1(a: Value, b: Operand) -> Value:
    """`2**(a * b) - 1`, for a moderate product that is not positive: then its rounding does little harm."""
    n, biased = _rounded(a, b, _BIAS)
    r, scale = _fma(a, b, -n), _power_of_two(biased)
    return _fma(scale * r, _polynomial(r, _EXP2), scale - 1)


def exp(x: Value) -> Value:
    # Masked scores are far below zero, and some CPUs take a hundred cycles to underflow.
    # At this floor the factors below are zero, so nothing does.
    floor = -2 * _BIAS * math.log(2)
    x = _capped(_floored(x, floor), 89)
    n, biased = _rounded(x, math.log2(math.e), 2 * _BIAS)
    r = _fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x))
    # Two factors, as 2**n alone may overflow or be subnormal.
    half = _power_of_two(biased >> 1)
    return _fma(_polynomial(r, (1, *_EXP)), r * half, half) * _power_of_two(biased - (biased >> 1))


def decay(x: Value) -> Value:
    """`exp` of a softmax's `x`, which is not positive, in two thirds of the instructions.

    Its error grows with `-x`, as does that of the subtraction that made `x`.
    """
    x = _floored(x, -_BIAS * math.log(2))  # where the power of two is zero
    n, biased = _rounded(x, math.log2(math.e), _BIAS)
    return _polynomial(_fma(n, -math.log(2), x), (1, 1, *_EXP)) * _power_of_two(biased)


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bitcast(DType.INT32) - _SQRT_HALF_BITS
    exponent = (bits >> 23).convert("sitofp", DType.FLOAT32)
    exponent = subnormal.select(exponent - 23, exponent)
    f = ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast(DType.FLOAT32) - 1
    result = _fma(exponent, _LN2_HIGH, _fma(f * f, _polynomial(f, _LOG), exponent * _LN2_LOW) + f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def tanh(x: Value) -> Value:
    shrunk = _exp2m1(_capped(x.intrinsic("fabs"), 10), -2 * math.log2(math.e))
    return (shrunk / (shrunk + 2)).intrinsic("copysign", x)


def erf(x: Value) -> Value:
    size = _capped(x.intrinsic("fabs"), 3.95)
    return _exp2m1(size, _polynomial(size, _ERF)).intrinsic("copysign", x)
