"""Fusion scopes, and the reasons that one ends."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum

from farm import ops
from farm.ir import Node
from farm.ir.subgraph import Subgraph

MAX_NODES = 100


def room_for(node: Node) -> int:
    """How many of a scope's `MAX_NODES` it takes. A wide one takes more, to limit the kernel's parameters."""
    return len(node.inputs) // 2 if isinstance(node.op, ops.Concat) and node.inputs[1:] else 1


class Boundary(StrEnum):
    """Why a node's result is written to memory, and so ends a scope."""

    OUTPUT = "it is an output of the graph"
    CONTROL = "it is a control op, or one reads it"
    UNFUSED = "fusion is off"
    SHARED = "several scopes read it"
    DENSE_OPERAND = "a dense MatMul reads each of its elements many times"
    EPILOGUE_REDUCED = "a reduction or contraction reads this MatMul's result"
    SECOND_DENSE = "the scope that reads it already has a dense MatMul"
    FULL = "the scope that reads it is full"
    LONG_VIEW = "it ends a chain of views too long to repeat"
    WIDE = "it is part of a Concat with too many operands for one kernel"
    WHOLE = "the input is one kernel"
    COPY = "it copies a tensor that lies elsewhere"


@dataclass(frozen=True)
class Scope:
    outputs: tuple[Node, ...]
    body: Subgraph
    reason: Boundary  # of the last output

    @property
    def operands(self) -> list[Node]:
        """The tensors that the scope reads, in the order of the parameters of `body.extract`."""
        return [*self.body.input_tensors(), *self.body.weights()]

    @property
    def only_reshapes(self) -> bool:
        """Whether the scope only reshapes. Then it needs no kernel, and shares its operand's memory."""
        return all(isinstance(x.op, ops.Reshape) for x in self.body.nodes)
