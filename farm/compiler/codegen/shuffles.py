"""Moving values between the lanes of several vectors."""

from __future__ import annotations

from collections.abc import Callable

from farm.compiler.codegen.builder import Value


def transposed(rows: list[Value]) -> list[Value]:
    """Transpose a square of vectors by swapping off-diagonal blocks, from single elements up to halves."""
    size, block = len(rows), 1
    while block < size:
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [size + lane if lane & block else lane + block for lane in range(size)]
        rows = [rows[n & ~block].shuffle(lower if n & block else upper, rows[n | block]) for n in range(size)]
        block *= 2
    return rows


def folded(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> list[Value]:
    """Reduce each vector horizontally. Two halved vectors share a register, and so the next step."""
    count, width = len(vectors), vectors[0].lanes
    while width > 1:
        lanes, width = vectors[0].lanes * min(len(vectors), 2), width // 2
        halves = [[lane for lane in range(lanes) if lane & width == side] for side in (0, width)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(*(a.shuffle(half, b) for half in halves)) for a, b in pairs]
    each = vectors[0].lanes
    return [vectors[n // each].shuffle([n % each]) for n in range(count)] if each > 1 else vectors
