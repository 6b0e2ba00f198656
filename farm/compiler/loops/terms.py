"""Stages: loop nests over scalar formulas. They say what is computed, and know of no target."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from farm.ir import Dim, DType, Op, Symbol
from farm.ir.dims import at_most, substitute, symbols_of

# Holds where every one of its expressions is at least zero.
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


@dataclass(frozen=True, eq=False)
class Term:
    """One scalar, as a function of loop axes. Terms share subterms, and compare by identity."""

    dtype: DType
    args: tuple[Term, ...] = field(default=(), kw_only=True)
    dims: tuple[Dim, ...] = field(default=(), kw_only=True)
    binds: tuple[Symbol, ...] = field(default=(), kw_only=True)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The free ones."""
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
    """Arguments first. Terms are shallow, as staging stores whatever gets deep."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)


@dataclass(frozen=True)
class Stage:
    """Stores made at every point of `axes`. The points are independent, except along `ordered`."""

    axes: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    ordered: Symbol | None = None  # an axis whose steps read what earlier ones stored

    @cached_property
    def terms(self) -> list[Term]:
        return subterms(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @cached_property
    def reduces(self) -> list[Reduce]:
        """They never nest."""
        return [term for term in self.terms if isinstance(term, Reduce)]

    @cached_property
    def inner_stores(self) -> list[Store]:
        """Those made on the way, at each step of the reduction."""
        reduced = {along for reduce in self.reduces for along in reduce.binds}
        return [store for store in self.stores if reduced.intersection(symbols_of([store.offset]))]

    @cached_property
    def final_stores(self) -> list[Store]:
        return [store for store in self.stores if store not in self.inner_stores]

    @cached_property
    def innermost_offsets(self) -> list[Dim]:
        """Of the loads in the innermost loop, and then of the stores."""
        stores = self.inner_stores if self.reduces else self.stores
        terms = subterms([*self.reduces, *(store.value for store in stores)])
        return [*(term.offset for term in terms if isinstance(term, Load)), *(x.offset for x in stores)]

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(load.buffer for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)

    def rewrite(self, rule: Callable[[Term], Term]) -> Stage:
        """Apply `rule` to each term, over its rewritten arguments."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            args = tuple(new[arg] for arg in term.args)
            new[term] = rule(term if args == term.args else replace(term, args=args))
        return replace(self, stores=tuple(replace(store, value=new[store.value]) for store in self.stores))

    def reindex(self, values: Mapping[Symbol, Dim], axes: Iterable[Symbol]) -> Stage:
        """The same stage over other axes, in terms of which `values` gives the old ones."""
        known: dict[Dim, Dim] = {}

        def changed(dim: Dim) -> Dim:
            if dim not in known:
                known[dim] = substitute(dim, values)
            return known[dim]

        stage = self.rewrite(
            lambda term: replace(term, dims=tuple(map(changed, term.dims))) if term.dims else term
        )
        stores = tuple(replace(store, offset=changed(store.offset)) for store in stage.stores)
        return replace(self, axes=tuple(axes), stores=stores)

    def __str__(self) -> str:
        ids = {term: f"%{n}" for n, term in enumerate(self.terms)}
        lines = ["for " + ", ".join(f"{axis} < {extent(axis)}" for axis in self.axes)]
        for term in self.terms:
            own = [v.name if isinstance(v, Buffer) else v for k, v in vars(term).items() if k in _PRINTED]
            parts = [*own, *term.binds, *term.dims, *(ids[arg] for arg in term.args)]
            lines.append(f"{ids[term]} = {type(term).__name__}({', '.join(map(str, parts))})")
        lines += [f"{store.buffer.name}[{store.offset}] = {ids[store.value]}" for store in self.stores]
        return "\n  ".join(lines)


_PRINTED = ("value", "buffer", "op", "combine")
