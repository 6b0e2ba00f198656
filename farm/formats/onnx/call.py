"""The context that a converter is given: its node's attributes, and access to the reader."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from farm import ops
from farm.errors import FarmError
from farm.formats.builder import Builder
from farm.formats.converters import Converters
from farm.formats.onnx.narrow import NARROW_TYPES, unpacked
from farm.formats.onnx.nodes import reads
from farm.formats.onnx.tensors import Storage
from farm.ir import Array, Dim, Node

Table: TypeAlias = Converters[Node | Sequence[Node | None]]

SUBMIT_THE_ORIGINAL = "submit the model as it was exported, before ONNX Runtime's tools rewrote it"


@dataclass(frozen=True)
class Attempt:
    """The state of one attempt to read a model: the builder, and what only ONNX needs."""

    builder: Builder
    storage: Storage
    assume_slices_fit: bool  # take a slice not to pass the end of its axis, and check that at run time
    exact: bool  # change no result by more than the order of sums does

    def constant(self, tensor: TensorProto, name: str, span: range | None = None) -> Node:
        stored = self.builder.constant(*self.storage.open(tensor, span), name)
        narrow = NARROW_TYPES.get(tensor.data_type)
        return unpacked(stored, tensor.dims, *narrow) if narrow else stored


@dataclass(frozen=True)
class Call:
    """One node of the model. The methods that get an attribute raise if it is missing and has no default."""

    node: NodeProto
    name: str  # the user's name for the node, or for the standard op whose body it is in
    opset: int
    attempt: Attempt
    tensors: Mapping[str, Node | None]  # all that the node can name
    # Converts a subgraph with the given inputs, and returns its outputs. It too can name `tensors`.
    inline: Callable[[GraphProto, Sequence[Node]], list[Node]]
    as_defined: Callable[[], Sequence[Node | None]]  # the results, by the onnx package's definition of the op

    @property
    def builder(self) -> Builder:
        return self.attempt.builder

    def used_tensors(self) -> list[Node]:
        """The node's operands, and the tensors that its subgraphs use from outside."""
        return [x for name in reads(self.node) if (x := self.tensors.get(name))]

    def has(self, name: str) -> bool:
        return any(attribute.name == name for attribute in self.node.attribute)

    def allow(self, *names: str, **defaults: int) -> None:
        """Refuse any attribute but `names`, and those in `defaults` that have another value.

        For ops outside the standard, which gain attributes without a new opset.
        """
        for name in (attribute.name for attribute in self.node.attribute):
            if name not in names and (name not in defaults or self.integer(name) != defaults[name]):
                raise FarmError(f'the attribute "{name}" is not supported', hint=SUBMIT_THE_ORIGINAL)

    def refuse(self, **operands: Node | None) -> None:
        """Refuse those of these optional operands that are given."""
        for name, operand in operands.items():
            if operand:
                raise FarmError(f'the input "{name}" is not supported', hint=SUBMIT_THE_ORIGINAL)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def text(self, name: str, default: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, default.encode()), errors="replace")

    def choice(self, name: str, *allowed: str) -> str:
        """A string attribute that must be one of `allowed`. The first of them is the default."""
        if (chosen := self.text(name, allowed[0])) not in allowed:
            raise FarmError(f'"{name}" is "{chosen}", and must be one of {", ".join(allowed)}')
        return chosen

    def texts(self, name: str, default: Sequence[str]) -> list[str]:
        encoded = self._attribute(name, AttributeProto.STRINGS, [text.encode() for text in default])
        return [str(text, errors="replace") for text in encoded]

    def reals(self, name: str) -> list[float]:
        return list(self._attribute(name, AttributeProto.FLOATS, None))

    def tensor(self, name: str) -> TensorProto:
        tensor: TensorProto = self._attribute(name, AttributeProto.TENSOR, None)
        return tensor

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._attribute(name, AttributeProto.GRAPH, None)
        return graph

    def dims(self, name: str, operand: Node | None = None, default: Sequence[Dim] | None = None) -> list[Dim]:
        """A list of dimensions, from `operand` if it is given and else from the attribute `name`.

        Many of ONNX's attributes became operands in a later opset.
        """
        if operand is None:
            return list(self._attribute(name, AttributeProto.INTS, default))
        if operand.dtype not in ops.INTEGERS or operand.rank > 1:
            raise FarmError(f'"{name}" must be a list of integers, not a {operand.type}')
        return list(self.value(operand).ravel().tolist())

    def ints(self, name: str, operand: Node | None = None, default: Sequence[int] | None = None) -> list[int]:
        dims = self.dims(name, operand, default)
        if not all(isinstance(dim, int) for dim in dims):
            raise FarmError(f'"{name}" is {dims}, but must not depend on a dynamic dimension')
        return list(ops.static(*dims))

    def scalar(self, name: str, operand: Node) -> Any:
        if operand.type.size != 1:
            raise FarmError(f'"{name}" must be one number, not a {operand.type}')
        return self.value(operand).item()

    def value(self, operand: Node) -> Array:
        """Fold the operand. Its values then shape the graph, even if they come from a weight."""
        return self.builder.folder.value(operand)

    def _attribute(self, name: str, kind: AttributeProto.AttributeType, default: Any) -> Any:
        for attribute in self.node.attribute:
            if attribute.name == name:
                if attribute.type != kind or attribute.ref_attr_name:
                    raise FarmError(
                        f'the attribute "{name}" must be {AttributeProto.AttributeType.Name(kind)}'
                    )
                return helper.get_attribute_value(attribute)
        if default is None:
            raise FarmError(f'"{name}" is missing')
        return default
