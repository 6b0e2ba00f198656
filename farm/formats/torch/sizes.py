"""PyTorch's dtypes and symbolic sizes as ours."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

import torch

from farm.errors import FarmError
from farm.ir import Dim, DType, Shape, Symbol, TensorType
from farm.ir.dims import ceil_divide, maximum, minimum, product, total

_DTYPES = {getattr(torch, dtype.value): dtype for dtype in DType}
_LOWEST = -(2**62)

# By the name of sympy's class, or of PyTorch's.
_FORMULAS: dict[str, Callable[..., Dim]] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *sizes: reduce(maximum, sizes),
    "Min": lambda *sizes: reduce(minimum, sizes),
    "CeilDiv": ceil_divide,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}


def dtype_of(dtype: torch.dtype) -> DType:
    if dtype not in _DTYPES:
        raise FarmError(f"{dtype} is not supported")
    return _DTYPES[dtype]


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.value)


def formula(name: str, operands: list[Dim]) -> Dim | None:
    """The size that a sympy function gives, if we have that function."""
    if name in ("Pow", "PowByNatural") and isinstance(operands[1], int) and 0 <= operands[1] <= 8:
        return product([operands[0]] * operands[1])
    return _FORMULAS[name](*operands) if name in _FORMULAS else None


class Sizes:
    """The symbols that a graph's inputs give values to, and the sizes that follow from them."""

    def __init__(self) -> None:
        self._known: dict[Any, Dim] = {}  # by sympy expression

    def declare(self, size: int | torch.SymInt, symbol: Symbol | None = None) -> Symbol | None:
        """A new symbol for the size, if it does not follow from those so far."""
        if isinstance(size, int) or size.node.expr in self._known:
            return None
        expression = size.node.expr
        if expression.free_symbols <= self._known.keys():
            return None
        # Guards narrow the ranges differently in each graph, and a kernel's key should not follow them.
        low = size.node.shape_env.bound_sympy(expression).lower
        symbol = symbol or Symbol(f"s{len(self._known)}", min(int(low), 2) if low >= 0 else _LOWEST)
        self._known[expression] = symbol
        return symbol

    def dim(self, size: int | torch.SymInt) -> Dim:
        return size if isinstance(size, int) else self._converted(size.node.expr)

    def shape(self, sizes: Iterable[int | torch.SymInt]) -> Shape:
        return tuple(map(self.dim, sizes))

    def type(self, tensor: torch.Tensor) -> TensorType:
        check_tensor(tensor)
        return TensorType(dtype_of(tensor.dtype), self.shape(tensor.shape))

    def _converted(self, expression: Any) -> Dim:
        if expression.is_Integer:
            return int(expression)
        if expression not in self._known:
            found = formula(type(expression).__name__, [self._converted(x) for x in expression.args])
            if found is None:
                raise FarmError(f"the size {expression} does not follow from the sizes of the inputs")
            self._known[expression] = found
        return self._known[expression]


def check_tensor(tensor: torch.Tensor) -> None:
    if tensor.device.type != "cpu":
        raise FarmError(f"a tensor is on {tensor.device.type}, and not on the CPU")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise FarmError("a tensor is sparse, nested or lazily negated")
    dtype_of(tensor.dtype)
