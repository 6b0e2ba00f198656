"""Bytecode for a session's state, which lives in the session's own registers.

A step changes nothing that the next would notice until `commit`, which cannot fail or pause. The exception
is state of a fixed size that kernels overwrite: the session is marked as spoilt while they run.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from farm.ir import Dim, Symbol
from farm.ir.dims import as_multiple
from farm.runtime.assembler.builder import Builder, Operand, Value, Words, listed, product, rounded_up
from farm.runtime.assembler.cells import Cell
from farm.runtime.assembler.outputs import FindCell, bytes_of, fill, is_late, shape_of
from farm.runtime.assembler.routine import RoutineCode
from farm.runtime.assembler.sizes import Known, require_in_range
from farm.runtime.assembler.tensors import Named, Tensors
from farm.runtime.bytecode import Cause, Register, Request

CAPACITY_STEP = 128  # rows
ALIGNMENT = 256  # of each tensor, which suits GPUs too


class _Held(NamedTuple):
    """A tensor that is updated in place. All are in one block, so that it is large enough for huge pages."""

    input: Named
    output: Named
    axis: int | None  # which grows
    shape: list[Value]  # at the first step
    address: Value


class _Replaced(NamedTuple):
    """A tensor whose next value is written to `spare`, which then changes places with `current`."""

    input: Named
    output: Named
    shape: list[Value]
    following: list[Value]  # the next value's shape
    current: Cell
    spare: Cell


class StateCode:
    """Without state, this is still the code of a session, whose steps are independent."""

    def __init__(self, code: Builder, tensors: Tensors) -> None:
        self._code, self._tensors, self._growth = code, tensors, tensors.growth
        self._has_started, self._is_spoilt, self._capacity, self._next_capacity = code.variables(4)
        self._block = Cell.new(code)
        self._held = [
            _Held(x, y, axis, code.variables(len(x.shape)), code.variable())
            for (x, y), axis in zip(tensors.held, tensors.growing_axes, strict=True)
        ]
        self._replaced = [
            _Replaced(
                x,
                y,
                code.variables(len(x.shape)),
                code.variables(len(y.shape)),
                Cell.new(code),
                Cell.new(code),
            )
            for x, y in tensors.replaced
        ]
        dims = (dim for x, _ in (*tensors.held, *tensors.replaced) for dim in x.shape)
        symbols = dict.fromkeys(found[0] for dim in dims if (found := as_multiple(dim)))
        self.known = {symbol: Known(code.variable(), self._has_started) for symbol in symbols}
        self.length = code.variable()
        if self._growth:
            self.known[self._growth.length] = Known(self.length, 1)
        self._following = {symbol: code.variable() for symbol in self.known}

    @property
    def detail(self) -> Words:
        """For the message of a node that fails."""
        if not self._growth:
            return ()
        following = self._following[self._growth.length]
        return ["this step takes the session from ", self.length, " to ", following, " tokens"]

    def require_usable(self) -> None:
        if None in self._tensors.growing_axes:
            self._code.ordered(self._is_spoilt, 0)
            problem = "a step that failed or was interrupted may have overwritten the state"
            self._code.blame(Cause.SPOILT, "", [problem], hint="reset the session")

    def check(self) -> None:
        """Once the inputs have given the symbols their values: check the state, and choose its capacity."""
        code, growth = self._code, self._growth
        if growth:
            needed = self.length + code.dim(growth.added)
            code.set(self._next_capacity, self._capacity * self._has_started)
            with code.if_less(self._next_capacity, needed):  # by half again, which takes linear time in all
                code.set(self._next_capacity, rounded_up(needed + needed // 2, CAPACITY_STEP))
            code.set_all([code.symbols[growth.spare]], [self._next_capacity - needed])
        if self._held or self._replaced:
            with code.if_equal(self._has_started, 0):
                self._choose_first_shapes()
        for tensor, axis, size in self._formulas():
            code.equal(size, expected := code.dim(dim := tensor.shape[axis]))
            need = f", but these inputs need {self._tensors.text(dim)}, which is "
            self._blame(tensor, [f"axis {axis} is ", size, need, expected])
        for symbol, following in self._following.items():
            code.set(following, code.symbols[symbol])
        if growth:
            require_in_range(code, growth.length, self.length)
            limits = f", but {self._tensors.limits(growth.length)}"
            code.blame(Cause.STATE, "", ["the session's length is ", self.length, limits])
            code.set(self._following[growth.length], needed)

    def _choose_first_shapes(self) -> None:
        code = self._code
        tensors: list[_Held | _Replaced] = [*self._held, *self._replaced]
        for x in tensors:
            for size, dim, after in zip(x.shape, x.input.shape, x.output.shape, strict=True):
                # An axis that grows starts empty, whatever the inputs imply.
                is_empty = isinstance(x, _Replaced) and _is_formula(dim) and dim != after
                code.set(size, 0 if is_empty else code.maximum(code.dim(dim), 0))

    def _formulas(self) -> Iterator[tuple[Named, int, Value]]:
        """Each axis of the state that is a formula, other than the caches' capacity."""
        tensors: list[_Held | _Replaced] = [*self._replaced, *self._held]
        for x in tensors:
            for axis, (dim, size) in enumerate(zip(x.input.shape, x.shape, strict=True)):
                if _is_formula(dim) and not (isinstance(x, _Held) and axis == x.axis):
                    yield x.input, axis, size

    def prepare(self, routine: RoutineCode) -> None:
        """Make room for this step, and pass the state to the routine."""
        code = self._code
        if self._held:
            room = (self._capacity + 1) * self._has_started  # none before the first step
            with code.if_less(room, self._next_capacity + 1):
                self._block.replace(*self._move_held(self._next_capacity))
        for held in self._held:
            code.set(routine.inputs[held.input.position], held.address)
            code.set(routine.outputs[held.output.position], held.address)
        for x in self._replaced:
            with code.if_equal(self._has_started, 0):
                x.current.replace(*self._allocate(bytes_of(x.input, x.shape)))
            code.set(routine.inputs[x.input.position], x.current.address)
            if not is_late(x.output):
                self._make_room(x)
                code.set(routine.outputs[x.output.position], x.spare.address)
        if None in self._tensors.growing_axes:
            code.set(self._is_spoilt, 1)

    def _allocate(self, size: Operand) -> tuple[Value, Operand]:
        return self._code.copy(self._code.request(Request.ALLOCATE_STATE, size)), size

    def _make_room(self, x: _Replaced) -> None:
        for register, size in zip(x.following, shape_of(self._code, x.output), strict=True):
            self._code.set(register, size)
        x.spare.reserve(bytes_of(x.output, x.following), Request.ALLOCATE_STATE, doubles=True)

    def _move_held(self, capacity: Value) -> tuple[Value, Operand]:
        """Copy the held state to a new block, in which each cache has so many rows. Gives the block."""
        code, offsets = self._code, []
        parts: list[tuple[Operand, ...]] = []
        total: Operand = 0
        for x in self._held:
            # Each tensor is taken as [outer, rows, row], and one that does not grow as a single row.
            if x.axis is None:
                parts.append((1, bytes_of(x.input, x.shape), 1, 1, 1))
            else:
                outer, row = product(x.shape[: x.axis]), bytes_of(x.input, x.shape[x.axis + 1 :])
                parts.append((outer, row, capacity, self._capacity, self.length))
            offsets.append(total)
            total += rounded_up(product(parts[-1][:3]), ALIGNMENT)
        block, _ = self._allocate(total)
        addresses = [block + offset for offset in offsets]
        with code.if_equal(self._has_started, 1):
            for x, address, (outer, row, rows, old, used) in zip(self._held, addresses, parts, strict=True):
                with code.counting(outer) as n:
                    code.request(
                        Request.COPY, address + n * rows * row, x.address + n * old * row, used * row
                    )
        code.set_all([self._capacity, *(x.address for x in self._held)], [capacity, *addresses])
        return block, total

    def finish(self, find_cell: FindCell) -> None:
        """Collect and check the replaced state's next values."""
        code = self._code
        for x in self._replaced:
            if is_late(x.output):
                assert x.output.buffer
                self._make_room(x)
                fill(code, x.spare.address, find_cell(x.output.buffer.index), x.output, x.following)
        found: set[Symbol] = set()
        for x in self._replaced:
            self._check_next_value(x, found)

    def commit(self) -> None:
        code = self._code
        for x in self._replaced:
            x.current.swap(x.spare)
            code.set_all(x.shape, x.following)
        for symbol, known in self.known.items():
            code.set(known.value, self._following[symbol])
        code.set_all([self._has_started, self._is_spoilt], [1, 0])

    def _check_next_value(self, x: _Replaced, found: set[Symbol]) -> None:
        """It is an error if the next step could not take it. Its shape gives the symbols not yet `found`."""
        code, axes = self._code, list(zip(x.input.shape, x.following, strict=True))
        for dim, size in axes:
            if (multiple := as_multiple(dim)) and (symbol := multiple[0]) not in found:
                found.add(symbol)
                code.set(self._following[symbol], size // multiple[1])
                require_in_range(code, symbol, self._following[symbol])
                limits = f", but {self._tensors.limits(symbol)}"
                self._blame(x.input, ["it has grown to ", *listed(x.following), limits])
        for dim, size in axes:
            if multiple := as_multiple(dim):
                code.equal(size, self._following[multiple[0]] * multiple[1])
            elif isinstance(dim, int):
                code.equal(size, dim)
        problem = [f'its output "{x.output.name}" is ', *listed(x.following), ", which the input cannot be"]
        self._blame(x.input, problem)

    def truncate(self) -> None:
        code, wanted = self._code, self._code.fixed[Register.A]
        self.require_usable()
        others = [*(x.input for x in self._held if x.axis is None), *(x.input for x in self._replaced)]
        if others or not self._growth:
            cause = f'the state "{others[0].name}" keeps no history' if others else "it has no state"
            code.ordered(1, 0)
            problem = f"the session cannot be cut back: {cause}"
            code.blame(Cause.STATE, "", [problem], hint="copy it beforehand, or reset it")
        code.ordered(0, wanted, self.length)
        start = "the length must be a whole number from 0 to the session's "
        code.blame(Cause.STATE, "", [start, self.length, ", not ", wanted])
        code.set(self.length, wanted)

    def copy(self) -> None:
        """The registers are a copy of another session's, whose blocks are read but never freed."""
        code = self._code
        self.require_usable()
        sources = [code.copy(x.current.address) for x in self._replaced]
        for cell in (self._block, *(cell for x in self._replaced for cell in (x.current, x.spare))):
            code.set_all(cell, (0, 0))
        with code.if_equal(self._has_started, 1):
            if self._held:
                self._block.replace(*self._move_held(self._capacity))
            for x, source in zip(self._replaced, sources, strict=True):
                x.current.replace(*self._allocate(bytes_of(x.input, x.shape)))
                fill(code, x.current.address, source, x.input, x.shape)

    def _blame(self, tensor: Named, message: Words) -> None:
        self._code.blame(Cause.STATE, f'state "{tensor.name}"', message)


def _is_formula(dim: Dim) -> bool:
    """Whether it is like `total - new`, so that the state's own size gives no symbol a value."""
    return not isinstance(dim, int) and not as_multiple(dim)
