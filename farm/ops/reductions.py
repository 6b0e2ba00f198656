"""Primitives that combine many elements into one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from farm.ir import Alignment, Array, DType, Op, Pattern, TensorType
from farm.ops.elementwise import Add, Function, Maximum, Minimum, Mul
from farm.ops.movement import check_axes


class Reduction(Op):
    """The base of every op that collapses axes. If `axes` is empty, nothing is reduced."""

    axes: tuple[int, ...]
    keep_dims: bool

    def infer(self, x: TensorType) -> TensorType:
        check_axes(x, *self.axes)
        if self.keep_dims:
            return x.with_shape([1 if axis in self.axes else dim for axis, dim in enumerate(x.shape)])
        return x.with_shape([dim for axis, dim in enumerate(x.shape) if axis not in self.axes])

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        if self.keep_dims:
            return Alignment.broadcast(operands, self.axes, numbering=("axes",))
        return Alignment((tuple(axis for axis in range(operands[0].rank) if axis not in self.axes),))


def identity(combine: Op, dtype: DType) -> float:
    """What `combine` gives for no elements."""
    if combine in (Add, Mul):
        return int(combine == Mul)
    if dtype.is_float:
        return -math.inf if combine == Maximum else math.inf
    if dtype is DType.BOOL:
        return int(combine == Minimum)
    limits = np.iinfo(dtype.numpy)
    return limits.min if combine == Maximum else limits.max


class Fold(Reduction):
    """A reduction by one associative function."""

    combine: ClassVar[Function]
    ufunc: ClassVar[np.ufunc]

    def infer(self, x: TensorType) -> TensorType:
        self.combine.infer(x, x)
        return super().infer(x)

    def reference(self, x: Array) -> Array:
        dtype = DType(x.dtype.name).computed
        start = dtype.numpy.type(identity(self.combine, dtype))
        result = self.ufunc.reduce(x, self.axes, dtype.numpy, keepdims=self.keep_dims, initial=start)
        return np.asarray(result).astype(x.dtype)


class ReduceSum(Fold, pattern=Pattern.REDUCE):
    combine, ufunc = Add, np.add


class ReduceProd(Fold, pattern=Pattern.REDUCE):
    combine, ufunc = Mul, np.multiply


class ReduceMax(Fold, pattern=Pattern.REDUCE):
    combine, ufunc = Maximum, np.maximum


class ReduceMin(Fold, pattern=Pattern.REDUCE):
    combine, ufunc = Minimum, np.minimum
