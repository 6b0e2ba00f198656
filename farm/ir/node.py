"""Ops, and the nodes that apply them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import Any, ClassVar, Self, TypeAlias, dataclass_transform

from farm.errors import FarmError
from farm.ir.alignment import Alignment
from farm.ir.dims import Dim, Expr
from farm.ir.types import DType, Shape, TensorType

Operand: TypeAlias = "Node | float"


class Pattern(Enum):
    """How an op's result depends on its operands, which is all that fusion needs to know."""

    LEAF = auto()  # no operands
    ELEMENTWISE = auto()  # with NumPy's broadcasting
    VIEW = auto()  # its one operand under another index: free to repeat
    MOVEMENT = auto()  # picks elements by a test, or by data
    REDUCE = auto()
    CONTRACTION = auto()
    OPAQUE = auto()
    CONTROL = auto()  # run by the plan, between kernels


@dataclass_transform(frozen_default=True)
class Op:
    """An operation with its attributes, which are a subclass's fields. Call it on nodes to apply it.

    A subclass that gives a `pattern` is registered under its name. A primitive has a `reference`;
    a composite has an expander instead. Names and attributes are stored, so a released op can only gain
    attributes, each with a default.
    """

    registry: ClassVar[dict[str, type[Op]]] = {}
    pattern: ClassVar[Pattern]
    # Declared, not defined, so that each op names its own operands.
    infer: ClassVar[Callable[..., TensorType]]
    reference: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, pattern: Pattern | None = None) -> None:
        if "__annotations__" in vars(cls) or Op in cls.__bases__:
            dataclasses.dataclass(frozen=True, repr=False)(cls)
        if pattern is not None:
            cls.pattern = pattern
            Op.registry[cls.__name__] = cls

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_primitive(self) -> bool:
        return hasattr(self, "reference")

    @property
    def attributes(self) -> dict[str, Any]:
        return vars(self)

    @property
    def stated_attributes(self) -> dict[str, Any]:
        """The attributes that differ from their defaults. Only these are stored, and hashed into keys."""
        cls = type(self)
        return {name: x for name, x in vars(self).items() if x != getattr(cls, name, dataclasses.MISSING)}

    def align(self, operands: Sequence[TensorType]) -> Alignment | None:
        """How the result's axes line up with the operands'. With None, no rewrite looks through the op."""
        return Alignment.broadcast(operands) if self.pattern is Pattern.ELEMENTWISE else None

    def dims(self) -> Iterator[Expr]:
        """The symbolic dimensions among the attributes."""
        return _expressions(self.attributes.values())

    def map_dims(self, change: Callable[[Expr], Dim]) -> Self:
        def mapped(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(mapped, value))
            return change(value) if isinstance(value, Expr) else value

        return type(self)(**{name: mapped(value) for name, value in self.attributes.items()})

    def __call__(self, *inputs: Node, name: str = "") -> Node:
        try:
            return Node(self, inputs, self.infer(*(x.type for x in inputs)), name)
        except FarmError as error:
            error.details = error.details or [
                f'"{x.name}" {x.type}' if x.name else str(x.type) for x in inputs
            ]
            raise

    def __repr__(self) -> str:
        attributes = ", ".join(f"{name}={value}" for name, value in self.stated_attributes.items())
        return f"{self.name}<{attributes}>" if attributes else self.name


def _expressions(values: Iterable[Any]) -> Iterator[Expr]:
    for value in values:
        if isinstance(value, Expr):
            yield value
        elif isinstance(value, tuple):
            yield from _expressions(value)


def _operator(name: str, *, swapped: bool = False) -> Callable[[Node, Operand], Node]:
    def apply(left: Node, right: Operand) -> Node:
        if not isinstance(right, Node):
            right = Op.registry["Constant"].of(right, left.dtype)()  # type: ignore[attr-defined]
        assert isinstance(right, Node)
        return Op.registry[name]()(*((right, left) if swapped else (left, right)))

    return apply


@dataclasses.dataclass(frozen=True, eq=False, slots=True, repr=False)
class Node:
    """An op applied to other nodes, and the one tensor that results. Nodes compare by identity.

    `name` is the user's own, for messages: it never changes a key.
    """

    op: Op
    inputs: tuple[Node, ...]
    type: TensorType
    name: str = ""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def is_dynamic(self) -> bool:
        """Whether its shape or an operand's has a symbol. Every op allows that."""
        return any(isinstance(dim, Expr) for x in (self, *self.inputs) for dim in x.shape)

    @property
    def alignment(self) -> Alignment | None:
        return self.op.align([x.type for x in self.inputs])

    def named(self, name: str) -> Node:
        return Node(self.op, self.inputs, self.type, name)

    def with_inputs(self, inputs: tuple[Node, ...]) -> Node:
        return self if inputs == self.inputs else self.op(*inputs, name=self.name)

    def __repr__(self) -> str:
        return f"<{self.op} {self.name!r}: {self.type}>"

    __add__, __radd__ = _operator("Add"), _operator("Add", swapped=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __lt__, __gt__ = _operator("Less"), _operator("Less", swapped=True)
    __le__, __ge__ = _operator("LessEqual"), _operator("LessEqual", swapped=True)
    __and__, __or__ = _operator("And"), _operator("Or")

    def __neg__(self) -> Node:
        return Op.registry["Neg"]()(self)

    def __invert__(self) -> Node:
        return Op.registry["Not"]()(self)


class Parameter(Op, pattern=Pattern.LEAF):
    """A tensor that comes from outside the graph: an input or a weight."""

    dtype: DType
    shape: Shape

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)


@dataclasses.dataclass(frozen=True)
class Parts(TensorType):
    """The type of a control op, which may have any number of results. Only a `Part` can read it."""

    parts: tuple[TensorType, ...]

    @classmethod
    def of(cls, parts: Iterable[TensorType]) -> Parts:
        return cls(DType.BOOL, (0,), tuple(parts))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"


class Part(Op, pattern=Pattern.CONTROL):
    """One result of a control op."""

    index: int

    def infer(self, whole: TensorType) -> TensorType:
        if not isinstance(whole, Parts) or not 0 <= self.index < len(whole.parts):
            raise FarmError(f"{whole} has no result {self.index}")
        return whole.parts[self.index]


def parameter(type: TensorType, name: str = "") -> Node:
    return Parameter(type.dtype, type.shape)(name=name)
