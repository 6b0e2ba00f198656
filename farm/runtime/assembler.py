"""Translates a plan's routine into code for the runner, a register machine that computes sizes at run time.

Each symbol, constant and address has a register. For a routine with one arena slot of `4*s0` bytes, and one
launch of a kernel from input 0 to that slot, the code is in effect:

    size = 4*s0, rounded up to the alignment
    RESERVE arena, arena_size, size   stops for Python to grow the arena, if it is too small
    ADD     a0, input0, 0             a launch's operands go in consecutive registers
    ADD     a1, arena, 0              the slot's offset
    ADD     a2, s0, 0
    LAUNCH  kernel, a0, a2            its buffers start at a0, and its dims at a2
    RETURN

Constants are the registers' initial values, so fixed sizes cost no arithmetic.
"""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from typing import NamedTuple, assert_never

from farm.errors import FarmError
from farm.ir import Dim, Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import Binary, FloorDiv, Max, Min, ceil_divide, maximum
from farm.runtime.abi import CONVENTION, Opcode
from farm.runtime.memory import ALIGNMENT
from farm.runtime.plan import (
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

# The first registers. The arguments follow: the symbols' values, then the inputs' and outputs' addresses.
ARENA, ARENA_SIZE, ARGUMENTS = range(3)

_OPCODES: dict[type[Binary], Opcode] = {
    FloorDiv: Opcode.FLOOR_DIVIDE,
    Min: Opcode.MINIMUM,
    Max: Opcode.MAXIMUM,
}


class Tally(NamedTuple):
    """The registers in which timed code adds up the launches of one kernel."""

    calls: int
    nanoseconds: int
    flops: int
    traffic: int


def too_large() -> FarmError:
    return FarmError("at these sizes, a tensor is too large to address")


class Assembly:
    """An assembled routine: its `code`, and the initial values of its `registers`.

    `origins` maps each instruction that can fail to the plan's instruction, for error messages.
    """

    def __init__(
        self,
        routine: Routine,
        symbols: Mapping[str, Symbol],
        *,
        inputs: int,
        outputs: int,
        weights: Mapping[int, int],
        kernels: Mapping[str, int],
        abi: int,
        clock: int | None = None,
    ) -> None:
        """`inputs` and `outputs` are counts; `weights` and `kernels` give addresses; `clock` times them.

        `abi` is the version of the calling convention that the runner follows.
        """
        self._abi, self._opcodes = abi, CONVENTION.reader(abi)
        self.code = array("q")
        self.registers = array("q", [0] * ARGUMENTS)
        self.origins: dict[int, Launch | Require] = {}
        # Each cell has two registers: its address, and then its size.
        self.cells: dict[int, int] = defaultdict(lambda: self._fresh(2))
        self.tallies: dict[str, int] = defaultdict(lambda: self._fresh(len(Tally._fields)))
        self._labels: dict[int, int] = defaultdict(lambda: self._fresh(1))
        self._symbols = {**symbols, Load.SYMBOL: Symbol(Load.SYMBOL, -(2**63))}
        self._weights, self._kernels, self._clock = weights, kernels, clock
        self._held: dict[Dim, int] = {symbol: self._fresh(1) for symbol in symbols.values()}
        self._computed: dict[Dim, int] = {}  # valid until a symbol changes, or a jump arrives
        self._first = {Space.INPUT: self._fresh(inputs), Space.OUTPUT: self._fresh(outputs)}
        self._held[self._symbols[Load.SYMBOL]] = self._loaded = self._fresh(1)
        self._zero = self._value(0)
        self._offsets = self._lay_out(routine)
        self._operands = self._fresh(
            max((len(x.inputs) + len(x.outputs) + len(x.dims) for x in routine.launches), default=0) + 1
        )
        for instruction in routine.instructions:
            self._translate(instruction)
        self._emit(Opcode.RETURN, 0, 0, 0)

    def _lay_out(self, routine: Routine) -> list[int]:
        """Reserve the arena, and give the register that holds each slot's offset."""
        offsets, fixed, varying = [], 0, self._zero
        for text in routine.arena:
            offsets.append(self._apply(Opcode.ADD, varying, self._value(fixed)))
            size = ceil_divide(maximum(parse_dim(text, self._symbols), 0), ALIGNMENT) * ALIGNMENT
            if isinstance(size, int):
                fixed += size
            else:
                varying = self._apply(Opcode.ADD, varying, self._value(size))
        self._emit(Opcode.RESERVE, ARENA, ARENA_SIZE, self._apply(Opcode.ADD, varying, self._value(fixed)))
        return offsets

    def _translate(self, instruction: Instruction) -> None:
        match instruction:
            case Launch() if self._clock is not None:
                self._timed_launch(instruction, self._value(self._clock))
            case Launch():
                self._launch(instruction)
            case Reserve(buffer=buffer, size=size):
                cell, offset = self._locate(buffer)
                self._emit(Opcode.RESERVE, cell, cell + 1, self._apply(Opcode.ADD, offset, self._size(size)))
            case Swap(first=first, second=second):
                a, b = self.cells[first], self.cells[second]
                self._move({a: b, b: a, a + 1: b + 1, b + 1: a + 1})
            case Load(buffer=buffer):
                self._emit(Opcode.LOAD, self._loaded, *self._locate(buffer))
                self._computed.clear()
            case Require(size=size, low=low, high=high):
                found = self._size(size)
                self.origins[self._emit(Opcode.REQUIRE, found, self._size(low), found)] = instruction
                if high is not None:
                    self.origins[self._emit(Opcode.REQUIRE, found, found, self._size(high))] = instruction
            case Assign(values=values):
                self._move({self._size(symbol): self._size(value) for symbol, value in values.items()})
                self._computed.clear()
            case Label(number=number):
                self.registers[self._labels[number]] = len(self.code) // 4
                self._computed.clear()
            case Jump(label=label, unless=(buffer, value)):
                found = self._apply(Opcode.LOAD, *self._locate(buffer))
                self._emit(Opcode.JUMP, self._labels[label], found, self._value(value))
            case Jump(label=label):
                self._emit(Opcode.JUMP, self._labels[label], self._zero, self._value(1))
            case _:
                assert_never(instruction)

    def _move(self, sources: Mapping[int, int]) -> None:
        """Emit a parallel move: each key's register gets the old value of its source register."""
        saved = {register: self._apply(Opcode.MAXIMUM, x, x) for register, x in sources.items()}
        for register, source in saved.items():
            self._emit(Opcode.ADD, register, source, self._zero)

    def _launch(self, launch: Launch) -> None:
        buffers = [self._locate(buffer) for buffer in (*launch.inputs, *launch.outputs)]
        dims = [(self._size(text), self._zero) for text in launch.dims]
        for register, (base, offset) in enumerate(buffers + dims, self._operands):
            self._emit(Opcode.ADD, register, base, offset)
        kernel = self._value(self._kernels[launch.kernel])
        self.origins[self._emit(Opcode.LAUNCH, kernel, self._operands, self._operands + len(buffers))] = (
            launch
        )

    def _timed_launch(self, launch: Launch, clock: int) -> None:
        start = self._apply(Opcode.CLOCK, clock, clock)
        self._launch(launch)
        end = self._apply(Opcode.CLOCK, clock, clock)
        elapsed = self._apply(Opcode.ADD, end, self._apply(Opcode.MULTIPLY, start, self._value(-1)))
        terms = Tally(self._value(1), elapsed, self._size(launch.flops), self._size(launch.traffic))
        for register, term in enumerate(terms, self.tallies[launch.kernel]):
            self._emit(Opcode.ADD, register, register, term)

    def _locate(self, buffer: Buffer) -> tuple[int, int]:
        """Two registers, whose sum is the buffer's address."""
        if buffer.space is Space.ARENA:
            return ARENA, self._offsets[buffer.index]
        if buffer.space is Space.CELL:
            return self.cells[buffer.index], self._size(buffer.offset)
        if buffer.space is Space.WEIGHT:
            return self._value(self._weights[buffer.index]), self._zero
        return self._first[buffer.space] + buffer.index, self._zero

    def _size(self, text: DimText) -> int:
        return self._value(parse_dim(text, self._symbols))

    def _value(self, dim: Dim) -> int:
        """The register that holds `dim`, which is computed where it is first needed."""
        held = self._held if isinstance(dim, int | Symbol) else self._computed
        if dim not in held:
            held[dim] = self._compute(dim)
        return held[dim]

    def _compute(self, dim: Dim) -> int:
        if isinstance(dim, int):
            if dim.bit_length() > 63:
                raise too_large()
            self.registers.append(dim)
            return len(self.registers) - 1
        if isinstance(dim, Binary):
            return self._apply(_OPCODES[type(dim)], self._value(dim.left), self._value(dim.right))
        terms = [
            reduce(partial(self._apply, Opcode.MULTIPLY), map(self._value, atoms), self._value(coefficient))
            for atoms, coefficient in dim.terms.items()
        ]
        return reduce(partial(self._apply, Opcode.ADD), terms)

    def _apply(self, opcode: Opcode, left: int, right: int) -> int:
        if opcode is Opcode.ADD and left == self._zero:  # so fixed sizes cost no instruction
            return right
        result = self._fresh(1)
        self._emit(opcode, result, left, right)
        return result

    def _fresh(self, count: int) -> int:
        """The first of `count` new registers."""
        self.registers.extend([0] * count)
        return len(self.registers) - count

    def _emit(self, opcode: Opcode, a: int, b: int, c: int) -> int:
        if opcode not in self._opcodes:
            raise FarmError(
                f"the plan needs the instruction {opcode.name}, which the bundle's runner lacks: "
                f"it has version {self._abi} of the calling convention",
                hint="build it again with farm submit",
            )
        self.code.extend((opcode, a, b, c))
        return len(self.code) // 4 - 1
