"""Integer expressions in a normal form: tensor dimensions, and the compiler's indices.

An expression is a polynomial over atoms: symbols with ranges, floor divisions, minima and maxima.
A remainder is written `x - x // d * d`, so that flattening an unflattened index cancels by itself.
Constants are plain `int`s, and equal normal forms compare equal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TypeAlias, cast

from farm.ir.lazy import cached_property

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"
Bounds: TypeAlias = tuple[float, float]  # inclusive; exact integers, or infinite

TYPICAL_DIMENSION = 128
MAX_EXTREMES = 10  # minima and maxima in a formula that `at_most` splits into cases: each doubles its work
_KEY = attrgetter("key")


class Expr:
    """A polynomial. Build one with operators, starting from `Symbol`s."""

    key: str  # the normal form as text: what expressions compare, hash and sort by

    def __init__(self, terms: Terms) -> None:
        keyed = sorted([("*".join(map(_KEY, atoms)), atoms, c) for atoms, c in terms.items()])
        self.terms: Terms = {atoms: c for _, atoms, c in keyed}
        self.key = "+".join([f"{c}*{key}" for key, _, c in keyed])

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple({atom.key: atom for atoms in self.terms for atom in atoms}.values())

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple({s.key: s for atoms in self.terms for atom in atoms for s in atom.symbols}.values())

    @cached_property
    def slopes(self) -> Mapping[Symbol, Dim | None]:
        """What multiplies each symbol; None for one that is under a division, a minimum or a maximum."""
        slopes: dict[Symbol, Dim] = {}
        for atoms, coefficient in self.terms.items():
            for atom in dict.fromkeys(atoms):
                if isinstance(atom, Symbol):
                    others = math.prod([x for x in atoms if x.key != atom.key], start=coefficient)
                    slopes[atom] = slopes.get(atom, 0) + others
        return slopes | {s: None for atom in self.atoms if isinstance(atom, Binary) for s in atom.symbols}

    @cached_property
    def bounds(self) -> Bounds:
        low: float = 0
        high: float = 0
        for atoms, coefficient in self.terms.items():
            term: Bounds = (coefficient, coefficient)
            for atom in atoms:
                corners = [a * b if a and b else 0 for a in term for b in atom.bounds]
                term = (min(corners), max(corners))
            low, high = low + term[0], high + term[1]
        return low, high

    def substitute(self, values: Mapping[Symbol, Dim]) -> Dim:
        terms: dict[Monomial, int] = {}
        for atoms, coefficient in self.terms.items():
            factor: Dim = 1
            for atom in atoms:
                factor = atom.substitute(values) * factor
            _add(terms, factor, coefficient)
        return _polynomial(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self._shifted(other) if other else self
        return _polynomial(_add({**self.terms}, other, 1))

    def _shifted(self, number: int) -> Dim:
        """Most of a tile's indices differ only by a number. That term sorts first, so no sort is needed."""
        rest = self._without_constant
        if not (number := number + self.terms.get((), 0)):
            return rest
        result = Expr.__new__(Expr)
        result.terms, result.key = (
            {(): number, **rest.terms},
            f"{number}*+{'1*' * isinstance(rest, Atom)}{rest.key}",
        )
        result._without_constant, result.symbols = rest, rest.symbols
        return result

    @cached_property
    def _without_constant(self) -> Expr:
        rest = (
            _polynomial({atoms: c for atoms, c in self.terms.items() if atoms}) if () in self.terms else self
        )
        assert isinstance(rest, Expr)
        return rest

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return self if other == 1 else _polynomial({atoms: c * other for atoms, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                atoms = tuple(sorted(left + right, key=_KEY))
                terms[atoms] = terms.get(atoms, 0) + a * b
        return _polynomial(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if isinstance(other, int) else _polynomial(_add({**self.terms}, other, -1))

    def __rsub__(self, other: Dim) -> Dim:
        return _polynomial(_add({**terms_of(other)}, self, -1))

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for atoms, coefficient in sorted(self.terms.items(), key=lambda term: not term[0]):
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not atoms else []
            factors += [f"({atom})" if isinstance(atom, FloorDiv) else str(atom) for atom in atoms]
            parts.append(("- " if coefficient < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")


class Atom(Expr):
    """An expression that is not a sum or a product."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.terms = {(self,): 1}


class Symbol(Atom):
    """An unknown in `low..high`. A loop counter's `high` may itself be symbolic; `None` is no limit."""

    def __init__(self, name: str, low: int = 0, high: Dim | None = None) -> None:
        super().__init__(f"{name!r}[{low}:{'' if high is None else _key(high)}]")
        self.name, self.low, self.high = name, low, high
        self.symbols = (self,)
        self.bounds = (low, math.inf if high is None else bounds(high)[1])

    @cached_property
    def typical(self) -> int:
        return int(max(self.low, min(self.bounds[1], TYPICAL_DIMENSION)))

    def substitute(self, values: Mapping[Symbol, Dim]) -> Dim:
        return values.get(self, self)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """An atom is a key of its own terms, which pickle would hash before the atom is whole."""
        return Symbol, (self.name, self.low, self.high)

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    """An atom over two expressions. `apply` simplifies; the constructor does not."""

    apply: Callable[[Dim, Dim], Dim]

    def __init__(self, left: Dim, right: Dim) -> None:
        super().__init__(f"{type(self).__name__}({_key(left)},{_key(right)})")
        self.left, self.right = left, right
        self.symbols = symbols_of((left, right))

    def substitute(self, values: Mapping[Symbol, Dim]) -> Dim:
        left, right = substitute(self.left, values), substitute(self.right, values)
        return self if left is self.left and right is self.right else self.apply(left, right)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.left, self.right)

    def __repr__(self) -> str:
        return f"{type(self).__name__.lower()}({self.left}, {self.right})"


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        # A divisor is zero only where a tensor is empty, and then any quotient will do.
        if divisor in (0, 1):
            return dividend
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return -dividend // -divisor
    quotient, rest = _divide_terms(dividend, divisor)
    if rest == 0 or (at_most(0, rest) and at_most(rest, divisor - 1)):
        return quotient
    offset = terms_of(rest).get((), 0)
    if isinstance(inner := rest - offset, FloorDiv) and (not offset or isinstance(inner.right, int)):
        # One division stands for a chain of them, such as strided convolutions make.
        return quotient + (inner.left + offset * inner.right) // (inner.right * divisor)
    for atoms, coefficient in terms_of(rest).items():
        # (f*a + b) // (f*d) is a // d when b is below f.
        factor = common_factor(_polynomial({atoms: abs(coefficient)}), divisor)
        if factor not in (1, divisor):
            high, low = _divide_terms(rest, factor)
            if low == 0 or (at_most(0, low) and at_most(low, factor - 1)):
                return quotient + high // _divide_terms(divisor, factor)[0]
    return quotient + FloorDiv(rest, divisor)


def minimum(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _extreme(Min, a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _extreme(Max, a, b)


def _extreme(kind: type[Min | Max], a: Dim, b: Dim) -> Dim:
    """A chain stays flat: `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`, as its inner 0 can never win."""
    for nested, other in ((a, b), (b, a)):
        shift = terms_of(nested).get((), 0)
        if isinstance(inner := nested - shift, kind):
            for kept, idle in ((inner.left, inner.right), (inner.right, inner.left)):
                if at_most(idle + shift, other) if kind is Max else at_most(other, idle + shift):
                    return kind.apply(kept + shift, other)
    return kind(*sorted((a, b), key=_key))


def differs(a: Dim, b: Dim) -> Dim:
    """0 if they are equal, else 1."""
    return minimum(maximum(a - b, b - a), 1)


def less(a: Dim, b: Dim) -> Dim:
    """1 if `a < b`, else 0. It is a plain number whenever the symbols' ranges decide."""
    return minimum(maximum(b - a, 0), 1)


class FloorDiv(Binary):
    """Rounds down. The divisor is a size, so it is taken to be at least 1."""

    apply = staticmethod(_floor_divide)

    @cached_property
    def bounds(self) -> Bounds:
        (low, high), (least, most) = bounds(self.left), bounds(self.right)
        corners = [n if math.isinf(n) else n // max(d, 1) for n in (low, high) for d in (least, most)]
        return min(corners), max(corners)

    def __repr__(self) -> str:
        operands = (self.left, self.right)
        return " // ".join(str(x) if isinstance(x, int | Symbol) else f"({x})" for x in operands)


class Min(Binary):
    apply = staticmethod(minimum)

    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return min(a, c), min(b, d)


class Max(Binary):
    apply = staticmethod(maximum)

    @cached_property
    def bounds(self) -> Bounds:
        (a, b), (c, d) = bounds(self.left), bounds(self.right)
        return max(a, c), max(b, d)


def terms_of(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): dim} if dim else {}


def bounds(dim: Dim) -> Bounds:
    return dim.bounds if isinstance(dim, Expr) else (dim, dim)


def symbols_of(dims: Iterable[Dim]) -> tuple[Symbol, ...]:
    """Every symbol in `dims`, in first-seen order."""
    return tuple(dict.fromkeys(symbol for dim in dims if isinstance(dim, Expr) for symbol in dim.symbols))


def as_multiple(dim: Dim) -> tuple[Symbol, int] | None:
    """If `dim` is a symbol times a positive number, those two."""
    match list(terms_of(dim).items()):
        case [((Symbol() as symbol,), factor)] if factor > 0:
            return symbol, factor
    return None


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if isinstance(dim, int) or values.keys().isdisjoint(dim.symbols):
        return dim
    return dim.substitute(values)


def evaluate(dim: Dim, values: Mapping[Symbol, int]) -> int:
    """The size, given a value for each of its symbols. It is several times quicker than `substitute`."""
    if isinstance(dim, int):
        return dim
    if isinstance(dim, Symbol):
        return values[dim]
    if isinstance(dim, Binary):
        return cast(int, dim.apply(evaluate(dim.left, values), evaluate(dim.right, values)))
    return sum(math.prod([evaluate(x, values) for x in atoms], start=c) for atoms, c in dim.terms.items())


def typical(size: Dim) -> int:
    """A positive estimate of the size, for heuristics. It affects speed, and never correctness."""
    if isinstance(size, Expr):
        size = int(bounds(size.substitute({s: s.typical for s in size.symbols}))[0])
    return max(size, 1)


def total(dims: Iterable[Dim]) -> Dim:
    terms: dict[Monomial, int] = {}
    for dim in dims:
        _add(terms, dim, 1)
    return _polynomial(terms)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def ceil_divide(dividend: Dim, divisor: Dim) -> Dim:
    return (dividend + divisor - 1) // divisor


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if the division leaves nothing over whatever the symbols are."""
    if divisor == 0:
        return None
    quotient, rest = _divide_terms(dividend, divisor)
    return quotient if rest == 0 else None


def common_factor(a: Dim, b: Dim) -> Dim:
    """A common divisor: the greatest, unless both are sums that share only a sum."""
    for candidate, other in ((a, b), (b, a)):
        if len(terms_of(candidate)) > 1 and exact_quotient(other, candidate) is not None:
            return candidate
    terms = [*terms_of(a).items(), *terms_of(b).items()]
    shared = list(terms[0][0]) if terms else []
    for atoms, _ in terms[1:]:
        shared = [atom for n, atom in enumerate(shared) if shared[: n + 1].count(atom) <= atoms.count(atom)]
    return _polynomial({tuple(shared): math.gcd(*(coefficient for _, coefficient in terms))})


@lru_cache(maxsize=1024)  # the accesses of a window or a tile ask the same few things
def at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` for every value of the symbols. False means "not proved"."""
    if bounds(a)[1] <= bounds(b)[0]:
        return True
    gap = b - a
    low, high = bounds(gap)
    if low >= 0 or high < 0 or isinstance(gap, int):
        return low >= 0
    if gap.key.count("Min(") + gap.key.count("Max(") > MAX_EXTREMES:
        return False
    is_linear = max(map(len, gap.terms)) == 1
    # An atom's key holds those of the atoms that bound it, so this eliminates inner loop counters first.
    for atom in sorted(gap.atoms, key=lambda atom: -len(atom.key)):
        if is_linear and isinstance(atom, Symbol) and not isinstance(atom.high, Expr):
            continue  # the bounds have said all that there is to say of it
        slope, rest = _divide_terms(gap, atom)
        if atom in getattr(slope, "atoms", ()):
            continue
        # The gap is monotonic in this atom, so its worst case is at one of the atom's ends.
        falls, rises = bounds(slope)[1] <= 0, bounds(slope)[0] >= 0
        ends: Sequence[Dim] = ()
        if isinstance(atom, FloorDiv) and isinstance(divisor := atom.right, int) and (falls or rises):
            # `divisor * atom` lies between the dividend and `divisor - 1` less.
            scaled = atom.left if falls else atom.left - (divisor - 1)
            return at_most(1 - divisor, rest * divisor + slope * scaled)
        if isinstance(atom, Symbol) and (isinstance(atom.high, Expr) or isinstance(slope, Expr)):
            ends = [atom.low] if rises else [atom.high] if falls and atom.high is not None else []
        elif (isinstance(atom, Min) and falls) or (isinstance(atom, Max) and rises):
            ends = [atom.left, atom.right]
        if ends:
            return any(at_most(0, rest + slope * end) for end in ends)
    return False


def _divide_terms(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """Split `dividend` into `quotient * divisor + rest`, taking only the multiples that are plain to see."""
    if isinstance(divisor, int):
        terms = terms_of(dividend)
        quotient = _polynomial({m: c // divisor for m, c in terms.items() if not m or c % divisor == 0})
        if quotient == 0:
            return 0, dividend
        return quotient, _polynomial({m: c if m else c % divisor for m, c in terms.items() if c % divisor})
    lead, scale = max(divisor.terms.items(), key=lambda term: len(term[0]))
    parts, rest = [], dividend
    for atoms in terms_of(dividend):
        coefficient = terms_of(rest).get(atoms, 0)
        if coefficient and coefficient % scale == 0 and all(atoms.count(a) >= lead.count(a) for a in lead):
            others = list(atoms)
            for atom in lead:
                others.remove(atom)
            part = _polynomial({tuple(others): coefficient // scale})
            multiple = part * divisor
            if terms_of(multiple).keys() <= terms_of(rest).keys():
                parts.append(part)
                rest = rest - multiple
    return total(parts), rest


def _add(terms: dict[Monomial, int], dim: Dim, times: int) -> dict[Monomial, int]:
    """Add `dim * times` to `terms` in place. The caller normalises the sum once, at the end."""
    for atoms, coefficient in terms_of(dim).items():
        terms[atoms] = terms.get(atoms, 0) + coefficient * times
    return terms


def _polynomial(terms: Terms) -> Dim:
    if 0 in terms.values():
        terms = {atoms: coefficient for atoms, coefficient in terms.items() if coefficient}
    if len(terms) > 1:
        return Expr(terms)
    for atoms, coefficient in terms.items():
        if not atoms:
            return coefficient
        return atoms[0] if len(atoms) == 1 and coefficient == 1 else Expr(terms)
    return 0


def _key(dim: Dim) -> str:
    return dim.key if isinstance(dim, Expr) else str(dim)
