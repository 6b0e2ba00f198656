"""Bytecode for a plan's routine.

For a routine with one arena slot of `4*s0` bytes, and one launch of a kernel from input 0 to that slot, the
code is in effect:

    size = 4*s0, rounded up to the alignment
    if arena_size < size: grow the arena
    ADD     a0, input0, 0             a launch's operands go in consecutive registers
    ADD     a1, arena, 0              the slot's offset
    ADD     a2, s0, 0
    LAUNCH  kernel, a0, a2            its buffers start at a0, and its dims at a2
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import assert_never

from farm.ir import Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import ceil_divide, maximum
from farm.runtime.abi import Opcode
from farm.runtime.assembler.builder import Builder, Operand, Value, Words, filled
from farm.runtime.assembler.cells import WorkingMemory
from farm.runtime.bytecode import Cause, Layout, Tally
from farm.runtime.memory import ALIGNMENT
from farm.runtime.plan import (
    LOADED,
    Assign,
    Buffer,
    DimText,
    Instruction,
    Jump,
    Label,
    Launch,
    Load,
    Require,
    Reserve,
    Routine,
    Space,
    Swap,
)


class RoutineCode:
    """A routine's registers. It must be the first to take any, as `Layout.working` counts from the start."""

    def __init__(
        self,
        code: Builder,
        routine: Routine,
        symbols: Mapping[str, Symbol],
        *,
        inputs: int,
        outputs: int,
        weights: int,
        clock: int | None = None,
    ) -> None:
        """`inputs`, `outputs` and `weights` are counts. `clock` times the launches."""
        self._code, self._routine, self._clock = code, routine, clock
        self._parse = cache(partial(parse_dim, symbols={**symbols, Load.SYMBOL: LOADED}))
        timed = () if clock is None else routine.kernels
        self._tallies = {kernel: code.variables(len(Tally._fields)) for kernel in timed}
        self.memory = WorkingMemory(code, dict.fromkeys(_cells(routine)))
        first = len(code.registers)
        self._weights = code.variables(weights)
        self._kernels = {kernel: code.variable() for kernel in routine.kernels}
        code.symbols |= {symbol: code.variable() for symbol in symbols.values()}
        self.inputs, self.outputs = code.variables(inputs), code.variables(outputs)
        self.layout = partial(Layout, first, first, first + weights, first + weights + len(self._kernels))
        code.symbols[LOADED] = code.variable()
        self._labels: dict[int, Value] = defaultdict(code.variable)
        self._operands = code.variables(
            max((len(x.inputs) + len(x.outputs) + len(x.dims) for x in routine.launches), default=0) + 1
        )
        self._offsets: list[Operand] = []
        self._detail: Words = ()

    def emit(self, detail: Words = ()) -> None:
        """`detail` is added to the message of any node that fails."""
        self._detail = detail
        self._lay_out()
        for instruction in self._routine.instructions:
            self._translate(instruction)

    def _lay_out(self) -> None:
        fixed = 0
        varying: Operand = 0
        for text in self._routine.arena:
            self._offsets.append(varying + fixed)
            size = ceil_divide(maximum(self._parse(text), 0), ALIGNMENT) * ALIGNMENT
            if isinstance(size, int):
                fixed += size
            else:
                # A copy, since a loop may change the symbols.
                varying = self._code.apply(Opcode.ADD, varying, self._code.dim(size))
        self.memory.reserve(self.memory.arena, varying + fixed)

    def _translate(self, instruction: Instruction) -> None:
        code, cells = self._code, self.memory.cells
        match instruction:
            case Launch() if self._clock is not None:
                self._timed_launch(instruction, self._clock)
            case Launch():
                self._launch(instruction)
            case Reserve(buffer=buffer, size=size):
                self.memory.reserve(cells[buffer.index], self._size(buffer.offset) + self._size(size))
            case Swap(first=first, second=second):
                cells[first].swap(cells[second])
            case Load(buffer=buffer):
                code.emit(Opcode.LOAD, code.symbols[LOADED], *self._locate(buffer))
                code.forget()
            case Require():
                for limit in instruction.limits():
                    message = filled(limit.problem, map(self._size, limit.shown))
                    code.ordered(self._size(limit.smaller), self._size(limit.larger))
                    self._blame(instruction, message)
            case Assign(values=values):
                symbols = [code.symbols[self._parse(name)] for name in values]  # type: ignore[index]
                code.set_all(symbols, map(self._size, values.values()))
            case Label(number=number):
                code.place(self._labels[number])
            case Jump(label=label, unless=(buffer, value)):
                code.jump(self._labels[label], (code.apply(Opcode.LOAD, *self._locate(buffer)), value))
            case Jump(label=label):
                code.jump(self._labels[label])
            case _:
                assert_never(instruction)

    def _launch(self, launch: Launch) -> None:
        code = self._code
        buffers = [self._locate(buffer) for buffer in (*launch.inputs, *launch.outputs)]
        dims = [(self._size(text), 0) for text in launch.dims]
        for register, (base, offset) in zip(self._operands, [*buffers, *dims], strict=False):
            code.emit(Opcode.ADD, register, base, offset)
        code.emit(
            Opcode.LAUNCH, self._kernels[launch.kernel], self._operands[0], self._operands[len(buffers)]
        )
        self._blame(launch, ())
        self.memory.note_scratch()

    def _blame(self, origin: Launch | Require, message: Words) -> None:
        self._code.blame(Cause.DATA, origin.place, message, self._detail if origin.nodes else ())

    def _timed_launch(self, launch: Launch, clock: int) -> None:
        code = self._code
        start = code.apply(Opcode.CLOCK, clock, clock)
        self._launch(launch)
        elapsed = code.apply(Opcode.CLOCK, clock, clock) - start
        terms = 1, elapsed, self._size(launch.flops), self._size(launch.traffic)  # as in `Tally`
        for register, term in zip(self._tallies[launch.kernel], terms, strict=True):
            code.emit(Opcode.ADD, register, register, term)

    def _locate(self, buffer: Buffer) -> tuple[Operand, Operand]:
        """Two operands, whose sum is the buffer's address."""
        if buffer.space is Space.ARENA:
            return self.memory.arena.address, self._offsets[buffer.index]
        if buffer.space is Space.CELL:
            return self.memory.cells[buffer.index].address, self._size(buffer.offset)
        if buffer.space is Space.WEIGHT:
            return self._weights[buffer.index], 0
        return (self.inputs if buffer.space is Space.INPUT else self.outputs)[buffer.index], 0

    def _size(self, text: DimText) -> Operand:
        return text if isinstance(text, int) else self._code.dim(self._parse(text))


def _cells(routine: Routine) -> Iterator[int]:
    for instruction in routine.instructions:
        match instruction:
            case Launch(inputs=inputs, outputs=outputs):
                yield from (x.index for x in (*inputs, *outputs) if x.space is Space.CELL)
            case Reserve(buffer=buffer):
                yield buffer.index
            case Swap(first=first, second=second):
                yield from (first, second)
