"""The hidden input from which a program's random ops derive their keys."""

from __future__ import annotations

import ctypes
import itertools
import os
from numbers import Integral

from farm.errors import UsageError


def checked_seed(seed: object) -> int | None:
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64:
        raise UsageError(f"the seed must be a whole number from 0 to 2**64 - 1, not {seed!r:.80}")
    return int(seed)


class RunKeys:
    def __init__(self, seed: int | None) -> None:
        self._seed = checked_seed(seed)
        self._runs = itertools.count()  # `next` is atomic, so threads never share a number

    def draw(self) -> tuple[int, int]:
        """The seed and the run's number. Without a seed each run draws one, so forked processes differ."""
        seed = int.from_bytes(os.urandom(8)) if self._seed is None else self._seed
        return ctypes.c_int64(seed).value, next(self._runs)
