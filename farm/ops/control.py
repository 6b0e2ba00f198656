"""Ops that run other graphs, or learn a size from data. The plan runs them, and no kernel holds one.

They share one rule for sizes. Where an op declares a dimension, a symbol that has no value yet takes the
size that the run finds there, and anything else must equal it. An op that gives a symbol its value belongs
among its graph's `effects`. Bodies see the symbols of the graphs around them; tensors come as operands.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from farm.errors import FarmError
from farm.ir import Dim, DType, Expr, Graph, Node, Op, Pattern, Shape, Symbol, TensorType
from farm.ir.node import Part, Parts

INDEX = TensorType(DType.INT64, ())


class Match(Op, pattern=Pattern.CONTROL):
    """Declares that its operand is `dim`. It has no results."""

    dim: Dim
    problem: str = ""  # the message if it is not, in which "{}" stands for the operand's value

    def infer(self, size: TensorType) -> TensorType:
        _check_index(size)
        return Parts.of(())


class Declare(Op, pattern=Pattern.CONTROL):
    """Declares that the formula `size` is `dim`. It is a `Match` that needs no kernel."""

    dim: Dim
    size: Dim
    problem: str = ""  # the message if it is not, in which each "{}" stands for one of `shown`
    shown: Shape = ()

    def infer(self) -> TensorType:
        return Parts.of(())


class Nested(Op):
    bodies: tuple[Graph, ...]

    def dims(self) -> Iterator[Expr]:
        yield from super().dims()
        for body in self.bodies:
            yield from body.symbols

    def map_dims(self, change: Callable[[Expr], Dim]) -> Self:
        return replace(super().map_dims(change), bodies=tuple(x.map_dims(change) for x in self.bodies))


class Switch(Nested, pattern=Pattern.CONTROL):
    """Calls the body that the first operand numbers, or else the last, with the other operands."""

    shapes: tuple[Shape, ...]  # of the results

    def infer(self, index: TensorType, *operands: TensorType) -> TensorType:
        _check_index(index)
        if not self.bodies or len(self.bodies[0].outputs) != len(self.shapes):
            raise FarmError("it needs a body, and a shape for each result")
        results = [x.type.with_shape(s) for x, s in zip(self.bodies[0].outputs, self.shapes, strict=True)]
        for body in self.bodies:
            _check_inputs(body, operands, 0)
            check_alike(results, [x.type for x in body.outputs], "the branches give")
        return Parts.of(results)


class Loop(Nested, pattern=Pattern.CONTROL):
    """A while loop: as long as the first value of the state is 1, the one body computes the next state.

    The first `carried` operands are the state, and the body's inputs declare its shapes. The results are the
    last state and, for each further output of the body, a vector of its elements from every iteration.
    """

    carried: int
    lengths: Shape  # a new symbol for each of those vectors

    def infer(self, *operands: TensorType) -> TensorType:
        if len(self.bodies) != 1 or not 1 <= self.carried <= len(operands):
            raise FarmError("it needs one body, and a state")
        [body] = self.bodies
        if len(body.outputs) != self.carried + len(self.lengths):
            raise FarmError(f"its body has {len(body.outputs)} outputs, which is not one for each result")
        _check_index(operands[0])
        _check_inputs(body, operands, self.carried)
        state = [x.type for x in body.inputs[: self.carried]]
        check_alike(state, [x.type for x in body.outputs[: self.carried]], "the body takes and gives")
        gathered = zip(body.outputs[self.carried :], self.lengths, strict=True)
        return Parts.of([*state, *(x.type.with_shape([length]) for x, length in gathered)])


def parts(node: Node) -> list[Node]:
    """Each result of a control op."""
    assert isinstance(node.type, Parts)
    return [Part(n)(node, name=node.name) for n in range(len(node.type.parts))]


def map_bodies(node: Node, change: Callable[[Graph], Graph]) -> Node:
    if not isinstance(node.op, Nested):
        return node
    return replace(node.op, bodies=tuple(map(change, node.op.bodies)))(*node.inputs, name=node.name)


def paired_dims(declared: Iterable[Shape], found: Iterable[Node]) -> list[tuple[Dim, Dim]]:
    return [pair for s, x in zip(declared, found, strict=True) for pair in zip(s, x.shape, strict=True)]


def new_values(pairs: Sequence[tuple[Dim, Dim]], known: Container[Symbol]) -> dict[Symbol, Dim]:
    """The values that these (declared, found) dimensions give to the symbols that are not yet known."""
    return {dim: found for dim, found in reversed(pairs) if isinstance(dim, Symbol) and dim not in known}


def _check_index(x: TensorType) -> None:
    if x != INDEX:
        raise FarmError(f"its first operand is {x}, and must be {INDEX}")


def _check_inputs(body: Graph, operands: Sequence[TensorType], carried: int) -> None:
    taken = [x.type for x in body.inputs]
    if (
        body.weights
        or body.aliases
        or len(taken) != len(operands)
        or taken[carried:] != [*operands[carried:]]
    ):
        raise FarmError("a body's inputs must be the operands, and it can have no weights or aliases")
    check_alike(taken[:carried], operands[:carried], "the body takes, and is given,")


def check_alike(these: Sequence[TensorType], those: Sequence[TensorType], subject: str) -> None:
    if len(these) != len(those):
        raise FarmError(f"{subject} {len(these)} and {len(those)} tensors")
    for a, b in zip(these, those, strict=True):
        if (a.dtype, a.rank) != (b.dtype, b.rank):
            raise FarmError(f"{subject} {a} and {b}, which differ in dtype or number of axes")
