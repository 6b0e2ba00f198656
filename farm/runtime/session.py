"""Sessions: a program's state between runs."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, Symbol
from farm.ir.dims import as_multiple, evaluate
from farm.runtime.interface import Interface, Port, Sizes
from farm.runtime.memory import HostMemory, aligned

if TYPE_CHECKING:
    from farm.runtime.program import Program

CAPACITY_STEP = 128  # rows
ALIGNMENT = 256  # of each tensor, which suits GPUs too


class Memory(Protocol):
    """Bytes that start as zeros, where the program's kernels can reach them."""

    address: int

    def __init__(self, size: int) -> None: ...

    def copy(self, spans: Sequence[tuple[int, int, int]]) -> None:
        """Make each (destination, source, size) copy, between addresses of this kind of memory."""


@dataclass(frozen=True)
class _Held:
    """The state that is updated in place, in one block so that it is large enough for huge pages."""

    memory: Memory
    addresses: Sequence[int]
    shapes: Sequence[Sequence[int]]
    capacity: int


@dataclass(frozen=True)
class _Snapshot:
    """A session's state. A step ends by replacing it whole, so one that fails leaves it as it was."""

    sizes: Mapping[Symbol, int] = field(default_factory=dict)  # of the symbols in the state's shapes
    replaced: Sequence[Array] | None = None
    held: _Held | None = None
    is_spoilt: bool = False


