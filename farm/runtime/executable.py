"""A routine made ready to run natively, and the memory that each run works in."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farm.errors import FarmError
from farm.ir import Array, Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import evaluate
from farm.ir.lazy import cached_property
from farm.ir.reasons import filled
from farm.runtime.abi import ENTRY, Frame, Status, Stop, status_error
from farm.runtime.assembler import ARENA, ARGUMENTS, Assembly, Tally, too_large
from farm.runtime.bundle import Code
from farm.runtime.libc import math_table
from farm.runtime.loader import Image
from farm.runtime.memory import KEPT_BYTES, SLACK, address, allocate, dense
from farm.runtime.plan import DimText, Jump, Launch, Require, Routine, Space
from farm.runtime.runner import load_runner
from farm.runtime.targets import Target, baseline_of

_NAMES_SHOWN = 4
_SMALL_RUNS = 2  # after which a workspace gives its memory back


class Executable:
    """What all the runs of a routine share. It never changes."""

    def __init__(
        self,
        routine: Routine,
        target: Target,
        code: Code,
        *,
        symbols: Mapping[str, Symbol],
        inputs: int,
        outputs: int,
        weights: Mapping[int, Array],
        clock: int | None = None,
    ) -> None:
        kernels = list(dict.fromkeys(launch.kernel for launch in routine.launches))
        self.symbols, self._routine = symbols, routine
        self.runner = load_runner(code.runner, baseline_of(target))
        self._image = Image([code.kernels[kernel] for kernel in kernels], target)
        self._weights = {index: dense(weight) for index, weight in weights.items()}
        self.assembly = Assembly(
            routine,
            symbols,
            inputs=inputs,
            outputs=outputs,
            weights={index: address(weight) for index, weight in self._weights.items()},
            kernels={kernel: self._image.address(n, ENTRY) for n, kernel in enumerate(kernels)},
            abi=code.abi,
            clock=clock,
        )

    @cached_property
    def last_uses(self) -> list[tuple[int, int]]:
        """Each input's last instruction, and its position. The latest is first. A loop leaves none known."""
        if any(isinstance(x, Jump) for x in self._routine.instructions):
            return []
        launches = ((n, x) for n, x in self.assembly.origins.items() if isinstance(x, Launch))
        last = {b.index: n for n, x in launches for b in (*x.inputs, *x.outputs) if b.space is Space.INPUT}
        return sorted(((n, index) for index, n in last.items()), reverse=True)


