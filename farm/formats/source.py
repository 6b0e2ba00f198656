"""The arguments and the result of every reader."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from farm.errors import FarmError
from farm.ir import Array, Dim, DType, Graph
from farm.ir.reasons import Reason
from farm.ir.state import State

# A size or an inclusive range for each dimension. A key is its name, or its position, as in `input_ids.1`.
Dims: TypeAlias = Mapping[str, int | tuple[int, int]]


@dataclass(frozen=True)
class Options:
    """What a user asks of an input, besides its dimensions."""

    exact: bool = False  # change no result by more than the order of sums does
    outputs: tuple[str, ...] | None = None  # only these, and the state's
    state: tuple[tuple[str, str], ...] = ()  # patterns of inputs, each with the pattern of their outputs
    cache_dtype: DType | None = None  # what the caches that grow are stored as


DEFAULTS = Options()
MAX_JSON_BYTES = 256 << 20


def _no_weight(index: int) -> Array:
    raise IndexError(index)


@dataclass(frozen=True)
class Source:
    """A graph, read from a file or from memory. Its inputs and its symbols carry the user's names."""

    graph: Graph
    output_names: tuple[str, ...]
    # Loads the value of `graph.weights[n]`. Weights can be huge, and a cache lookup needs none of them.
    weight: Callable[[int], Array] = _no_weight
    one_scope: bool = False  # a framework has already fused the graph, so the planner must not split it
    dim_names: frozenset[str] = frozenset()  # the keys of `Dims` that name a dimension of this graph
    complex_names: tuple[str, ...] = ()  # tensors that are complex64 to the user, and float32 pairs here
    unused_inputs: tuple[str, ...] = ()  # those that the chosen outputs do not need, and the graph lacks
    state: State | None = None
    reasons: tuple[Reason, ...] = ()  # why the inputs' sizes must be related as their shapes say
    ranks: tuple[tuple[str, Dim], ...] = ()  # of each output whose shape is padded, as its rank varies
    # The other files that it was read from, by their paths from its folder, as they were when opened.
    data_files: Mapping[str, os.stat_result] = field(default_factory=dict)
    title: str = ""  # what a farm lists it as, if it has no file


def refuse_lfs_pointer(start: bytes, subject: str = "it") -> None:
    if start.startswith(b"version https://git-lfs."):
        raise FarmError(f"{subject} is a Git LFS pointer, and not the file", hint="run `git lfs pull`")
