"""The context that a converter is given: its node's attributes, and access to the reader."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper

from farm import ops
from farm.errors import FarmError
from farm.formats.builder import Builder
from farm.formats.converters import Converters
from farm.formats.lists import Value, tensors_in
from farm.formats.onnx.narrow import NARROW_TYPES, unpacked
from farm.formats.onnx.nodes import reads
from farm.formats.onnx.tensors import Storage
from farm.formats.run_time_sizes import Site
from farm.ir import Array, Dim, DType, Node, Shape
from farm.ir.dims import bounds

Table: TypeAlias = Converters[Value | Sequence[Value | None]]

SUBMIT_THE_ORIGINAL = "submit the model as it was exported, before ONNX Runtime's tools rewrote it"


MAX_SIZES = 1024  # in a list that only a run can tell


def as_node(size: Dim | Node) -> Node:
    return size if isinstance(size, Node) else ops.dim_value(size, DType.INT64)


def stretched(x: Node, shape: Shape) -> Node:
    """A view of `x` that plainly broadcasts to a shape, given that each run checks that it does."""
    wanted = (
        1 if dim == 1 else size for dim, size in zip(x.shape, shape[len(shape) - x.rank :], strict=True)
    )
    return ops.fit(x, tuple(wanted), broadcasts=True)


@dataclass(frozen=True)
class Attempt:
    """The state of one attempt to read a model: the builder, and what only ONNX needs."""

    builder: Builder
    storage: Storage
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
    operands: Sequence[Value | None]
    opset: int
    attempt: Attempt
    tensors: Mapping[str, Value | None]  # all that the node can name
    # Converts a subgraph with the given inputs, and returns its outputs. It too can name `tensors`.
    inline: Callable[[GraphProto, Sequence[Value]], list[Value]]
    as_defined: Callable[
        [], Sequence[Value | None]
    ]  # the results, by the onnx package's definition of the op

    @property
    def builder(self) -> Builder:
        return self.attempt.builder

    def used_tensors(self) -> list[Node]:
        """The node's operands, and the tensors that its subgraphs use from outside."""
        return [
            x for name in reads(self.node) if (value := self.tensors.get(name)) for x in tensors_in(value)
        ]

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

    def type(self, name: str) -> TypeProto:
        type: TypeProto = self._attribute(name, AttributeProto.TYPE_PROTO, None)
        return type

    def graph(self, name: str) -> GraphProto:
        graph: GraphProto = self._attribute(name, AttributeProto.GRAPH, None)
        return graph

    def dims(
        self,
        name: str,
        operand: Node | None = None,
        default: Sequence[Dim] | None = None,
        length: int | None = None,
    ) -> list[Dim]:
        """A list of dimensions, from `operand` if it is given and else from the attribute `name`.

        Many of ONNX's attributes became operands in a later opset. An element that does not fold becomes a
        run-time symbol, and a run fails if it is negative.
        """
        if operand is None:
            return list(self._attribute(name, AttributeProto.INTS, default))
        return [self.builder.sizes.as_dim(x, self.name) for x in self.elements(name, operand, length)]

    def elements(self, name: str, vector: Node, length: int | None = None) -> list[Dim | Node]:
        """The elements of a vector of sizes: a dimension for each that folds, and else an int64 scalar.

        A vector of dynamic length is checked to have `length`, or else the most that it can, as `x[:2]` has.
        """
        if vector.dtype not in ops.INTEGERS or vector.rank > 1:
            raise FarmError(f'"{name}" must be a list of integers, not a {vector.type}')
        if self.builder.can_fold(vector):
            return list(self.value(vector).ravel().tolist())
        if isinstance(vector.op, ops.Concat):
            return [x for piece in vector.inputs for x in self.elements(name, piece)]
        count = bounds(size)[1] if isinstance(size := vector.type.size, int) or length is None else length
        if count > MAX_SIZES:
            raise FarmError(
                f'"{name}" is a {vector.type}, and must have a fixed length of at most {MAX_SIZES}'
            )
        flat = self.reshape(ops.cast(vector, DType.INT64), [int(count)])
        return [ops.reshape(ops.cut(flat, {0: (n, 1, 1)}), ()) for n in range(int(count))]

    def ints(self, name: str, operand: Node | None = None, default: Sequence[int] | None = None) -> list[int]:
        if operand:
            self.value(operand)  # which says why, if it does not fold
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
        return self.builder.value(operand, self.name)

    @property
    def site(self) -> Site:
        return Site(self.name, [x for x in self.operands if isinstance(x, Node)])

    def require_equal(self, a: Dim, b: Dim, problem: str) -> None:
        """Have a run check this, unless it can be proved. Unlike `equate`, it changes no operand's shape."""
        self.builder.sizes.require_equal(a, b, self.site, problem)

    def require_at_most(self, a: Dim, b: Dim, problem: str) -> None:
        self.builder.sizes.require_at_most(a, b, self.site, problem)

    def reshape(self, x: Node, shape: Sequence[Dim]) -> Node:
        return self.builder.sizes.reshape(x, shape, self.site)

    def common_shape(self, *shapes: Shape) -> Shape:
        """The broadcast of the shapes, in which a dynamic size may turn out to be 1."""
        rank, sizes = max(map(len, shapes)), self.builder.sizes
        columns = ([s[axis] for s in shapes if len(s) >= -axis] for axis in range(-rank, 0))
        return tuple(reduce(lambda a, b: sizes.broadcast(a, b, self.site), dims) for dims in columns)

    def broadcast_to(self, x: Node, shape: Shape) -> Node:
        """`x`, in a shape that plainly broadcasts to this one, which does not change."""
        if x.rank > len(shape):
            raise FarmError(f"a {x.type} has too many axes to broadcast to {list(shape)}")
        for dim, size in zip(x.shape[::-1], shape[::-1], strict=False):
            self.builder.sizes.broadcast(size, dim, self.site, one_way=True)
        return stretched(x, shape)

    def broadcast(self, *operands: Node) -> list[Node]:
        """The operands, in shapes that plainly broadcast."""
        shape = self.common_shape(*(x.shape for x in operands))
        return [stretched(x, shape) for x in operands]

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
