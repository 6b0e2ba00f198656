"""How a stage walks through memory, and so which of its axes is best held in vector lanes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from farm import ops
from farm.compiler.loops.terms import Apply, Axis, Load, Lookup, Stage, axis, extent
from farm.ir import Dim, Expr, Symbol
from farm.ir.dims import FloorDiv, at_most, substitute, symbols_of, typical

LANES = 16
_MAX_TAPS = 7
_GATHER_COST = 2  # instructions for each lane
_HORIZONTAL_COST = 12  # instructions to fold one vector's lanes


def slope(dim: Dim, along: Symbol) -> Dim | None:
    """`s` if `dim` is `s * along` plus something free of `along`."""
    return 0 if isinstance(dim, int) else dim.slopes.get(along, 0)


def stride(offset: Dim, along: Symbol) -> Dim | None:
    """The step between neighbours along an axis, within an aligned vector; None if it varies."""
    if (plain := slope(offset, along)) is not None:
        return plain
    lane = Symbol("lane", 0, LANES - 1)
    return slope(substitute(offset, {along: Symbol("vector") * LANES + lane}), lane)


def strides(stage: Stage, along: Symbol) -> list[Dim | None]:
    """Of each access in the stage's innermost loop."""
    looked_up = {t.binds[0] for t in stage.terms if isinstance(t, Lookup) and along in t.args[0].symbols}
    return [
        None if isinstance(offset, Expr) and looked_up.intersection(offset.symbols) else stride(offset, along)
        for offset in stage.innermost_offsets
    ]


def leading_axes(offset: Dim, size: Dim, axes: Sequence[Symbol]) -> list[Symbol]:
    """Those of `axes` that cut a buffer into ever smaller contiguous parts, outermost first."""
    for along in axes:
        step = slope(offset, along)
        if step and step * extent(along) == size:
            rest = offset - along * step
            if _below(rest, step):
                return [along, *leading_axes(rest, step, axes)]
    return []


def _below(offset: Dim, limit: Dim) -> bool:
    for atom in offset.atoms if isinstance(offset, Expr) else ():
        if isinstance(atom, FloorDiv) and isinstance(along := atom.left, Axis):
            # An axis that is cut into panels: take its last panel to be whole, which makes the offset linear.
            panel, within = (
                axis(f"{along}/", (extent(along) - 1) // atom.right + 1),
                axis(f"{along}%", atom.right),
            )
            offset = substitute(offset, {along: panel * atom.right + within})
    return at_most(0, offset) and at_most(offset + 1, limit)


def tileable(stage: Stage) -> list[Symbol]:
    """The axes whose neighbouring points can share one reduction loop."""
    ragged = symbols_of(count for reduce in stage.reduces for count in reduce.dims)
    return [along for along in stage.axes if along not in (*ragged, stage.ordered)]


def vector_axis(stage: Stage) -> Symbol | None:
    """The axis along which an element costs least. Later axes win ties, as stores follow them."""
    reduced = stage.reduces[0].binds if len(stage.reduces) == 1 else ()

    def cost(along: Symbol) -> float:
        size = typical(extent(along))
        vectors = -(-size // LANES)
        accesses = sum(
            1 if step in (0, 1) else _GATHER_COST * min(size, LANES) for step in strides(stage, along)
        )
        folding = _HORIZONTAL_COST / math.prod(typical(extent(r)) for r in reduced) if along in reduced else 0
        return (accesses + 2) * vectors / size + folding

    return min([*reversed(tileable(stage)), *reversed(reduced)], key=cost, default=None)


@dataclass(frozen=True)
class Contraction:
    """A sum of products that reuses operands: `streamed` is loaded as vectors, the other is broadcast."""

    streamed: Load
    columns: tuple[Symbol, ...]  # the axes that only `streamed` depends on
    rows: tuple[Symbol, ...]  # those that it does not depend on


def contraction(stage: Stage, vector: Symbol | None) -> Contraction | None:
    if len(stage.reduces) != 1 or stage.inner_stores or vector not in stage.axes:
        return None
    body = stage.reduces[0].args[0]
    if not (isinstance(body, Apply) and body.op == ops.Mul and stage.reduces[0].combine == ops.Add):
        return None
    other, streamed = sorted(body.args, key=lambda term: vector in term.symbols)
    if isinstance(streamed, Apply) and isinstance(streamed.op, ops.Cast):
        streamed = streamed.args[0]
    if not isinstance(streamed, Load) or vector in other.symbols:
        return None
    free = tileable(stage)
    columns = tuple(along for along in free if along in streamed.symbols and along not in other.symbols)
    return Contraction(streamed, columns, tuple(along for along in free if along not in streamed.symbols))


def broadcast_loads(stage: Stage, vector: Symbol, depth: Symbol) -> list[Load]:
    """Those that are the same in every lane, and go through memory with the steps of a sum."""
    return [
        load
        for load in stage.loads
        if vector not in load.symbols
        and all(s in (*stage.axes, *stage.reduces[0].binds) or not isinstance(s, Axis) for s in load.symbols)
        and slope(load.offset, depth) == 1
        and depth not in symbols_of(load.dims[1:])
    ]


def sliding_axis(stage: Stage, vector: Symbol) -> Symbol | None:
    """The axis along which a short reduction's neighbouring windows overlap, as a pooling's may."""
    if len(stage.reduces) != 1 or stage.inner_stores or vector not in stage.axes:
        return None
    tap = stage.reduces[0].binds[-1]
    taps = stage.reduces[0].dims[-1]
    for load in stage.loads if isinstance(taps, int) and taps <= _MAX_TAPS else ():
        if step := slope(load.offset, tap):
            shifts = [step * n for n in range(1, typical(taps))]
            for along in tileable(stage):
                if along != vector and slope(load.offset, along) in shifts:
                    return along
    return None


def transposed_axis(stage: Stage, vector: Symbol) -> Symbol | None:
    """An axis along which a load is contiguous that is not so along `vector`."""
    if stage.reduces:
        return None
    along_vector = strides(stage, vector)[: len(stage.loads)]
    for across in reversed(tileable(stage)):
        steps = zip(along_vector, strides(stage, across), strict=False)
        if any(mine not in (0, 1, None) and theirs == 1 for mine, theirs in steps):
            return across
    return None
