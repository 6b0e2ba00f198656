"""Sizes that only a run can tell, and the bodies that they are scoped to."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import solutions
from farm.formats.folding import DependsOnInput
from farm.ir import Dim, DType, Graph, Node, Parameter, Symbol, parameter, topological_order
from farm.ir.dims import maximum, product, substitute, symbols_of
from farm.ir.document import MAX_NESTING
from farm.ir.types import Unequal

T = TypeVar("T")


class RunTime:
    """The symbols that one reading of a model makes up, and the effects of the graph that is being read."""

    def __init__(self, learnt: Mapping[str, Dim]) -> None:
        self.effects: list[Node] = []
        self.ages: dict[str, int] = {}  # by name, how many symbols were made up before each
        self.unknown_input: DependsOnInput | None = None  # the last whose values were left to the run
        self._learnt = learnt
        self._counts: Counter[str] = Counter()
        self._outside: ChainMap[Node, None] = ChainMap()

    def fresh(self, name: str) -> Dim:
        """A new symbol, or what an earlier reading found that it must equal."""
        numbered = f"{name}#{self._counts[name]}"
        self._counts[name] += 1
        self.ages[numbered] = len(self.ages)
        return self._learnt.get(numbered, Symbol(numbered))

    def is_made_up(self, dim: Dim, since: int = 0) -> bool:
        return any(self.ages.get(symbol.name, -1) >= since for symbol in symbols_of([dim]))

    def size(self, value: Dim | Node, name: str) -> Dim:
        """An integer scalar as a dimension. A run fails if it is negative."""
        if not isinstance(value, Node):
            return value
        size = self.fresh(name)
        self.require(value, size, name)
        return size

    def require(self, value: Node, dim: Dim, name: str) -> None:
        self.effects.append(ops.Match(dim)(ops.cast(ops.reshape(value, ()), DType.INT64), name=name))

    def reshape(self, x: Node, shape: Sequence[Dim], name: str) -> Node:
        """A run fails unless the sizes agree."""
        if (size := product(shape)) != x.type.size:
            # This way round, the runner multiplies the sizes. A kernel would let that overflow.
            self.require(ops.dim_value(x.type.size, DType.INT64), size, name)
            # The padding is never read, but keeps the kernel well typed at any sizes.
            flat = ops.pad(ops.reshape(x, [x.type.size]), [0], [maximum(size - x.type.size, 0)])
            x = ops.crop(flat, [size])
        return ops.reshape(x, shape)

    def keep_outside(self, tensors: Iterable[Node]) -> None:
        """A body that is read later takes these as operands, and does not compute them again."""
        self._outside.update(dict.fromkeys(topological_order(tensors, self._outside)))

    @contextmanager
    def body(self, visible: Iterable[Node]) -> Iterator[list[Node]]:
        """Gives the effects of what is read meanwhile, which may use the `visible` tensors."""
        if len(self._outside.maps) > MAX_NESTING:
            raise FarmError(f"branches and loops nest over {MAX_NESTING} deep")
        self.keep_outside(visible)
        saved = self.effects, self._outside
        self.effects, self._outside = [], self._outside.new_child()
        yield self.effects
        self.effects, self._outside = saved

    def closed(self, *bodies: Graph) -> tuple[tuple[Graph, ...], list[Node]]:
        """The bodies with more inputs, and the tensors from outside them that those stand for."""
        captured: dict[Node, None] = {}
        for body in bodies:
            inside = topological_order(body.roots, self._outside)
            for x in (*body.outputs, *(x for node in inside for x in node.inputs)):
                is_outside = isinstance(x.op, Parameter) or (x.inputs and x in self._outside)
                if is_outside and x not in body.inputs:
                    captured[x] = None
        inputs = {x: parameter(x.type, x.name) for x in captured}
        opened = (Graph((*x.inputs, *captured), x.outputs, effects=x.effects) for x in bodies)
        return tuple(body.replace_tensors(inputs) for body in opened), list(captured)


def with_run_time(build: Callable[[RunTime], T]) -> T:
    """What `build` makes. Where a made-up symbol must equal something, it starts again and has runs check."""
    learnt: dict[str, Dim] = {}
    while True:
        run_time = RunTime(learnt)
        try:
            return build(run_time)
        except FarmError as error:
            if isinstance(error, Unequal) and not any(map(run_time.is_made_up, error.pairs[0])):
                raise
            symbol, value = _solved(error, run_time)
            learnt = {name: substitute(x, {symbol: value}) for name, x in learnt.items()} | {
                symbol.name: value
            }


def _solved(error: FarmError, run_time: RunTime) -> tuple[Symbol, Dim]:
    """A made-up symbol, in terms of those that a run knows before it. Failing that, raises."""
    for symbol, value in solutions(*error.pairs[0]) if isinstance(error, Unequal) else ():
        if symbol.name in run_time.ages and not run_time.is_made_up(value, run_time.ages[symbol.name] + 1):
            return symbol, value
    if run_time.unknown_input is None or isinstance(error, DependsOnInput):
        raise FarmError(**error.fields()) if isinstance(error, Unequal) else error
    # A caller that knows that input's values may do better with them.
    raise DependsOnInput(
        run_time.unknown_input.message, place=error.place, details=[error.message], hint=error.hint
    )
