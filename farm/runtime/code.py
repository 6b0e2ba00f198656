"""A target's machine code: as the farm builds it, and linked so that a loader only has to map it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from farm.runtime.abi import CONVENTION, ENTRY, RUNNER_ENTRIES
from farm.runtime.targets import Target


class Linked(NamedTuple):
    """Code that runs at any address that starts a page, and the offsets of its functions."""

    image: bytes
    entries: tuple[int, ...]


class LinkedCode(NamedTuple):
    runner: Linked
    kernels: Linked


@dataclass(frozen=True)
class Code:
    """One target's artifacts: the runner, which is empty for a GPU or a variant, and the kernels by hash."""

    runner: bytes
    kernels: Mapping[str, bytes]
    abi: int = CONVENTION.newest  # the version of the calling convention that they follow

    def linked(self, kernels: Sequence[str], target: Target) -> LinkedCode:
        from farm.runtime.loader import link_all

        runner, [exports] = link_all([self.runner], target)
        image, symbols = link_all([self.kernels[kernel] for kernel in kernels], target)
        return LinkedCode(
            Linked(runner, tuple(exports[name] for name in RUNNER_ENTRIES if name in exports)),
            Linked(image, tuple(offsets[ENTRY] for offsets in symbols)),
        )