class Workspace:
    """Registers and memory, for one run at a time. The memory grows as runs need it."""

    def __init__(self, executable: Executable, threads: int) -> None:
        self._executable = executable
        self.threads, self.openmp = threads, tuple[int | None, ...]()
        assembly = executable.assembly
        self._registers = (ctypes.c_int64 * len(assembly.registers)).from_buffer_copy(assembly.registers)
        self._blocks: dict[int, Array] = {}  # the arena, the cells and the scratch, by address
        self.held = self._small_runs = 0  # the blocks' bytes, and the latest runs that needed few of them
        self._frame = Frame(
            parallel=executable.runner.parallel,
            math=ctypes.addressof(math_table()),
            code=assembly.code.buffer_info()[0],
            registers=ctypes.addressof(self._registers),
        )

    def run(self, arguments: list[Any], paused: Callable[[int], None] | None = None) -> None:
        """Run the routine. `arguments` are the symbols' values, and then the inputs' and outputs' addresses.

        Every few milliseconds, `paused` gets the number of the next instruction.
        The workspace cannot be reused if this raises.
        """
        runner, frame, registers = self._executable.runner, self._frame, self._registers
        registers[ARGUMENTS : ARGUMENTS + len(arguments)] = arguments
        frame.threads, frame.pool = self.threads, runner.pool(self.threads, self.openmp)
        frame.counter = 0
        while status := runner.run(ctypes.addressof(frame)):
            if status == Stop.PAUSED:
                if paused:
                    paused(frame.counter)
            elif status == Stop.NEEDS_MEMORY:
                self._grow(*self._operands())
            elif status == Status.NEEDS_SCRATCH:
                frame.scratch, frame.scratch_size = self._enlarged(frame.scratch or 0, frame.scratch_needed)
            elif status == Stop.OVERFLOW:
                raise too_large()
            elif status == Stop.UNKNOWN_OPCODE:
                opcode = self._executable.assembly.code[4 * frame.counter]
                raise FarmError(
                    f"the bundle's runner does not know the opcode {opcode}",
                    hint="build it again with farm submit",
                )
            else:
                origin = self._executable.assembly.origins[frame.counter]
                raise (
                    self._unmet(origin)
                    if isinstance(origin, Require)
                    else blaming(origin, status_error(status))
                )

    def has_been_too_large(self) -> bool:
        """Whether the latest runs needed little of much memory. Call it after each run.

        It makes the blocks seem empty, so that the next run asks again for as much as it needs.
        """
        if self.held <= KEPT_BYTES:
            return False
        needed, self._frame.scratch_size = self._frame.scratch_size, 0
        for place in (ARENA, *self._executable.assembly.cells.values()):
            needed += self._registers[place + 1]
            self._registers[place + 1] = 0
        self._small_runs = self._small_runs + 1 if needed * SLACK < self.held else 0
        return self._small_runs >= _SMALL_RUNS

    def sizes(self, count: int) -> list[int]:
        """The values that the last run left the first `count` symbols with."""
        return self._registers[ARGUMENTS : ARGUMENTS + count]

    def read(self, cell: int, array: Array) -> None:
        """Fill `array` with what the last run left in a cell."""
        ctypes.memmove(address(array), self._registers[self._executable.assembly.cells[cell]], array.nbytes)

    def take_tallies(self) -> dict[str, Tally]:
        """What timed code has added up for each kernel since the last call."""
        tallies, count = {}, len(Tally._fields)
        for kernel, first in self._executable.assembly.tallies.items():
            tallies[kernel] = Tally(*self._registers[first : first + count])
            self._registers[first : first + count] = [0] * count
        return tallies

    def _operands(self) -> Sequence[int]:
        """The registers of the instruction that stopped the run."""
        start = 4 * self._frame.counter
        return self._executable.assembly.code[start + 1 : start + 4]

    def _grow(self, place: int, size: int, needed: int) -> None:
        registers = self._registers
        # A cell keeps its contents, and doubles so that a loop which fills it takes linear time.
        kept = 0 if place == ARENA else registers[size]
        registers[place], registers[size] = self._enlarged(registers[place], registers[needed], kept)

    def _enlarged(self, start: int, needed: int, kept: int = 0) -> tuple[int, int]:
        """The address and size of a block that has the first `kept` bytes of the one at `start`."""
        old, wanted = self._blocks.get(start), max(needed, 2 * kept)
        if old is not None and old.size >= needed:
            return start, min(wanted, old.size)
        block = allocate(wanted)
        ctypes.memmove(address(block), start, kept)
        self.held += wanted - (0 if old is None else self._blocks.pop(start).size)
        self._blocks[address(block)] = block
        return address(block), wanted

    def _unmet(self, limits: Require) -> FarmError:
        found, smaller, larger = self._operands()
        symbols = self._executable.symbols
        values = dict(zip(symbols.values(), self.sizes(len(symbols)), strict=True))
        bound = self._registers[larger if found == smaller else smaller]
        return unmet(limits, self._registers[found], bound, lambda x: evaluate(parse_dim(x, symbols), values))


def unmet(limits: Require, size: int, bound: int, size_of: Callable[[DimText], int]) -> FarmError:
    side = "most" if size > bound else "least"
    problem = limits.problem or f"a size that the data gives is {{}}, but must be at {side} {bound}"
    return blaming(limits, FarmError(filled(problem, map(size_of, limits.shown) if limits.shown else [size])))


def blaming(origin: Launch | Require, error: FarmError) -> FarmError:
    if names := [f'"{name}"' for name in origin.nodes]:
        rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        error.place = f"{'node' if len(names) == 1 else 'nodes'} {', '.join(names[:_NAMES_SHOWN])}{rest}"
    return error
