"""Constant folding of the small tensors that shapes and attributes are computed from.

An exporter writes `x.reshape(x.shape[0], -1, 64)` as ops on tensors. For `x: float32[batch, seq, 128]`:

    shape = Shape(x)                     [batch, seq, 128]
    first = Gather(shape, [0])           [batch]
    target = Concat(first, [-1, 64])     [batch, -1, 64]
    y = Reshape(x, target)

The first three become nodes like any others. Only when Reshape's converter asks for the value of `target`
are they evaluated, to the arrays on the right. A constant that no converter asks for stays a weight, and is
never loaded. An array that holds symbolic dimensions has the dtype `object`, and holds booleans as 0 and 1.

Floats round, so arithmetic that takes a dynamic dimension through a float is left to the run.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Expr, Node, Op, Parameter, Pattern, topological_order
from farm.ir.dims import at_most, evaluate, less, maximum, minimum, product, symbols_of

Loader: TypeAlias = Callable[[], Array]  # reads the value of one weight

MAX_ELEMENTS = 1 << 16
MAX_FORMULA = 2000  # characters
MAX_POWER = 3
LARGE_SIZE = 256  # for each of a formula's symbols at once


class DependsOnInput(FarmError):
    """A shape or an axis must be constant, but is computed from the values of one of the graph's inputs."""

    input = ""

    @classmethod
    def named(cls, input: str) -> DependsOnInput:
        error = cls(f'a shape or axis depends on the values of the input "{input}"')
        error.input = input
        return error


def check_formulas(dims: Iterable[object]) -> None:
    """Refuse a huge formula. Each op can double one's length, and the algebra on them is recursive."""
    if any(isinstance(dim, Expr) and len(dim.key) > MAX_FORMULA for dim in dims):
        raise FarmError(
            f"a dimension's formula is longer than the limit of {MAX_FORMULA} characters",
            hint="give the inputs' dimensions fixed sizes",
        )


def _equal(a: Dim, b: Dim) -> Dim:
    return 1 - less(a, b) - less(b, a)


def _divide(a: Dim, b: Dim) -> Dim:
    """Integer division that rounds towards zero."""
    if b == 0:
        raise FarmError("it depends on a division by zero")
    if at_most(0, b):
        return maximum(a, 0) // b - maximum(-a, 0) // b
    if at_most(b, 0):
        return -_divide(a, -b)
    raise FarmError(f"it depends on a division by {b}, whose sign is not known")


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= MAX_POWER:
        raise FarmError(f"it depends on {base} to the power of {exponent}; the limit is {MAX_POWER}")
    return product([base] * exponent)


_ARITHMETIC: dict[Op, Callable[..., Dim]] = {
    ops.Add: operator.add,
    ops.Sub: operator.sub,
    ops.Mul: operator.mul,
    ops.Neg: operator.neg,
    ops.Div: _divide,
    ops.Rem: lambda a, b: a - _divide(a, b) * b,
    ops.Pow: _power,
    ops.Abs: lambda x: maximum(x, -x),
    ops.Minimum: minimum,
    ops.Maximum: maximum,
    ops.Equal: _equal,
    ops.Less: less,
    ops.LessEqual: lambda a, b: 1 - less(b, a),
    ops.Select(): lambda condition, a, b: b + condition * (a - b),
    ops.Cast(DType.BOOL): lambda x: 1 - _equal(x, 0),
    ops.Cast(DType.INT32): lambda x: x,
    ops.Cast(DType.INT64): lambda x: x,
}
_LOGIC: dict[Op, Callable[..., Dim]] = {
    ops.Not: lambda x: 1 - x,
    ops.And: minimum,
    ops.Or: maximum,
    ops.Xor: lambda a, b: 1 - _equal(a, b),
}


