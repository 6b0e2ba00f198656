"""Writing a sweep as a program, for the ops whose loops depend on data.

    task = Task(output, row)
    with task.repeat(load(lengths, 0)) as step:        for step < lengths[0]:
        with task.when(position(step) < limit):            if step < limit:
            task.run((i,), Store(...))                         for i, in parallel:  ...

Each stage is vectorised on a CPU, and shared by a block's threads on a GPU. A load may be hoisted out of a
`when`, so it must be in bounds whether or not the condition holds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from farm import ops
from farm.compiler.loops.stage import Scope, Stage, Sweep
from farm.compiler.loops.terms import Buffer, Load, Lookup, Number, Position, Store, Term, apply, axis
from farm.ir import Dim, DType, Symbol


def position(dim: Dim) -> Term:
    return Number(DType.INT64, dim) if isinstance(dim, int) else Position(DType.INT64, dims=(dim,))


def load(buffer: Buffer, offset: Dim) -> Term:
    return Load(buffer.dtype.computed, buffer, dims=(offset,))


def cast(x: Term, dtype: DType) -> Term:
    return x if x.dtype is dtype else apply(ops.Cast(dtype), x)


def where(condition: Term, a: Term, b: Term | float) -> Term:
    return apply(ops.Select(), condition, a, a.like(b))


def least(a: Term, b: Term | float) -> Term:
    """The minimum, in one instruction: it is `b` if either is NaN."""
    return where(a < b, a, b)


def greatest(a: Term, b: Term | float) -> Term:
    return where(a > b, a, b)


class Task:
    """The program that computes `output` at each point of `axes`."""

    def __init__(self, output: Buffer, *axes: Symbol) -> None:
        self._name, self._axes = output.name, axes
        self._private: list[Buffer] = []
        self._stages: list[Stage] = []
        self._scopes: list[Scope] = []
        self._serial = itertools.count()

    def stages(self) -> list[Stage]:
        sweep = Sweep(self._axes, tuple(self._private))
        return [replace(stage, sweep=sweep) for stage in self._stages]

    def buffer(self, name: str, dtype: DType, size: Dim) -> Buffer:
        self._private.append(Buffer(f"{self._name}.{name}", dtype, size))
        return self._private[-1]

    def run(self, axes: Sequence[Symbol], *stores: Store, ordered: Symbol | None = None) -> None:
        self._stages.append(Stage(tuple(axes), stores, ordered, within=tuple(self._scopes)))

    def let(self, value: Term, most: Dim | None = None) -> Symbol:
        """A symbol for an int64 that is not negative, until the end of the enclosing `repeat` or `when`."""
        return self._enter(value, is_loop=False, most=most)

    @contextmanager
    def repeat(self, count: Term) -> Iterator[Symbol]:
        depth = len(self._scopes)
        yield self._enter(count, is_loop=True)
        del self._scopes[depth:]

    @contextmanager
    def when(self, condition: Term) -> Iterator[None]:
        with self.repeat(cast(condition, DType.INT64)):
            yield

    def _enter(self, value: Term, *, is_loop: bool, most: Dim | None = None) -> Symbol:
        self._scopes.append(Scope(Symbol(f"%scope{next(self._serial)}", 0, most), value, is_loop))
        return self._scopes[-1].symbol

    def at(self, index: Term, size: Dim, read: Callable[[Symbol], Term]) -> Term:
        """What `read` gives for an index that comes from data, and is known to be below `size`."""
        found = axis(f"found{next(self._serial)}", size)
        value = read(found)
        return Lookup(value.dtype, args=(index, value), binds=(found,))

    def store_at(self, buffer: Buffer, index: Term, value: Term, width: int = 1, lane: Dim = 0) -> Store:
        """A store at `index * width + lane`."""
        stored = self.at(index, buffer.size, lambda _: value)
        return Store(buffer, stored.binds[0] * width + lane, stored)
