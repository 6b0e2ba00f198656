"""Solving equations between dimensions, and the shapes of a kernel's inputs by those that its ops require.

An op raises `Unequal` when it needs two different dimensions to be equal. An AKG or TBE file is one kernel,
which can hold no run-time check. So `solve_shapes` finds a substitution that makes them equal, applies it to
the input shapes, and reads the file again:

    The kernel                         needs                 so
    x[a] + y[b]                        b = a                 b is eliminated: y has the shape [a]
    x[n] reshaped to [-1, 4]           4 * (n // 4) = n      n becomes 4 times a new symbol

Models follow another rule, which rules out no valid size: see `run_time_sizes`.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, product
from typing import TypeVar

from farm.formats.input_dims import InputDims
from farm.ir import Dim, Expr, Node, Shape, Symbol, broadcast_shapes
from farm.ir.dims import (
    Binary,
    FloorDiv,
    at_most,
    bounds,
    common_factor,
    exact_quotient,
    substitute,
    symbols_of,
)
from farm.ir.types import Unequal, equate

T = TypeVar("T")

LARGE_SIZE = 1 << 16  # larger than any minimum size that a model is expected to need


def solve_shapes(build: Callable[[Mapping[str, Shape]], T], bound: InputDims) -> T:
    """Call `build` until it succeeds, with input shapes that satisfy each `Unequal` that it has raised.

    A dimension's name may be a formula in the others. It is applied only after the ops' own constraints,
    because nothing checks what exporters write: "past + 1" is a common name for what is really past + seq.
    """
    shapes, formulas, requested = bound.shapes, bound.formulas, set(bound.requested)
    while True:
        try:
            built = build(shapes)
            if not formulas:
                return built
            solution = formulas
        except Unequal as error:
            try:
                solution = _solve_all(error, requested)
            except Unequal:
                if not formulas:
                    raise
                solution = formulas
        requested.update(symbols_of([dim for x, dim in solution.items() if x in requested]))
        shapes = {name: tuple(substitute(dim, solution) for dim in x) for name, x in shapes.items()}
        formulas = {x: substitute(dim, solution) for x, dim in formulas.items() if x not in solution}
        formulas = {x: dim for x, dim in formulas.items() if formulas.keys().isdisjoint(symbols_of([dim]))}


def common_shape(*shapes: Shape) -> Shape:
    """The broadcast of the shapes. A symbolic dimension is stretched only if it cannot exceed 1."""
    for axis in range(-max(map(len, shapes)), 0):
        dims = list(dict.fromkeys(s[axis] for s in shapes if len(s) >= -axis and s[axis] != 1))
        if len(dims) > 1:
            unit = next((dim for dim in dims if isinstance(dim, Expr) and at_most(dim, 1)), None)
            a, b = dims[:2] if unit is None else (unit, 1)
            equate(a, b, "the shapes do not broadcast")
    return broadcast_shapes(*shapes)


def broadcastable(*operands: Node) -> tuple[Node, ...]:
    """The operands unchanged, after requiring that their shapes broadcast."""
    common_shape(*(x.shape for x in operands))
    return operands


def _solve_all(error: Unequal, requested: Container[Symbol]) -> dict[Symbol, Dim]:
    """One substitution for all of the error's pairs, so that the model is not read again for each.

    If a later pair has no solution, it is left for the next attempt, where it raises its own error.
    """
    solution = _solve(*error.pairs[0], error, requested)
    with suppress(Unequal):
        for pair in error.pairs[1:]:
            a, b = (substitute(dim, solution) for dim in pair)
            if a != b:
                step = _solve(a, b, error, requested)
                solution = {symbol: substitute(dim, step) for symbol, dim in solution.items()} | step
    return solution


def _solve(a: Dim, b: Dim, error: Unequal, requested: Container[Symbol]) -> dict[Symbol, Dim]:
    """A substitution that makes `a` and `b` equal. If there is none, `error` is raised.

    A solution that would change a range that the user asked for is rejected, and becomes the error's hint.
    """
    singles = [{symbol: value} for symbol, value in solutions(a, b)]
    for solution in chain(singles, _raised_minimums(a - b)):
        changed = [x for x, value in solution.items() if x in requested and bounds(value) != x.bounds]
        if not changed:
            return solution
        symbol = changed[0]
        low, high = bounds(solution[symbol])
        if symbol.bounds[0] <= low and high <= symbol.bounds[1]:
            sizes = low if low == high else f"{low}:{high}"
            error.hint = error.hint or f"the model allows only {symbol}={sizes}"
    if (multiples := _multiples(a, b)) and substitute(a - b, multiples) == 0:
        return multiples
    raise error


def _multiples(a: Dim, b: Dim) -> dict[Symbol, Dim]:
    """Replace each symbol that is divided by constants with a multiple of them, within its range."""
    steps: dict[Symbol, int] = {}
    gap = a - b
    for atom in gap.atoms if isinstance(gap, Expr) else ():
        if isinstance(atom, FloorDiv) and isinstance(atom.right, int) and len(atom.symbols) == 1:
            steps[atom.symbols[0]] = math.lcm(steps.get(atom.symbols[0], 1), atom.right)
    multiples = {}
    for symbol, step in steps.items():
        low, high = -(-symbol.low // step), None if symbol.high is None else symbol.high // step
        if high is None or at_most(low, high):
            multiples[symbol] = step * Symbol(f"({symbol} // {step})", low, high)
    return multiples


def solutions(a: Dim, b: Dim) -> list[tuple[Symbol, Dim]]:
    """Substitutions that each make `a` and `b` equal, the least restrictive first."""
    return [*_narrowings(a, b), *_eliminations(a, b)]


def _narrowings(a: Dim, b: Dim) -> Iterator[tuple[Symbol, Dim]]:
    """Subranges of one symbol on which `a` and `b` are equal, widest first."""
    for symbol in symbols_of((a, b)):
        least, most = symbol.bounds
        breakpoints = sorted({x for dim in (a, b) for x in _breakpoints(dim, symbol) if least < x < most})
        for low, high in product((symbol.low, *breakpoints), (most, *reversed(breakpoints))):
            if low < high:
                narrowed = Symbol(symbol.name, low, None if math.isinf(high) else int(high))
                if substitute(a - b, {symbol: narrowed}) == 0:
                    yield symbol, narrowed


def _raised_minimums(gap: Dim) -> Iterator[dict[Symbol, Dim]]:
    """The lowest minimums that make `gap` zero, for formulas that differ only at tiny sizes."""

    def starting_at(lows: Mapping[Symbol, int]) -> dict[Symbol, Dim]:
        return {x: Symbol(x.name, low, x.high) for x, low in lows.items()}

    def vanishes(symbol: Symbol, low: int) -> bool:
        return substitute(gap, starting_at(lows | {symbol: low})) == 0

    lows = {x: max(x.low, int(min(LARGE_SIZE, x.bounds[1] - 1))) for x in symbols_of([gap])}
    if substitute(gap, starting_at(lows)) == 0:
        for symbol in lows:
            lows[symbol] = bisect_left(range(lows[symbol]), True, symbol.low, key=partial(vanishes, symbol))
        if any(low > symbol.low for symbol, low in lows.items()):
            yield starting_at(lows)


def _breakpoints(dim: Dim, symbol: Symbol) -> Iterator[int]:
    """The values of `symbol` at which a `min` or `max` in `dim` may switch to its other argument."""
    for atom in dim.atoms if isinstance(dim, Expr) else ():
        if isinstance(atom, Binary):
            if isinstance(root := _root(atom.left - atom.right, symbol), int):
                yield root
            yield from _breakpoints(atom.left, symbol)
            yield from _breakpoints(atom.right, symbol)


def _eliminations(a: Dim, b: Dim) -> Iterator[tuple[Symbol, Dim]]:
    """Solve `a == b` for each symbol in turn. Those whose names are not identifiers come first."""
    gap = exact_quotient(a - b, common_factor(a, b) if a and b else 1)
    assert gap is not None
    for symbol in sorted(symbols_of((b, a)), key=lambda x: x.name.isidentifier()):
        value = _root(gap, symbol)
        if value is not None:
            low, high = bounds(value)
            if low <= symbol.bounds[1] and symbol.low <= high:
                yield symbol, value


def _root(dim: Dim, symbol: Symbol) -> Dim | None:
    """What `symbol` must be for `dim` to be zero, if `dim` is linear in it."""
    offset = substitute(dim, {symbol: 0})
    slope = exact_quotient(dim - offset, symbol)
    return exact_quotient(-offset, slope) if isinstance(slope, int) else None
