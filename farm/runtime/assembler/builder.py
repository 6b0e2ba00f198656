"""Writing bytecode: registers with arithmetic operators, conditions, checks and requests."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import reduce
from itertools import chain, pairwise
from operator import add, mul
from typing import TypeAlias

from farm.errors import FarmError
from farm.ir import Dim, Symbol
from farm.ir.dims import Binary, FloorDiv, Max, Min
from farm.runtime.abi import CONVENTION, Opcode, too_large
from farm.runtime.bytecode import Bytecode, Cause, Entries, Fault, Layout, Port, Register, Request, Text

_OPCODES: dict[type[Binary], Opcode] = {
    FloorDiv: Opcode.FLOOR_DIVIDE,
    Min: Opcode.MINIMUM,
    Max: Opcode.MAXIMUM,
}


class Value:
    """A register. An operator emits the instruction that computes its result, into a new register."""

    __slots__ = ("code", "number")

    def __init__(self, code: Builder, number: int) -> None:
        self.code, self.number = code, number

    def __add__(self, other: Operand) -> Value:
        return self if other == 0 else self.code.apply(Opcode.ADD, self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if other == 1 else self.code.apply(Opcode.MULTIPLY, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Value:
        return self + other * -1

    def __floordiv__(self, other: Operand) -> Value:
        return self if other == 1 else self.code.apply(Opcode.FLOOR_DIVIDE, self, other)


Operand: TypeAlias = Value | int
Words: TypeAlias = Sequence[str | Operand]  # a message, which shows each operand's value


def listed(sizes: Sequence[Operand]) -> Words:
    return ["[", *[*chain.from_iterable((", ", size) for size in sizes)][1:], "]"]


def filled(template: str, sizes: Iterable[Operand]) -> Words:
    """The text with each "{}" replaced by the next size."""
    first, *rest = template.split("{}")
    return [first, *chain.from_iterable(zip(sizes, rest, strict=False))]


def product(factors: Iterable[Operand]) -> Operand:
    return reduce(mul, factors, 1)


def rounded_up(size: Operand, multiple: int) -> Operand:
    return (size + (multiple - 1)) // multiple * multiple


class Builder:
    """Constants are the first values of registers, so fixed sizes cost no arithmetic."""

    def __init__(self, abi: int) -> None:
        """`abi` is the version of the calling convention that the runner follows."""
        self._abi, self._opcodes = abi, CONVENTION.reader(abi)
        self.code, self.registers = array("q"), array("q")
        self.faults: list[Fault] = []
        self.fixed = self.variables(len(Register))
        self.symbols: dict[Symbol, Value] = {}
        self._constants: dict[int, Value] = {}
        self._computed: dict[Dim, Operand] = {}  # valid until a symbol changes, or a jump arrives

    @property
    def here(self) -> int:
        """The number of the next instruction."""
        return len(self.code) // 4

    def variable(self, first: int = 0) -> Value:
        if first.bit_length() > 63:
            raise too_large()
        self.registers.append(first)
        return Value(self, len(self.registers) - 1)

    def variables(self, count: int) -> list[Value]:
        """Consecutive registers."""
        return [self.variable() for _ in range(count)]

    def emit(self, opcode: Opcode, a: Operand, b: Operand, c: Operand) -> None:
        if opcode not in self._opcodes:
            raise FarmError(
                f"the plan needs the instruction {opcode.name}, which the bundle's runner lacks: "
                f"it has version {self._abi} of the calling convention",
                hint="build it again with farm submit",
            )
        self.code.extend((opcode, self._number(a), self._number(b), self._number(c)))

    def _number(self, operand: Operand) -> int:
        if isinstance(operand, Value):
            return operand.number
        if operand not in self._constants:
            self._constants[operand] = self.variable(operand)
        return self._constants[operand].number

    def apply(self, opcode: Opcode, b: Operand, c: Operand) -> Value:
        self.emit(opcode, result := self.variable(), b, c)
        return result

    def maximum(self, a: Operand, b: Operand) -> Operand:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.apply(Opcode.MAXIMUM, a, b)

    def copy(self, value: Operand) -> Value:
        return self.apply(Opcode.ADD, value, 0)

    def set(self, variable: Value, value: Operand) -> None:
        self.emit(Opcode.ADD, variable, value, 0)

    def set_all(self, variables: Iterable[Value], values: Iterable[Operand]) -> None:
        """A parallel move: each variable gets what its value was before any of them changed."""
        saved = [x if isinstance(x, int) else self.copy(x) for x in values]
        for variable, value in zip(variables, saved, strict=True):
            self.set(variable, value)
        self.forget()

    def dim(self, dim: Dim) -> Operand:
        """A formula over `symbols`, which is computed where it is first needed."""
        if isinstance(dim, int | Symbol):
            return dim if isinstance(dim, int) else self.symbols[dim]
        if dim not in self._computed:
            if isinstance(dim, Binary):
                self._computed[dim] = self.apply(_OPCODES[type(dim)], self.dim(dim.left), self.dim(dim.right))
            else:
                terms = [product([factor, *map(self.dim, atoms)]) for atoms, factor in dim.terms.items()]
                self._computed[dim] = reduce(add, terms)
        return self._computed[dim]

    def forget(self) -> None:
        """Call this after changing a symbol."""
        self._computed.clear()

    def entry(self) -> int:
        """The next instruction, as one that can be reached from elsewhere."""
        self.forget()
        return self.here

    def place(self, label: Value) -> None:
        self.registers[label.number] = self.entry()

    def jump(self, label: Value, unless: tuple[Operand, Operand] = (0, 1)) -> None:
        """`unless` is two operands that are equal."""
        self.emit(Opcode.JUMP, label, *unless)

    @contextmanager
    def if_equal(self, a: Operand, b: Operand) -> Iterator[None]:
        self.jump(end := self.variable(), unless=(a, b))
        yield
        self.place(end)

    def if_less(self, a: Operand, b: Operand) -> AbstractContextManager[None]:
        return self.if_equal(self.maximum(a + 1, b), b)

    @contextmanager
    def counting(self, count: Operand) -> Iterator[Value]:
        index, start = self.copy(0), self.variable()
        self.place(start)
        with self.if_less(index, count):
            yield index
            self.emit(Opcode.ADD, index, index, 1)
            self.jump(start)

    def request(self, request: Request, *operands: Operand) -> Value:
        """Gives the register A, which the next request overwrites."""
        for register, value in zip(self.fixed[Register.REQUEST :], (request, *operands), strict=False):
            self.set(register, value)
        self.emit(Opcode.RETURN, 0, 0, 0)
        return self.fixed[Register.A]

    def ordered(self, *values: Operand) -> None:
        """Stop unless each value is at most the next. A call of `blame` must follow."""
        for a, b in pairwise(values):
            self.emit(Opcode.REQUIRE, 0, a, b)

    def equal(self, a: Operand, b: Operand) -> None:
        self.ordered(a, b, a)

    def blame(self, cause: Cause, place: str, message: Words, detail: Words = (), hint: str = "") -> None:
        """Say what it means if the code stops at any check or launch since the last call."""
        self.faults.append(Fault(self.here - 1, cause, place, _text(message), _text(detail), hint))

    def finish(
        self,
        entries: Entries,
        layout: Layout,
        has_state: bool,
        inputs: Iterable[Port],
        outputs: Iterable[Port],
    ) -> Bytecode:
        code, registers, faults = self.code.tobytes(), self.registers.tobytes(), tuple(self.faults)
        return Bytecode(code, registers, entries, layout, has_state, tuple(inputs), tuple(outputs), faults)


def _text(words: Words) -> Text:
    return tuple(x.number if isinstance(x, Value) else str(x) for x in words)
