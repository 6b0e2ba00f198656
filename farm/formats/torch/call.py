"""What a converter knows of the op that it converts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.random_keys import RandomKeys
from farm.formats.torch.sizes import Sizes, dtype_of
from farm.ir import Dim, DType, Expr, Node, Shape
from farm.ir.dims import product

# An argument that may be a tensor or a number.
Value: TypeAlias = "Node | Dim | float"


@dataclass(frozen=True)
class Call:
    """A converter gets this, and then the op's arguments in its schema's order, with their defaults.

    It returns each result in any dtype, and in any shape that reshapes or broadcasts to the right one.
    """

    op: str  # without its overload
    name: str
    arguments: Sequence[Any]  # as PyTorch has them, with fake tensors
    result: Any  # fake too
    sizes: Sizes
    keys: RandomKeys

    @property
    def _first(self) -> torch.Tensor:
        return next(x for x in torch.utils._pytree.tree_leaves(self.result) if x is not None)

    @property
    def dtype(self) -> DType:
        """Of the first result, as `shape` is."""
        return dtype_of(self._first.dtype)

    @property
    def shape(self) -> Shape:
        return self.sizes.shape(self._first.shape)

    def wide(self, x: Value) -> Node:
        """The argument in the type that the result is computed in."""
        return typed(x, self.dtype.computed)

    def operands(self, *values: Value, dtype: DType | None = None) -> list[Node]:
        """Of an elementwise op: in one type, and with sizes that are plainly those of the result."""
        shape, nodes = self.shape, [typed(x, (dtype or self.dtype).computed) for x in values]
        return [
            ops.fit(
                x, [1 if a == 1 else b for a, b in zip(x.shape, shape[len(shape) - x.rank :], strict=True)]
            )
            for x in nodes
        ]


Table: TypeAlias = Converters["Node | Sequence[Node]"]


def typed(x: Value, dtype: DType) -> Node:
    if isinstance(x, Node):
        return ops.cast(x, dtype)
    if isinstance(x, Expr):
        return ops.dim_value(x, dtype)
    if isinstance(x, complex):
        raise FarmError("complex numbers are not supported")
    # A number that does not fit an integer type wraps, as it does in PyTorch.
    return ops.constant(x, dtype) if dtype.is_float else ops.cast(ops.constant(x, _holding(x)), dtype)


def _holding(number: float) -> DType:
    return DType.FLOAT64 if isinstance(number, float) else DType.INT64


def along(x: Node, axis: int) -> tuple[Node, int]:
    """A scalar has the axes 0 and -1 too."""
    x = x if x.rank else ops.reshape(x, (1,))
    return x, ops.axis_of(fixed(axis), x.rank)


def fixed(number: Value) -> Any:
    if isinstance(number, Node | Expr):
        raise FarmError("one of its settings varies from run to run")
    return number


def reshaped(x: Node, shape: Sequence[Dim]) -> Node:
    """PyTorch's guards make the sizes equal, even where their formulas differ."""
    if x.type.size != product(shape):
        x = ops.fit(ops.reshape(x, (x.type.size,)), (product(shape),))
    return ops.reshape(x, shape)
