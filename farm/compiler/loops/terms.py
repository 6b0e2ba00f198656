"""Terms: the scalar formulas that a stage's loops evaluate, and the buffers that they read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from farm.ir import Dim, DType, Op, Symbol
from farm.ir.dims import at_most, symbols_of
from farm.ir.lazy import cached_property

# A guard is a condition, which holds where every one of its expressions is at least zero.
Guard: TypeAlias = tuple[Dim, ...]


class Axis(Symbol):
    """A loop's counter, as opposed to a dimension of the kernel."""

    typical = 0  # an extent that depends on a loop is taken at its first trip


def axis(name: str, extent: Dim) -> Symbol:
    return Axis(name, 0, extent - 1)


def extent(axis: Symbol) -> Dim:
    assert axis.high is not None
    return axis.high + 1


def unproved(conditions: Iterable[Dim]) -> Guard:
    return tuple(dict.fromkeys(condition for condition in conditions if not at_most(0, condition)))


@dataclass(frozen=True)
class Buffer:
    """One of the kernel's arguments or, with no `argument` position, part of its scratch memory."""

    name: str
    dtype: DType
    size: Dim
    argument: int | None = None
    overwrites: Buffer | None = None  # of an output that is written in place: the input under it
    is_packed: bool = False  # of an input: it holds the panels of a matrix

    @property
    def memory(self) -> str:
        """A name that is equal for buffers at one address."""
        return (self.overwrites or self).name


@dataclass(frozen=True, eq=False)
class Term:
    """One scalar, as a function of loop axes. Terms share subterms, and compare by identity."""

    dtype: DType
    args: tuple[Term, ...] = field(default=(), kw_only=True)
    dims: tuple[Dim, ...] = field(default=(), kw_only=True)
    binds: tuple[Symbol, ...] = field(default=(), kw_only=True)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The term's free symbols."""
        found = dict.fromkeys([*symbols_of(self.dims), *(s for arg in self.args for s in arg.symbols)])
        return tuple(symbol for symbol in found if symbol not in self.binds)


@dataclass(frozen=True, eq=False)
class Number(Term):
    value: float


class Position(Term):
    """The value of `dims[0]`."""


class Inside(Term):
    """Whether the guard `dims` holds."""


@dataclass(frozen=True, eq=False)
class Load(Term):
    """The element at `dims[0]`, or zero where the guard `dims[1:]` fails."""

    buffer: Buffer

    @property
    def offset(self) -> Dim:
        return self.dims[0]

    @property
    def guard(self) -> Guard:
        return self.dims[1:]


@dataclass(frozen=True, eq=False)
class Apply(Term):
    op: Op


class Lookup(Term):
    """`args[1]`, with the value of `args[0]` bound to a symbol: how data gets into an index."""


class Checked(Term):
    """`args[1]`; the kernel reports an index out of range if `args[0]` is true."""


@dataclass(frozen=True, eq=False)
class Reduce(Term):
    """`args[0]`, combined over the axes that it binds, which take `dims` steps each."""

    combine: Op


@dataclass(frozen=True)
class Store:
    """If `value` is a `Lookup`, then `offset` may use the symbol that it binds."""

    buffer: Buffer
    offset: Dim
    value: Term


def subterms(roots: Iterable[Term]) -> list[Term]:
    """Every term under `roots`, arguments first. Recursion is safe, as `materialise` limits the depth."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)
