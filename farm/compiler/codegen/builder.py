"""A small typed builder of LLVM IR text.

No LLVM pass runs on the result, so the builder does their two useful jobs itself: a pure instruction
is written once, and in the outermost loop where its operands exist.

A load is pure too, given the *version* of the memory that it reads. A store, a barrier, and the head of a
loop that stores each begin a new version:

    a = load x[0]        version 0
    loop, writing x:     version 1, made in the loop
        b = load x[0]    differs from a, and stays in the loop
        c = load y[0]    hoisted, since nothing here writes y
        store x[i]       version 2
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

from farm.ir import DType
from farm.ir.target import Target

_SCALARS = {dtype: f"i{dtype.size * 8}" for dtype in DType} | {
    DType.BOOL: "i1",
    DType.FLOAT32: "float",
    DType.FLOAT64: "double",
}

Operand: TypeAlias = "Value | float"


@cache
def type_text(dtype: DType | None, lanes: int = 1) -> str:
    """`None` is a pointer. The 16-bit floats are held as integers: not every CPU can convert them."""
    scalar = "ptr" if dtype is None else _SCALARS[dtype]
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _literal(value: float, dtype: DType) -> str:
    if (scalar := _SCALARS[dtype]) in ("float", "double"):
        if scalar == "float" and math.isfinite(value):
            (value,) = struct.unpack("f", struct.pack("f", value))
        return f"0x{struct.pack('>d', value).hex()}"
    return str(int(value))


@dataclass(eq=False)
class Region:
    """A function's or a loop's body. Its lines stay open to hoisted code while an inner loop is written."""

    depth: int
    label: str
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)
    writes: Collection[Hashable] | None = None  # of a loop: the memories that its body may store to


def _binary(
    on_float: str, signed: str, unsigned: str = "", *, swapped: bool = False
) -> Callable[[Value, Operand], Value]:
    def operator(left: Value, right: Operand) -> Value:
        f = left.function
        if isinstance(right, Value) and right.lanes == left.lanes:
            a, b = (right, left) if swapped else (left, right)
        else:
            a, b = f.matched(right, left) if swapped else f.matched(left, right)
        code = on_float if a.dtype.is_float else signed if a.dtype.is_signed else unsigned or signed
        return f.pure(DType.BOOL if "cmp" in code else a.dtype, a.lanes, f"{code} {a} , {b.text}", a, b)

    return operator


@dataclass(eq=False, slots=True)  # a frozen one takes three times as long to make
class Value:
    function: Function
    region: Region
    text: str
    element: DType | None
    lanes: int
    number: float | None = None  # of a constant that is the same in every lane

    @property
    def dtype(self) -> DType:
        assert self.element is not None
        return self.element

    @property
    def type(self) -> str:
        return type_text(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{type_text(self.element, self.lanes)} {self.text}"

    # A product may fuse into an addition, but not into a subtraction: `x*s - max(x*s)` must reach zero.
    __add__ = __radd__ = _binary("fadd contract", "add")
    __mul__ = __rmul__ = _binary("fmul contract", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _binary("fdiv", "sdiv", "udiv"), _binary("fdiv", "sdiv", "udiv", swapped=True)
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr", "lshr")
    __lt__, __gt__ = _binary("fcmp olt", "icmp slt", "icmp ult"), _binary("fcmp ogt", "icmp sgt", "icmp ugt")
    __le__, __ge__ = _binary("fcmp ole", "icmp sle", "icmp ule"), _binary("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        return (
            self.function.pure(self.dtype, self.lanes, f"fneg {self}", self)
            if self.dtype.is_float
            else 0 - self
        )

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype is DType.BOOL else -1)

    def convert(self, instruction: str, to: DType) -> Value:
        if _SCALARS[to] == _SCALARS[self.dtype]:
            return Value(self.function, self.region, self.text, to, self.lanes)
        return self.function.pure(
            to, self.lanes, f"{instruction} {self} to {type_text(to, self.lanes)}", self
        )

    def bitcast(self, to: DType) -> Value:
        return self.convert("bitcast", to)

    def reinterpret(self, to: DType) -> Value:
        """The same bits, in lanes of another size."""
        lanes = self.lanes * self.dtype.size // to.size
        return self.function.pure(to, lanes, f"bitcast {self} to {type_text(to, lanes)}", self)

    def select(self, a: Operand, b: Operand) -> Value:
        """`a` where this is true, else `b`."""
        f = self.function
        a, b = f.matched(a, b, lanes=self.lanes)
        if self.number is not None:
            return a if self.number else b
        if not f.target.selects_bytes and self.lanes > 1 and a.element in (DType.INT8, DType.UINT8):
            wide = self.select(a.convert("zext", DType.UINT16), b.convert("zext", DType.UINT16))
            return wide.convert("trunc", a.dtype)
        return f.pure(a.element, a.lanes, f"select {self}, {a}, {b}", self, a, b)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result all have one type."""
        operands = self.function.matched(self, *others)
        return self.function.call(f"llvm.{name}", self.dtype, operands[0].lanes, *operands)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        f, other = self.function, other or self
        if len(lanes) == 1:
            return f.pure(self.element, 1, f"extractelement {self}, i32 {lanes[0]}", self)
        mask = f"<{len(lanes)} x i32> <i32 {', i32 '.join(map(str, lanes))}>"
        return f.pure(self.element, len(lanes), f"shufflevector {self}, {other}, {mask}", self, other)


