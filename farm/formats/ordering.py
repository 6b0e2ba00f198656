"""Topological sorting of a file's ops."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from farm.errors import FarmError
from farm.formats.converters import quoted

T = TypeVar("T")


def in_order(
    steps: Sequence[T],
    reads: Callable[[T], Iterable[str]],
    writes: Callable[[T], Iterable[str]],
    name: Callable[[T], str],
) -> Sequence[T]:
    """Sort producers before consumers. Ties keep the file's order, which assignments depend on."""
    producers = {tensor: n for n, step in enumerate(steps) for tensor in writes(step) if tensor}
    needs = {n: [producers[x] for x in reads(step) if x in producers] for n, step in enumerate(steps)}
    if all(earlier < n for n in needs for earlier in needs[n]):
        return steps
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = [name(steps[n]) for n in error.args[1][1:]]
        raise FarmError(f"the graph has a cycle, through {quoted(cycle)}") from None
    ordered: list[T] = []
    ready: list[int] = []
    while sorter.is_active():
        for n in sorter.get_ready():
            heapq.heappush(ready, n)
        sorter.done(first := heapq.heappop(ready))
        ordered.append(steps[first])
    return ordered
