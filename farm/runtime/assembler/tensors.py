"""A plan's inputs and outputs under the user's names, sorted by what each is for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from farm.errors import FarmError
from farm.ir import Dim, DType, Shape, Symbol
from farm.ir.dim_text import dim_text, parse_dim
from farm.ir.dims import substitute, symbols_of
from farm.ir.state import State
from farm.runtime.plan import Buffer, Plan, Signature, Tensor


class Named(NamedTuple):
    name: str
    dtype: str
    itemsize: int
    shape: Shape
    position: int  # among the plan's inputs, or its outputs
    buffer: Buffer | None = None  # where an output is after the run

    def as_complex(self) -> Named:
        """The same bytes, with each pair of floats as one number."""
        if self.dtype != DType.FLOAT32 or self.shape[-1:] != (2,):
            raise FarmError(f'"{self.name}" is said to be complex, but does not hold pairs of float32')
        return self._replace(dtype="complex64", itemsize=8, shape=self.shape[:-1])


class Growth(NamedTuple):
    length: Symbol
    spare: Symbol
    added: Dim


class Tensors:
    """`farm.ir.state` gives the order in which a plan has them."""

    def __init__(self, plan: Plan, signature: Signature) -> None:
        self.symbols = symbols = plan.named_symbols()
        names = zip(symbols.values(), signature.symbols, strict=True)
        self._names = {symbol: Symbol(name, symbol.low, symbol.high) for symbol, name in names}
        self._complex = set(signature.complex_names)
        inputs = self._named(signature.inputs, plan.inputs)
        outputs = self._named(signature.outputs, [result.tensor for result in plan.outputs])
        outputs = [x._replace(buffer=result.buffer) for x, result in zip(outputs, plan.outputs, strict=True)]
        state = signature.state or State(0, ())
        count = len(state.held) + state.replaced
        first, last = len(inputs) - count - bool(state.growth), len(outputs) - count
        self.inputs, self.outputs = inputs[: first - signature.is_random], outputs[:last]
        self.key = inputs[first - 1] if signature.is_random else None
        # Each state tensor as an input and as an output.
        pairs = list(zip(inputs[first:], outputs[last:], strict=False))
        self.replaced, self.held = pairs[: state.replaced], pairs[state.replaced :]
        self.growing_axes = state.held
        self.growth = None
        if state.growth:
            length, spare = symbols_of(inputs[-1].shape)
            self.growth = Growth(length, spare, parse_dim(state.growth.added, symbols))
        self.ranks = {name: parse_dim(rank, symbols) for name, rank in (signature.ranks or {}).items()}

    def _named(self, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Named]:
        found = [
            Named(name, x.dtype.value, x.dtype.size, tuple(parse_dim(d, self.symbols) for d in x.shape), n)
            for n, (name, x) in enumerate(zip(names, tensors, strict=True))
        ]
        return [x.as_complex() if x.name in self._complex else x for x in found]

    def text(self, dim: Dim) -> int | str:
        return dim_text(substitute(dim, self._names))

    def limits(self, symbol: Symbol) -> str:
        limits = f"{symbol.low} or more" if symbol.high is None else f"{symbol.low} to {symbol.high}"
        return f"{self.text(symbol)} was compiled for {limits}"
