"""How an op treats axes. The planner moves slices and transposes across an op by this one rule.

For `MatMul(a[B, M, K], b[K, N])`, whose result is `[B, M, N]`:

    operands = ((0, 1, None), (None, None, 1))

So some rows of the result need only those rows of `a`, and some columns only those columns of `b`. A Softmax
lines every axis up with its operand's, but `mixes` the axis that it normalises.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from farm.ir.types import TensorType

AxisMap = tuple[int | None, ...]


class Alignment(NamedTuple):
    # For each operand and each axis of the result: the operand's axis that runs along it, if any.
    operands: tuple[AxisMap, ...]
    # The result's axes along which an element needs other positions than its own.
    mixes: tuple[int, ...] = ()
    # The op's attributes that have an entry for each axis of the result. One named `shape` is that shape.
    per_axis: tuple[str, ...] = ()
    # Its attributes that hold the number of an axis, or a sorted tuple of such numbers.
    numbering: tuple[str, ...] = ()

    @classmethod
    def broadcast(
        cls,
        operands: Sequence[TensorType],
        mixes: Iterable[int] = (),
        per_axis: tuple[str, ...] = (),
        numbering: tuple[str, ...] = (),
    ) -> Alignment:
        """Operands line up at their last axes, as in NumPy."""
        rank = max(x.rank for x in operands)
        return cls(tuple(trailing(x.rank, rank) for x in operands), tuple(mixes), per_axis, numbering)


def trailing(rank: int, result_rank: int) -> AxisMap:
    """The map of an operand whose axes are the result's last ones."""
    return (*[None] * (result_rank - rank), *range(rank))
