"""Composite ops: a type rule here, and a formula in `farm.workers.expanders`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, TypeVar

from farm.errors import FarmError
from farm.ir import Alignment, DType, Op, Pattern, Shape, TensorType, broadcast_shapes
from farm.ir.types import equate
from farm.ops.elementwise import FLOATS, NUMBERS, common_dtype
from farm.ops.movement import check_axes
from farm.ops.reductions import Reduction

_Result = TypeVar("_Result")


def check_shape(x: TensorType, shape: Shape, problem: str) -> None:
    if x.rank != len(shape):
        raise FarmError(problem)
    for dim, required in zip(x.shape, shape, strict=True):
        equate(dim, required, f"{problem}: the sizes differ")


class Composite(Op):
    """A subclass names its `operands`, and for each of its `results` the operand whose type it has.

    Those operands may be of different float types. With no `results`, it is typed like `Add`.
    """

    operands: ClassVar[tuple[str, ...]]
    results: ClassVar[tuple[str, ...]] = ()
    dtypes: ClassVar[frozenset[DType]] = FLOATS
    pattern = Pattern.ELEMENTWISE

    def __init_subclass__(
        cls, operands: str = "", results: str = "", dtypes: frozenset[DType] | None = None
    ) -> None:
        super().__init_subclass__(cls.pattern if operands else None)
        cls.operands = tuple(operands.split())
        cls.results = tuple(results.split()) or cls.results
        cls.dtypes = dtypes or cls.dtypes

    def infer(self, *operands: TensorType) -> TensorType:
        if len(operands) != len(self.operands):
            raise FarmError(f"it takes {len(self.operands)} operands, not {len(operands)}")
        for name, value in self.attributes.items():
            if isinstance(value, float) and not math.isfinite(value):
                raise FarmError(f"its {name} is {value}")
        if not (self.results and all(x.dtype.is_float for x in operands)):
            common_dtype(operands, self.dtypes)
        named = dict(zip(self.operands, operands, strict=True))
        self.check(named)
        return self.pick(self.types(named))

    def check(self, operands: dict[str, TensorType]) -> None:
        """Refuse the shapes and attributes that the formula cannot take."""
        shape = broadcast_shapes(*(x.shape for x in operands.values()))
        for name in self.results:
            x = operands[name]
            check_shape(x, shape, f"the other operands do not broadcast to {name}, {x}")

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        if self.results:
            return [operands[name] for name in self.results]
        first, *rest = operands.values()
        return [first.with_shape(broadcast_shapes(first.shape, *(x.shape for x in rest)))]

    def align(self, operands: Sequence[TensorType]) -> Alignment | None:
        # Several operands may not broadcast: BiasAdd, for one, lays its vector along any axis.
        return super().align(operands) if len(operands) == 1 else None

    def pick(self, results: Sequence[_Result]) -> _Result:
        return results[0]


class MultiOutput(Composite):
    """A node has one result, so each output is a node. What they have in common merges after expansion."""

    output: int

    def align(self, operands: Sequence[TensorType]) -> Alignment | None:
        return None

    def pick(self, results: Sequence[_Result]) -> _Result:
        if not 0 <= self.output < len(results):
            raise FarmError(f"it has {len(results)} outputs, and none is number {self.output}")
        return results[self.output]


class GeLU(Composite, operands="x"):
    approximate: bool  # by tanh rather than erf


class FastGeLU(Composite, operands="x"): ...


class Sigmoid(Composite, operands="x"): ...


class SiLU(Composite, operands="x"): ...


class Softplus(Composite, operands="x"): ...


class Softsign(Composite, operands="x"): ...


class Erfc(Composite, operands="x"): ...


class Relu(Composite, operands="x", dtypes=NUMBERS): ...


class Square(Composite, operands="x", dtypes=NUMBERS): ...


class SquaredDifference(Composite, operands="a b", dtypes=NUMBERS): ...


class FusedMulAdd(Composite, operands="a b c", dtypes=NUMBERS): ...


class BiasAdd(Composite, operands="x bias", dtypes=NUMBERS):
    """Adds a vector along `axis`."""

    axis: int

    def check(self, operands: dict[str, TensorType]) -> None:
        x, bias = operands.values()
        check_axes(x, self.axis)
        check_shape(bias, (x.shape[self.axis],), f"a bias along axis {self.axis} of {x} cannot be {bias}")

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        return [operands["x"]]


class ReduceMean(Reduction, pattern=Pattern.REDUCE):
    def infer(self, x: TensorType) -> TensorType:
        common_dtype((x,), NUMBERS)
        return super().infer(x)


class EqualCount(Composite, operands="a b", dtypes=NUMBERS):
    pattern = Pattern.REDUCE

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        return [operands["a"].with_shape((1,))]


class SquareSum(Composite, operands="x", dtypes=NUMBERS):
    pattern = Pattern.REDUCE

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        return [operands["x"].with_shape((1,))]


class AlongAxes(Composite):
    """Reduces its first operand over `axes` on the way to its results. The others broadcast to that one."""

    pattern = Pattern.REDUCE
    axes: tuple[int, ...]

    def check(self, operands: dict[str, TensorType]) -> None:
        x, *rest = operands.values()
        check_axes(x, *self.axes)
        shape = broadcast_shapes(x.shape, *(other.shape for other in rest))
        check_shape(x, shape, f"{' and '.join(self.operands[1:])} do not broadcast to {x}")

    def align(self, operands: Sequence[TensorType]) -> Alignment | None:
        return Alignment.broadcast(operands, self.axes, numbering=("axes",))


class Softmax(AlongAxes, operands="x"): ...


class LogSoftmax(AlongAxes, operands="x"): ...


class LayerNorm(AlongAxes, operands="x scale bias", results="x"):
    epsilon: float


class Moments(MultiOutput, operands="x"):
    """The mean and the biased variance, with `axes` kept."""

    pattern = Pattern.REDUCE
    axes: tuple[int, ...]

    def types(self, operands: dict[str, TensorType]) -> Sequence[TensorType]:
        return [Reduction(self.axes, keep_dims=True).infer(operands["x"])] * 2
