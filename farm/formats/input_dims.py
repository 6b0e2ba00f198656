"""Applying the sizes and ranges that a user asks for to the shapes that a model declares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from farm.errors import FarmError
from farm.formats.source import Dims
from farm.ir import Dim, Expr, Shape, Symbol
from farm.ir.dim_text import parse_dim

_AGAIN = " ~"  # between a name that several axes have, and the number of its use


@dataclass(frozen=True)
class InputDims:
    shapes: dict[str, Shape]
    names: frozenset[str]  # every key of `Dims` that addresses one of these dimensions
    requested: frozenset[Symbol]  # the symbols whose ranges the user chose
    formulas: dict[Symbol, Dim]  # for a symbol with a name like "past + seq", that formula


def bind_dims(declared: Mapping[str, Sequence[int | str | None]], dims: Dims) -> InputDims:
    """Resolve each input's shape. A declared dimension is a size, a name, or None if it has neither."""
    labelled = {
        input: [f"{input}.{axis}" if dim is None else dim for axis, dim in enumerate(shape)]
        for input, shape in declared.items()
    }
    keys_of: dict[str, dict[str, None]] = {}
    names: set[str] = set()
    for input, shape in labelled.items():
        for axis, dim in enumerate(shape):
            names.add(key := f"{input}.{axis}")
            if isinstance(dim, str):
                keys_of.setdefault(dim, {dim: None})[key] = None
            elif key in dims and _range(key, dims) != (dim, dim):
                raise FarmError(
                    f'{_text(key, dims)} was asked for, but axis {axis} of "{input}" is always {dim}'
                )
    chosen = {
        name: _choose(name, [key for key in keys if key in dims], dims) for name, keys in keys_of.items()
    }
    return InputDims(
        {x: tuple(chosen[d] if isinstance(d, str) else d for d in shape) for x, shape in labelled.items()},
        frozenset(names | set(keys_of)),
        frozenset(dim for dim in chosen.values() if isinstance(dim, Symbol) and dim.high is not None),
        _formulas(chosen),
    )


def with_own_symbols(bound: InputDims) -> tuple[dict[str, Shape], dict[Symbol, Dim]]:
    """The shapes with a symbol for each dynamic axis, and what the model's names say that each one equals."""
    uses: Counter[Dim] = Counter()
    promises = dict(bound.formulas)

    def own(dim: Dim) -> Dim:
        uses[dim] += 1
        if not isinstance(dim, Symbol) or uses[dim] == 1:
            return dim
        symbol = Symbol(f"{dim.name}{_AGAIN}{uses[dim]}", dim.low, dim.high)
        if dim.name != "None":  # what scripts write on every axis whose size they do not know
            promises[symbol] = dim
        return symbol

    return {name: tuple(map(own, shape)) for name, shape in bound.shapes.items()}, promises


def declared_name(symbol: Symbol) -> str:
    return symbol.name.partition(_AGAIN)[0]


def with_declared_names(text: str) -> str:
    """A message that names the symbols of `with_own_symbols`, in the model's own words."""
    return re.sub(rf"{_AGAIN}\d+", "", text)


def _formulas(chosen: Mapping[str, Dim]) -> dict[Symbol, Dim]:
    operands = {name: Symbol(name) for name in chosen if name.isidentifier()}
    values = {symbol: chosen[name] for name, symbol in operands.items()}
    formulas = {}
    for name, dim in chosen.items():
        if name not in operands and isinstance(dim, Symbol) and dim.high is None:
            with suppress(FarmError):  # a name that does not parse is not a formula
                if isinstance(formula := parse_dim(name, operands), Expr):
                    formulas[dim] = formula.substitute(values)
    return formulas


def _choose(name: str, keys: Sequence[str], dims: Dims) -> Dim:
    if not keys:
        return Symbol(name)
    low, high = _range(keys[0], dims)
    for key in keys[1:]:
        if _range(key, dims) != (low, high):
            raise FarmError(f'{_text(keys[0], dims)} contradicts {_text(key, dims)}: both are "{name}"')
    return low if low == high else Symbol(name, low, high)


def _range(key: str, dims: Dims) -> tuple[int, int]:
    match dims[key]:
        case int(size) if size >= 0:
            return size, size
        case (int(low), int(high)) if 0 <= low <= high:
            return low, high
    raise FarmError(f"{key}={dims[key]!r} is neither a size nor a range (low, high) of sizes")


def _text(key: str, dims: Dims) -> str:
    low, high = _range(key, dims)
    return f"{key}={low}" if low == high else f"{key}={low}:{high}"
