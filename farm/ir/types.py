"""Element types and tensor types."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, Self, TypeAlias

import numpy as np

from farm.errors import FarmError
from farm.ir.dims import Dim, product
from farm.ir.lazy import cached_property

Shape: TypeAlias = tuple[Dim, ...]
Array: TypeAlias = np.ndarray[Any, Any]

MAX_RANK = 32
MAX_BYTES = 1 << 46  # half of a Linux process's address space


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401 - teaches NumPy the name
    named: np.dtype[Any] = np.dtype(name)
    return named


class Kind(Enum):
    BOOL = auto()
    SIGNED = auto()
    UNSIGNED = auto()
    FLOAT = auto()


class DType(StrEnum):
    """Each row has NumPy's name, the kind, the size in bytes, and any wider type that arithmetic uses."""

    BOOL = "bool", Kind.BOOL, 1
    INT8 = "int8", Kind.SIGNED, 1
    INT16 = "int16", Kind.SIGNED, 2
    INT32 = "int32", Kind.SIGNED, 4
    INT64 = "int64", Kind.SIGNED, 8
    UINT8 = "uint8", Kind.UNSIGNED, 1
    UINT16 = "uint16", Kind.UNSIGNED, 2
    UINT32 = "uint32", Kind.UNSIGNED, 4
    UINT64 = "uint64", Kind.UNSIGNED, 8
    FLOAT16 = "float16", Kind.FLOAT, 2, "float32"
    BFLOAT16 = "bfloat16", Kind.FLOAT, 2, "float32"
    FLOAT32 = "float32", Kind.FLOAT, 4
    FLOAT64 = "float64", Kind.FLOAT, 8

    size: int
    is_float: bool
    is_signed: bool  # true of the signed integers only
    _computed: str

    def __new__(cls, name: str, kind: Kind = Kind.BOOL, size: int = 0, computed: str = "") -> Self:
        dtype = str.__new__(cls, name)
        dtype._value_, dtype.size, dtype._computed = name, size, computed or name
        dtype.is_float, dtype.is_signed = kind is Kind.FLOAT, kind is Kind.SIGNED
        return dtype

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return numpy_dtype(self.value)

    @cached_property
    def computed(self) -> DType:
        """The type that arithmetic is done in."""
        return DType(self._computed)


@dataclass(frozen=True)
class TensorType:
    """A dense row-major tensor. Any other layout is a view of one, made of movement ops."""

    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_RANK:
            raise FarmError(f"a tensor has {len(self.shape)} axes; the limit is {MAX_RANK}")
        smallest: float = self.dtype.size
        for dim in self.shape:
            low, high = (dim, dim) if isinstance(dim, int) else dim.bounds
            if high < 0:
                raise FarmError(f"{self} has a negative dimension")
            smallest *= low if low > 1 else 1
        if smallest > MAX_BYTES:
            raise FarmError(f"{self} is too large to address; the limit is {MAX_BYTES >> 40} TiB")

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Dim:
        """The number of elements."""
        return product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.size * self.dtype.size

    def with_shape(self, shape: Sequence[Dim]) -> TensorType:
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Unequal(FarmError):
    """Dimensions that must be equal, and are not known to be. A reader may solve for their symbols."""

    pairs: Sequence[tuple[Dim, Dim]]
    problem: str

    @classmethod
    def of(cls, pairs: Sequence[tuple[Dim, Dim]], problem: str) -> Unequal:
        error = cls(f"{problem}, {pairs[0][0]} and {pairs[0][1]}")
        error.pairs, error.problem = pairs, problem
        return error


def equate(a: Dim, b: Dim, problem: str) -> None:
    if a != b:
        raise Unequal.of([(a, b)], problem)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule. A symbolic dimension matches only 1 and itself."""
    if shapes.count(shapes[0]) == len(shapes):
        return tuple(shapes[0])
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    clashes = []
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim not in (1, result[axis]):
                clashes.append((result[axis], dim))
    if clashes:
        raise Unequal.of(clashes, "the shapes do not broadcast")
    return tuple(result)
