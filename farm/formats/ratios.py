"""Floating-point arithmetic on dimensions, which is how exporters spell `ceil(h / 2)`.

It is followed with fractions, and only while rounding cannot change the integer that it ends in. That holds
for all sizes whose numerators a float32 represents exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from farm import ops
from farm.errors import FarmError
from farm.ir import Dim, DType, Op
from farm.ir.dims import at_most, ceil_divide, maximum, minimum

FINEST_STEP = 256  # a power of two, which leaves 16 of a float32's bits for the size


@dataclass(frozen=True)
class Ratio:
    top: Dim
    bottom: Dim = 1  # positive

    @classmethod
    def of(cls, number: Ratio | Dim | float) -> Ratio:
        if isinstance(number, float):
            _require(math.isfinite(number) and (number * FINEST_STEP).is_integer())
            return cls(*number.as_integer_ratio())
        return number if isinstance(number, Ratio) else cls(number)

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it without rounding."""
        return isinstance(self.bottom, int) and FINEST_STEP % self.bottom == 0

    def __neg__(self) -> Ratio:
        return Ratio(-self.top, self.bottom)


def _require(condition: bool) -> None:
    if not condition:
        raise FarmError(
            "a shape or axis depends on how arithmetic on a dynamic dimension is rounded",
            hint="give that dimension a fixed size",
        )


def _termwise(combine: Callable[[Dim, Dim], Dim]) -> Callable[[Ratio, Ratio], Ratio]:
    def rule(a: Ratio, b: Ratio) -> Ratio:
        _require(1 in (a.bottom, b.bottom) or (a.is_exact and b.is_exact))
        return Ratio(combine(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)

    return rule


def _multiply(a: Ratio, b: Ratio) -> Ratio:
    _require(a.is_exact and b.is_exact)
    return Ratio(a.top * b.top, a.bottom * b.bottom)


def _divide(a: Ratio, b: Ratio) -> Ratio:
    if not at_most(0, b.top):
        a, b = -a, -b
    _require(a.is_exact and b.is_exact and b.top != 0 and at_most(0, b.top))
    return Ratio(a.top * b.bottom, a.bottom * b.top)


def _keep(x: Ratio) -> Ratio:
    return x


def _truncate(x: Ratio) -> Dim:
    return maximum(x.top, 0) // x.bottom - maximum(-x.top, 0) // x.bottom


RULES: dict[Op, Callable[..., Ratio | Dim]] = {
    ops.Add: _termwise(lambda a, b: a + b),
    ops.Sub: _termwise(lambda a, b: a - b),
    ops.Minimum: _termwise(minimum),
    ops.Maximum: _termwise(maximum),
    ops.Neg: Ratio.__neg__,
    ops.Mul: _multiply,
    ops.Div: _divide,
    ops.Floor: lambda x: x.top // x.bottom,
    ops.Ceil: lambda x: ceil_divide(x.top, x.bottom),
    ops.Cast(DType.FLOAT32): _keep,
    ops.Cast(DType.FLOAT64): _keep,
    ops.Cast(DType.INT32): _truncate,
    ops.Cast(DType.INT64): _truncate,
}


def apply(op: Op, *operands: Ratio | Dim | float) -> Ratio | Dim:
    return RULES[op](*map(Ratio.of, operands))
