"""What a converter may ask of the reader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.folding import DependsOnInput, Folder
from farm.formats.onnx.functions import name_of
from farm.formats.onnx.tensors import Storage
from farm.formats.run_time_sizes import RunTime
from farm.formats.source import Loader
from farm.ir import Array, Dim, Node, parameter

if TYPE_CHECKING:
    from farm.formats.onnx.importer import GraphImporter

Table: TypeAlias = Converters[Node | Sequence[Node]]


@dataclass
class Constants:
    """The constants of one reading of a model. Every subgraph and function body shares them."""

    storage: Storage
    run_time: RunTime
    weights: dict[Node, Loader] = field(default_factory=dict)
    scales: set[Node] = field(default_factory=set)  # those that dynamic quantisation computes

    def __post_init__(self) -> None:
        self.folder = Folder(self.weights)
        self._scalar_weights: dict[Node, Node] = {}

    def add(self, tensor: TensorProto, name: str, span: range | None = None) -> Node:
        """A scalar is part of the graph, and anything larger is a weight."""
        type, load = self.storage.open(tensor, span)
        if not type.rank:
            return ops.constant(load(), type.dtype)
        weight = parameter(type, name)
        self.weights[weight] = load
        return weight

    def as_weight(self, x: Node) -> Node:
        """`x`, but a weight if it is a scalar constant: for one that training or calibration chose."""
        if isinstance(x.op, ops.Constant) and x not in self._scalar_weights:
            self._scalar_weights[x] = parameter(x.type, x.name)
            self.weights[self._scalar_weights[x]] = x.op.reference
        return self._scalar_weights.get(x, x)


@dataclass(frozen=True)
class Call:
    """One node of the model. An attribute that is given no default is required."""

    node: NodeProto
    opset: int
    constants: Constants
    scope: GraphImporter

    @property
    def name(self) -> str:
        return self.scope.caller or name_of(self.node)

    @property
    def run_time(self) -> RunTime:
        return self.constants.run_time

    def inline(self, graph: GraphProto, operands: Sequence[Node]) -> list[Node]:
        """A subgraph's outputs, with `operands` for its inputs. It sees every tensor that this node does."""
        return self.scope.inline_graph(graph, operands)

    def has(self, name: str) -> bool:
        return any(attribute.name == name for attribute in self.node.attribute)

    def integer(self, name: str, default: int | None = None) -> int:
        return int(self._attribute(name, AttributeProto.INT, default))

    def real(self, name: str, default: float | None = None) -> float:
        return float(self._attribute(name, AttributeProto.FLOAT, default))

    def text(self, name: str, default: str) -> str:
        return str(self._attribute(name, AttributeProto.STRING, default.encode()), errors="replace")

    def choice(self, name: str, *allowed: str) -> str:
        """The first is the default."""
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
        """A list that may be symbolic. Many began as attributes, and became operands in a later opset."""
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

    def knows(self, operand: Node) -> bool:
        """Whether `value` can give the operand's elements."""
        try:
            self.value(operand)
        except FarmError as error:
            if isinstance(error, DependsOnInput):
                self.run_time.unknown_input = error
            return False
        return True

    def value(self, operand: Node) -> Array:
        """The operand's elements, which from now on are part of the graph's structure."""
        return self.constants.folder.value(operand)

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
