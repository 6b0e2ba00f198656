"""Loads and stores."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from farm.compiler.codegen.builder import Function, Value, type_text
from farm.compiler.codegen.conversions import stored_type
from farm.compiler.codegen.indices import Indices
from farm.compiler.loops.strides import is_flag, slope
from farm.compiler.loops.terms import Buffer, Guard
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import minimum, substitute, terms_of

FILL_BYTES = 128  # what a load reads in place of its buffer, where its guard fails
ZEROS = f"@zeros = private unnamed_addr constant [{FILL_BYTES} x i8] zeroinitializer, align 64"
NEIGHBOURS = 8  # elements; twice as many fit in the fill
MAX_SPREAD = 3  # vectors that a shuffle picks one from; beyond that a gather is as quick


class Memory(Indices):
    """Knows where each buffer starts."""

    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.bases: dict[Buffer, tuple[Value, Dim]] = {}  # an address, and the offset that lies there
        self._located: dict[tuple[Buffer, Dim], tuple[Value, int]] = {}

    def _pattern(self, buffer: Buffer, dim: Dim) -> tuple[Dim, list[int]] | None:
        """A scalar start and each lane's fixed distance from it, if one short load and a shuffle will do."""
        varying = self._varying(dim)
        if [s.name for s in varying] != ["%lane"] or slope(dim, varying[0]) == 1:
            return None
        lanes, first = self.values[varying[0]].lanes, substitute(dim, {varying[0]: 0})
        places = []
        for lane in range(lanes):
            if not isinstance(place := substitute(dim, {varying[0]: lane}) - first, int):
                return None
            places.append(place)
        low = min(places)
        reach = MAX_SPREAD * lanes * max(4 // buffer.dtype.size, 1)  # no instruction gathers narrow elements
        return (first + low, [n - low for n in places]) if max(places) - low < reach else None

    def _lanes_apart(self, offset: Dim, guard: Guard, tail: Guard) -> list[dict[Symbol, Dim]] | None:
        """On a target with no masks, the substitution for each lane of an access that must be scalarised.

        Lanes past the tail repeat the last valid one. Returns None if one vector access will do.
        """
        if self.function.target.has_masks or not (varying := self._varying(offset)):
            return None
        masked = {symbol for dim in (*guard, *tail) for symbol in self._varying(dim)}
        lane = varying[0]
        if {s.name for s in (*varying, *masked)} != {"%lane"} or (not masked and slope(offset, lane) == 1):
            return None
        lasts = [substitute(dim, {lane: 0}) for dim in tail]
        return [{lane: reduce(minimum, [*lasts, n])} for n in range(self.values[lane].lanes)]

    def as_words(self, buffer: Buffer) -> Buffer:
        """The same memory, as 32-bit elements."""
        width, (pointer, first) = 4 // buffer.dtype.size, self.bases[buffer]
        words = replace(buffer, dtype=DType.UINT32, size=buffer.size // width)
        self.bases[words] = pointer, first // width
        return words

    def address(self, buffer: Buffer, offset: Dim) -> Value:
        pointer, first = self.bases[buffer]
        for part in self._parts(offset - first):
            pointer = self.function.offset(pointer, stored_type(buffer.dtype), part)
        return pointer

    def _locate(self, buffer: Buffer, offset: Dim) -> tuple[Value, int]:
        """An address and how many elements lie together there, or else one address for each lane."""
        shift = terms_of(offset).get((), 0)  # all that tells most of a tile's accesses apart
        if (place := (buffer, offset - shift)) not in self._located:
            match self._linear(place[1]):
                case (start, step, lanes) if step == 1 or lanes == 1:
                    pointer = self.address(buffer, start)
                case _:
                    lanes = (pointer := self.address(*place)).lanes
            self._located[place] = pointer, lanes
        pointer, lanes = self._located[place]
        return self.function.offset(pointer, stored_type(buffer.dtype), shift), lanes

    def load(
        self, buffer: Buffer, offset: Dim, guard: Guard, tail: Guard, fill: Value | None = None
    ) -> Value:
        """An element's bits, or `fill` or zeros where `guard` fails. `tail` tells which lanes exist."""
        f, element = self.function, stored_type(buffer.dtype)
        if not guard and not tail and (pattern := self._pattern(buffer, offset)):
            start, places = pattern
            pointer, count = self.address(buffer, start), max(places) + 1
            near = self._load_vector(buffer, pointer, count)
            return near.shuffle(places) if count > 1 else near
        if apart := self._lanes_apart(offset, guard, tail):
            each = ([substitute(dim, at) for dim in (offset, *guard)] for at in apart)
            return f.pack([self.load(buffer, first, tuple(rest), (), fill) for first, *rest in each])
        if (linear := self._linear(offset)) and is_flag(linear[1]):  # one vector, or else one element for all
            start, step, lanes = linear
            if not any(map(self._varying, guard)):
                whole = self.load(buffer, start + self.lane(lanes), (*guard, step - 1), tail, fill)
                return self.holds([step - 1]).select(whole, self.load(buffer, start, guard, (), fill))
        pointer, lanes = self._locate(buffer, offset)
        mask = self.holds(guard + tail if lanes > 1 else guard)
        if pointer.lanes == mask.lanes == 1:
            # Short vectors that are neighbours share the choice of an address.
            shift = terms_of(offset).get((), 0) % NEIGHBOURS if guard and not f.target.has_masks else 0
            other = f.on_stack(f.splat(fill, FILL_BYTES // element.size)) if fill else f.named("@zeros", None)
            chosen = mask.select(self._locate(buffer, offset - shift)[0], other)
            return self._load_vector(buffer, f.offset(chosen, element, shift), lanes)
        if lanes == 1:
            pointer, lanes = f.splat(pointer, mask.lanes), mask.lanes
        kind, mask = "load" if pointer.lanes == 1 else "gather", f.splat(mask, lanes)
        other = f.splat(fill or f.constant(0, element), lanes)
        text = f"call {other.type} @llvm.masked.{kind}({pointer}, {mask}, {other})"
        return f.read(buffer.memory, element, lanes, text, pointer, mask, other)

    def _load_vector(self, buffer: Buffer, pointer: Value, lanes: int, alignment: int = 1) -> Value:
        element = stored_type(buffer.dtype)
        text = f"load {type_text(element, lanes)}, {pointer}, align {alignment}"
        return self.function.read(buffer.memory, element, lanes, text, pointer)

    def store(self, buffer: Buffer, offset: Dim, bits: Value, tail: Guard) -> None:
        f = self.function
        if apart := self._lanes_apart(offset, (), tail):
            # Backwards, so that the last lane overwrites those that repeat it.
            elements = {substitute(offset, at): n for n, at in reversed(list(enumerate(apart)))}
            for place, n in elements.items():
                self.store(buffer, place, f.splat(bits, len(apart)).shuffle([n]), ())
            return
        pointer, lanes = self._locate(buffer, offset)
        bits = f.splat(bits, lanes)
        if pointer.lanes == 1:
            match [self._linear(condition) for condition in tail]:
                case [(int(last), -1, _)]:
                    # A shorter vector, not a constant mask: LLVM 22 stores 4 bytes for a mask of one i16.
                    bits, tail = bits.shuffle(range(last + 1)), ()
            if not tail:
                f.write(buffer.memory, f"store {bits}, {pointer}, align 1")
                return
        kind = "store" if pointer.lanes == 1 else "scatter"
        mask = f.splat(self.holds(tail), lanes)
        f.write(buffer.memory, f"call void @llvm.masked.{kind}({bits}, {pointer}, {mask})")

    def prefetch(self, buffer: Buffer, offset: Dim) -> None:
        """Into the second-level cache. Any address is harmless."""
        pointer, _ = self._locate(buffer, offset)
        self.function.effect(f"call void @llvm.prefetch({pointer}, i32 0, i32 2, i32 1)")