class Session:
    """The state that a program carries from one run to the next. One thread may use it at a time."""

    def __init__(self, program: Program) -> None:
        self._program, self._interface = program, program._interface
        self._in_use = threading.Lock()
        shapes = (x.shape for x in (*self._interface.held, *(x for x, _ in self._interface.replaced)))
        dims = dict.fromkeys(dim for shape in shapes for dim in shape)
        self._symbols = [found[0] for dim in dims if (found := as_multiple(dim))]
        self._formulas = list(_formulas(self._interface))
        self._overwrites = None in self._interface.state.held
        self.reset()

    @property
    def length(self) -> int:
        """How many rows the caches that grow hold: for a language model, the tokens so far."""
        growth = self._interface.growth
        return self._now.sizes[growth[0]] if growth else 0

    def run(self, inputs: Mapping[str, Any], out: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """Take one step, as `Program.run` does. No state goes in or comes out."""
        interface = self._interface
        with self._alone():
            now = self._usable()
            inputs, out = self._program._viewed(inputs, out)
            given = interface.arrays(inputs)
            sizes = interface.sizes(given, now.sizes)
            destinations = {} if out is None else interface.destinations(out, given)
            replaced = now.replaced or [_zeros(*ports, sizes) for ports in interface.replaced]
            if self._formulas:
                self._check_formulas(
                    [*(x.shape for x in replaced), *(now.held.shapes if now.held else ())], sizes
                )
            held, following = self._with_room(now.held, sizes), self._following(sizes)
            if now.held:  # so that a failed step does not keep the smaller caches as well
                self._now = now = replace(now, held=held)
            try:
                outputs, replaced = self._program._execute(
                    given,
                    sizes,
                    destinations,
                    replaced,
                    held.addresses,
                    self._spoil if self._overwrites else None,
                )
            except FarmError as error:
                if interface.growth and not error.hint and (error.place or "").startswith("node"):
                    length = interface.growth[0]
                    error.details += [
                        f"this step takes the session from {sizes[length]} to {following[length]} tokens"
                    ]
                raise
            self._now = _Snapshot(following | self._sizes_of(replaced, following), replaced, held)
        return outputs

    def reset(self) -> None:
        """Start again, with empty caches and all other state zero."""
        growth = self._interface.growth
        with self._alone():
            self._now = _Snapshot({growth[0]: 0} if growth else {})

    def truncate(self, length: int) -> None:
        """Cut the caches back to their first `length` rows, as if the later tokens had never come."""
        interface = self._interface
        with self._alone():
            now = self._usable()
            fixed = (x for x, axis in zip(interface.held, interface.state.held, strict=True) if axis is None)
            others = [*fixed, *(x for x, _ in interface.replaced)]
            if others or not interface.growth:
                cause = f'the state "{others[0].name}" keeps no history' if others else "it has no state"
                raise FarmError(
                    f"the session cannot be cut back: {cause}", hint="copy it beforehand, or reset it"
                )
            if (
                isinstance(length, bool)
                or not isinstance(length, int | np.integer)
                or not 0 <= length <= self.length
            ):
                raise FarmError(
                    f"the length must be a whole number from 0 to the session's {self.length}, not {length!r}"
                )
            self._now = replace(now, sizes={**now.sizes, interface.growth[0]: int(length)})

    def copy(self) -> Session:
        """An independent session in the same state, for example after a prompt that several share."""
        twin = Session(self._program)
        with self._alone():
            now = self._usable()
            twin._now = replace(
                now, held=now.held and self._moved(now.held, now.held.shapes, now.held.capacity)
            )
        return twin

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Session:
        return self.copy()

    def _alone(self) -> threading.Lock:
        """The lock to hold. Only a `with` on the lock itself releases it wherever an interrupt falls."""
        if self._in_use.locked():
            raise FarmError(
                "another thread is using this session", hint="give each thread its own, or a copy"
            )
        return self._in_use

    def _usable(self) -> _Snapshot:
        if self._now.is_spoilt:
            raise FarmError(
                "a step that failed or was interrupted may have overwritten the state",
                hint="reset the session",
            )
        return self._now

    def _spoil(self) -> None:
        self._now = replace(self._now, is_spoilt=True)

    def _check_formulas(self, shapes: Sequence[Sequence[int]], sizes: Sizes) -> None:
        for n, axis, port in self._formulas:
            if n < len(shapes) and shapes[n][axis] != (needed := evaluate(port.shape[axis], sizes)):
                dim = self._interface.describe(port).shape[axis]
                problem = f"axis {axis} is {shapes[n][axis]}, but these inputs need {dim}, which is {needed}"
                raise FarmError(problem, place=f'state "{port.name}"')

    def _following(self, sizes: Sizes) -> Sizes:
        """The sizes that the held state has after this step."""
        following = {symbol: sizes[symbol] for symbol in self._symbols}
        if self._interface.growth:
            length, _, added = self._interface.growth
            if sizes[length] > length.bounds[1]:
                raise FarmError(
                    f"the session's length is {sizes[length]}, but {self._interface.limits(length)}"
                )
            following[length] = sizes[length] + evaluate(added, sizes)
        return following

    def _sizes_of(self, replaced: Sequence[Array], following: Sizes) -> Sizes:
        """The symbols' values that the new state gives. It is an error if the next step could not take it."""
        found: Sizes = {}
        for (port, output), array in zip(self._interface.replaced, replaced, strict=True):
            for dim, size in zip(port.shape, array.shape, strict=False):
                if multiple := as_multiple(dim):
                    symbol, factor = multiple
                    if not symbol.low <= found.setdefault(symbol, size // factor) <= symbol.bounds[1]:
                        problem = f"it has grown to {list(array.shape)}, but {self._interface.limits(symbol)}"
                        raise FarmError(problem, place=f'state "{port.name}"')
            pairs = zip(port.shape, array.shape, strict=True)
            if any(not _is_formula(dim) and evaluate(dim, following | found) != size for dim, size in pairs):
                problem = f'its output "{output.name}" is {list(array.shape)}, which the input cannot be'
                raise FarmError(problem, place=f'state "{port.name}"')
        return found

    def _with_room(self, held: _Held | None, sizes: Sizes) -> _Held:
        """The held state, with room for this step. The spare rows are added to `sizes`."""
        capacity = held.capacity if held else 0
        if self._interface.growth:
            length, spare, added = self._interface.growth
            needed = sizes[length] + evaluate(added, sizes)
            if needed > capacity:  # by half again, so that all the growing takes linear time
                capacity = aligned(needed + needed // 2, CAPACITY_STEP)
            sizes[spare] = capacity - needed
        if held and capacity == held.capacity:
            return held
        shapes = [[evaluate(dim, sizes) for dim in port.shape] for port in self._interface.held]
        return self._moved(held, shapes, capacity)

    def _moved(self, old: _Held | None, shapes: Sequence[Sequence[int]], capacity: int) -> _Held:
        """New memory for tensors of these shapes, with the old ones' contents up to the session's length."""
        ports, axes = self._interface.held, self._interface.state.held
        sizes = [math.prod(shape) * port.dtype.itemsize for shape, port in zip(shapes, ports, strict=True)]
        *offsets, total = accumulate((aligned(size, ALIGNMENT) for size in sizes), initial=0)
        memory = self._memory_type()(total)
        new = _Held(memory, [memory.address + offset for offset in offsets], shapes, capacity)
        spans = []
        for n, axis in enumerate(axes if old else ()):
            assert old
            if axis is None:
                spans.append((new.addresses[n], old.addresses[n], sizes[n]))
            elif self.length and sizes[n]:
                row = math.prod(shapes[n][axis + 1 :]) * ports[n].dtype.itemsize
                spans += [
                    (
                        new.addresses[n] + k * capacity * row,
                        old.addresses[n] + k * old.capacity * row,
                        self.length * row,
                    )
                    for k in range(math.prod(shapes[n][:axis]))
                ]
        memory.copy(spans)
        return new

    def _memory_type(self) -> type[Memory]:
        if not self._program._target.is_gpu:
            return HostMemory
        from farm.runtime.cuda.memory import DeviceMemory

        return DeviceMemory


def _is_formula(dim: Dim) -> bool:
    """Whether it is like `total - new`, so that the state's own size gives no symbol a value."""
    return not isinstance(dim, int) and not as_multiple(dim)


def _formulas(interface: Interface) -> Iterator[tuple[int, int, Port]]:
    """Each such axis of the replaced and then the held state, other than the caches' capacity."""
    ports = [
        *((x, None) for x, _ in interface.replaced),
        *zip(interface.held, interface.state.held, strict=True),
    ]
    for n, (port, grows) in enumerate(ports):
        yield from (
            (n, axis, port) for axis, dim in enumerate(port.shape) if axis != grows and _is_formula(dim)
        )


def _zeros(port: Port, output: Port, sizes: Sizes) -> Array:
    """The first value of replaced state. An axis that grows starts empty, whatever the inputs imply."""
    pairs = zip(port.shape, output.shape, strict=True)
    shape = [0 if _is_formula(dim) and dim != after else max(evaluate(dim, sizes), 0) for dim, after in pairs]
    return np.zeros(shape, port.dtype)
