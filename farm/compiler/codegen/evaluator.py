"""A stage's formulas as instructions, at given points of its loops. Each value is computed once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Loop, Value
from farm.compiler.codegen.dots import add_dot_products
from farm.compiler.codegen.long_sums import SumBlock
from farm.compiler.codegen.memory import Memory
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import (
    Apply,
    Buffer,
    Checked,
    Dot,
    Guard,
    Inside,
    Load,
    Lookup,
    Number,
    Position,
    Store,
    Term,
    extent,
)
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import ceil_divide, minimum, substitute


@dataclass(frozen=True)
class Point:
    """Where a term is evaluated. In a partial vector, only the lanes where `tail` holds exist."""

    at: Mapping[Symbol, Dim]
    tail: Guard = ()

    def __or__(self, other: Point) -> Point:
        return Point({**self.at, **other.at}, self.tail + other.tail)


class Evaluator:
    """A subclass makes the loops, and puts each reduction's result in `_known` before it is needed."""

    def __init__(self, stage: Stage, memory: Memory, arithmetic: Arithmetic) -> None:
        self._stage, self._memory, self._arithmetic = stage, memory, arithmetic
        self._f = memory.function
        self._known: dict[tuple[object, ...], Value] = {}

    def scalar(self, term: Term) -> Value:
        """The present value of a term that depends on none of the stage's axes."""
        self._known = {}
        return self._value(term, Point({}))

    def _fail(self, fault: Value, point: Point) -> None:
        """Report an index out of range, if `fault` is true."""
        raise NotImplementedError

    @contextmanager
    def _loop(self, trips: Dim, carried: Sequence[Value], *also_writes: Buffer) -> Iterator[tuple[Loop, Dim]]:
        """A loop that may make the stage's stores, and its counter."""
        known = dict(self._known)  # what the loop computes or checks does not hold after it
        writes = [buffer.memory for buffer in (*self._stage.writes, *also_writes)]
        with self._f.loop(self._memory.index(trips), carried, writes) as loop:
            yield loop, self._memory.bind(loop.counter, trips - 1)
        self._known = known

    @contextmanager
    def _loop_over_blocks(
        self, steps: Dim, size: int, carried: Sequence[Value], *also_writes: Buffer
    ) -> Iterator[tuple[Loop, SumBlock]]:
        """The outer loop of a long sum, which takes `size` steps at a time."""
        blocks = ceil_divide(steps, size)
        with self._loop(blocks, carried, *also_writes) as (loop, n):
            has_more = loop.counter + 1 < self._memory.index(blocks)
            yield loop, SumBlock(n * size, minimum(size, steps - n * size), loop.counter > 0, has_more)

    def _store(self, stores: Sequence[Store], points: Sequence[Point]) -> None:
        # Every load comes before any store, as an output may lie over an input.
        results = [(store, p, self._value(store.value, p)) for p in points for store in stores]
        for store, point, value in results:
            if isinstance(store.value, Lookup):
                point = self._looked_up(store.value, point)
            bits = self._arithmetic.narrow(value, store.buffer.dtype)
            buffer = store.buffer if store.width == 1 else self._memory.as_words(store.buffer)
            self._memory.store(buffer, substitute(store.position, point.at), bits, point.tail)

    def _key(self, term: Term, point: Point) -> tuple[object, ...]:
        return (term, *map(point.at.get, term.symbols))

    def _value(self, term: Term, point: Point) -> Value:
        key = self._key(term, point)
        if key not in self._known:
            self._known[key] = self._compute(term, point)
        return self._known[key]

    def _compute(self, term: Term, point: Point) -> Value:
        memory = self._memory
        dims = tuple(substitute(dim, point.at) for dim in term.dims)
        match term:
            case Apply():
                return self._arithmetic.apply(term.op, *(self._value(arg, point) for arg in term.args))
            case Dot():
                return self._dot(term, point, self._f.constant(0, DType.INT32))
            case Load() if term.width > 1:
                return memory.load(
                    memory.as_words(term.buffer), substitute(term.position, point.at), dims[1:], point.tail
                )
            case Load():
                return self._arithmetic.widen(
                    memory.load(term.buffer, dims[0], dims[1:], point.tail), term.buffer.dtype
                )
            case Number():
                return self._f.constant(term.value, term.dtype)
            case Position():
                return memory.index(dims[0])
            case Inside():
                return memory.holds(dims)
            case Lookup():
                return self._value(term.args[1], self._looked_up(term, point))
        assert isinstance(term, Checked)
        fault = self._value(term.args[0], point)
        if fault.lanes > 1:
            fault = self._f.call("llvm.vector.reduce.or", DType.BOOL, 1, fault & memory.holds(point.tail))
        self._fail(fault, point)
        return self._value(term.args[1], point)

    def _dot(self, dot: Dot, point: Point, total: Value) -> Value:
        return add_dot_products(dot, [self._value(word, point) for word in dot.args], total)

    def _looked_up(self, lookup: Lookup, point: Point) -> Point:
        (symbol,) = lookup.binds
        found = self._memory.bind(self._value(lookup.args[0], point), extent(symbol) - 1)
        return point | Point({symbol: found})
