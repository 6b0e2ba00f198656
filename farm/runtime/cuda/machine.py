"""Running bytecode for a GPU. Such a bundle has no runner, so Python interprets the code around the plan."""

from __future__ import annotations

import operator
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

from farm.errors import FarmError
from farm.runtime.abi import Opcode, Stop
from farm.runtime.bytecode import Bytecode, Register, Request
from farm.runtime.cuda.device import device
from farm.runtime.cuda.executable import GpuExecutable
from farm.runtime.cuda.memory import Stream, zeros
from farm.runtime.cuda.workspace import GpuWorkspace
from farm.runtime.machine import A, Machine

_ARITHMETIC: dict[int, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.FLOOR_DIVIDE: lambda a, b: a // max(b, 1),
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
}


def interpret(code: Sequence[int], saved: array[int]) -> int:
    """What `farm_run` does, for code that launches nothing."""
    # On a copy, so that an interrupt cannot fall between two instructions.
    registers, status = saved.tolist(), 0
    counter = registers[Register.COUNTER]
    while True:
        opcode, a, b, c = code[4 * counter : 4 * counter + 4]
        if opcode in _ARITHMETIC:
            registers[a] = _ARITHMETIC[opcode](registers[b], registers[c])
            if not -(2**63) <= registers[a] < 2**63:
                return Stop.OVERFLOW
        elif opcode == Opcode.JUMP:
            counter = counter if registers[b] == registers[c] else registers[a] - 1
        elif opcode == Opcode.RETURN or registers[b] > registers[c]:
            status = Stop.UNMET if opcode == Opcode.REQUIRE else 0
            break
        counter += 1
    registers[Register.COUNTER] = counter
    saved[:] = array("q", registers)
    return status


class GpuMachine(Machine):
    def __init__(
        self, bytecode: Bytecode, executable: GpuExecutable, registers: Sequence[int] | None = None
    ) -> None:
        super().__init__(bytecode, registers or array("q", bytecode.registers))
        self._executable = executable
        self._advance = partial(interpret, memoryview(bytecode.code).cast("q"), self.registers)
        self.workspace: GpuWorkspace | None = None

    def twin(self) -> Machine:
        return GpuMachine(self.bytecode, self._executable, self.registers)

    def take_working_memory(self, other: Self) -> None:
        self.workspace, other.workspace = other.workspace, None

    def _serve(self, request: int) -> None:
        if request == Request.RUN_PLAN:
            self._run_plan()
        elif request == Request.FIND_CELL:
            assert self.workspace
            self.registers[A] = self.workspace.cell(self.registers[A])
        else:
            super()._serve(request)

    def _run_plan(self) -> None:
        executable = self._executable
        workspace, self.workspace = self.workspace, None  # one that fails cannot be used again
        if not workspace:
            with device().current():
                workspace = GpuWorkspace(executable)
        first, symbols = self.bytecode.layout.arguments, len(executable.symbols)
        count = symbols + len(executable.inputs) + len(executable.outputs)
        try:
            workspace.run(self.registers[first : first + count].tolist())
        except FarmError as error:
            error.details += self._details(self._fault()) if error.place and not error.hint else ()
            raise
        self.workspace = workspace
        self.registers[first : first + symbols] = array("q", workspace.sizes())

    def _zeros(self, size: int) -> tuple[int, object]:
        with device().current():
            block = zeros(size, Stream())
        return block.address, block

    def _copy(self, destination: int, source: int, size: int) -> None:
        device().copy(destination, source, size)
