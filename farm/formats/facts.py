"""What reading a model shows about the sizes of its inputs, which a second reading can build on.

An equation that cannot be proved is checked when the program runs. Some of those checks are better made on
the inputs, as the rest of the graph then has fewer symbols and no `Fit` views:

    The model                          needs                 so
    x[a, k] @ y[j, b]                  j = k                 y has the shape [k, b]
    table[:n] + x[n], with 512 rows    min(n, 512) = n       n's range ends at 512
    x[batch] + y[batch]                them to broadcast     they are equal, as their names say

The first two are learnt only if no other sizes would do. The third rules out a size of 1 on one side, which
would contradict the model's own names. Nothing is learnt from a loop, or from only one branch of an If.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from farm.formats.constraints import solutions
from farm.formats.input_dims import InputDims, declared_name, with_own_symbols
from farm.ir import Dim, Symbol
from farm.ir.dim_text import dim_text
from farm.ir.dims import at_most, bounds, common_factor, substitute, symbols_of
from farm.ir.reasons import Reason


class Facts:
    """`shapes` are the inputs' shapes for this reading. What is learnt takes effect at `apply`."""

    def __init__(self, bound: InputDims, *, believes_names: bool) -> None:
        self.shapes, self._promises = with_own_symbols(bound)
        axes = ((dim, (name, n)) for name, shape in self.shapes.items() for n, dim in enumerate(shape))
        self._axes = {dim.name: axis for dim, axis in axes if isinstance(dim, Symbol)}
        self._requested = {symbol.name for symbol in bound.requested}
        self._learnt: dict[Symbol, Dim] = {}
        self._in_values: set[Symbol] = set()  # at least the symbols that occur in what has been learnt
        self.reasons: list[Reason] = []
        # Two dimensions that are broadcast together, if later ops need the result to be the first.
        self.winners: set[tuple[Dim, Dim]] = set()
        self.is_stale = False
        if believes_names:
            self._learnt = {x: dim for x, dim in self._promises.items() if x not in bound.formulas}
            self.apply()

    def are_inputs(self, *dims: Dim) -> bool:
        return all(symbol.name in self._axes for symbol in symbols_of(dims))

    def are_promised(self, a: Dim, b: Dim) -> bool:
        """Whether the model's names say that the two are equal."""
        return self.are_inputs(a, b) and self._promised(a - b) == 0

    def learn(self, a: Dim, b: Dim, node: str, problem: str, shown: Sequence[Dim]) -> None:
        """Learn that the two are equal in every run, as their names say, or by an exact substitution."""
        is_promised = self.are_promised(a, b)
        a, b = substitute(a, self._learnt), substitute(b, self._learnt)
        if a == b or not self.are_inputs(a, b):
            return
        if is_promised:
            self._believe(symbols_of([a - b]))
        elif found := next(self._exact_solutions(a, b), None):
            self._learn(*found)
        else:
            return
        self._explain(node, problem, shown)

    def _believe(self, needed: Sequence[Symbol]) -> None:
        for symbol in needed:
            while (found := substitute(symbol, self._learnt)) in self._promises:
                assert isinstance(found, Symbol)
                if (value := substitute(self._promises[found], self._learnt)) == found:
                    break
                self._learn(found, value)

    def believe_formulas(self, among: Sequence[Dim]) -> None:
        """Take the word of each name that is a formula for one of these dimensions."""
        for symbol, formula in self._promises.items():
            if formula in among and not isinstance(formula, Symbol):
                self._learn(symbol, formula)

    def _exact_solutions(self, a: Dim, b: Dim) -> Iterator[tuple[Symbol, Dim]]:
        for symbol, value in solutions(a, b):
            low, high = bounds(value)
            if isinstance(value, Symbol) and value.name == symbol.name:
                below, above = (symbol.low, low - 1), (high + 1, symbol.bounds[1])
                if all(_never_zero(a - b, symbol, *ends) for ends in (below, above)):
                    yield symbol, value
            elif not (a and b) or at_most(1, common_factor(a, b)):  # a factor of zero would make them equal
                keeps_range = symbol.bounds[0] <= low and high <= symbol.bounds[1]
                if keeps_range or isinstance(value, int) or declared_name(symbol) not in self._requested:
                    yield symbol, value

    def prefer(self, winner: Dim, other: Dim) -> None:
        if self.are_inputs(winner, other):
            self.winners.add((winner, other))
            self.is_stale = True

    def apply(self) -> None:
        learnt, self._learnt, self.is_stale = self._learnt, {}, False
        self.shapes = {name: tuple(substitute(dim, learnt) for dim in x) for name, x in self.shapes.items()}
        self.winners = {(substitute(a, learnt), substitute(b, learnt)) for a, b in self.winners}
        promises = ((_narrowed(x, learnt), substitute(dim, learnt)) for x, dim in self._promises.items())
        self._promises = {x: dim for x, dim in promises if x and x not in symbols_of([dim])}

    def _promised(self, dim: Dim) -> Dim:
        return substitute(substitute(dim, self._promises), self._promises)  # a repeated name may be a formula

    def _learn(self, symbol: Symbol, value: Dim) -> None:
        if symbol in self._in_values:
            self._learnt = {x: substitute(dim, {symbol: value}) for x, dim in self._learnt.items()}
        self._learnt[symbol] = value
        self._in_values.update(symbols_of([value]))
        self.is_stale = True

    def _explain(self, node: str, problem: str, shown: Sequence[Dim]) -> None:
        if self.are_inputs(*shown):
            symbols = symbols_of(shown)
            numbered: Mapping[Symbol, Dim] = {x: Symbol(f"a{n}") for n, x in enumerate(symbols)}
            dims = tuple(dim_text(substitute(dim, numbered)) for dim in shown)
            self.reasons.append(Reason(node, problem, dims, tuple(self._axes[x.name] for x in symbols)))


def _narrowed(symbol: Symbol, learnt: Mapping[Symbol, Dim]) -> Symbol | None:
    """The symbol in its latest range, unless it has been eliminated."""
    value = learnt.get(symbol, symbol)
    return value if isinstance(value, Symbol) and value.name == symbol.name else None


def _never_zero(gap: Dim, symbol: Symbol, low: float, high: float) -> bool:
    if low > high or low == float("inf"):
        return True
    gap = substitute(
        gap, {symbol: Symbol(symbol.name, int(low), None if high == float("inf") else int(high))}
    )
    return at_most(1, gap) or at_most(gap, -1)
