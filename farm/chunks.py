"""Cutting a sequence into chunks of bounded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def chunks(
    items: Iterable[T], size_of: Callable[[T], int], max_size: int, max_count: float = math.inf
) -> Iterator[list[T]]:
    """In order. An item that is larger than `max_size` makes a chunk by itself."""
    chunk: list[T] = []
    total = 0
    for item in items:
        if chunk and (total + size_of(item) > max_size or len(chunk) >= max_count):
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size_of(item)
    if chunk:
        yield chunk