@dataclass
class Loop:
    counter: Value
    # The body replaces these with the next iteration's; after the loop they hold the results.
    carried: list[Value]
    metadata: str = ""  # for the branch that repeats it


class Function:
    """One LLVM function under construction. Intrinsics need no declaration: the parser infers it."""

    def __init__(self, header: str, target: Target) -> None:
        self.target = target
        self._header = header
        self._regions = [Region(0, "entry")]
        self._serial, self._version_numbers = itertools.count(), itertools.count()
        self._versions: dict[Hashable, Value] = {}  # of each memory that may have been written

    def named(self, text: str, element: DType | None, lanes: int = 1) -> Value:
        """An argument or a global."""
        return Value(self, self._regions[0], text, element, lanes)

    def constant(self, number: float, dtype: DType, lanes: int = 1) -> Value:
        text = _literal(number, dtype)
        text = text if lanes == 1 else f"splat ({_SCALARS[dtype]} {text})"
        return Value(self, self._regions[0], text, dtype, lanes, number)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        text = ", ".join(f"{_SCALARS[dtype]} {_literal(number, dtype)}" for number in numbers)
        return self.named(f"<{text}>", dtype, len(numbers))

    def pack(self, scalars: Sequence[Value]) -> Value:
        vector = self.named("poison", scalars[0].element, len(scalars))
        for lane, x in enumerate(scalars):
            vector = self.pure(x.element, vector.lanes, f"insertelement {vector}, {x}, i32 {lane}", vector, x)
        return vector

    def splat(self, x: Value, lanes: int) -> Value:
        if x.lanes == lanes:
            return x
        if x.number is not None:
            return self.constant(x.number, x.dtype, lanes)
        vector = type_text(x.element, lanes)
        first = self.pure(x.element, lanes, f"insertelement {vector} poison, {x}, i32 0", x)
        text = f"shufflevector {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.pure(x.element, lanes, text, first)

    def matched(self, *operands: Operand, lanes: int = 1) -> list[Value]:
        """Operands of one type: numbers become constants, and scalars vectors."""
        for x in reversed(operands):
            if isinstance(x, Value):
                first, lanes = x, x.lanes if x.lanes > lanes else lanes
        return [
            self.splat(x, lanes) if isinstance(x, Value) else self.constant(x, first.dtype, lanes)
            for x in operands
        ]

    def pure(
        self, element: DType | None, lanes: int, instruction: str, *operands: Value, version: str = ""
    ) -> Value:
        region = self._regions[0]
        for operand in operands:
            if operand.region.depth > region.depth:
                region = operand.region
        key = instruction + version
        known = region.known.get(key)
        if known is None:
            known = region.known[key] = self._append(region, element, lanes, instruction)
        return known if known.element is element else Value(self, region, known.text, element, lanes)

    def call(self, name: str, element: DType, lanes: int, *operands: Value) -> Value:
        """Call an intrinsic that has no side effects."""
        text = f"call {type_text(element, lanes)} @{name}({', '.join(map(str, operands))})"
        return self.pure(element, lanes, text, *operands)

    def offset(self, pointer: Value, element: DType | None, index: Value | int) -> Value:
        if isinstance(index, int):
            index = self.constant(index, DType.INT64)
        if index.number == 0:
            return pointer
        if index.region.depth > pointer.region.depth:
            # `freeze` costs nothing, and stops LLVM from spending a third of a build on reassociating
            # addresses.
            pointer = self.pure(None, pointer.lanes, f"freeze {pointer}", pointer)
        text = f"getelementptr {type_text(element)}, {pointer}, {index}"
        return self.pure(None, max(pointer.lanes, index.lanes), text, pointer, index)

    def field(self, pointer: Value, position: int, element: DType | None) -> Value:
        """Load a field of an immutable record whose fields are 8 bytes each."""
        address = self.offset(pointer, DType.INT64, position)
        return self.pure(element, 1, f"load {type_text(element)}, {address}", address)

    def array(self, items: Sequence[Value]) -> Value:
        """Values of one type, put on the stack so that a loop can go through them."""
        entry = self._regions[0]
        pointer = self._append(entry, None, 1, f"alloca {items[0].type}, i32 {len(items)}")
        entry.lines.insert(0, entry.lines.pop())  # only the first block's are part of the frame
        for n, item in enumerate(items):
            place = self.here(None, f"getelementptr {item.type}, {pointer}, i64 {n}")
            self.effect(f"store {item}, {place}")
        return pointer

    def variable(self, like: Value) -> Value:
        """The address of room on the stack for one such value."""
        entry = self._regions[0]
        pointer = self._append(entry, None, 1, f"alloca {like.type}, align 16")
        entry.lines.insert(0, entry.lines.pop())
        return pointer

    def on_stack(self, x: Value) -> Value:
        """The address of a copy of `x`, which is made once, where `x` is."""
        key = f"on stack {x}"
        if key not in x.region.known:
            name = self.variable(x).text
            x.region.lines.append(f"store {x}, ptr {name}, align 16")
            x.region.known[key] = Value(self, x.region, name, None, 1)
        return x.region.known[key]

    def item(self, array: Value, index: Value, like: Value) -> Value:
        place = self.here(None, f"getelementptr {like.type}, {array}, {index}")
        return self.here(like.element, f"load {like.type}, {place}", like.lanes)

    def here(self, element: DType | None, instruction: str, lanes: int = 1) -> Value:
        """An instruction that must run where it stands."""
        return self._append(self._regions[-1], element, lanes, instruction)

    def effect(self, instruction: str) -> None:
        self._regions[-1].lines.append(instruction)

    def read(self, memory: Hashable, element: DType, lanes: int, instruction: str, *operands: Value) -> Value:
        """A load. It is shared and hoisted only within one version of `memory`."""
        if (version := self._versions.get(memory)) is None:
            return self.pure(element, lanes, instruction, *operands)
        return self.pure(element, lanes, instruction, *operands, version, version=version.text)

    def write(self, memory: Hashable, instruction: str) -> None:
        """A store."""
        loops = (region.writes for region in self._regions if region.writes is not None)
        assert all(memory in writes for writes in loops), f"a loop does not declare that it writes {memory}"
        self.effect(instruction)
        self._advance([memory])

    def barrier(self, instruction: str) -> None:
        """Emit a barrier. Other threads run this same code, so every written memory gets a new version."""
        self.effect(instruction)
        self._advance(list(self._versions))

    def _advance(self, memories: Iterable[Hashable]) -> None:
        for memory in memories:
            self._versions[memory] = Value(
                self, self._regions[-1], f"#{next(self._version_numbers)}", None, 1
            )

    def _leave(self) -> Region:
        """Close the innermost region. The memories that it changed get a version in the one around it."""
        region = self._regions.pop()
        self._advance([memory for memory, version in self._versions.items() if version.region is region])
        return region

    def _append(self, region: Region, element: DType | None, lanes: int, instruction: str) -> Value:
        name = f"%v{next(self._serial)}"
        region.lines.append(f"{name} = {instruction}")
        return Value(self, region, name, element, lanes)

    @contextmanager
    def loop(
        self, trips: Value, initial: Sequence[Value] = (), writes: Collection[Hashable] = ()
    ) -> Iterator[Loop]:
        """Runs its body `trips` times, or not at all. The body may store only to the memories in `writes`."""
        outer, n = self._regions[-1], next(self._serial)
        head, done = f"loop{n}", f"done{n}"
        body = Region(outer.depth + 1, head, writes=writes)
        phis = [Value(self, body, f"%c{n}.{k}", x.element, x.lanes) for k, x in enumerate(initial)]
        loop = Loop(Value(self, body, f"%i{n}", DType.INT64, 1), list(phis))
        self._regions.append(body)
        self._advance(writes)
        yield loop
        following = loop.counter + 1
        again = following < trips
        entered = None if (trips.number or 0) > 0 else trips > 0
        self._leave()

        def joins(first: Value, later: Value) -> str:
            return f"phi {first.type} [{first.text}, %{outer.label}], [{later.text}, %{body.label}]"

        pairs = list(zip(initial, loop.carried, strict=True))
        outer.lines += [
            f"br {entered}, label %{head}, label %{done}" if entered else f"br label %{head}",
            f"{head}:",
            f"{loop.counter.text} = {joins(self.constant(0, DType.INT64), following)}",
            *(f"{phi.text} = {joins(*pair)}" for phi, pair in zip(phis, pairs, strict=True)),
            *body.lines,
            f"br {again}, label %{head}, label %{done}{loop.metadata}",
            f"{done}:",
        ]
        if entered:
            loop.carried = [self._append(outer, a.element, a.lanes, joins(a, b)) for a, b in pairs]
        else:
            loop.carried = [Value(self, outer, b.text, b.element, b.lanes) for b in loop.carried]
        outer.label = done

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """Only its effects depend on the condition: pure instructions are hoisted out of it."""
        if condition.number:
            yield
            return
        outer, n = self._regions[-1], next(self._serial)
        self._regions.append(Region(outer.depth + 1, f"then{n}"))
        yield
        body = self._leave().lines
        outer.lines += [f"br {condition}, label %then{n}, label %on{n}", f"then{n}:", *body]
        outer.lines += [f"br label %on{n}", f"on{n}:"]
        outer.label = f"on{n}"

    def return_if(self, condition: Value, result: Value) -> None:
        region, n = self._regions[-1], next(self._serial)
        region.lines += [
            f"br {condition}, label %exit{n}, label %on{n}",
            f"exit{n}:",
            f"ret {result}",
            f"on{n}:",
        ]
        region.label = f"on{n}"

    def finish(self, result: Value | None) -> str:
        return "\n".join(
            [f"define {self._header} {{", "entry:", *self._regions[0].lines, f"ret {result or 'void'}", "}"]
        )
