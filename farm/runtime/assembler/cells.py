"""Bytecode for memory that grows when a run needs more, and is given back when runs have shrunk.

A request can fail or be interrupted, so a cell is only ever changed between two requests.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from farm.runtime.abi import Opcode
from farm.runtime.assembler.builder import Builder, Operand, Value
from farm.runtime.bytecode import Register, Request
from farm.runtime.memory import KEPT_BYTES, SLACK

_SMALL_RUNS = 2  # after which working memory is given back


class Cell(NamedTuple):
    address: Value
    size: Value

    @staticmethod
    def new(code: Builder) -> Cell:
        return Cell(code.variable(), code.variable())

    def replace(self, address: Operand = 0, size: Operand = 0) -> None:
        """Take another block, or none, and free the old one."""
        code = self.address.code
        old = code.copy(self.address)
        code.set_all(self, (address, size))
        code.request(Request.FREE, old)

    def reserve(self, size: Operand, request: Request, *, doubles: bool, keeps: bool = False) -> None:
        """Make room for `size` bytes. Doubling lets a cell that keeps growing do so in linear time."""
        code = self.address.code
        with code.if_less(self.size, size):
            wanted = code.maximum(size, self.size * 2) if doubles else size
            if not keeps:
                self.replace()
            block = code.copy(code.request(request, wanted))
            if keeps:
                code.request(Request.COPY, block, self.address, self.size)
            self.replace(block, wanted)

    def swap(self, other: Cell) -> None:
        self.address.code.set_all((*self, *other), (*other, *self))


class WorkingMemory:
    """The arena, the plan's cells and the kernels' scratch, and how much of each this run has needed."""

    def __init__(self, code: Builder, cells: Iterable[int]) -> None:
        self._code = code
        self._scratch = Cell(code.fixed[Register.SCRATCH], code.fixed[Register.SCRATCH_SIZE])
        self.arena, self.cells = Cell.new(code), {number: Cell.new(code) for number in cells}
        self._needs = {x: code.variable() for x in (self._scratch, self.arena, *self.cells.values())}
        self._small_runs = code.variable()

    def reserve(self, cell: Cell, size: Operand) -> None:
        self._note(cell, size)
        cell.reserve(size, Request.ALLOCATE, doubles=cell != self.arena, keeps=cell != self.arena)

    def note_scratch(self) -> None:
        """Call this after each launch."""
        self._note(self._scratch, self._code.fixed[Register.SCRATCH_NEEDED])

    def _note(self, cell: Cell, size: Operand) -> None:
        self._code.emit(Opcode.MAXIMUM, self._needs[cell], self._needs[cell], size)

    def end_run(self) -> None:
        """Free all of it if it is large, and the latest runs needed only a small part."""
        code = self._code
        held, needed = sum(cell.size for cell in self._needs), sum(self._needs.values())
        earlier = code.copy(self._small_runs)
        with code.if_less(code.maximum(needed * SLACK, KEPT_BYTES), held):
            code.set(self._small_runs, earlier + 1)
        with code.if_equal(self._small_runs, earlier):
            code.set(self._small_runs, 0)
        with code.if_equal(self._small_runs, _SMALL_RUNS):
            for cell in self._needs:
                cell.replace()
        for need in self._needs.values():
            code.set(need, 0)
