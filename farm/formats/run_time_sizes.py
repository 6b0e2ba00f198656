"""Sizes that only a run can tell, and equations that only a run can check.

There is one rule: what cannot be proved is checked when the program runs, at the node that needs it, and
inside that node's own branch. For `x[n, 3] + y[m, 3]`, where either of `n` and `m` may be 1:

    Declare(0, ...)             an effect, which fails unless they are equal or one of them is 1
    Declare(add#0, ...)         add#0 has no value yet, so it takes that of a formula for the result's size
    Add(Fit(x), Fit(y))         views of both as [add#0, 3]

A size that depends on data gets a symbol in the same way. For `y = NonZero(x)`, with a vector `x`:

    Match(y#0)(ReduceSum(x != 0))
    y: int64[1, y#0]
"""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import permutations
from typing import NamedTuple, TypeVar, cast

from farm import ops
from farm.errors import FarmError
from farm.formats.facts import Facts
from farm.ir import Dim, DType, Expr, Node, Shape, Symbol
from farm.ir.dims import (
    at_most,
    bounds,
    differs,
    evaluate,
    maximum,
    product,
    substitute,
    symbols_of,
    terms_of,
)
from farm.ir.reasons import filled
from farm.ir.types import Unequal

T = TypeVar("T")
R = TypeVar("R")

MAX_CHECKS = 256  # how often one node is converted
MAX_ATOMS = 8  # divisions, minima and maxima in a formula, before a symbol takes its place
MAX_TERMS = 32  # in a tensor's number of elements, likewise
SMALL_SIZES = 130  # a symbol's values that are tried, in proving that a formula is not 1 alone


class Site(NamedTuple):
    """The node that needs something of its sizes, and its operands, for messages."""

    name: str
    operands: Sequence[Node] = ()
    wanted: Shape = ()  # the shape that it is asked to give

    def message(self, problem: str, a: Dim, b: Dim) -> tuple[str, Shape]:
        """A template that names both sizes and the operands' shapes, and the sizes that fill it."""
        shown = [x.type for x in self.operands if x.rank][:4]
        shown = [*shown[:1], *(x.with_shape(self.wanted) for x in shown[:1])] if self.wanted else shown
        shapes = " and ".join(f"{x.dtype}[{', '.join(['{}'] * x.rank)}]" for x in shown)
        text = f"{problem.replace('{}', '{ }')}, {{}} and {{}}" + f", in {shapes}" * bool(shown)
        return text, (a, b, *(dim for x in shown for dim in x.shape))


class Equation(NamedTuple):
    """Two sizes that a node needs to be equal, and the message if they are not."""

    a: Dim
    b: Dim
    node: str
    problem: str
    shown: Shape


