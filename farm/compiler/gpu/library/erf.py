"""The error function: its series below 1, and `1 - exp(-x**2) * erfcx(x)` from there on."""

from __future__ import annotations

import math
from fractions import Fraction
from functools import cache

from farm.compiler.codegen.builder import Value
from farm.compiler.gpu.library.exact import interpolate
from farm.compiler.gpu.library.exponentials import exp
from farm.compiler.gpu.library.floats import clamped, fma, magnitude, polynomial, signed_as

_SQRT_PI = math.sqrt(math.pi)
# The series of erf(x) / x, in powers of x**2.
_SERIES = [2 / _SQRT_PI * ((-1) ** k / (math.factorial(k) * (2 * k + 1))) for k in range(18)]
_SATURATED = 6  # beyond which erf rounds to 1
# In t = (x - _CENTRE) / (x + _CENTRE), erfcx is nearly a polynomial, and |t| <= _REACH.
_CENTRE = 2.5
_REACH = 3 / 7
_NODES = 18


def _erfcx(x: float) -> float:
    """`erfc(x) * exp(x**2)` for `x >= 1`, by Laplace's continued fraction."""
    denominator = x
    for k in range(400, 0, -1):
        denominator = x + k / 2 / denominator
    return 1 / (_SQRT_PI * denominator)


@cache
def _erfcx_polynomial() -> list[float]:
    """Interpolates at Chebyshev's nodes, rounded so that the last bits of `math.cos` do not matter."""
    cosines = [math.cos(math.pi * (k + 0.5) / _NODES) for k in range(_NODES)]
    nodes = [round(1024 * _REACH * cosine) / 1024 for cosine in cosines]
    values = [_erfcx(_CENTRE * (1 + t) / (1 - t)) for t in nodes]
    return interpolate([Fraction(t) for t in nodes], [Fraction(value) for value in values])


def erf(x: Value) -> Value:
    x.function.return_if(magnitude(x) < 1, x * polynomial(x * x, _SERIES))
    size = clamped(magnitude(x), 1, _SATURATED)
    erfcx = polynomial((size - _CENTRE) / (size + _CENTRE), _erfcx_polynomial())
    return signed_as(x, fma(-exp(-size * size), erfcx, 1))
