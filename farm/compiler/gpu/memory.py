"""Loads and stores on a GPU, which has no masks, and faults on an access that is not aligned to its size."""

from __future__ import annotations

import math
from functools import reduce

from farm.compiler.codegen.builder import Value, type_text
from farm.compiler.codegen.conversions import stored_type
from farm.compiler.codegen.memory import Memory
from farm.compiler.loops.terms import Buffer, Guard
from farm.ir import Dim, DType
from farm.ir.dims import Atom, FloorDiv, bounds, terms_of
from farm.runtime.cuda.abi import ALIGNMENT

ZEROS = f"@zeros = internal addrspace(1) constant [64 x i8] zeroinitializer, align {ALIGNMENT}"


class DeviceMemory(Memory):
    """No vector is partial here. A point's `tail` says whether its thread may store at all."""

    def _atom(self, atom: Atom) -> Value:
        # A 64-bit division is a long subroutine.
        if isinstance(atom, FloorDiv) and not (isinstance(atom.right, int) and atom.right.bit_count() == 1):
            (low, high), (least, most) = bounds(atom.left), bounds(atom.right)
            if low >= 0 and least > 0 and max(high, most) < 2**32:
                left, right = (self.index(x).convert("trunc", DType.UINT32) for x in (atom.left, atom.right))
                return (left / right).convert("zext", DType.INT64)
        return super()._atom(atom)

    def _accesses(self, buffer: Buffer, offset: Dim, *, whole: bool) -> list[tuple[Value, int, int]]:
        """An address, its alignment and the elements there: for the `whole` vector, or for each lane."""
        f, element = self.function, stored_type(buffer.dtype)
        base, first = self.bases[buffer]

        def address(pointer: Value, index: Value) -> Value:
            return f.pure(None, 1, f"getelementptr {type_text(element)}, {pointer}, {index}", pointer, index)

        match self._linear(offset - first):
            case (start, step, lanes) if lanes == 1 or (step == 1 and whole):
                alignment = math.gcd(lanes, *terms_of(start).values()) * element.size
                return [(reduce(address, self._parts(start), base), min(alignment, ALIGNMENT), lanes)]
        indices = self.index(offset - first)
        return [(address(base, indices.shuffle([n])), element.size, 1) for n in range(indices.lanes)]

    def load(
        self, buffer: Buffer, offset: Dim, guard: Guard, tail: Guard, fill: Value | None = None
    ) -> Value:
        assert fill is None, "a GPU selects the padding after the load"
        f, mask = self.function, self.holds(guard)
        zeros = f.named("addrspacecast (ptr addrspace(1) @zeros to ptr)", None)
        accesses = self._accesses(buffer, offset, whole=mask.lanes == 1)
        parts = []
        for n in range(max(len(accesses), mask.lanes)):
            pointer, alignment, lanes = accesses[n % len(accesses)]
            pointer = (mask.shuffle([n]) if mask.lanes > 1 else mask).select(pointer, zeros)
            parts.append(self._load_vector(buffer, pointer, lanes, alignment))
        return f.pack(parts) if len(parts) > 1 else parts[0]

    def store(self, buffer: Buffer, offset: Dim, bits: Value, tail: Guard) -> None:
        f, accesses = self.function, self._accesses(buffer, offset, whole=True)
        with f.when(self.holds(tail)):
            for n, (pointer, alignment, lanes) in enumerate(accesses):
                part = bits.shuffle([n]) if bits.lanes > lanes else f.splat(bits, lanes)
                f.write(buffer.memory, f"store {part}, {pointer}, align {alignment}")
