"""Running bytecode: the loader's side of `bytecode.Request`. farm.c does the same for C."""

from __future__ import annotations

import ctypes
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Self

from farm.errors import FarmError
from farm.ir import Array
from farm.runtime.abi import Status, Stop, status_error, too_large
from farm.runtime.bytecode import Bytecode, Cause, Fault, Register, Request, Text
from farm.runtime.code import LinkedCode
from farm.runtime.libc import CodePages, math_table
from farm.runtime.memory import address, allocate, dense, zeros
from farm.runtime.runner import load_runner

# As plain numbers, which index faster.
_THREADS, _POOL, _COUNTER = map(int, (Register.THREADS, Register.POOL, Register.COUNTER))
_REQUEST, A, B, C = map(int, (Register.REQUEST, Register.A, Register.B, Register.C))
_LAST_FOR_CALLER = int(Request.SEED)


class Executable:
    """Bytecode, and the machine code and the weights that it refers to. All runs share it."""

    def __init__(self, bytecode: Bytecode, linked: LinkedCode, weights: Sequence[Array]) -> None:
        self.bytecode, self.runner = bytecode, load_runner(linked.runner)
        self.code, self.registers = array("q", bytecode.code), array("q", bytecode.registers)
        self._kernels, self._weights = CodePages(linked.kernels.image), list(map(dense, weights))
        registers, layout = self.registers, bytecode.layout
        registers[Register.PARALLEL] = self.runner.parallel
        registers[Register.MATH] = ctypes.addressof(math_table())
        registers[Register.CODE] = self.code.buffer_info()[0]
        for n, weight in enumerate(self._weights, layout.weights):
            registers[n] = address(weight)
        for n, offset in enumerate(linked.kernels.entries, layout.kernels):
            registers[n] = self._kernels.address + offset


class Machine:
    """Registers and the blocks of memory that they point to, for one run at a time."""

    _advance: Callable[[], int]  # follows the code from the counter on, and gives a `Status` or a `Stop`

    def __init__(self, bytecode: Bytecode, registers: Sequence[int]) -> None:
        self.bytecode, self.registers = bytecode, array("q", registers)
        self.registers[Register.REGISTERS] = self.registers.buffer_info()[0]
        self._working: dict[int, Array] = {}  # by address
        self._state: dict[int, Any] = {}

    @property
    def held(self) -> int:
        """The bytes of working memory."""
        return sum(block.size for block in self._working.values())

    def take_working_memory(self, other: Self) -> None:
        scratch = slice(Register.SCRATCH, Register.SCRATCH_NEEDED)
        for part in (scratch, slice(len(Register), self.bytecode.layout.working)):
            self.registers[part] = other.registers[part]
        self._working, other._working = other._working, {}

    def twin(self) -> Machine:
        """A machine with a copy of the registers, and the code that they point to, but none of the blocks."""
        raise NotImplementedError

    def start(self, entry: int) -> int:
        """Run until the code is done, or has a `Request` that only the caller can serve. Gives that."""
        self.registers[_COUNTER] = entry - 1
        return self.resume()

    def resume(self) -> int:
        registers = self.registers
        while True:
            registers[_COUNTER] += 1
            while status := self._advance():
                self._stopped(status)
            if (request := registers[_REQUEST]) <= _LAST_FOR_CALLER:
                return request
            self._serve(request)

    def run_main(self, arguments: Sequence[int]) -> None:
        """Run the routine alone, on the symbols' values and then the inputs' and outputs' addresses."""
        first = self.bytecode.layout.arguments
        self.registers[first : first + len(arguments)] = array("q", arguments)
        self.start(self.bytecode.entries.main)

    def _serve(self, request: int) -> None:
        registers = self.registers
        if request == Request.ALLOCATE:
            registers[A] = self._allocate(registers[A])
        elif request == Request.ALLOCATE_STATE:
            start, block = self._zeros(registers[A])
            self._state[start], registers[A] = block, start
        elif request == Request.FREE:
            self._free(registers[A])
        elif registers[C]:
            self._copy(registers[A], registers[B], registers[C])

    def _allocate(self, size: int) -> int:
        block = allocate(size or 1)  # an empty block could share its address with another
        self._working[address(block)] = block
        return address(block)

    def _zeros(self, size: int) -> tuple[int, object]:
        block = zeros(size or 1)
        return address(block), block

    def _free(self, start: int) -> None:
        self._working.pop(start, None)
        self._state.pop(start, None)

    def _copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def _stopped(self, status: int) -> None:
        if status == Stop.OVERFLOW:
            raise too_large()
        if status == Stop.UNKNOWN_OPCODE:
            opcode = array("q", self.bytecode.code)[4 * self.registers[_COUNTER]]
            problem = f"the bundle's runner does not know the opcode {opcode}"
            raise FarmError(problem, hint="build it again with farm submit")
        fault = self._fault()
        error = FarmError(
            self._text(fault.message) or status_error(status).message,
            place=fault.place or None,
            details=self._details(fault),
            hint=fault.hint or None,
        )
        if fault.cause == Cause.INPUT:
            self.registers[_COUNTER] = self.bytecode.entries.explain
            if self._advance() == Stop.UNMET:
                error.details.append(f"{self._fault().place}: {self._text(self._fault().message)}")
        raise error

    def _fault(self) -> Fault:
        faults = self.bytecode.faults
        return faults[bisect_left(faults, self.registers[_COUNTER], key=attrgetter("last"))]

    def _details(self, fault: Fault) -> list[str]:
        return [self._text(fault.detail)] if fault.detail else []

    def _text(self, text: Text) -> str:
        return "".join(part if isinstance(part, str) else str(self.registers[part]) for part in text)


class CpuMachine(Machine):
    """`threads` and `openmp` choose the pool. Every few milliseconds, `paused` gets the counter."""

    def __init__(self, executable: Executable, threads: int, registers: Sequence[int] | None = None) -> None:
        super().__init__(executable.bytecode, registers or executable.registers)
        self._executable, self._pool = executable, executable.runner.pool
        self._advance = partial(executable.runner.run, ctypes.c_void_p(self.registers[Register.REGISTERS]))
        self.threads, self.openmp = threads, tuple[int | None, ...]()
        self.paused: Callable[[int], None] | None = None

    def twin(self) -> Machine:
        return CpuMachine(self._executable, self.threads, self.registers)

    def start(self, entry: int) -> int:
        registers = self.registers
        registers[_THREADS], registers[_POOL] = self.threads, self._pool(self.threads, self.openmp)
        return Machine.start(self, entry)

    def _stopped(self, status: int) -> None:
        registers = self.registers
        if status == Stop.PAUSED:
            if self.paused:
                self.paused(registers[_COUNTER])
        elif status == Status.NEEDS_SCRATCH:
            old = registers[Register.SCRATCH]
            registers[Register.SCRATCH] = registers[Register.SCRATCH_SIZE] = 0
            self._free(old)
            registers[Register.SCRATCH] = self._allocate(registers[Register.SCRATCH_NEEDED])
            registers[Register.SCRATCH_SIZE] = registers[Register.SCRATCH_NEEDED]
        else:
            super()._stopped(status)
