"""Reshaping a stage's loops, so that its indices are linear and its vectors are full.

A stage starts with one flat axis, which is split only where an index divides it. For `x[4, 32] + b[32]`:

    before    for i < 128:        y[i] = x[i] + b[i % 32]
    after     for i < 4, j < 32:  y[32*i + j] = x[32*i + j] + b[j]

A long reduction is also cut in two. The sum of `x[65536]` becomes two stages:

    for i < 4:  partials[i] = Reduce(Add, k < 16384, x[16384*i + k])
    y[0] = Reduce(Add, i < 4, partials[i])
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator
from dataclasses import replace

from farm import ops
from farm.compiler.loops.lower import ravel, unravel
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import LANES
from farm.compiler.loops.terms import Buffer, Load, Reduce, Store, Term, axis, extent
from farm.ir import Dim, Expr, Symbol
from farm.ir.dims import (
    Binary,
    FloorDiv,
    bounds,
    ceil_divide,
    exact_quotient,
    minimum,
    product,
    substitute,
    typical,
)

# A block of a long reduction: short enough that no accumulator drifts, long enough to be a task.
BLOCK_ELEMENTS = 16384
# A column sum reads several rows at once. The hardware can prefetch this many streams.
STREAMS = 16
MAX_JOINED_TERMS = 16  # as joined rows are unrolled whole
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 4, 256


def _divisions(dim: Dim) -> Iterator[FloorDiv]:
    for atom in dim.atoms if isinstance(dim, Expr) else ():
        if isinstance(atom, FloorDiv):
            yield atom
        if isinstance(atom, Binary):
            yield from _divisions(atom.left)
            yield from _divisions(atom.right)


def split_axes(stage: Stage, keep: Container[Symbol] = ()) -> Stage:
    """Split each axis that an index divides evenly, until the indices are as linear as they can be."""
    loops = [*stage.axes, *(along for reduce in stage.reduces for along in reduce.binds)]
    parts = {along: [along] for along in loops if along not in keep and along != stage.ordered}
    dims = [*(store.offset for store in stage.stores), *(dim for term in stage.terms for dim in term.dims)]
    while split := next(_even_splits(dims := list(dict.fromkeys(dims)), parts), None):
        siblings, old, outer, inner = split
        siblings[siblings.index(old) : siblings.index(old) + 1] = [outer, inner]
        dims = [substitute(dim, {old: outer * extent(inner) + inner}) for dim in dims]
    parts = {old: new for old, new in parts.items() if len(new) > 1}
    if not parts:
        return stage

    def rebind(term: Term) -> Term:
        if not isinstance(term, Reduce):
            return term
        counts = {
            new: extent(new) if old in parts else count
            for old, count in zip(term.binds, term.dims, strict=True)
            for new in parts.get(old, [old])
        }
        return replace(term, binds=tuple(counts), dims=tuple(counts.values()))

    values = {old: ravel(new, [extent(part) for part in new]) for old, new in parts.items()}
    return stage.reindex(values, (new for old in stage.axes for new in parts.get(old, [old]))).rewrite(rebind)


def _even_splits(
    dims: list[Dim], parts: dict[Symbol, list[Symbol]]
) -> Iterator[tuple[list[Symbol], Symbol, Symbol, Symbol]]:
    owners = {part: siblings for siblings in parts.values() for part in siblings}
    for dim in dims:
        for division in _divisions(dim):
            old = division.left
            if isinstance(old, Symbol) and old in owners:
                outer = exact_quotient(extent(old), division.right)
                if outer is not None and outer != 1:
                    yield owners[old], old, axis(f"{old}.0", outer), axis(f"{old}.1", division.right)


def merge_rows(stage: Stage) -> Stage:
    """Merge a contraction's row axes if several are dynamic, since any one of them may be short.

    Recovering the original indices takes divisions, but they are outside the reduction loop.
    """
    reuse = stage.contraction
    if reuse is None or sum(isinstance(extent(along), Expr) for along in reuse.rows) < 2:
        return stage
    shape = [extent(along) for along in reuse.rows]
    merged = axis(reuse.rows[0].name, product(shape))
    axes = dict.fromkeys(merged if along in reuse.rows else along for along in stage.axes)
    return stage.reindex(dict(zip(reuse.rows, unravel(merged, shape), strict=True)), axes)


def join_short_rows(stage: Stage) -> Stage:
    """Run several rows as one, where alone they would leave much of each vector empty."""
    if len(stage.axes) < 2 or stage.reduces or stage.ordered or len(stage.terms) > MAX_JOINED_TERMS:
        return stage
    *outer, row, column = stage.axes
    rows, length = extent(row), extent(column)
    if not isinstance(length, int) or not 1 < length < LANES:
        return stage
    count = LANES // math.gcd(length, LANES)
    if (groups := exact_quotient(rows, count)) is None:
        return stage
    group, within = axis(row.name, groups), axis(column.name, count * length)
    # Each row's own values may be spread over its lanes, and all else must be contiguous or the same for all.
    pairs = zip(stage.strides(row), stage.strides(column), strict=True)
    if not set(pairs) <= {(length, 1), (1, 0), (0, 1), (0, 0)} or any(x.guard for x in stage.loads):
        return stage
    values = {row: group * count + within // length, column: within % length}
    return stage.reindex(values, (*outer, group, within))


def block_reduction(stage: Stage, name: str) -> list[Stage]:
    """Split a long reduction into one over blocks and one over their partial results.

    That is more accurate, and the blocks can run in parallel.
    """
    vector = stage.vector
    if len(stage.reduces) != 1 or vector is None or stage.contraction:
        return [stage]
    (reduce,) = stage.reduces
    along_rows = vector in reduce.binds
    block = BLOCK_ELEMENTS
    if not along_rows:
        streams = max(sum(step != 0 for step in stage.strides(reduce.binds[-1])), 1)
        rows = max(BLOCK_ELEMENTS // typical(extent(vector)), STREAMS) // streams
        block = min(max(rows, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS)
    length = product(reduce.dims)
    if bounds(length)[1] <= 2 * block:
        return [stage]
    if isinstance(length, Expr) and reduce.combine != ops.Add and stage.axes:
        return [stage]  # probably short, and exact in any order

    # Inner axes stay whole while they fit in a block. The next is split, and the outer ones run in parallel.
    cut = len(reduce.binds) - 1
    while cut and isinstance(size := reduce.dims[cut], int) and size <= block:
        block, cut = block // size, cut - 1
    old = reduce.binds[cut]
    outer = axis(f"{old}.0", ceil_divide(extent(old), block))
    count = minimum(block, extent(old) - outer * block)
    inner = axis(f"{old}.1", count)
    blocks = (*reduce.binds[:cut], outer)
    at = len(stage.axes) if along_rows else stage.axes.index(vector)
    axes = (*stage.axes[:at], *blocks, *stage.axes[at:])
    shape = [extent(along) for along in axes]
    partials = Buffer(name, reduce.dtype, product(shape))

    partial = replace(reduce, binds=(inner, *reduce.binds[cut + 1 :]), dims=(count, *reduce.dims[cut + 1 :]))
    first = Stage(axes, (Store(partials, ravel(axes, shape), partial), *stage.inner_stores))
    first = first.reindex({old: outer * block + inner}, axes)
    load = Load(reduce.dtype, partials, dims=(ravel(axes, shape),))
    final = replace(reduce, args=(load,), binds=blocks, dims=tuple(extent(along) for along in blocks))
    second = Stage(stage.axes, tuple(stage.final_stores)).rewrite(lambda x: final if x is reduce else x)
    return [first, *(block_reduction(second, f"{name}+") if isinstance(length, int) else [second])]
