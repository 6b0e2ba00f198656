"""Summing a long float32 product in blocks, since one accumulator drifts once it dwarfs each term.

    for each block:
        sums = the block's products, from zero
        unless it is the first:  sums += earlier
        unless it is the last:   earlier = sums

`earlier` is on the stack. So it takes no registers from the inner loop, and a sum that turns out to be one
block long pays only for two branches.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from farm.compiler.codegen.builder import Value
from farm.compiler.loops.terms import Reduce
from farm.ir import Dim, DType
from farm.ir.dims import bounds

BLOCK_STEPS = 2048
LONG_STEPS = 8192  # up to here, one accumulator is within about 1e-4 even of a sum of equal terms


def is_long(reduce: Reduce, steps: Dim) -> bool:
    """Whether a sum of products that gives one accumulator so many steps needs blocks."""
    return reduce.dtype is DType.FLOAT32 and bounds(steps)[1] > LONG_STEPS


@dataclass(frozen=True)
class SumBlock:
    """One trip of the loop over blocks: `count` steps of the sum, from `first`."""

    first: Dim
    count: Dim
    is_later: Value
    has_more: Value

    def totals(self, sums: Sequence[Value]) -> list[Value]:
        """This block's `sums`, plus those of the earlier blocks."""
        f = self.is_later.function
        places = [f.variable(x) for x in sums]
        # The accesses are volatile, or LLVM would move the totals into registers.
        with f.loop(self.is_later.convert("zext", DType.INT64), sums) as once:
            once.carried = [
                x + f.here(x.element, f"load volatile {x.type}, {place}, align 16", x.lanes)
                for x, place in zip(sums, places, strict=True)
            ]
        with f.when(self.has_more):
            for total, place in zip(once.carried, places, strict=True):
                f.effect(f"store volatile {total}, {place}, align 16")
        return once.carried
