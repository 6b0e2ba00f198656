"""The key of each random node. It derives from one hidden input, which holds a seed and the run's number.

    key = Threefry(seed, run)        with the node's own seed, if it has one
    key = Threefry(key, iteration)   for each loop around the node, outermost first
    key = Threefry(key, stream)      a number that tells this node from every other

So a random node depends on an input, and nothing folds it, hoists it or merges it with an equal node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import xxhash

from farm import ops
from farm.ir import DType, Node, TensorType, parameter, topological_order
from farm.ir.state import RANDOM_KEY

T = TypeVar("T")


@dataclass(frozen=True)
class _Scope:
    """The graph, or the body of a loop."""

    stream: int = 0
    iterations: tuple[Node, ...] = ()
    names: Counter[str] = field(default_factory=Counter)

    def new_stream(self, name: str) -> int:
        """Streams follow from names, so that they are the same whichever other nodes a build leaves out."""
        self.names[name] += 1
        return xxhash.xxh3_64_intdigest(f"{name!r} {self.names[name]}".encode(), self.stream)


class RandomKeys:
    def __init__(self, as_weight: Callable[[Node], Node]) -> None:
        self._input = parameter(TensorType(DType.UINT64, (2,)), RANDOM_KEY)
        self._as_weight = as_weight  # seeds and streams are weights, so that equal nodes share a kernel
        self._scope = _Scope()

    def new(self, name: str, seed: int | None = None) -> Node:
        """The key of one random node, as a uint64 scalar."""
        given, run = (ops.reshape(ops.cut(self._input, {0: (n, 1, 1)}), ()) for n in range(2))
        key = given if seed is None else self._number(seed)
        for counter in (run, *self._scope.iterations, self._number(self._scope.new_stream(name))):
            key = ops.Threefry()(key, ops.cast(counter, DType.UINT64))
        return key

    def in_loop(
        self, name: str, step: Callable[[Node, Sequence[Node]], T]
    ) -> Callable[[Node, Sequence[Node]], T]:
        """Wrap the converter of a loop's body, so that the keys in it depend on the iteration."""
        outer, stream = self._scope, self._scope.new_stream(name)

        def scoped(count: Node, state: Sequence[Node]) -> T:
            self._scope = _Scope(stream, (*outer.iterations, count))
            try:
                return step(count, state)
            finally:
                self._scope = outer

        return scoped

    def inputs_for(self, roots: Iterable[Node]) -> tuple[Node, ...]:
        """The hidden input, if these nodes depend on it."""
        return (self._input,) if self._scope.names and self._input in topological_order(roots) else ()

    def _number(self, value: int) -> Node:
        return self._as_weight(ops.constant(value % 2**64, DType.UINT64))
