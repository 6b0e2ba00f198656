"""Primitives whose steps must happen in order."""

from __future__ import annotations

from enum import StrEnum

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, DType, Node, Op, Pattern, TensorType
from farm.ops.build import cast
from farm.ops.elementwise import ANY, INTEGERS, Add, Function, Maximum, Minimum, Mul, common_dtype
from farm.ops.movement import OutOfRange, check_axes, checked_indices

# Each step reads what an earlier one stored, so a 16-bit float would be rounded again and again.
_WIDE = frozenset(dtype for dtype in ANY if dtype is dtype.computed)


class Combine(StrEnum):
    """How a new value meets the one that is there."""

    REPLACE = "replace"
    ADD = "add"
    MULTIPLY = "multiply"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"

    @property
    def function(self) -> Function | None:
        return {"add": Add, "multiply": Mul, "maximum": Maximum, "minimum": Minimum}.get(self.value)

    def check(self, dtype: DType) -> None:
        if self.function:
            self.function.infer(TensorType(dtype, ()), TensorType(dtype, ()))


class Scan(Op, pattern=Pattern.OPAQUE):
    """Element `i` of `axis` combines the operand's elements up to and including `i`."""

    axis: int
    combine: Combine

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, self.axis)
        self.combine.check(common_dtype((x,), _WIDE))
        if self.combine is Combine.REPLACE:
            raise FarmError("a scan must combine its elements")
        return x

    def reference(self, x: Array) -> Array:
        return np.asarray(getattr(np, self.combine).accumulate(x, self.axis, x.dtype))


class Scatter(Op, pattern=Pattern.OPAQUE):
    """`x` with `updates[i]` combined into `x[indices[i]]`, for each `i` in turn."""

    combine: Combine
    out_of_range: OutOfRange

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        self.combine.check(common_dtype((x, updates), _WIDE if self.combine.function else ANY))
        if indices.dtype not in INTEGERS or indices.rank != 1:
            raise FarmError(f"the indices are {indices}, not a vector of integers")
        if not x.rank or updates.shape != (*indices.shape, *x.shape[1:]):
            raise FarmError(f"the updates must be a row of {x} for each index, not {updates}")
        return x

    def reference(self, x: Array, indices: Array, updates: Array) -> Array:
        positions, inside = checked_indices(indices, len(x), self.out_of_range)
        result = x.copy()
        if self.combine is Combine.REPLACE:
            result[positions[inside]] = updates[inside]
        else:
            getattr(np, self.combine).at(result, positions[inside], updates[inside])
        return result


def scan(x: Node, axis: int, combine: Combine) -> Node:
    return cast(Scan(axis, combine)(cast(x, x.dtype.computed)), x.dtype)


def scatter(x: Node, indices: Node, updates: Node, combine: Combine, out_of_range: OutOfRange) -> Node:
    common_dtype((x.type, updates.type))
    wide = x.dtype.computed if combine.function else x.dtype
    return cast(Scatter(combine, out_of_range)(cast(x, wide), indices, cast(updates, wide)), x.dtype)