class ConstantFolder:
    """Evaluates nodes on demand, and remembers their values."""

    def __init__(self, weights: Mapping[Node, Loader]) -> None:
        self._weights = weights
        self._values: dict[Node, Array] = {}
        self._assumed: dict[Node, dict[tuple[Dim, DType], None]] = {}
        self._parameters: dict[Node, Node | None] = {}  # one that each node depends on: an input, if any

    def value(self, root: Node) -> Array:
        """The elements of `root`. Raises `DependsOnInput` if they depend on an input's values."""
        if (source := self._parameter_of(root)) and source not in self._weights:
            raise DependsOnInput.named(source.name)
        for node in topological_order([root], self._values):
            if not isinstance(size := node.type.size, int) or size > MAX_ELEMENTS:
                raise FarmError(
                    f"a shape or axis depends on a {node.type}; the limit is {MAX_ELEMENTS} elements"
                )
            value = self._evaluate(node, [self._values[x] for x in node.inputs])
            assumed = dict.fromkeys(pair for x in node.inputs for pair in self._assumed[x])
            self._assumed[node], self._values[node] = assumed | _may_wrap(value, node.dtype), value
        return self._values[root]

    def assumed(self, root: Node) -> Iterable[tuple[Dim, DType]]:
        """The formulas that a folded value takes to fit in a narrow type, and that type."""
        return self._assumed[root]

    def simplify(self, root: Node) -> Node:
        """Fold an int64 that depends only on shapes and scalars to a leaf, so that it needs no kernel."""
        if root.dtype is not DType.INT64 or not root.inputs or root.type.size != 1:
            return root
        if self._parameter_of(root):
            return root
        try:
            value = self.value(root).item()
            return root if self.assumed(root) else ops.reshape(ops.dim_value(value, root.dtype), root.shape)
        except FarmError:
            return root  # it can still be computed when the program runs

    def _parameter_of(self, root: Node) -> Node | None:
        known = self._parameters
        for node in topological_order([root], known):
            found = [node] if isinstance(node.op, Parameter) else filter(None, map(known.get, node.inputs))
            known[node] = min(found, key=self._weights.__contains__, default=None)
        return known[root]

    def _evaluate(self, node: Node, operands: Sequence[Array]) -> Array:
        if node in self._weights:
            return self._weights[node]()
        if isinstance(node.op, ops.DimValue):
            return np.array(node.op.dim, object)
        if not node.op.is_primitive or any(node.op.dims()):
            raise FarmError(f"a shape or axis depends on {node.op}, which cannot be worked out beforehand")
        if all(x.dtype != object for x in operands):
            with np.errstate(all="ignore"):
                return ops.apply_reference(node, operands)
        result = np.asarray(_symbolic(node, operands), object)
        check_formulas(result.flat)
        is_known = all(isinstance(x, int) for x in result.flat)
        return result.astype(np.int64).astype(node.dtype.numpy) if is_known else result


def _may_wrap(value: Array, dtype: DType) -> dict[tuple[Dim, DType], None]:
    """The elements that a narrow type may not hold. One that ordinary sizes would wrap is refused."""
    if value.dtype != object or dtype in (DType.INT64, DType.BOOL):
        return {}
    low, high = ops.integer_range(dtype)
    unsure = [dim for dim in value.flat if not (at_most(low, dim) and at_most(dim, high))]
    if any(not low <= evaluate(dim, dict.fromkeys(symbols_of([dim]), LARGE_SIZE)) <= high for dim in unsure):
        raise FarmError(f"a shape or axis depends on arithmetic that overflows {dtype}")
    return dict.fromkeys((dim, dtype) for dim in unsure)


def _symbolic(node: Node, operands: Sequence[Array]) -> object:
    """Evaluate a node whose operands hold symbolic dimensions."""
    op = node.op
    if op.pattern is Pattern.VIEW or isinstance(op, ops.Concat):
        return op.reference(*operands)
    if isinstance(op, ops.Gather) and operands[1].dtype != object:
        return op.reference(*operands)
    if isinstance(op, ops.Fold):
        combine = np.frompyfunc(_ARITHMETIC[op.combine], 2, 1)
        return reduce(
            lambda x, axis: combine.reduce(x, axis, keepdims=op.keep_dims), op.axes[::-1], operands[0]
        )
    if rule := _ARITHMETIC.get(op) or (node.dtype is DType.BOOL and _LOGIC.get(op)):
        return np.frompyfunc(rule, len(operands), 1)(*(x.astype(object) + 0 for x in operands))
    raise FarmError(
        f"a shape or axis depends on {op} of a dynamic dimension", hint="give that dimension a fixed size"
    )
