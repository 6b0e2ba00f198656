"""The trigonometric functions and their inverses."""

from __future__ import annotations

import math
from collections.abc import Callable

from farm.compiler.codegen.builder import Value
from farm.compiler.gpu.library.exact import PI, parts
from farm.compiler.gpu.library.floats import (
    decomposed,
    fma,
    has_sign,
    magnitude,
    polynomial,
    rounded,
    signed_as,
)
from farm.compiler.gpu.library.pairs import Pair
from farm.ir import DType

# Series after their first terms, in powers of r**2: two for |r| <= pi / 4, and one for |r| <= 1 / 2.
_SIN = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)]
_COS = [(-1) ** k / math.factorial(2 * k) for k in range(1, 9)]
_ATAN = [(-1) ** k / (2 * k + 1) for k in range(1, 25)]

_MODERATE = 2.0**30  # up to here, three floats hold enough of pi
# The bits of 1 / (2 * pi) in 64-bit words, the first of which is its whole part.
_TURN_WORDS = [int(2 ** (64 * k) / (2 * PI)) % 2**64 for k in range(20)]


def _odd_series(r: Value, coefficients: list[float]) -> Value:
    return fma(r * r * r, polynomial(r * r, coefficients), r)


def _reduce_moderate(size: Value) -> tuple[Value, Value]:
    """The nearest whole number of quarter turns, and the angle that is left."""
    multiple, quarters = rounded(size, float(2 / PI))
    for part in parts(PI / 2, 3):
        size = fma(multiple, -part, size)
    return quarters, size


def _turn_bits(skipped: Value) -> list[Value]:
    """The three words of `1 / (2 * pi)` that start so many bits after the point."""
    f, index = skipped.function, (skipped >> 6) + 1
    words = [f.constant(word, DType.UINT64) for word in _TURN_WORDS[:4]]
    for start in range(1, len(_TURN_WORDS) - 3):
        words = [index.equals(start).select(_TURN_WORDS[start + k], word) for k, word in enumerate(words)]
    return [words[k].intrinsic("fshl", words[k + 1], skipped) for k in range(3)]


def _high_product(a: Value, b: Value) -> Value:
    """The upper word of the product of two words."""

    def step(instruction: str) -> str:
        return a.function.here(a.dtype, instruction).text

    wide = step(f"mul i128 {step(f'zext {a} to i128')}, {step(f'zext {b} to i128')}")
    return a.function.here(a.dtype, f"trunc i128 {step(f'lshr i128 {wide}, 64')} to i64")


def _reduce_huge(size: Value) -> tuple[Value, Value]:
    """Payne and Hanek's method: bits of `1 / (2 * pi)` above the angle's last add only whole turns."""
    significand, exponent = decomposed(size)
    first, second, third = _turn_bits(exponent)
    # The fraction of a turn in 128 bits; no float64 is within 2**-64 of a quarter's multiple.
    low = significand * second + _high_product(significand, third)
    carry = (low < significand * second).convert("zext", DType.UINT64)
    high = (significand * first + _high_product(significand, second) + carry).bitcast(DType.INT64)
    quarters = (high + 2**61) >> 62
    high -= quarters << 62
    leading = high.convert("sitofp", size.dtype)
    lost = (high - leading.convert("fptosi", DType.INT64)).convert("sitofp", size.dtype)
    rest = Pair.of(leading) + fma(low.convert("uitofp", size.dtype), 2.0**-64, lost)
    return quarters, (rest * (PI / 2**63)).rounded()


def _periodic(x: Value, finish: Callable[[Value, Value], Value]) -> Value:
    """`finish` is given `abs(x)` as quarter turns and an angle of at most `pi / 4`."""
    f, size = x.function, magnitude(x)
    f.return_if(size < _MODERATE, finish(*_reduce_moderate(size)))
    return (size < math.inf).select(finish(*_reduce_huge(size)), math.nan)


def _sine(quarters: Value, r: Value) -> Value:
    result = (quarters & 1).equals(0).select(_odd_series(r, _SIN), polynomial(r * r, [1, *_COS]))
    return (quarters & 2).equals(0).select(result, -result)


def _odd(x: Value, of_magnitude: Value) -> Value:
    return has_sign(x).select(-of_magnitude, of_magnitude)


def sin(x: Value) -> Value:
    return _periodic(x, lambda quarters, r: _odd(x, _sine(quarters, r)))


def cos(x: Value) -> Value:
    return _periodic(x, lambda quarters, r: _sine(quarters + 1, r))


def tan(x: Value) -> Value:
    return _periodic(x, lambda quarters, r: _odd(x, _sine(quarters, r) / _sine(quarters + 1, r)))


def atan2(y: Value, x: Value) -> Value:
    rise, run = magnitude(y), magnitude(x)
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    slope = rise.equals(run).select(rise.differs(0).convert("uitofp", x.dtype), slope)  # 0/0 and inf/inf
    # The angle is held as eighths of a turn plus a rest, and reflected into its octant.
    diagonal = slope > 0.5
    eighths = diagonal.convert("uitofp", x.dtype)
    rest = _odd_series(diagonal.select((slope - 1) / (slope + 1), slope), _ATAN)
    for reflected, mirror in ((steep, 2), (has_sign(x), 4)):
        eighths, rest = reflected.select(mirror - eighths, eighths), reflected.select(-rest, rest)
    high, low = parts(PI / 4, 2)
    return signed_as(y, fma(eighths, high, fma(eighths, low, rest)))


def atan(x: Value) -> Value:
    return atan2(x, x.function.constant(1, x.dtype))


def _other_leg(x: Value) -> Value:
    return fma(-x, x, 1).intrinsic("sqrt")


def asin(x: Value) -> Value:
    return atan2(x, _other_leg(x))


def acos(x: Value) -> Value:
    return atan2(_other_leg(x), x)
