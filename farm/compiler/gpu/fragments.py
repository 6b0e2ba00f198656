"""Tensor cores. One instruction has a warp add a [16, 16] @ [16, 8] product of 16-bit floats to float32 sums.

Each thread holds a *fragment* of each matrix. With `g, t = divmod(thread % 32, 4)`, its four sums are at rows
`g` and `g + 8`, columns `2t` and `2t + 1`. Its words of the left operand are pairs of neighbouring steps:

    word 0: line g, steps 2t...        word 2: line g, steps 2t + 8...
    word 1: line g + 8, steps 2t...    word 3: line g + 8, steps 2t + 8...

A *line* is a row of the left operand, or a column of the right, whose words 1 and 2 change places. A float32
is cut into three *planes* of bfloat16 that add up to it exactly. Six of their nine products are large enough
to matter.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.conversions import Conversions
from farm.ir import DType

# A thread's part of 16 lines by 16 steps: four words for each plane.
Fragment: TypeAlias = Sequence[Sequence[Value]]

_F32, _U32 = DType.FLOAT32, DType.UINT32
_LOWEST = float(np.finfo(np.float32).min)


def cut(x: Value, dtype: DType, planes: int, conversions: Conversions) -> list[Value]:
    """The bits of so many numbers of a 16-bit `dtype` whose sum is `x`, the largest first."""
    if dtype is DType.FLOAT16 or planes == 1:
        first = conversions.narrow(x, dtype)
        rest = cut(x - conversions.widen(first, dtype), dtype, planes - 1, conversions) if planes > 1 else []
        return [first, *rest]
    parts = []
    for plane in range(planes):
        # The first plane is truncated, since rounding could overflow.
        bits = x.bitcast(_U32) + 0x8000 if 0 < plane < planes - 1 else x.bitcast(_U32)
        parts.append(bits.reinterpret(DType.UINT16).shuffle(range(1, 2 * x.lanes, 2)))
        x -= (bits & 0xFFFF0000).bitcast(_F32)
    return parts


def load_words(address: Value, *, transposed: bool) -> list[Value]:
    """One plane of a fragment. Each 8 threads give the 8 rows of one word's matrix, in shared memory."""
    f, name = address.function, f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.b16.p3"
    shared = f.pure(None, 1, f"addrspacecast {address} to ptr addrspace(3)", address)
    return _call(name, f"ptr addrspace(3) {shared.text}", f.constant(0, _U32))


def add_products(sums: Sequence[Value], left: Fragment, right: Fragment, dtype: DType) -> list[Value]:
    """Four sums for the right operand's lines 0 to 7, and four for the rest, with 16 more steps added."""
    smaller = [(a, b) for a in range(len(left)) for b in range(len(right)) if 0 < a + b < 3]
    results = []
    for half, totals in ((slice(2), sums[:4]), (slice(2, 4), sums[4:])):
        if not smaller:
            results += _multiply(left[0], right[0][half], totals, dtype)
            continue
        # Tensor cores truncate their sums, so only these few steps are added there, the smallest first.
        parts = [sums[0].function.constant(0, _F32)] * 4
        for a, b in sorted(smaller, key=sum, reverse=True):
            parts = _multiply(left[a], right[b][half], parts, dtype)
        # An infinity's later planes are NaN, which must not hide what the first planes give.
        parts = _multiply(left[0], right[0][half], [x.intrinsic("maxnum", _LOWEST) for x in parts], dtype)
        results += map(operator.add, totals, parts)
    return results


def _multiply(
    left: Sequence[Value], right: Sequence[Value], sums: Sequence[Value], dtype: DType
) -> list[Value]:
    f, is_half = sums[0].function, dtype is DType.FLOAT16
    words = [
        f"<2 x half> {f.pure(_U32, 1, f'bitcast {x} to <2 x half>', x).text}" if is_half else str(x)
        for x in (*left, *right)
    ]
    name = f"mma.m16n8k16.row.col.{'f32.f32' if is_half else 'bf16'}"
    return _call(name, ", ".join([*words, *map(str, sums)]), sums[0])


def _call(intrinsic: str, operands: str, like: Value) -> list[Value]:
    """The four results of an instruction that a whole warp executes together."""
    f, record = like.function, f"{{{', '.join([like.type] * 4)}}}"
    result = f.here(None, f"call {record} @llvm.nvvm.{intrinsic}({operands})")
    return [f.here(like.dtype, f"extractvalue {record} {result.text}, {n}") for n in range(4)]
