"""Runs a plan on the GPU. The host follows the instructions, and waits only where they read a value."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Symbol
from farm.ir.dims import evaluate
from farm.ir.reasons import filled
from farm.runtime.abi import status_error
from farm.runtime.cuda.abi import ALIGNMENT
from farm.runtime.cuda.device import device
from farm.runtime.cuda.executable import Append, GpuExecutable, Step, Stretch, end_to_end
from farm.runtime.cuda.kernel import Configuration, Launches
from farm.runtime.cuda.memory import Block, Stream
from farm.runtime.memory import address
from farm.runtime.plan import (
    LOADED,
    Assign,
    Buffer,
    DimText,
    Jump,
    Launch,
    Load,
    Require,
    Reserve,
    Space,
    Swap,
)

_KEPT = 16384  # launches prepared and buffers placed, over all shapes: some megabytes
_ARENA, _SCRATCH = "arena", "scratch"


class GpuWorkspace:
    """A stream and memory, for one run at a time. The memory grows to the largest need so far."""

    def __init__(self, executable: GpuExecutable) -> None:
        self._executable, self._stream = executable, Stream()
        self._blocks: dict[Buffer | str, Block] = {}  # the cells, the arena and the scratch
        self._rooms: dict[Buffer, int] = {}  # in the arena, in bytes
        self._addresses: dict[Buffer, int] = {}
        self._sizes: dict[tuple[object, ...], dict[Buffer, int]] = {}
        self._prepared: dict[tuple[object, ...], Launches] = {}
        self._in_place: dict[Buffer, int] = {}  # the arguments that are on the GPU already
        self._kept = 0
        self._values: dict[Symbol, int] = {}
        self._number = np.zeros(1, np.int64)
        # Each launch has a status of its own, so that one look at them all tells which to blame.
        self._statuses = np.zeros(len(executable.launches), np.int32)
        self._status_block = Block(self._statuses.nbytes)
        with self._stream.finishing():
            self._stream.copy(self._status_block.address, address(self._statuses), self._statuses.nbytes)

    def run(self, arguments: list[Any]) -> None:
        """Run the plan. `arguments` are the symbols' values, and then the inputs' and outputs' addresses.

        The workspace cannot be reused if this raises.
        """
        executable, stream, gpu = self._executable, self._stream, device()
        count = len(executable.symbols)
        given = tuple(arguments[:count])
        self._values = dict(zip(executable.symbols.values(), given, strict=True))
        passed = dict(zip([*executable.inputs, *executable.outputs], arguments[count:], strict=True))
        with gpu.current(), stream.finishing():
            # A null address is of an input that only carries sizes.
            self._in_place = {
                x: at for x, at in passed.items() if not at or (at % ALIGNMENT == 0 and gpu.holds(at))
            }
            sizes = self._lay_out(given)
            copied = [x for x in passed if x in sizes]
            for buffer in copied:
                if buffer.space is Space.INPUT:
                    stream.copy(self._addresses[buffer], passed[buffer], sizes[buffer])
            counter = 0
            while counter < len(executable.steps):
                label = self._follow(executable.steps[counter])
                counter = counter + 1 if label is None else executable.labels[label]
            for buffer in copied:
                if buffer in executable.outputs:
                    stream.copy(passed[buffer], self._addresses[buffer], sizes[buffer])
            self._download_statuses()
        self._check_statuses()

    def sizes(self) -> list[int]:
        """The values that the last run left the symbols with."""
        return [self._values[symbol] for symbol in self._executable.symbols.values()]

    def cell(self, number: int) -> int:
        return self._address(Buffer(Space.CELL, number))

    def _follow(self, step: Step) -> int | None:
        """Execute one step, and return the label to jump to, if any."""
        match step:
            case Stretch():
                key = (step, *map(self._values.get, step.symbols), *map(self._address, step.movable))
                (self._prepared.get(key) or self._prepare(step, key)).enqueue()
            case Reserve(buffer=buffer, size=size):
                self._grow_cell(buffer, self._size(size))
            case Append(buffer=buffer, size=size):
                cell = Buffer(Space.CELL, buffer.index)
                offset, count = self._size(buffer.offset), self._size(size)
                self._grow_cell(cell, offset + count)
                self._stream.copy(self._address(cell) + offset, self._address(buffer), count)
            case Swap(first=first, second=second):
                a, b = Buffer(Space.CELL, first), Buffer(Space.CELL, second)
                self._blocks[a], self._blocks[b] = self._blocks[b], self._blocks[a]
            case Load(buffer=buffer):
                self._values[LOADED] = self._load(buffer)
            case Require():
                self._require(step)
            case Assign(values=values):
                symbols = self._executable.symbols
                self._values |= {symbols[name]: self._size(value) for name, value in values.items()}
            case Jump(label=label, unless=unless) if unless is None or self._load(unless[0]) != unless[1]:
                return label
        return None

    def _lay_out(self, given: tuple[int, ...]) -> dict[Buffer, int]:
        """The size of each buffer in the arena. None moves while all fit, so prepared launches stay valid."""
        key = given, *self._in_place
        if (sizes := self._sizes.get(key)) is not None:
            return sizes
        arena = self._executable.arena
        sizes = {x: evaluate(size, self._values) for x, size in arena.items() if x not in self._in_place}
        if short := {x: size for x, size in sizes.items() if x not in self._rooms or size > self._rooms[x]}:
            # A buffer that grows gets some room to spare, so that one which keeps growing seldom moves.
            self._rooms |= {x: max(size, self._rooms.get(x, 0) * 5 // 4) for x, size in short.items()}
            *offsets, total = end_to_end(self._rooms.values())
            start = self._renew(_ARENA, total)
            self._addresses = {x: start + offset for x, offset in zip(self._rooms, offsets, strict=True)}
            self._forget()
        self._make_room(len(sizes))
        self._sizes[key] = sizes
        return sizes

    def _prepare(self, stretch: Stretch, key: tuple[object, ...]) -> Launches:
        @cache  # layers repeat
        def configure(kernel: str, dims: tuple[DimText, ...]) -> Configuration:
            return self._executable.kernels[kernel].configure([self._size(text) for text in dims])

        configurations = []
        for launch in stretch.launches:
            try:
                configurations.append(configure(launch.kernel, launch.dims))
            except FarmError as error:
                raise _blaming(launch, error) from None
        scratch = self._renew(_SCRATCH, max(x.scratch for x in configurations))
        launches = Launches(self._stream)
        for n, (launch, configuration) in enumerate(zip(stretch.launches, configurations, strict=True)):
            buffers = [self._address(buffer) for buffer in (*launch.inputs, *launch.outputs)]
            status = self._status_block.address + (stretch.first + n) * self._statuses.itemsize
            launches.add(configuration, buffers, scratch, status)
        self._make_room(len(configurations))
        self._prepared[key] = launches
        return launches

    def _make_room(self, count: int) -> None:
        """Make room to cache `count` more buffers or launches. A few shapes of any plan always fit."""
        if self._kept > _KEPT + 8 * (len(self._executable.launches) + len(self._executable.arena)):
            self._forget()
        self._kept += count

    def _forget(self) -> None:
        self._sizes.clear()
        self._prepared.clear()
        self._kept = 0

    def _renew(self, name: str, size: int) -> int:
        """The address of the arena or the scratch, with at least `size` bytes. Its contents are lost."""
        if name in self._blocks and self._blocks[name].size < size:
            self._stream.wait()
            del self._blocks[name]  # first, to leave room for the new one
            self._forget()
        if name not in self._blocks:
            self._blocks[name] = Block(size)
        return self._blocks[name].address

    def _grow_cell(self, cell: Buffer, size: int) -> None:
        """Grow a cell and keep its contents. It doubles, so that a loop which fills it takes linear time."""
        old = self._blocks.get(cell)
        if old is None:
            self._blocks[cell] = Block(max(size, 0))
        elif old.size < size:
            self._blocks[cell] = Block(max(size, 2 * old.size))
            with self._stream.finishing():
                self._stream.copy(self._address(cell), old.address, old.size)

    def _address(self, buffer: Buffer) -> int:
        if buffer.space is Space.WEIGHT:
            return self._executable.weights[buffer.index]
        if buffer.space is not Space.CELL:
            return self._in_place[buffer] if buffer in self._in_place else self._addresses[buffer]
        return self._blocks[buffer].address if buffer in self._blocks else 0  # one never written is empty

    def _size(self, text: DimText) -> int:
        return evaluate(self._executable.dim(text), self._values)

    def _require(self, limits: Require) -> None:
        for limit in limits.limits():
            if self._size(limit.smaller) > self._size(limit.larger):
                raise _blaming(limits, FarmError(filled(limit.problem, map(self._size, limit.shown))))

    def _load(self, buffer: Buffer) -> int:
        """Read an int64 from the GPU.

        After a bad index the value is garbage, and could make a loop endless.
        """
        self._stream.copy(address(self._number), self._address(buffer), self._number.nbytes)
        self._download_statuses()
        self._stream.wait()
        self._check_statuses()
        return int(self._number[0])

    def _download_statuses(self) -> None:
        self._stream.copy(address(self._statuses), self._status_block.address, self._statuses.nbytes)

    def _check_statuses(self) -> None:
        if self._statuses.any():
            first = self._statuses.nonzero()[0][0]
            raise _blaming(self._executable.launches[first], status_error(self._statuses[first]))


def _blaming(origin: Launch | Require, error: FarmError) -> FarmError:
    error.place = origin.place or error.place
    return error
