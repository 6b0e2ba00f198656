"""NumPy arrays for a program's ports: what only Python has to check. The bytecode checks the sizes."""

from __future__ import annotations

import struct
from collections.abc import Mapping, MutableSequence, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from farm.errors import FarmError
from farm.ir import Array
from farm.ir.types import numpy_dtype
from farm.runtime.bundle import Bundle
from farm.runtime.bytecode import Bytecode, Port, Request
from farm.runtime.machine import A, B, Machine
from farm.runtime.memory import ForeignArray, Recycler, address, copied, dense
from farm.runtime.plan import Space
from farm.runtime.seeds import RunKeys

_OUTPUT = int(Request.OUTPUT)


class TensorInfo(NamedTuple):
    """A dimension that varies is text: its name, or a formula over such names."""

    dtype: np.dtype[Any]
    shape: tuple[int | str, ...]


class ArrayPort:
    """A `Port`, with what each run needs of it worked out."""

    __slots__ = ("address", "dtype", "name", "offset", "rank", "shape", "sizes", "words")

    def __init__(self, port: Port) -> None:
        self.name, self.shape, self.address, self.sizes = port.name, port.shape, port.address, port.sizes
        self.dtype, self.rank = numpy_dtype(port.dtype), len(port.shape)
        self.words, self.offset = struct.Struct(f"{self.rank}q"), 8 * (port.sizes + 1)  # of its shape

    @property
    def info(self) -> TensorInfo:
        return TensorInfo(self.dtype, self.shape)


class Interface:
    """For one run at a time, as it reuses the memory of outputs that were dropped."""

    def __init__(self, bundle: Bundle, bytecode: Bytecode, keys: RunKeys) -> None:
        signature, self._keys, self._entry = bundle.signature, keys, bytecode.entries.run
        self.inputs = list(map(ArrayPort, bytecode.inputs))
        self.outputs = list(map(ArrayPort, bytecode.outputs))
        self._recyclers = [Recycler(port.name, port.dtype) for port in self.outputs]
        results = enumerate(bundle.plan.outputs[: len(self.outputs)])
        # For each output that is written over an input, that input's position.
        self._aliases = {n: x.buffer.index for n, x in results if x.buffer.space is Space.INPUT}
        self._of_varying_rank = [x for x in self.outputs if x.name in (signature.ranks or ())]
        self._in_order: dict[str, Any] = dict.fromkeys(port.name for port in self.outputs)
        self._names, self._unused = {port.name for port in self.inputs}, signature.unused_inputs or ()
        self._state = set(signature.inputs) - self._names if signature.state else set()

    def run(self, machine: Machine, feeds: Any, out: Any) -> dict[str, Array]:
        """A small program's time is mostly spent here, so the usual path makes few calls."""
        if type(feeds) is not dict or feeds.keys() != self._names:
            self._check_names(feeds)
        registers, given, copies = machine.registers, [], []
        for port in self.inputs:
            array = feeds[port.name]
            if (
                type(array) is np.ndarray
                and array.dtype is port.dtype
                and array.ndim == port.rank
                and array.flags.carray
            ):
                given.append(array)
            else:
                given.append(array := _checked(port, array))
                copies.append(array := dense(array))
            registers[port.address] = address(array)
            port.words.pack_into(registers, port.offset, *array.shape)
        destinations = None if out is None else self._destinations(out, given)
        staged = self._stage_assigned(given, registers) if self._aliases else given
        results = self._in_order.copy()
        request = machine.start(self._entry)
        while request:
            if request == _OUTPUT:
                port = self.outputs[n := registers[A]]
                shape = port.words.unpack_from(registers, port.offset)
                array = _fitting(port, shape, destinations[n]) if destinations and n in destinations else None
                if n in self._aliases:
                    array = staged[self._aliases[n]]
                elif array is None:
                    array = self._recyclers[n].empty(shape)
                results[port.name], registers[port.address] = array, address(array)
            else:
                registers[A], registers[B] = self._keys.draw()
            request = machine.resume()
        for port in self._of_varying_rank:
            array = results[port.name]
            results[port.name] = array.reshape(array.shape[port.rank - registers[port.sizes] :])
        if self._aliases:
            self._hand_back_assigned(results, given, destinations or {})
        return results

    def _check_names(self, feeds: object) -> None:
        if not isinstance(feeds, Mapping):
            raise FarmError(f"expected a dict of arrays by input name, not {type(feeds).__name__}")
        if feeds.keys() - self._unused != self._names:
            problems = [f'missing input "{port.name}"' for port in self.inputs if port.name not in feeds]
            problems += [
                f'unknown input "{name}"' for name in feeds if name not in (*self._names, *self._unused)
            ]
            expected = ", ".join(f'"{port.name}"' for port in self.inputs) or "none"
            hint = None if self._state.isdisjoint(feeds) else "leave the state out: the session has it"
            raise FarmError("; ".join(problems), details=[f"the inputs are: {expected}"], hint=hint)

    def _destinations(self, out: object, inputs: Sequence[Array]) -> dict[int, Array]:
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

    def _stage_assigned(self, arrays: Sequence[Array], registers: MutableSequence[int]) -> list[Array]:
        """Pass arrays that kernels can assign to: the caller's own where possible, else copies."""
        staged, written = list(map(dense, arrays)), self._aliases.values()
        is_in_place = all(staged[n] is arrays[n] and arrays[n].flags.writeable for n in written)
        if not is_in_place or _any_overlap(staged):
            self._isolate(arrays, staged)
        for port, passed in zip(self.inputs, staged, strict=True):
            registers[port.address] = address(passed)
        return staged

    def _hand_back_assigned(
        self, results: dict[str, Array], given: Sequence[Array], destinations: Mapping[int, Array]
    ) -> None:
        for n, position in self._aliases.items():
            name = self.outputs[n].name
            for wanted in (given[position], destinations.get(n)):
                if wanted is not None and wanted is not results[name] and wanted.flags.writeable:
                    np.copyto(wanted, results[name])
                    results[name] = wanted

    def _isolate(self, arrays: Sequence[Array], staged: list[Array]) -> None:
        """Copy each assigned input that may not change, or whose change would show in another input."""
        written = self._aliases.values()
        for a, b in combinations([n for n in written if arrays[n].flags.writeable], 2):
            if np.shares_memory(arrays[a], arrays[b]):
                other = self.inputs[b].name
                raise _refusal(self.inputs[a], f'it shares memory with "{other}", and both are assigned to')
        for n in written:
            if not staged[n].flags.writeable or any(
                m != n and np.may_share_memory(staged[n], other) for m, other in enumerate(staged)
            ):
                staged[n] = copied(staged[n])


def _fitting(port: ArrayPort, shape: tuple[int, ...], destination: Array) -> Array:
    if destination.shape != shape:
        problem = f"expected shape {list(shape)}, but got {list(destination.shape)}"
        raise FarmError(problem, place=f'out "{port.name}"')
    return destination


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


def _refusal(port: ArrayPort, message: str) -> FarmError:
    return FarmError(message, place=f'input "{port.name}"')


def _checked(port: ArrayPort, value: object) -> Array:
    try:
        array = value if isinstance(value, ForeignArray) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _refusal(port, f"not an array: {error}") from None
    if array.dtype != port.dtype and array.dtype != port.dtype.newbyteorder():
        raise _refusal(port, f"expected dtype {port.dtype}, but got {array.dtype}")
    if array.ndim != port.rank:
        expected = ", ".join(map(str, port.shape))
        raise _refusal(port, f"expected shape [{expected}], but got {list(array.shape)}")
    return array
