"""Stages: loop nests over terms. A stage says what is computed, and knows of no target.

`y = relu(a @ b)`, for `a[4, 8]` and `b[8, 32]`, is one stage:

    for i < 4, j < 32:  y[32*i + j] = Maximum(Reduce(Add, k < 8, a[8*i + k] * b[32*k + j]), 0)

Every access has a stride of 0 or 1 along `j`, so that is its `vector` axis. It is a `contraction` that
streams `b`, with the columns `j` and the rows `i`. A stage is immutable, so each analysis runs once.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from farm import ops
from farm.compiler.loops.strides import LANES, stride
from farm.compiler.loops.terms import Apply, Buffer, Dot, Load, Lookup, Reduce, Store, Term, extent, subterms
from farm.ir import Dim, Expr, Symbol
from farm.ir.dims import substitute, symbols_of, typical
from farm.ir.lazy import cached_property

_DYNAMIC_COST = 1.05  # an axis of unknown length usually ends in a partial vector
_GATHER_COST = 2  # instructions for each lane
_HORIZONTAL_COST = 12  # instructions to fold one vector's lanes


@dataclass(frozen=True)
class Reuse:
    """A sum of products that reuses operands: `streamed` is loaded as vectors, the other is broadcast."""

    streamed: Load
    columns: tuple[Symbol, ...]  # the axes that only `streamed` depends on
    rows: tuple[Symbol, ...]  # those that it does not depend on


@dataclass(frozen=True)
class Blocks:
    """A loop over a range that the data gives: `for start in range(limits[0], limits[1], size)`."""

    limits: Buffer
    size: int
    start: Symbol
    length: Dim  # a symbol for `min(size, limits[1] - start)`, unless every block is known to be whole


@dataclass(frozen=True, eq=False)
class Sweep:
    """Stages that a task runs in turn, at each point of `axes`, with its own copy of each `private` buffer.

    Those that `repeat` run together for each of the `blocks`, and can carry results from one to the next.
    """

    axes: tuple[Symbol, ...]
    private: tuple[Buffer, ...]
    blocks: Blocks | None = None


@dataclass(frozen=True, eq=False)
class Scope:
    """`for symbol < value`, or else `let symbol = value`, around consecutive stages of a sweep.

    `value` is an int64 that is the same for all of a task's threads. It may load only private buffers.
    """

    symbol: Symbol
    value: Term
    is_loop: bool


@dataclass(frozen=True)
class Stage:
    """Stores made at every point of `axes`. The points are independent, except along `ordered`."""

    axes: tuple[Symbol, ...]
    stores: tuple[Store, ...]
    ordered: Symbol | None = None  # an axis whose steps read what earlier ones stored
    sweep: Sweep | None = None
    repeats: bool = False  # for each block of its sweep
    prefetches: tuple[Load, ...] = ()  # what later stages will read, to ask for at each step of its reduction
    within: tuple[Scope, ...] = ()  # outermost first

    @cached_property
    def terms(self) -> list[Term]:
        return subterms(store.value for store in self.stores)

    @property
    def depth(self) -> int:
        """The length of its longest chain of terms."""
        depths: dict[Term, int] = {}
        for term in self.terms:
            depths[term] = 1 + max(map(depths.__getitem__, term.args), default=0)
        return max(depths.values(), default=0)

    @cached_property
    def loads(self) -> list[Load]:
        return [term for term in self.terms if isinstance(term, Load)]

    @cached_property
    def reduces(self) -> list[Reduce]:
        """The stage's reductions, which never nest."""
        return [term for term in self.terms if isinstance(term, Reduce)]

    @cached_property
    def inner_stores(self) -> list[Store]:
        """The stores that are made inside the reduction loop, at each of its steps."""
        reduced = {along for reduce in self.reduces for along in reduce.binds}
        return [store for store in self.stores if reduced.intersection(symbols_of([store.offset]))]

    @cached_property
    def final_stores(self) -> list[Store]:
        return [store for store in self.stores if store not in self.inner_stores]

    @cached_property
    def innermost_offsets(self) -> list[Dim]:
        """The offsets of the loads in the innermost loop, followed by those of its stores."""
        stores = self.inner_stores if self.reduces else self.stores
        terms = subterms([*self.reduces, *(store.value for store in stores)])
        return [*(term.position for term in terms if isinstance(term, Load)), *(x.position for x in stores)]

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.loads, *self.stores]

    @cached_property
    def reads(self) -> frozenset[Buffer]:
        return frozenset(load.buffer for load in self.loads)

    @cached_property
    def writes(self) -> frozenset[Buffer]:
        return frozenset(store.buffer for store in self.stores)

    @cached_property
    def tileable(self) -> list[Symbol]:
        """The axes whose neighbouring points can share one reduction loop."""
        ragged = symbols_of(count for reduce in self.reduces for count in reduce.dims)
        return [along for along in self.axes if along not in (*ragged, self.ordered)]

    def strides(self, along: Symbol) -> list[Dim | None]:
        """The stride of each access in the innermost loop."""
        looked_up = {t.binds[0] for t in self.terms if isinstance(t, Lookup) and along in t.args[0].symbols}
        return [
            None
            if isinstance(offset, Expr) and looked_up.intersection(offset.symbols)
            else stride(offset, along)
            for offset in self.innermost_offsets
        ]

    @cached_property
    def vector(self) -> Symbol | None:
        """The axis to vectorise: the one with the least cost for each element. Later axes win ties."""
        reduced = self.reduces[0].binds if len(self.reduces) == 1 else ()

        def cost(along: Symbol) -> float:
            size = typical(extent(along))
            vectors = -(-size // LANES) * (1 if isinstance(extent(along), int) else _DYNAMIC_COST)
            accesses = sum(
                1 if step in (0, 1) else _GATHER_COST * min(size, LANES) for step in self.strides(along)
            )
            folding = (
                _HORIZONTAL_COST / math.prod(typical(extent(r)) for r in reduced) if along in reduced else 0
            )
            return (accesses + 2) * vectors / size + folding

        return min([*reversed(self.tileable), *reversed(reduced)], key=cost, default=None)

    @cached_property
    def contraction(self) -> Reuse | None:
        return self.contraction_along(self.vector)

    def contraction_along(self, vector: Symbol | None) -> Reuse | None:
        """How the stage reuses its operands with this axis in the lanes, if it is a sum of products."""
        if len(self.reduces) != 1 or self.inner_stores or vector not in self.axes:
            return None
        [reduce] = self.reduces
        [body] = reduce.args
        if self.dots:
            inside: list[Term] = [body]
        elif isinstance(body, Apply) and body.op == ops.Mul and reduce.combine == ops.Add:
            other, streamed = sorted(body.args, key=lambda term: vector in term.symbols)
            if isinstance(streamed, Apply) and isinstance(streamed.op, ops.Cast):
                streamed = streamed.args[0]
            if vector in other.symbols or not (isinstance(streamed, Load) or reduce.is_matmul):
                return None
            inside = [streamed, other]
        else:
            return None
        loads = [term for term in subterms(inside) if isinstance(term, Load)]
        vectors = [load for load in loads if vector in load.symbols]
        if not vectors:
            return None
        along_vectors = {symbol for load in vectors for symbol in load.symbols}
        others = [load for load in loads if vector not in load.symbols] if self.dots else inside[1:]
        along_others = {symbol for term in others for symbol in term.symbols}
        columns = tuple(along for along in self.tileable if along in along_vectors - along_others)
        return Reuse(
            vectors[0], columns, tuple(along for along in self.tileable if along not in along_vectors)
        )

    @cached_property
    def dots(self) -> list[Dot]:
        """Those within the reduction."""
        return [term for term in subterms(self.reduces) if isinstance(term, Dot)]

    def rewrite(self, rule: Callable[[Term], Term]) -> Stage:
        """Apply `rule` to each term, over its rewritten arguments."""
        new: dict[Term, Term] = {}
        for term in self.terms:
            args = tuple(new[arg] for arg in term.args)
            new[term] = rule(term if args == term.args else replace(term, args=args))
        return replace(self, stores=tuple(replace(store, value=new[store.value]) for store in self.stores))

    def reindex(self, values: Mapping[Symbol, Dim], axes: Iterable[Symbol]) -> Stage:
        """The same stage over new axes. `values` gives each old axis in terms of the new ones."""
        known: dict[Dim, Dim] = {}

        def changed(dim: Dim) -> Dim:
            if dim not in known:
                known[dim] = substitute(dim, values)
            return known[dim]

        stage = self.rewrite(
            lambda term: replace(term, dims=tuple(map(changed, term.dims))) if term.dims else term
        )
        stores = tuple(replace(store, offset=changed(store.offset)) for store in stage.stores)
        prefetches = tuple(replace(load, dims=(changed(load.offset),)) for load in self.prefetches)
        return replace(self, axes=tuple(axes), stores=stores, prefetches=prefetches)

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
