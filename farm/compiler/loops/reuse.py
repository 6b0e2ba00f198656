"""Loads that the points of a tile can share, or can make together, if the tile has the right shape."""

from __future__ import annotations

from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import slope
from farm.compiler.loops.terms import Axis, Load
from farm.ir import Symbol
from farm.ir.dims import symbols_of, typical

_MAX_TAPS = 7


def broadcast_loads(stage: Stage, vector: Symbol, depth: Symbol) -> list[Load]:
    """The loads that are the same in every lane, and contiguous along the reduction axis `depth`."""
    return [
        load
        for load in stage.loads
        if vector not in load.symbols
        and all(s in (*stage.axes, *stage.reduces[0].binds) or not isinstance(s, Axis) for s in load.symbols)
        and slope(load.position, depth) == 1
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
            for along in stage.tileable:
                if along != vector and slope(load.offset, along) in shifts:
                    return along
    return None


def transposed_axis(stage: Stage, vector: Symbol) -> Symbol | None:
    """An axis along which some load is contiguous, where that load is strided along `vector`."""
    if stage.reduces:
        return None
    along_vector = stage.strides(vector)[: len(stage.loads)]
    for across in reversed(stage.tileable):
        steps = zip(along_vector, stage.strides(across), strict=False)
        if any(mine not in (0, 1, None) and theirs == 1 for mine, theirs in steps):
            return across
    return None
