"""Each elementwise primitive as instructions, on scalars or vectors alike."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from farm import ops
from farm.compiler.codegen import maths
from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.conversions import Conversions, stored_type
from farm.compiler.loops.terms import Decay, Larger
from farm.ir import DType, Op

MAX_MULTIPLIED_POWER = 4  # more multiplications would lose more than `pow` does


def _extreme(name: str, beats: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def rule(a: Value, b: Value) -> Value:
        if a.dtype.is_float and a.function.target.has_nan_minimum:
            return a.intrinsic(name, b)
        if b.number is not None:
            a, b = b, a
        # One instruction, which gives `b` if either is NaN; so only `a` needs a test, and a constant none.
        best = beats(a, b).select(a, b)
        return a.differs(a).select(a, best) if a.dtype.is_float else best

    return rule


def _larger(a: Value, b: Value) -> Value:
    return a.intrinsic("maximum", b) if a.function.target.has_nan_minimum else (a > b).select(a, b)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.is_float:
        # Where later code zeroes some lanes, LLVM 22 would zero the operands instead, and leave 0 / 0.
        return quotient.intrinsic("arithmetic.fence") if (quotient := a / b).lanes > 1 else quotient
    # The two divisors that trap: zero, and -1 under the most negative number.
    negates = b.equals(-1) if a.dtype.is_signed else b.differs(b)
    quotient = a / (b.equals(0) | negates).select(1, b)
    return b.equals(0).select(0, negates.select(-a, quotient))


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.dtype.is_float else (x < 0).select(-x, x)


def _shifted(shift: Callable[[Value, Value], Value], x: Value, amount: Value, beyond: Value | int) -> Value:
    top = x.dtype.size * 8 - 1
    if amount.number is not None and 0 <= amount.number <= top:
        return shift(x, amount)
    return (amount & top).equals(amount).select(shift(x, amount & top), beyond)


def _integer_power(base: Value, exponent: Value) -> Value:
    f = base.function
    base, exponent, one = f.matched(base, exponent, 1)
    with f.loop(f.constant(base.dtype.size * 8, DType.INT64), [one, base, exponent]) as loop:
        result, square, bits = loop.carried
        loop.carried = [(bits & 1).equals(1).select(result * square, result), square * square, bits >> 1]
    return ((exponent < 0) & _absolute(base).differs(1)).select(0, loop.carried[0])


def _threefry(key: Value, counter: Value) -> Value:
    words = [(x >> shift).convert("trunc", DType.UINT32) for x in (key, counter) for shift in (0, 32)]
    low, high = (word.convert("zext", DType.UINT64) for word in ops.threefry_rounds(*words))
    return high << 32 | low


def _constant_power(x: Value, exponent: float) -> Value | None:
    if exponent in range(1, MAX_MULTIPLIED_POWER + 1):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if not x.dtype.is_float:
        return None
    if exponent == 0.5:
        return x.equals(-math.inf).select(math.inf, x.intrinsic("sqrt") + 0.0)
    if exponent in (-0.5, -1) and (power := _constant_power(x, -exponent)):
        return 1 / power
    return None


_RULES: dict[Op, Callable[..., Value]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Div: _divide,
    ops.Neg: operator.neg,
    ops.Abs: _absolute,
    ops.Maximum: _extreme("maximum", operator.gt),
    Larger(): _larger,
    ops.Minimum: _extreme("minimum", operator.lt),
    ops.Floor: lambda x: x.intrinsic("floor"),
    ops.Ceil: lambda x: x.intrinsic("ceil"),
    ops.Round: lambda x: x.intrinsic("roundeven"),
    ops.Sqrt: lambda x: x.intrinsic("sqrt"),
    ops.Equal: Value.equals,
    ops.Less: operator.lt,
    ops.LessEqual: operator.le,
    ops.And: operator.and_,
    ops.Or: operator.or_,
    ops.Xor: operator.xor,
    ops.Not: operator.invert,
    ops.Select(): Value.select,
}
_INTEGER_RULES: dict[Op, Callable[..., Value]] = {
    ops.Rem: lambda a, b: b.equals(0).select(0, a - _divide(a, b) * b),
    ops.Pow: _integer_power,
    ops.Threefry(): _threefry,
    ops.ShiftLeft: lambda x, n: _shifted(operator.lshift, x, n, 0),
    ops.ShiftRight: lambda x, n: _shifted(operator.rshift, x, n, x >> (x.dtype.size * 8 - 1) >> 1),
}
_FLOAT32_RULES: dict[Op, Callable[..., Value]] = {
    ops.Exp: maths.exp,
    Decay(): maths.decay,
    ops.Log: maths.log,
    ops.Tanh: maths.tanh,
    ops.Erf: maths.erf,
}


class Arithmetic(Conversions):
    def __init__(self, library: Callable[[str], Value]) -> None:
        """`library` gives the address of a float64 function, by its name in C."""
        super().__init__()
        self._function = library

    def apply(self, op: Op, *args: Value) -> Value:
        if isinstance(op, ops.Cast):
            return self.cast(args[0], op.dtype)
        if isinstance(op, ops.BitCast):
            return self.widen(self.narrow(args[0], op.source).bitcast(stored_type(op.dtype)), op.dtype)
        if isinstance(op, ops.Quantize):
            return self._quantise(op, *args)
        if (
            op == ops.Pow
            and args[1].number is not None
            and (power := _constant_power(args[0], args[1].number))
        ):
            return power
        dtype = args[-1].dtype
        special = _FLOAT32_RULES if dtype is DType.FLOAT32 else {} if dtype.is_float else _INTEGER_RULES
        if rule := special.get(op) or _RULES.get(op):
            return rule(*args)
        return self._library("fmod" if op == ops.Rem else op.name.lower(), *args)

    def _quantise(self, op: ops.Quantize, steps: Value, zero: Value) -> Value:
        """Clamping first leaves a number so small that adding a large one rounds it, into the low bits."""
        low, high = (limit - self.cast(zero, steps.dtype) for limit in ops.integer_range(zero.dtype, op.bits))
        steps = (steps > low).select(steps, low)
        steps = (steps < high).select(steps, high)
        whole, mantissa = (DType.INT32, 23) if steps.dtype is DType.FLOAT32 else (DType.INT64, 52)
        return self.cast((steps + 1.5 * 2**mantissa).bitcast(whole) + self.cast(zero, whole), zero.dtype)

    def _library(self, name: str, *args: Value) -> Value:
        """A library's function, in float64, lane by lane."""
        function, f = self._function(name), args[0].function
        wide = [self.cast(x, DType.FLOAT64) for x in f.matched(*args)]

        def call(*scalars: Value) -> Value:
            text = f"call double {function.text}({', '.join(map(str, scalars))})"
            return f.pure(DType.FLOAT64, 1, text, function, *scalars)

        lanes = wide[0].lanes
        result = (
            call(*wide)
            if lanes == 1
            else f.pack([call(*(x.shuffle([n]) for x in wide)) for n in range(lanes)])
        )
        return self.cast(result, args[0].dtype)