class RunTimeSizes:
    """The symbols that one reading of a model creates, and the effects that define and check them."""

    def __init__(self, facts: Facts, *, broadcasts: bool) -> None:
        """Unless it `broadcasts`, the inputs' dynamic sizes must be equal wherever they meet."""
        self.effects: list[Node] = []  # of the graph or body that is being read
        self.equations: list[Equation] = []  # that every run of this body needs
        self.order: dict[str, int] = {}  # each symbol's position in the order of creation
        self._facts, self._broadcasts = facts, broadcasts
        self._counts: Counter[str] = Counter()
        # What this body and those around it have declared: checks, and the symbols for formulas.
        self._declared: ChainMap[object, Dim] = ChainMap()
        self._broadcast_of: dict[Dim, tuple[Dim, Dim]] = {}  # the two sizes that a symbol is the broadcast of

    @property
    def _always_runs(self) -> bool:
        """Whether the reader is outside every branch and loop."""
        return len(self._declared.maps) == 1

    @contextmanager
    def body(self) -> Iterator[list[Node]]:
        saved = self.effects, self.equations, self._declared
        self.effects, self.equations, self._declared = [], [], self._declared.new_child()
        try:
            yield self.effects
        finally:
            self.effects, self.equations, self._declared = saved

    def learn_from_branches(self, first: Sequence[Equation], *others: Sequence[Equation]) -> None:
        """What each branch that can run needs is needed whichever one runs."""
        gaps = [{gap for x in equations for gap in (x.a - x.b, x.b - x.a)} for equations in others]
        for equation in first:
            if all(equation.a - equation.b in each for each in gaps):
                self._learn(equation)

    def _learn(self, equation: Equation) -> None:
        if self._always_runs:
            self._facts.learn(*equation)
        else:
            self.equations.append(equation)

    def fresh(self, name: str, low: int = 0, high: int | None = None) -> Symbol:
        """A new symbol, named after the node that is being converted."""
        numbered = f"{name}#{self._counts[name]}"
        self._counts[name] += 1
        self.order[numbered] = len(self.order)
        return Symbol(numbered, low, high)

    def depends_on_data(self, dim: Dim, since: int = 0) -> bool:
        """Whether `dim` uses a symbol from `fresh`. The first `since` of those symbols do not count."""
        return any(self.order.get(symbol.name, -1) >= since for symbol in symbols_of([dim]))

    def as_dim(self, value: Dim | Node, name: str) -> Dim:
        """The dimension that equals an integer scalar. A run fails if the scalar is negative."""
        if not isinstance(value, Node):
            return value
        key = value.op, value.inputs or value
        if key not in self._declared:
            self._declared[key] = size = self.fresh(name)
            self.require(value, size, name)
        return self._declared[key]

    def require(self, value: Node, dim: Dim, name: str, problem: str = "") -> None:
        """Have each run check that `value` equals `dim`, or define `dim` if it is a symbol with no value."""
        self.effects.append(ops.Match(dim, problem)(ops.cast(ops.reshape(value, ()), DType.INT64), name=name))

    def check(self, fault: Dim, name: str, problem: str, shown: Sequence[Dim] = ()) -> None:
        """Have each run fail unless the formula `fault` is 0. Each "{}" in the problem is one of `shown`."""
        if at_most(1, fault) or at_most(fault, -1):
            raise FarmError(filled(problem, shown))
        if fault != 0 and ("check", fault) not in self._declared:
            self._declared["check", fault] = 0
            self.effects.append(ops.Declare(0, fault, problem, tuple(shown))(name=name))

    def require_equal(self, a: Dim, b: Dim, site: Site, problem: str) -> None:
        if a == b:
            return
        text, shown = site.message(problem, a, b)
        if at_most(a + 1, b) or at_most(b + 1, a):
            raise FarmError(f"{problem}, {a} and {b}")
        self._learn(Equation(a, b, site.name, text, shown))
        if self._always_runs:
            for symbol in symbols_of([a - b]):
                for winner, other in permutations(self._broadcast_of.get(symbol, ()), 2):
                    if substitute(a - b, {symbol: winner}) == 0:
                        self._facts.prefer(winner, other)
        self.check(a - b, site.name, text, shown)

    def checked(self, name: str, operands: Sequence[T], convert: Callable[[Sequence[T]], R]) -> R:
        """Convert a node. Where an op needs two dimensions to be equal, have a run check that they are.

        One of them then takes the other's place in the operands' shapes, and `convert` is called again.
        """
        site = Site(name, [x for x in operands if isinstance(x, Node)])
        for _ in range(MAX_CHECKS):
            try:
                return convert(operands)
            except Unequal as error:
                failure, changes = FarmError(**error.fields()), dict[Dim, Dim]()
                dims = {dim for x in operands if isinstance(x, Node) for dim in x.shape}
                for a, b in error.pairs:
                    self.require_equal(a, b, site, error.problem)
                    if found := [x for x in (b, a) if isinstance(x, Expr) and x in dims]:
                        old = max(found, key=complexity)
                        changes.setdefault(old, a if old == b else b)
                if not changes:
                    break
                operands = [_with_dims(x, changes) for x in operands]
        raise failure

    def require_at_most(self, a: Dim, b: Dim, site: Site, problem: str) -> None:
        if at_most(b + 1, a):
            raise FarmError(f"{problem}, {a} and {b}")
        self.check(maximum(a - b, 0), site.name, *site.message(problem, a, b))

    def broadcast(self, a: Dim, b: Dim, site: Site, *, one_way: bool = False) -> Dim:
        """The size that two sizes broadcast to. If it is `one_way`, only the second may be stretched."""
        if b in (a, 1) or (a == 1 and not one_way):
            return b if a == 1 else a
        problem = "the shapes do not broadcast"
        text, shown = site.message(problem, a, b)
        is_equal = not self._broadcasts and self._facts.are_inputs(a, b) and self._always_runs
        stretches = [
            _may_be_one(x, y) and not is_equal and (x, y) not in self._facts.winners
            for x, y in ((a, b), (b, a))
        ]
        stretches[0] &= not one_way
        if not any(stretches) or self._facts.are_promised(a, b):
            self.require_equal(a, b, site, problem)
            return min(a, b, key=complexity)
        ones = (differs(x, 1) for x, may in zip((a, b), stretches, strict=True) if may)
        self.check(product([differs(a, b), *ones]), site.name, text, shown)
        if not all(stretches):
            return b if stretches[0] else a
        if (key := frozenset((a, b))) not in self._declared:
            self._declared[key] = self.named(b + (a - b) * differs(a, 1), site.name, a, b)
            self._broadcast_of[self._declared[key]] = a, b
        return self._declared[key]

    def named(self, formula: Dim, name: str, *among: Dim) -> Dim:
        """A symbol for a size that is not negative, and that is one of those `among` if any are given."""
        if formula not in self._declared:
            lows, highs = zip(*map(bounds, among or [formula]), strict=True)
            symbol = self.fresh(name, int(max(min(lows), 0)), int(max(highs)) if max(highs) < 2**62 else None)
            problem = "the inputs are too small: a dimension would be {}"
            self.effects.append(ops.Declare(symbol, formula, problem, (formula,))(name=name))
            self._declared[formula] = symbol
        return self._declared[formula]

    def shortened(self, x: Node, name: str) -> Node:
        """The tensor, with a symbol for each long formula. Each op could otherwise double their length."""
        expands = math.prod(len(terms_of(dim)) or 1 for dim in x.shape) > MAX_TERMS

        def is_long(dim: Dim) -> bool:
            return isinstance(dim, Expr) and (
                dim.key.count("(") > MAX_ATOMS or (expands and len(dim.terms) > 1)
            )

        return ops.fit(x, [self.named(dim, name) if is_long(dim) else dim for dim in x.shape])

    def reshape(self, x: Node, shape: Sequence[Dim], site: Site) -> Node:
        if (size := product(shape)) != x.type.size:
            site = site._replace(wanted=tuple(shape))
            self.require_equal(x.type.size, size, site, "cannot reshape: the numbers of elements differ")
            x = ops.fit(ops.reshape(x, [x.type.size]), [size])
        return ops.reshape(x, shape)


def _with_dims(x: T, changes: Mapping[Dim, Dim]) -> T:
    return cast(T, ops.fit(x, [changes.get(dim, dim) for dim in x.shape])) if isinstance(x, Node) else x


def complexity(dim: Dim) -> int:
    """Of two equal dimensions, the one to go on with is the less complex."""
    return 0 if isinstance(dim, int) else len(dim.terms) + dim.key.count("(") + 2 * dim.key.count("#")


def _may_be_one(a: Dim, b: Dim) -> bool:
    """Whether `a` may be 1 while `b` is not. True means "not ruled out"."""
    low, high = bounds(a)
    if isinstance(a, int) or not low <= 1 <= high or math.gcd(*terms_of(a).values()) > 1:
        return False
    if len(symbols := symbols_of([a, b])) != 1:
        return True
    [symbol] = symbols
    last = int(min(symbol.low + SMALL_SIZES, symbol.bounds[1]))
    if last < symbol.bounds[1] and not at_most(
        2, substitute(a, {symbol: Symbol("large", last + 1, symbol.high)})
    ):
        return True
    return any(evaluate(a, {symbol: n}) == 1 != evaluate(b, {symbol: n}) for n in range(symbol.low, last + 1))
