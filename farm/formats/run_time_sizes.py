"""Sizes that depend on data, and so are known only when the program runs.

The reader creates a symbol for each such size, and adds a `Match` effect that gives the symbol its value.
For `y = NonZero(x)`, with a vector `x`:

    count = ReduceSum(x != 0)
    Match(y#0)(count)              the symbol y#0 has no value yet, so it takes that of `count`
    y: int64[1, y#0]

If `y` is then added to an `int64[1, n]`, the Add raises `Unequal(y#0, n)`. `solve_run_time_sizes` solves this
as y#0 = n, and reads the model again with `n` in place of the symbol:

    Match(n)(count)                n already has a value, so the run fails unless `count` equals it
    y: int64[1, n]
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import solutions
from farm.formats.folding import DependsOnInput
from farm.ir import Dim, DType, Node, Symbol
from farm.ir.dims import maximum, product, substitute, symbols_of
from farm.ir.types import Unequal

T = TypeVar("T")


class RunTimeSizes:
    """The symbols that one attempt to read a model creates, and the effects that define and check them.

    Each `name` below is that of the node being converted. It labels the symbol and the run's error message.
    """

    def __init__(self, solved: Mapping[str, Dim]) -> None:
        self.effects: list[Node] = []  # of the graph or body that is being read
        self.order: dict[str, int] = {}  # each symbol's position in the order of creation
        self.unknown_input: DependsOnInput | None = None  # names the last input that stopped constant folding
        self._solved = solved
        self._counts: Counter[str] = Counter()

    def fresh(self, name: str) -> Dim:
        """A new symbol, or the dimension that an earlier attempt found that it must equal."""
        numbered = f"{name}#{self._counts[name]}"
        self._counts[name] += 1
        self.order[numbered] = len(self.order)
        return self._solved.get(numbered, Symbol(numbered))

    def depends_on_data(self, dim: Dim, since: int = 0) -> bool:
        """Whether `dim` uses a symbol from `fresh`. The first `since` of those symbols do not count."""
        return any(self.order.get(symbol.name, -1) >= since for symbol in symbols_of([dim]))

    def as_dim(self, value: Dim | Node, name: str) -> Dim:
        """The dimension that equals an integer scalar. A run fails if the scalar is negative."""
        if not isinstance(value, Node):
            return value
        size = self.fresh(name)
        self.require(value, size, name)
        return size

    def require(self, value: Node, dim: Dim, name: str, problem: str = "") -> None:
        """Have each run check that `value` equals `dim`, or define `dim` if it is a symbol with no value."""
        self.effects.append(ops.Match(dim, problem)(ops.cast(ops.reshape(value, ()), DType.INT64), name=name))

    def reshape(self, x: Node, shape: Sequence[Dim], name: str) -> Node:
        """Reshape `x`. If the numbers of elements cannot be proved equal, each run checks that they are."""
        if (size := product(shape)) != x.type.size:
            # The new size is the Match's dimension, so the runner multiplies it out. In a kernel, that
            # product could overflow unnoticed.
            self.require(ops.dim_value(x.type.size, DType.INT64), size, name)
            # The padding is never read, but keeps the kernel well typed at any sizes.
            flat = ops.pad(ops.reshape(x, [x.type.size]), [0], [maximum(size - x.type.size, 0)])
            x = ops.crop(flat, [size])
        return ops.reshape(x, shape)


def solve_run_time_sizes(build: Callable[[RunTimeSizes], T]) -> T:
    """Call `build` until it succeeds, solving for one run-time symbol each time that it raises `Unequal`.

    An equation with no such symbol constrains the inputs' shapes, and is raised for `solve_shapes` to solve.
    """
    solved: dict[str, Dim] = {}
    while True:
        sizes = RunTimeSizes(solved)
        try:
            return build(sizes)
        except FarmError as error:
            if isinstance(error, Unequal) and not any(map(sizes.depends_on_data, error.pairs[0])):
                raise
            symbol, value = _solve(error, sizes)
            solved = {name: substitute(x, {symbol: value}) for name, x in solved.items()}
            solved[symbol.name] = value


def _solve(error: FarmError, sizes: RunTimeSizes) -> tuple[Symbol, Dim]:
    """A run-time symbol and its value, in terms of sizes that a run knows earlier. Raises if none fits."""
    for symbol, value in solutions(*error.pairs[0]) if isinstance(error, Unequal) else ():
        if symbol.name in sizes.order and not sizes.depends_on_data(value, sizes.order[symbol.name] + 1):
            return symbol, value
    if sizes.unknown_input is None or isinstance(error, DependsOnInput):
        raise FarmError(**error.fields()) if isinstance(error, Unequal) else error
    # A caller that has that input's values, such as the ONNX backend, can try again with it as a constant.
    raise DependsOnInput(
        sizes.unknown_input.message, place=error.place, details=[error.message], hint=error.hint
    )
