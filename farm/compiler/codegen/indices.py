"""Index expressions and guards as instructions."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from functools import reduce

from farm.compiler.codegen.builder import Function, Value
from farm.compiler.loops.strides import slope
from farm.compiler.loops.terms import unproved
from farm.ir import Dim, DType, Expr, Symbol
from farm.ir.dims import Atom, Binary, FloorDiv, Min, bounds, terms_of

_I64 = DType.INT64


class Indices:
    """Knows the value of every symbol in one function."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.values: dict[Symbol, Value] = {}
        self._serial = itertools.count()
        self._binaries: dict[tuple[object, ...], Value] = {}  # a tile's indices share their divisions

    def bind(self, value: Value, most: Dim) -> Symbol:
        """A new symbol for a value between zero and `most`."""
        high = bounds(most)[1]
        symbol = Symbol(f"%{next(self._serial)}", 0, int(max(high, 0)) if high < 2**63 else None)
        self.values[symbol] = value
        return symbol

    def lane(self, lanes: int) -> Dim:
        """The position within a vector. Whatever depends on it is a vector."""
        if lanes == 1:
            return 0
        symbol = Symbol("%lane", 0, lanes - 1)
        self.values[symbol] = self.function.vector(range(lanes), _I64)
        return symbol

    def index(self, dim: Dim) -> Value:
        parts = self._parts(dim)
        return reduce(operator.add, parts) if parts else self.function.constant(0, _I64)

    def _parts(self, dim: Dim) -> list[Value]:
        """The summands, in the order that lets the most be hoisted and a constant join the address."""
        parts = []
        for atoms, coefficient in terms_of(dim).items():
            factors = sorted(map(self._atom, atoms), key=lambda x: (x.lanes, x.region.depth))
            if coefficient != 1 or not factors:
                factors.insert(0, self.function.constant(coefficient, _I64))
            parts.append(reduce(operator.mul, factors))
        return sorted(parts, key=lambda x: (x.number is not None, x.lanes, x.region.depth))

    def _atom(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self.values[atom]
        assert isinstance(atom, Binary)
        key = atom.key, *map(self.values.__getitem__, atom.symbols)
        if key not in self._binaries:
            self._binaries[key] = self._binary(atom)
        return self._binaries[key]

    def _binary(self, atom: Binary) -> Value:
        left, right = self.index(atom.left), self.index(atom.right)
        if not isinstance(atom, FloorDiv):
            return left.intrinsic("smin" if isinstance(atom, Min) else "smax", right)
        if isinstance(atom.right, int) and atom.right.bit_count() == 1:
            return left >> (atom.right.bit_length() - 1)
        if isinstance(atom.right, Expr):
            right = right.intrinsic("smax", 1)
        # Flipping a negative number's bits, before and after, makes unsigned division round down.
        flip = 0 if bounds(atom.left)[0] >= 0 else left >> 63
        return ((left ^ flip).bitcast(DType.UINT64) / right.bitcast(DType.UINT64)).bitcast(_I64) ^ flip

    def _varying(self, dim: Dim) -> list[Symbol]:
        return [s for s in (dim.symbols if isinstance(dim, Expr) else ()) if self.values[s].lanes > 1]

    def _linear(self, dim: Dim) -> tuple[Dim, Dim, int] | None:
        """`start`, `step` and the lanes, if `dim` is `start + step * lane` with both of them scalar."""
        if not (varying := self._varying(dim)):
            return dim, 0, 1
        lane = varying[0]
        step = slope(dim, lane) if len(varying) == 1 and lane.name == "%lane" else None
        return None if step is None else (dim - step * lane, step, self.values[lane].lanes)

    def holds(self, guard: Iterable[Dim]) -> Value:
        tests = sorted(map(self._not_negative, unproved(guard)), key=lambda x: (x.lanes, x.region.depth))
        return reduce(operator.and_, tests) if tests else self.function.constant(1, DType.BOOL)

    def _not_negative(self, dim: Dim) -> Value:
        f = self.function
        match self._linear(dim):
            case (int(start), int(step), lanes) if lanes > 1:
                return f.vector([start + step * lane >= 0 for lane in range(lanes)], DType.BOOL)
            case (start, int(step), lanes) if lanes > 1 and abs(step) < 2**20:
                # Clamped, the comparison fits 32-bit lanes.
                near = self.index(start).intrinsic("smin", 2**30).intrinsic("smax", -(2**30))
                return near.convert("trunc", DType.INT32) >= f.vector(
                    [-step * n for n in range(lanes)], DType.INT32
                )
        return self.index(dim) >= 0
