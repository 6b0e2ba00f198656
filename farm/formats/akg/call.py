"""The context that a converter is given: one use of a MindSpore op."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import msgspec

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.ir import DType, Node, Shape, Symbol, TensorType

T = TypeVar("T")

# A converter gives one node, or one for each output.
Table: TypeAlias = Converters[Node | Sequence[Node]]

# Stands for a dimension that the file declares as -1 with no known name. The op must infer it.
UNSTATED = Symbol("?")


@dataclass(frozen=True)
class Call:
    name: str
    attributes: Mapping[str, Any]
    formats: tuple[str | None, ...]  # of the operands
    shapes: tuple[Shape, ...]  # of the operands, as stored
    original_shapes: tuple[Shape | None, ...]  # of the operands, where the file gives them
    results: tuple[TensorType, ...]  # as the file declares them; they overrule the attributes
    result_formats: tuple[str | None, ...]
    cpu_feature: str | None = None
    assignments: dict[int, Node] = field(default_factory=dict)

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def logical_shape(self, position: int) -> Shape:
        """An operand's shape before its format was applied. Without an `ori_shape`, it includes padding."""
        given = self.original_shapes[position]
        if given and UNSTATED not in given:
            return given
        fake = ops.fake_logical_shape(self.shapes[position], self.formats[position] or "DefaultFormat")
        return fill_unstated(given, fake) if given else fake

    def product_dtype(self, a: Node, b: Node) -> DType:
        """The dtype to multiply in: the operands', or the result's if that is wider, to keep its digits."""
        return max(ops.common_dtype((a.type, b.type)), self.result.dtype, key=lambda dtype: dtype.size)

    def assign(self, position: int, value: Node) -> None:
        """Write over an operand, which must be an input of the kernel. Later ops see the new value."""
        self.assignments[position] = value

    def attribute(self, name: str, type: type[T], default: T | None = None) -> T:
        value = self.attributes.get(name, default)
        if value is None:
            raise FarmError(f'the attribute "{name}" is missing')
        try:
            return msgspec.convert(value, type, strict=False)
        except msgspec.ValidationError as error:
            raise FarmError(f'the attribute "{name}" is not valid: {error}') from None

    def integer(self, name: str, default: int | None = None) -> int:
        """An integer attribute, which may be written as a list of one."""
        values = self.ints(name, None if default is None else [default])
        if len(values) != 1:
            raise FarmError(f'the attribute "{name}" is {values}, and must be one number')
        return values[0]

    def flag(self, name: str) -> bool:
        return self.attribute(name, bool, False)

    def ints(self, name: str, default: list[int] | None = None) -> list[int]:
        """A list attribute. A list of one may be written as a bare number."""
        value = self.attributes.get(name)
        return [value] if isinstance(value, int) else self.attribute(name, list[int], default)


def fill_unstated(declared: Shape, known: Shape) -> Shape:
    """`declared`, with each `UNSTATED` dimension taken from `known`. The shapes align at their last axes."""
    aligned = (*[UNSTATED] * len(declared), *known)[-len(declared) :]
    return tuple(aligned[axis] if dim == UNSTATED else dim for axis, dim in enumerate(declared))


def at_least_1d(x: Node) -> Node:
    """Reshape a scalar to `[1]`, which is the shape that MindSpore gives it."""
    return ops.reshape(x, x.shape or (1,))
