"""Which operands the tensor cores take, and in what tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from farm import ops
from farm.compiler.loops.terms import Apply, Load, Number, Term
from farm.ir import DType

FRAGMENT = 16  # lines, and steps
PADDING = 8  # elements after each row of a tile, which put neighbouring rows in different banks
SHARED_BYTES = 48 << 10
MULTIPROCESSORS = 128  # about as many as an A100 or an H100 has


@dataclass(frozen=True)
class Tiling:
    """A block's tile, and how many warps share its rows, its columns and its steps."""

    rows: int
    columns: int
    depth: int
    warps: tuple[int, int, int]


def operand_type(operands: Iterable[Term]) -> DType:
    """The 16-bit float that holds every operand exactly, or else float32."""

    def held(term: Term) -> set[DType]:
        match term:
            case Load(buffer=buffer):
                return {buffer.dtype}
            case Apply(op=ops.Cast(dtype=dtype)):
                return {dtype}
            case Apply(op=ops.Select(), args=(_, value, Number(value=0))):
                return held(value)
        return {term.dtype}

    first, *others = set().union(*map(held, operands))
    return DType.FLOAT32 if others else first


def planes_of(dtype: DType) -> tuple[DType, int]:
    """The type that the tensor cores take it in, and how many of those make one number."""
    return (DType.BFLOAT16, 3) if dtype is DType.FLOAT32 else (dtype, 1)


def choose_tiling(dtype: DType, batch: int, rows: int, columns: int) -> Tiling:
    """The largest tile that still gives each multiprocessor a block. The smallest shares its sum instead."""
    is_wide = dtype is DType.FLOAT32  # whose three planes leave room for fewer steps
    for side, depth, warps in ((128, 16, (2, 4, 1)), (64, 32, (2, 2, 1))):
        blocks = batch * math.ceil(rows / side) * math.ceil(columns / side)
        if blocks >= MULTIPROCESSORS and min(rows, columns) > side // 2:
            return Tiling(side, side, depth if is_wide else 64, warps)
    return Tiling(32, 32, 64 if is_wide else 128, (1, 2, 4))


def attention_keys(dtype: DType, depth: int, width: int) -> int:
    """How many keys a tile has: the most that leave room in shared memory, and in the registers."""
    elements = (8192 if dtype.size == 2 else 4096) // (depth + width)
    return next(n for n in (64, 32, 16) if n <= max(elements, 16))
