"""Terms that take narrow integers out of a 32-bit word, and put them into one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

from farm import ops
from farm.compiler.loops.terms import Load, Number, Position, Term, apply
from farm.ir import Dim, DType
from farm.ir.dims import exact_quotient


def shifted_right(x: Term, bits: Dim) -> Term:
    amount = (
        Number(x.dtype, bits)
        if isinstance(bits, int)
        else apply(ops.Cast(x.dtype), Position(DType.INT64, dims=(bits,)))
    )
    return x if bits == 0 else apply(ops.ShiftRight, x, amount)


def field_of(container: Term, number: Dim, bits: int, dtype: DType) -> Term:
    """A field of a word or a byte, as `ops.Fields` lays them out."""
    word = shifted_right(apply(ops.Cast(ops.WORD), container), ops.field_shift(number, bits, container.dtype))
    if dtype.is_signed:
        spare = Number(DType.INT32, 32 - bits)
        word = apply(ops.ShiftRight, apply(ops.ShiftLeft, apply(ops.Cast(DType.INT32), word), spare), spare)
    else:
        word = apply(ops.And, word, Number(ops.WORD, (1 << bits) - 1))
    return apply(ops.Cast(dtype), word)


def word_of(fields: Sequence[Term], bits: int) -> Term:
    """The word that holds these fields: one load, if they lie together in memory already."""
    first = fields[0]
    if isinstance(first, Load) and 8 * first.buffer.dtype.size == bits:
        wanted = [(first.buffer, (first.offset + n, *first.guard)) for n in range(len(fields))]
        found = [(x.buffer, x.dims) for x in fields if isinstance(x, Load)]
        if found == wanted and exact_quotient(first.offset, len(fields)) is not None:
            return replace(first, dtype=ops.WORD, width=len(fields))

    def placed(number: int, field: Term) -> Term:
        low = apply(ops.And, apply(ops.Cast(ops.WORD), field), Number(ops.WORD, (1 << bits) - 1))
        return apply(
            ops.ShiftLeft, low, Number(ops.WORD, *ops.static(ops.field_shift(number, bits, ops.WORD)))
        )

    return reduce(partial(apply, ops.Or), itertools.starmap(placed, enumerate(fields)))
