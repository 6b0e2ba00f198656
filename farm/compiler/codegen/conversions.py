"""Casts, and the step between how a value is stored and how it is computed. None of them can trap."""

from __future__ import annotations

import numpy as np

from farm.compiler.codegen.builder import Value, type_text
from farm.ir import DType

_F32, _U32, _U16 = DType.FLOAT32, DType.UINT32, DType.UINT16


def stored_type(dtype: DType) -> DType:
    """The type of an element's bits in memory."""
    return DType.UINT8 if dtype is DType.BOOL else dtype if dtype == dtype.computed else _U16


class Conversions:
    def __init__(self) -> None:
        # Narrowing what was just widened gives back the same bits, so moving data converts nothing.
        self._origins: dict[tuple[str, DType], Value] = {}

    def widen(self, bits: Value, dtype: DType) -> Value:
        """A stored `dtype` as the type that it is computed in."""
        if dtype is DType.BOOL:
            return bits.differs(0)
        if dtype == dtype.computed:
            return bits
        if dtype is DType.BFLOAT16:
            value = (bits.convert("zext", _U32) << 16).bitcast(_F32)
        elif bits.function.target.converts_float16:
            f, half = bits.function, _half_type(bits)
            as_half = f.pure(_U16, bits.lanes, f"bitcast {bits} to {half}", bits)
            value = f.pure(
                _F32, bits.lanes, f"fpext {half} {as_half.text} to {type_text(_F32, bits.lanes)}", as_half
            )
        else:
            value = _from_float16(bits.convert("zext", _U32))
        self._origins[value.text, dtype] = bits
        return value

    def narrow(self, x: Value, dtype: DType) -> Value:
        """The bits to store. Floats round to the nearest, and ties to even."""
        if dtype is DType.BOOL:
            return x.convert("zext", DType.UINT8)
        if dtype == dtype.computed:
            return x
        if origin := self._origins.get((x.text, dtype)):
            return origin
        if dtype is DType.BFLOAT16:
            bits = x.bitcast(_U32)
            return (
                x.differs(x).select(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).convert("trunc", _U16)
            )
        if not x.function.target.converts_float16:
            return _to_float16(x).convert("trunc", _U16)
        f, half = x.function, _half_type(x)
        as_half = f.pure(_U16, x.lanes, f"fptrunc {x} to {half}", x)
        return f.pure(_U16, x.lanes, f"bitcast {half} {as_half.text} to {as_half.type}", as_half)

    def cast(self, x: Value, to: DType) -> Value:
        source = x.dtype
        if to is DType.BOOL:
            return x.differs(0)
        if x.number is not None and 0 <= x.number < 128 and not source.is_float and not to.is_float:
            return x.function.constant(x.number, to, x.lanes)
        if to != to.computed:
            single = (
                _round_to_odd(x) if (source, to) == (DType.FLOAT64, DType.FLOAT16) else self.cast(x, _F32)
            )
            return self.widen(self.narrow(single, to), to)
        if source is DType.BOOL:
            return x.select(x.function.constant(1, to), 0)
        if source.is_float:
            return (
                x.convert("fpext" if to.size > source.size else "fptrunc", to)
                if to.is_float
                else _saturate(x, to)
            )
        if to.is_float:
            return x.convert("sitofp" if source.is_signed else "uitofp", to)
        return x.convert("trunc" if to.size < source.size else "sext" if source.is_signed else "zext", to)


def _half_type(like: Value) -> str:
    return "half" if like.lanes == 1 else f"<{like.lanes} x half>"


def _saturate(x: Value, to: DType) -> Value:
    limits = np.iinfo(to.numpy)
    over = x >= float(limits.max + 1)
    inside = (x < limits.min).select(limits.min, (over | x.differs(x)).select(0, x))
    return over.select(limits.max, inside.convert("fptosi" if to.is_signed else "fptoui", to))


def _round_to_odd(x: Value) -> Value:
    """Round to float32 so that a second rounding, to float16, gives the correctly rounded result."""
    near = x.convert("fptrunc", _F32)
    back, bits = near.convert("fpext", DType.FLOAT64), near.bitcast(_U32)
    truncated = (back.intrinsic("fabs") > x.intrinsic("fabs")).select(bits - 1, bits)
    return back.equals(x).select(bits, truncated | 1).bitcast(_F32)


def _from_float16(bits: Value) -> Value:
    size = bits & 0x7FFF
    subnormal = (size.bitcast(DType.INT32).convert("sitofp", _F32) * 2.0**-24).bitcast(_U32)
    normal = (size << 13) + (size >= 0x7C00).select(bits.function.constant(224 << 23, _U32), 112 << 23)
    return ((size < 0x400).select(subnormal, normal) | ((bits & 0x8000) << 16)).bitcast(_F32)


def _to_float16(x: Value) -> Value:
    size = x.intrinsic("fabs")
    bits = size.bitcast(_U32)
    # Adding a half moves a subnormal's ten bits to the end of the mantissa, and rounds them.
    subnormal = (size + 0.5).bitcast(_U32) - 0x3F000000
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    finite = (size < 2.0**-14).select(subnormal, normal)
    magnitude = x.differs(x).select(0x7E00, (size >= 65536).select(0x7C00, finite))
    return magnitude | ((x.bitcast(_U32) >> 16) & 0x8000)
