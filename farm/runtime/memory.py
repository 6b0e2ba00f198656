"""Aligned memory for tensors."""

from __future__ import annotations

import ctypes
import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Array
from farm.ir.types import MAX_BYTES
from farm.runtime.libc import libc

ALIGNMENT = 64  # a cache line, and the widest vector
# Memory that is kept for the next run is given back if it is over so many bytes, and so many times the need.
KEPT_BYTES, SLACK = 64 << 20, 4
_HUGE_PAGE = 2 << 20
_RECYCLED_ELEMENTS = 4096  # malloc is quicker for fewer
_DATA_OFFSET = object.__basicsize__  # in NumPy's C interface, `data` follows the object's header
_MADV_POPULATE_WRITE = 23  # since Linux 5.14
_pointer_at = ctypes.c_int64.from_address


class ForeignArray(np.ndarray):
    """A view of a tensor whose memory the host cannot read. A run returns the `owner`, and never the view."""

    owner: Any

    def __array_finalize__(self, viewed: Any) -> None:
        self.owner = getattr(viewed, "owner", None)


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def address(array: Array) -> int:
    """A faster `array.ctypes.data`, which would otherwise take most of a small program's run."""
    return _pointer_at(id(array) + _DATA_OFFSET).value


def allocate(size: int) -> Array:
    """Uninitialised, aligned bytes. Large ones ask for huge pages, which spare faults and TLB misses."""
    try:
        if not 0 <= size <= MAX_BYTES:
            raise MemoryError
        if size < _HUGE_PAGE:
            alignment, block = ALIGNMENT, np.empty(size + ALIGNMENT, np.uint8)
        else:
            pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
            with suppress(OSError):  # a kernel built without them
                pages.madvise(mmap.MADV_HUGEPAGE)
            alignment, block = _HUGE_PAGE, np.frombuffer(pages, np.uint8)
    except (MemoryError, OSError):
        raise FarmError(f"cannot allocate {size:,} bytes of memory") from None
    start = -address(block) % alignment
    return block[start : start + size]


def spare_page_faults(start: int, size: int) -> None:
    """Ask for huge pages, or else for all the small ones at once. A refusal does no harm."""
    if size >= _HUGE_PAGE // 8:
        first = aligned(start, mmap.PAGESIZE)
        advice = mmap.MADV_HUGEPAGE if size >= 2 * _HUGE_PAGE else _MADV_POPULATE_WRITE
        libc.madvise(first, start + size - first, advice)


def trim_heap() -> None:
    """Give the system the free pages of malloc's heap. Only glibc keeps them."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def on_huge_pages(arrays: Sequence[Array]) -> Sequence[Array]:
    """Copies of the arrays in one block, if the system gives it huge pages. Files seldom get them."""
    try:
        if "[never]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
            return arrays
    except OSError:
        return arrays
    *offsets, size = accumulate((aligned(array.nbytes) for array in arrays), initial=0)
    block = allocate(size)
    copies = [np.ndarray(x.shape, x.dtype, block, offset) for x, offset in zip(arrays, offsets, strict=True)]
    for copy, array in zip(copies, arrays, strict=True):
        np.copyto(copy, array)
    return copies


def zeros(size: int) -> Array:
    block = allocate(size)
    if size < _HUGE_PAGE:  # fresh pages are zeros already, and are not touched until they are needed
        block.fill(0)
    return block


def dense(array: Array) -> Array:
    """The array as kernels read it: row-major, aligned and in native byte order. Copied only if need be."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned and array.dtype.isnative else copied(array)


def copied(array: Array) -> Array:
    copy: Array = np.ndarray(array.shape, array.dtype.newbyteorder("="), allocate(array.nbytes))
    np.copyto(copy, array)
    return copy


class Recycler:
    """Allocates output arrays, and reuses the memory of those that were dropped. It is not thread-safe.

    Faulting fresh pages in takes longer than most kernels take to fill them.
    """

    def __init__(self, name: str, dtype: np.dtype[Any]) -> None:
        self._name, self._dtype = name, dtype
        # Two, because `result = run()` holds the last result until the next one is there.
        self._lent: deque[tuple[memoryview, weakref.ref[Array]]] = deque(maxlen=2)

    def empty(self, shape: Sequence[int]) -> Array:
        try:
            if (count := math.prod(shape)) < _RECYCLED_ELEMENTS and not self._lent:
                return np.empty(shape, self._dtype)
            return self._flat(count).reshape(shape)
        except (FarmError, ValueError) as error:  # NumPy limits the axes even of an empty array
            problem = f"its shape would be {list(shape)}: {error}"
            raise FarmError(problem, place=f'output "{self._name}"') from None

    def _flat(self, count: int) -> Array:
        size = count * self._dtype.itemsize
        for position, (memory, borrower) in enumerate(self._lent):
            if borrower() is None and size <= len(memory) <= 2 * size:
                del self._lent[position]
                break
        else:
            memory = allocate(size).data
        if self._lent and len(self._lent[0][0]) > max(KEPT_BYTES, SLACK * size):
            self._lent.popleft()
        # Over a memoryview, this array becomes the base of every view of it, and so outlives them all.
        flat: Array = np.frombuffer(memory, self._dtype, count)
        self._lent.append((memory, weakref.ref(flat)))
        return flat
