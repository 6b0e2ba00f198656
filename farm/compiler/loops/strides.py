"""How an offset changes along a loop's axis."""

from __future__ import annotations

from collections.abc import Sequence

from farm.compiler.loops.terms import Axis, axis, extent
from farm.ir import Dim, Expr, Symbol
from farm.ir.dims import FloorDiv, Min, at_most, bounds, substitute

LANES = 16


def slope(dim: Dim, along: Symbol) -> Dim | None:
    """`s` if `dim` is `s * along` plus something free of `along`."""
    return 0 if isinstance(dim, int) else dim.slopes.get(along, 0)


def is_flag(step: Dim | None) -> bool:
    """Whether only a run tells if a step is 0 or 1, as along an axis that may broadcast."""
    return isinstance(step, Expr) and bounds(step) == (0, 1) and isinstance(1 - step, Min)


def stride(offset: Dim, along: Symbol) -> Dim | None:
    """The step between neighbours along an axis, within an aligned vector; None if it varies."""
    if (plain := slope(offset, along)) is not None:
        return 1 if is_flag(plain) else plain
    lane = Symbol("lane", 0, LANES - 1)
    return slope(substitute(offset, {along: Symbol("vector") * LANES + lane}), lane)


def leading_axes(offset: Dim, size: Dim, axes: Sequence[Symbol]) -> list[Symbol]:
    """The axes that index the buffer's leading dimensions, outermost first.

    For the offset `32*i + j` in 128 elements, with `i < 4` and `j < 32`, they are `[i, j]`.
    """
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
