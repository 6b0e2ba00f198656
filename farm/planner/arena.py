"""Buffer assignment: placing intermediate tensors in the slots of one arena, by reference counts.

a = f(x)     1024 bytes    slot 0
b = g(a)      256 bytes    slot 1; slot 0 is then free
c = h(b)     2048 bytes    slot 0, which grows to 2048
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Container, Sequence

from farm.ir import Dim, Node
from farm.ir.dims import maximum, typical

MAX_SIZE_TEXT = 200  # a slot is not shared if its size would take more characters than this to write


def assign_slots(
    steps: Sequence[tuple[Sequence[Node], Sequence[Node]]], wanted: Container[Node]
) -> tuple[dict[Node, int], list[Dim]]:
    """A slot for each tensor that is `wanted`, and the size of each slot in bytes.

    A step reads some tensors and writes others. A slot is free again after its tensor's last reader.
    """
    remaining = Counter(x for reads, _ in steps for x in reads)
    slots: dict[Node, int] = {}
    sizes: list[Dim] = []
    free: list[tuple[float, int]] = []  # typical size and slot, smallest first

    def take(size: Dim) -> int:
        if free:
            # The smallest that fits, or else the largest, which grows least.
            position = min(bisect.bisect_left(free, (typical(size), 0)), len(free) - 1)
            slot = free[position][1]
            if len(str(grown := maximum(sizes[slot], size))) <= MAX_SIZE_TEXT:
                del free[position]
                sizes[slot] = grown
                return slot
        sizes.append(size)
        return len(sizes) - 1

    for reads, written in steps:
        slots |= {x: take(x.type.bytes) for x in written if x in wanted}
        for x in reads:
            remaining[x] -= 1
            if not remaining[x] and x in slots:
                bisect.insort(free, (typical(sizes[slots[x]]), slots[x]))
    return slots, sizes
