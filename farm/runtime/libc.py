"""The C library. Artifacts link to nothing, so they reach it through tables of pointers."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Sequence
from functools import cache

from farm.errors import FarmError
from farm.runtime.abi import MATH_FUNCTIONS

libc = ctypes.CDLL(None, use_errno=True)
libc.mprotect.argtypes = libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
libc.pthread_create.argtypes = (ctypes.c_void_p,) * 4
_clear_cache = ctypes.CDLL("libgcc_s.so.1")["__clear_cache"]  # NumPy needs this library too
_clear_cache.argtypes = (ctypes.c_void_p,) * 2


class CodePages:
    """Machine code in executable memory, which lasts as long as this object does."""

    def __init__(self, code: bytes | bytearray) -> None:
        self._memory = mmap.mmap(-1, max(len(code), 1), flags=mmap.MAP_PRIVATE)
        self._memory.write(code)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if libc.mprotect(self.address, len(self._memory), mmap.PROT_READ | mmap.PROT_EXEC):
            raise FarmError(f"this process may not run generated code: {os.strerror(ctypes.get_errno())}")
        # An Arm CPU does not fetch what was just written as data. On x86 this does nothing.
        _clear_cache(self.address, self.address + len(code))


def function_addresses(library: ctypes.CDLL, names: Sequence[str]) -> list[int | None]:
    return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]


@cache
def math_table() -> ctypes.Array[ctypes.c_void_p]:
    """What `Context.math` points to."""
    addresses = function_addresses(ctypes.CDLL("libm.so.6"), MATH_FUNCTIONS)
    return (ctypes.c_void_p * len(addresses))(*addresses)
