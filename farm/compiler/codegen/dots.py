"""Dot products of the integers in 32-bit lanes, by the instruction that a target's table names."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from farm.compiler.codegen.builder import Value
from farm.compiler.loops.terms import Dot
from farm.ir import DType

MIN_LANES = 4  # the narrowest form of each instruction


def add_dot_products(dot: Dot, words: Sequence[Value], total: Value) -> Value:
    """`total`, plus the dot product of each pair of `words` in each lane."""
    f, instruction = total.function, dot.instruction
    if instruction.depth == 1:
        return sum(map(operator.mul, words[::2], words[1::2]), total)
    wanted = max(x.lanes for x in (total, *words))
    lanes = max(wanted, MIN_LANES)
    form = (lanes // MIN_LANES).bit_length() - 1

    def call(names: Sequence[str], result: DType, *operands: Value) -> Value:
        return f.call(f"llvm.{names[form]}", result, lanes * 4 // result.size, *operands)

    def filled(x: Value) -> Value:
        return f.splat(x, lanes) if x.lanes in (1, lanes) else x.shuffle([n % x.lanes for n in range(lanes)])

    element = DType.INT8 if instruction.depth == 4 else DType.INT16
    vectors, total = [filled(word).reinterpret(element) for word in words], filled(total)
    pairs = list(zip(vectors[1::2], vectors[::2], strict=True))  # x86 takes the unsigned operand first
    if instruction.accumulates:
        for pair in pairs:
            total = call(instruction.intrinsics, DType.INT32, total, *pair)
    elif instruction.widened_by:
        # Each lane of 16 bits gains two products at a step, and is widened before it could overflow.
        steps, ones = 2**15 // (2 * 128 * ((1 << dot.bits) - 1) + 1), f.constant(1, DType.INT16, 2 * lanes)
        for first in range(0, len(pairs), steps):
            halves = (
                call(instruction.intrinsics, DType.INT16, *pair) for pair in pairs[first : first + steps]
            )
            total += call(instruction.widened_by, DType.INT32, reduce(operator.add, halves), ones)
    else:
        total = sum((call(instruction.intrinsics, DType.INT32, *pair) for pair in pairs), total)
    return total if lanes == wanted else total.shuffle(range(wanted))
