"""Constants and coefficients, worked out in rational numbers so that every machine gets the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction

_BITS = 1300  # enough of pi to reduce the largest angle


def _odd_series(n: int, sign: int) -> Fraction:
    """`atanh(1 / n)` if the sign is 1, and `atan(1 / n)` if it is -1."""
    total, power, k = 0, (1 << _BITS) // n, 0
    while power:
        total += sign**k * (power // (2 * k + 1))
        power, k = power // (n * n), k + 1
    return Fraction(total, 1 << _BITS)


PI = 16 * _odd_series(5, -1) - 4 * _odd_series(239, -1)  # Machin's formula
LN2 = 2 * _odd_series(3, 1)


def parts(number: Fraction, count: int) -> list[float]:
    """Floats whose sum is nearest to the number, the largest first."""
    first = float(number)
    return [first] if count == 1 else [first, *parts(number - Fraction(first), count - 1)]


def interpolate(nodes: Sequence[Fraction], values: Sequence[Fraction]) -> list[float]:
    """The polynomial through these points, constant term first, by Newton's divided differences."""
    terms, size = list(values), len(nodes)
    for order in range(1, size):
        for k in reversed(range(order, size)):
            terms[k] = (terms[k] - terms[k - 1]) / (nodes[k] - nodes[k - order])
    for order in reversed(range(size - 1)):  # multiplies the nested form out
        for k in range(order, size - 1):
            terms[k] -= nodes[order] * terms[k + 1]
    return [float(term) for term in terms]
