"""Elementwise primitives. Operands share one dtype, and broadcast as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, DType, Op, Pattern, TensorType, broadcast_shapes

ANY = frozenset(DType)
FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
NUMBERS = ANY - {DType.BOOL}
BITS = ANY - FLOATS
INTEGERS = BITS & NUMBERS


def common_dtype(operands: tuple[TensorType, ...], allowed: frozenset[DType] = ANY) -> DType:
    dtype = operands[0].dtype
    if other := next((x.dtype for x in operands if x.dtype != dtype), None):
        raise FarmError(f"the operands' types differ, {dtype} and {other}")
    if dtype not in allowed:
        raise FarmError(f"it is not defined on {dtype}")
    return dtype


class Function(Op):
    """The family of elementwise ops that have no attributes."""


def _function(
    name: str, arity: int, allowed: frozenset[DType], formula: Callable[..., Any], result: DType | None = None
) -> Function:
    def infer(_: Op, *operands: TensorType) -> TensorType:
        if len(operands) != arity:
            raise FarmError(f"it takes {arity} operands, not {len(operands)}")
        dtype = common_dtype(operands, allowed)
        return TensorType(result or dtype, broadcast_shapes(*(x.shape for x in operands)))

    def reference(_: Op, *operands: Array) -> Array:
        return np.asarray(formula(*operands)).astype(
            result.numpy if result else operands[0].dtype, copy=False
        )

    rules = {"infer": infer, "reference": reference}
    op: Function = type(name, (Function,), rules, pattern=Pattern.ELEMENTWISE)()
    return op


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give 0 for a zero divisor."""
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(base: Array, exponent: Array) -> Any:
    """An integer's negative powers round towards zero too."""
    if base.dtype.kind not in "iu":
        # Arrays of one shape, or NumPy takes a square root for 0.5, and differs from pow at -inf and -0.0.
        return np.power(*(np.array(x) for x in np.broadcast_arrays(base, exponent)))
    powers = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, powers)


def _erf(x: Array) -> Array:
    flat = x.astype(np.float64).ravel()
    return np.fromiter(map(math.erf, flat.data), np.float64, flat.size).reshape(x.shape)


Add = _function("Add", 2, NUMBERS, np.add)
Sub = _function("Sub", 2, NUMBERS, np.subtract)
Mul = _function("Mul", 2, NUMBERS, np.multiply)
Div = _function("Div", 2, NUMBERS, _divide)
Rem = _function("Rem", 2, NUMBERS, np.fmod)  # with the dividend's sign
Pow = _function("Pow", 2, NUMBERS, _power)
Maximum = _function("Maximum", 2, ANY, np.maximum)
Minimum = _function("Minimum", 2, ANY, np.minimum)
Neg = _function("Neg", 1, NUMBERS, np.negative)
Abs = _function("Abs", 1, NUMBERS, np.abs)

Floor = _function("Floor", 1, FLOATS, np.floor)
Ceil = _function("Ceil", 1, FLOATS, np.ceil)
Round = _function("Round", 1, FLOATS, np.rint)  # halves go to the even neighbour
Sqrt = _function("Sqrt", 1, FLOATS, np.sqrt)
Exp = _function("Exp", 1, FLOATS, np.exp)
Log = _function("Log", 1, FLOATS, np.log)
Tanh = _function("Tanh", 1, FLOATS, np.tanh)
Erf = _function("Erf", 1, FLOATS, _erf)
Expm1 = _function("Expm1", 1, FLOATS, np.expm1)
Log1p = _function("Log1p", 1, FLOATS, np.log1p)
Sin = _function("Sin", 1, FLOATS, np.sin)
Cos = _function("Cos", 1, FLOATS, np.cos)
Tan = _function("Tan", 1, FLOATS, np.tan)
Asin = _function("Asin", 1, FLOATS, np.arcsin)
Acos = _function("Acos", 1, FLOATS, np.arccos)
Atan = _function("Atan", 1, FLOATS, np.arctan)
Atan2 = _function("Atan2", 2, FLOATS, np.arctan2)
Sinh = _function("Sinh", 1, FLOATS, np.sinh)
Cosh = _function("Cosh", 1, FLOATS, np.cosh)
Asinh = _function("Asinh", 1, FLOATS, np.arcsinh)
Acosh = _function("Acosh", 1, FLOATS, np.arccosh)
Atanh = _function("Atanh", 1, FLOATS, np.arctanh)

Equal = _function("Equal", 2, ANY, np.equal, DType.BOOL)
Less = _function("Less", 2, ANY, np.less, DType.BOOL)
LessEqual = _function("LessEqual", 2, ANY, np.less_equal, DType.BOOL)
And = _function("And", 2, BITS, np.bitwise_and)
Or = _function("Or", 2, BITS, np.bitwise_or)
Xor = _function("Xor", 2, BITS, np.bitwise_xor)
Not = _function("Not", 1, BITS, np.invert)
# An amount that is negative, or at least the width, shifts every bit out.
ShiftLeft = _function("ShiftLeft", 2, INTEGERS, np.left_shift)
ShiftRight = _function("ShiftRight", 2, INTEGERS, np.right_shift)


class Select(Op, pattern=Pattern.ELEMENTWISE):
    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        if condition.dtype != DType.BOOL:
            raise FarmError(f"the condition is {condition.dtype}, not bool")
        return TensorType(common_dtype((a, b)), broadcast_shapes(condition.shape, a.shape, b.shape))

    def reference(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)


class Cast(Op, pattern=Pattern.ELEMENTWISE):
    """Floats become integers by truncating and saturating, with NaN as 0; integers wrap."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        to = self.dtype.numpy
        if self.dtype not in INTEGERS or x.dtype.kind in "biu":
            return x.astype(to)
        wide, limits = np.nan_to_num(x.astype(np.float64)), np.iinfo(to)
        over = wide >= float(limits.max)
        return np.where(over, to.type(limits.max), np.where(over, 0, np.maximum(wide, limits.min)).astype(to))


class BitCast(Op, pattern=Pattern.ELEMENTWISE):
    """The bits of a `source`, read as a `dtype` of the same size."""

    source: DType  # stated, because an operand may be carried in a wider type than its own
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        common_dtype((x,), NUMBERS & {self.source})
        if self.dtype.size != x.dtype.size or self.dtype is DType.BOOL:
            raise FarmError(f"the bits of {x.dtype} cannot be read as {self.dtype}")
        return TensorType(self.dtype, x.shape)

    def reference(self, x: Array) -> Array:
        return np.asarray(x, self.source.numpy).view(self.dtype.numpy)
