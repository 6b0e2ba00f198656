"""What every reader gives, and what it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from farm.ir import Array, Graph

# A size or an inclusive range, by a dimension's name or by its position, as in `input_ids.1`.
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]
# Reads the value of one weight.
Loader: TypeAlias = Callable[[], Array]


@dataclass(frozen=True)
class Source:
    """A graph as read from a file. Its inputs' nodes, and its symbols, carry the user's names."""

    graph: Graph
    output_names: tuple[str, ...]
    # Gives the value of `graph.weights[n]`. Lazy, as a lookup needs none, and they can be huge.
    weight: Callable[[int], Array]
    one_scope: bool  # the file is a kernel that somebody already fused: do not split it
    dim_names: frozenset[str]  # every key of `Dims` that this file answers to
    complex_names: tuple[str, ...] = ()  # complex64 to the user, and pairs of float32 in the graph
