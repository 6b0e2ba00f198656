"""A plan's inputs and outputs under the user's names, and the checks on what the user passes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, Shape, Symbol
from farm.ir.dim_text import dim_text, parse_dim
from farm.ir.dims import as_multiple, evaluate, substitute, symbols_of
from farm.ir.reasons import filled
from farm.ir.state import State
from farm.runtime.memory import ForeignArray, address, copied, dense
from farm.runtime.plan import Plan, Signature, Space, Tensor

Sizes = dict[Symbol, int]


class TensorInfo(NamedTuple):
    """A dimension that varies is text: its name, or a formula over such names."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: Shape

    def admits(self, shape: tuple[int, ...]) -> bool:
        """Whether the rank and the fixed sizes agree."""
        return len(shape) == len(self.shape) and all(
            dim == shape[axis] for axis, dim in enumerate(self.shape) if type(dim) is int
        )

    def as_complex(self) -> Port:
        """The same bytes, with each pair of floats as one number."""
        if self.dtype != np.float32 or self.shape[-1:] != (2,):
            raise FarmError(f'"{self.name}" is said to be complex, but does not hold pairs of float32')
        return Port(self.name, np.dtype(np.complex64), self.shape[:-1])


class Interface:
    def __init__(self, plan: Plan, signature: Signature) -> None:
        self.symbols = {f"s{n}": Symbol(f"s{n}", *limits) for n, limits in enumerate(plan.symbols)}
        self._named = {
            symbol: Symbol(name, *limits)
            for symbol, name, limits in zip(
                self.symbols.values(), signature.symbols, plan.symbols, strict=True
            )
        }
        self._reasons = signature.reasons or ()
        self._complex = set(signature.complex_names)
        inputs = self._ports(signature.inputs, plan.inputs)
        outputs = self._ports(signature.outputs, [result.tensor for result in plan.outputs])
        self.state = state = signature.state or State(0, ())
        count = len(state.held) + state.replaced
        first, last = len(inputs) - count - bool(state.growth), len(outputs) - count
        self.inputs, self.outputs = inputs[: first - signature.is_random], outputs[:last]
        # Each state tensor that a run replaces, as an input and as an output; and those updated in place.
        self.replaced = list(zip(inputs[first:], outputs[last : last + state.replaced], strict=False))
        self.held = inputs[first + state.replaced : first + count]
        # For each output that is written over an input, that input's position.
        self.aliases = {
            n: x.buffer.index for n, x in enumerate(plan.outputs[:last]) if x.buffer.space is Space.INPUT
        }
        # For each output whose shape depends on data, the cell that a run leaves it in.
        self.cells = {n: x.buffer.index for n, x in enumerate(plan.outputs) if x.buffer.space is Space.CELL}
        ranks = signature.ranks or {}
        self.ranks = {
            n: parse_dim(ranks[x.name], self.symbols) for n, x in enumerate(outputs) if x.name in ranks
        }
        self._names, self._unused = {port.name for port in self.inputs}, signature.unused_inputs or ()
        varying = [
            (position, axis, dim)
            for position, port in enumerate(self.inputs)
            for axis, dim in enumerate(port.shape)
            if not isinstance(dim, int)
        ]
        # A symbol takes its value from the first axis that is a multiple of it. Other axes must agree.
        self._sources = {
            found[0]: (n, axis, found[1]) for n, axis, dim in reversed(varying) if (found := as_multiple(dim))
        }
        self._dependent = [
            (n, axis, dim) for n, axis, dim in varying if (n, axis, 1) not in self._sources.values()
        ]
        self.growth: tuple[Symbol, Symbol, Dim] | None = None  # the length, the spare rows, and those added
        if state.growth:
            self.growth = *symbols_of(inputs[-1].shape), parse_dim(state.growth.added, self.symbols)  # type: ignore[assignment]

    def _ports(self, names: Sequence[str], tensors: Sequence[Tensor]) -> list[Port]:
        ports = [
            Port(name, tensor.dtype.numpy, tuple(parse_dim(dim, self.symbols) for dim in tensor.shape))
            for name, tensor in zip(names, tensors, strict=True)
        ]
        return [port.as_complex() if port.name in self._complex else port for port in ports]

    def describe(self, port: Port) -> TensorInfo:
        return TensorInfo(port.dtype, tuple(map(self._text, port.shape)))

    def _text(self, dim: Dim) -> int | str:
        return dim_text(substitute(dim, self._named))

    def arrays(self, feeds: Mapping[str, Any]) -> list[Array]:
        """The caller's arrays by position, with their names, dtypes and fixed sizes checked."""
        if not isinstance(feeds, Mapping):
            raise FarmError(f"expected a dict of arrays by input name, not {type(feeds).__name__}")
        if feeds.keys() != self._names and feeds.keys() - self._unused != self._names:
            problems = [f'missing input "{port.name}"' for port in self.inputs if port.name not in feeds]
            problems += [
                f'unknown input "{name}"' for name in feeds if name not in (*self._names, *self._unused)
            ]
            expected = ", ".join(f'"{port.name}"' for port in self.inputs) or "none"
            is_state = any(port.name in feeds for port in (*self.held, *(x for x, _ in self.replaced)))
            hint = "leave the state out: the session has it" if is_state else None
            raise FarmError("; ".join(problems), details=[f"the inputs are: {expected}"], hint=hint)
        arrays = []
        for port in self.inputs:
            array = feeds[port.name]
            if type(array) is not np.ndarray or array.dtype != port.dtype or array.shape != port.shape:
                array = self._checked(port, array)
            arrays.append(array)
        return arrays

    def _checked(self, port: Port, value: object) -> Array:
        try:
            array = value if isinstance(value, ForeignArray) else np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise _refusal(port, f"not an array: {error}") from None
        if array.dtype != port.dtype and array.dtype != port.dtype.newbyteorder():
            raise _refusal(port, f"expected dtype {port.dtype}, but got {array.dtype}")
        if not port.admits(array.shape):
            expected = ", ".join(str(self._text(dim)) for dim in port.shape)
            raise _refusal(port, f"expected shape [{expected}], but got {list(array.shape)}")
        return array

    def sizes(self, arrays: Sequence[Array], known: Mapping[Symbol, int]) -> Sizes:
        """The value of each symbol, in order. A session's state gives the `known` ones.

        Those that only the run can tell are 0.
        """
        sizes = dict.fromkeys(self._named, 0) | dict(known)
        for symbol, (position, axis, factor) in self._sources.items():
            size, port = arrays[position].shape[axis], self.inputs[position]
            sizes[symbol] = size // factor
            if known.get(symbol, sizes[symbol]) != sizes[symbol]:
                problem = f"axis {axis} is {size}, but the session's {self._named[symbol]} is {known[symbol]}"
                raise FarmError(
                    problem, place=f'input "{port.name}"', hint="reset the session, or start another"
                )
            if not symbol.low <= sizes[symbol] <= symbol.bounds[1]:
                raise _refusal(port, f"axis {axis} is {size}, but {self.limits(symbol)}")
        for position, axis, dim in self._dependent:
            if (size := arrays[position].shape[axis]) != (expected := evaluate(dim, sizes)):
                origins = " and ".join(self._origin(symbol, sizes) for symbol in dim.symbols)
                raise _refusal(
                    self.inputs[position],
                    f"axis {axis} is {size}, but {self._text(dim)} is {expected}, from {origins}",
                )
        return sizes

    def reasons(self, feeds: Mapping[str, Any]) -> list[str]:
        """For inputs that were refused: the first node that could not take their sizes, if there is one."""
        for reason in self._reasons:
            with suppress(LookupError, TypeError, ValueError, RuntimeError):  # an input is malformed
                sizes = {f"a{n}": np.shape(feeds[name])[axis] for n, (name, axis) in enumerate(reason.axes)}
                dims = [evaluate(parse_dim(text, sizes), {}) for text in reason.dims]
                if dims[0] != dims[1]:
                    return [f'node "{reason.node}": {filled(reason.problem, dims)}']
        return []

    def limits(self, symbol: Symbol) -> str:
        limits = f"{symbol.low} or more" if symbol.high is None else f"{symbol.low} to {symbol.high}"
        return f"{self._named[symbol]} was compiled for {limits}"

    def _origin(self, symbol: Symbol, sizes: Sizes) -> str:
        if symbol not in self._sources:
            return f"the session's length of {sizes[symbol]}"
        position, axis, _ = self._sources[symbol]
        return f'axis {axis} of input "{self.inputs[position].name}"'

    def destinations(self, out: object, inputs: Sequence[Array]) -> dict[int, Array]:
        """The caller's arrays for outputs, by position. Their shapes are checked once those are known."""
        if not isinstance(out, Mapping):
            raise FarmError(f"out must be a dict of arrays by output name, not {type(out).__name__}")
        positions = {port.name: n for n, port in enumerate(self.outputs)}
        others = {f'the input "{port.name}"': x for port, x in zip(self.inputs, inputs, strict=True)}
        for name, array in out.items():
            if name not in positions:
                listed = ", ".join(f'"{name}"' for name in positions)
                raise FarmError(
                    f'out has the unknown output "{name}"', details=[f"the outputs are: {listed}"]
                )
            if problem := _unfit(array, self.outputs[positions[name]].dtype, others):
                raise FarmError(problem, place=f'out "{name}"')
            others[f'out "{name}"'] = array
        return {positions[name]: array for name, array in out.items()}

    def staged(self, arrays: Sequence[Array]) -> list[Array]:
        """Arrays that kernels can work on: the caller's own where possible, else copies."""
        staged = list(map(dense, arrays))
        written = self.aliases.values()
        if written and (
            any(staged[n] is not arrays[n] or not arrays[n].flags.writeable for n in written)
            or _any_overlap(staged)
        ):
            self._isolate(arrays, staged)
        return staged

    def _isolate(self, arrays: Sequence[Array], staged: list[Array]) -> None:
        """Copy each assigned input that may not change, or whose change would show in another input."""
        written = self.aliases.values()
        for a, b in combinations([n for n in written if arrays[n].flags.writeable], 2):
            if np.shares_memory(arrays[a], arrays[b]):
                other = self.inputs[b].name
                raise _refusal(self.inputs[a], f'it shares memory with "{other}", and both are assigned to')
        for n in written:
            if not staged[n].flags.writeable or any(
                m != n and np.may_share_memory(staged[n], other) for m, other in enumerate(staged)
            ):
                staged[n] = copied(staged[n])


def _unfit(array: object, dtype: np.dtype[Any], others: Mapping[str, Array]) -> str | None:
    """Why a kernel cannot write an output there."""
    if not isinstance(array, np.ndarray):
        return f"expected a NumPy array, not {type(array).__name__}"
    if array.dtype != dtype:
        return f"expected dtype {dtype}, but got {array.dtype}"
    if not (array.flags.c_contiguous and array.flags.aligned):
        return "its layout must be C-contiguous and aligned"
    if not array.flags.writeable:
        return "it is read-only"
    return next((f"it overlaps {name}" for name, x in others.items() if np.shares_memory(array, x)), None)


def _any_overlap(arrays: Sequence[Array]) -> bool:
    spans = sorted([(address(array), array.nbytes) for array in arrays])
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))


def _refusal(port: Port, message: str) -> FarmError:
    return FarmError(message, place=f'input "{port.name}"')
