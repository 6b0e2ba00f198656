"""Numbers of about twice float64's precision, each the unevaluated sum of two floats."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction

from farm.compiler.codegen.builder import Value
from farm.compiler.gpu.library.exact import parts
from farm.compiler.gpu.library.floats import fma


@dataclass(frozen=True)
class Pair:
    """Finite numbers only. The low part is small beside the high one, unless a sum has cancelled."""

    high: Value
    low: Value

    @staticmethod
    def of(x: Value) -> Pair:
        # Adding a negative zero changes nothing, so LLVM drops the addition.
        return Pair(x, x.function.constant(-0.0, x.dtype))

    def rounded(self) -> Value:
        return self.high + self.low

    def _matched(self, other: Term) -> Pair:
        if isinstance(other, Pair):
            return other
        if isinstance(other, Value):
            return Pair.of(other)
        high, low = parts(Fraction(other), 2)
        return Pair(*self.high.function.matched(self.high, high, low or -0.0)[1:])

    def __add__(self, other: Term) -> Pair:
        other = self._matched(other)
        a, b = self.high, other.high
        total = _unfused("fadd", a, b)
        share = total - a
        return Pair(total, (a - (total - share)) + (b - share) + (self.low + other.low))

    def __mul__(self, other: Term) -> Pair:
        other = self._matched(other)
        a, b = self.high, other.high
        product = _unfused("fmul", a, b)
        return Pair(product, fma(a, other.low, fma(self.low, b, fma(a, b, -product))))

    def __truediv__(self, other: Pair) -> Pair:
        inverse = 1 / other.high
        quotient = self.high * inverse
        rest = fma(-quotient, other.low, fma(-quotient, other.high, self.high) + self.low)
        return Pair(quotient, rest * inverse)


Term = Pair | Value | Fraction | int


def _unfused(instruction: str, a: Value, b: Value) -> Value:
    """Rounded by itself, as its error is worked out next; the builder's operators may be contracted."""
    return a.function.pure(a.dtype, 1, f"{instruction} {a}, {b.text}", a, b)
