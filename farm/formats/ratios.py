"""Folding floating-point arithmetic on symbolic dimensions, as in an exporter's `ceil(float(h) / 2)`.

Each float is tracked as a fraction: `float(h) / 2` is `Ratio(h, 2)`, and its ceiling is `(h + 1) // 2`. An
operation is refused if rounding could change the final integer. The results are right for all sizes at which
a float32 represents the numerators exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from farm import ops
from farm.errors import FarmError
from farm.ir import Dim, DType, Op
from farm.ir.dims import at_most, ceil_divide, maximum, minimum

MAX_DENOMINATOR = 256  # of an exact fraction: it leaves 16 of a float32's 24 bits for the size


@dataclass(frozen=True)
class Ratio:
    numerator: Dim
    denominator: Dim = 1  # positive

    @classmethod
    def of(cls, number: Ratio | Dim | float) -> Ratio:
        if isinstance(number, float):
            _require(math.isfinite(number) and (number * MAX_DENOMINATOR).is_integer())
            return cls(*number.as_integer_ratio())
        return number if isinstance(number, Ratio) else cls(number)

    @property
    def is_exact(self) -> bool:
        """Whether a float represents this fraction without rounding."""
        return isinstance(self.denominator, int) and MAX_DENOMINATOR % self.denominator == 0

    def __neg__(self) -> Ratio:
        return Ratio(-self.numerator, self.denominator)


def _require(condition: bool) -> None:
    if not condition:
        raise FarmError(
            "a shape or axis depends on how arithmetic on a dynamic dimension is rounded",
            hint="give that dimension a fixed size",
        )


def _over_common_denominator(combine: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    def rule(a: Ratio, b: Ratio) -> Ratio:
        _require(1 in (a.denominator, b.denominator) or (a.is_exact and b.is_exact))
        return Ratio(
            combine(a.numerator * b.denominator, b.numerator * a.denominator), a.denominator * b.denominator
        )

    return rule


def _multiply(a: Ratio, b: Ratio) -> Ratio:
    _require(a.is_exact and b.is_exact)
    return Ratio(a.numerator * b.numerator, a.denominator * b.denominator)


def _divide(a: Ratio, b: Ratio) -> Ratio:
    if not at_most(0, b.numerator):
        a, b = -a, -b
    _require(a.is_exact and b.is_exact and b.numerator != 0 and at_most(0, b.numerator))
    return Ratio(a.numerator * b.denominator, a.denominator * b.numerator)


def _keep(x: Ratio) -> Ratio:
    return x


def _truncate(x: Ratio) -> Dim:
    return maximum(x.numerator, 0) // x.denominator - maximum(-x.numerator, 0) // x.denominator


RULES: dict[Op, Callable[..., Ratio | Dim]] = {
    ops.Add: _over_common_denominator(lambda a, b: a + b),
    ops.Sub: _over_common_denominator(lambda a, b: a - b),
    ops.Minimum: _over_common_denominator(minimum),
    ops.Maximum: _over_common_denominator(maximum),
    ops.Neg: Ratio.__neg__,
    ops.Mul: _multiply,
    ops.Div: _divide,
    ops.Floor: lambda x: x.numerator // x.denominator,
    ops.Ceil: lambda x: ceil_divide(x.numerator, x.denominator),
    ops.Cast(DType.FLOAT32): _keep,
    ops.Cast(DType.FLOAT64): _keep,
    ops.Cast(DType.INT32): _truncate,
    ops.Cast(DType.INT64): _truncate,
}


def apply(op: Op, *operands: Ratio | Dim | float) -> Ratio | Dim:
    return RULES[op](*map(Ratio.of, operands))
