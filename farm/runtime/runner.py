"""The native runner, loaded once for each process, and its pools of threads."""

from __future__ import annotations

import ctypes
import os
from functools import cache

from farm.runtime.abi import POOL_FUNCTIONS, POOL_LINE, POOL_LINES, ThreadPool
from farm.runtime.code import Linked
from farm.runtime.libc import CodePages, function_addresses, libc
from farm.runtime.memory import address, aligned, allocate


def _never_free(value: object) -> None:
    """Workers never end, so their code and memory must outlast even the interpreter's shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class Runner:
    def __init__(self, linked: Linked) -> None:
        _never_free(pages := CodePages(linked.image))
        run, self.parallel, self._worker, *joins = (pages.address + offset for offset in linked.entries)
        # A CFUNCTYPE call releases the GIL. It takes the frame, as a `c_void_p`: declaring that costs time.
        self.run = ctypes.CFUNCTYPE(ctypes.c_int)(run)
        self._can_borrow = bool(joins)
        self.pool = cache(self._start_pool)
        os.register_at_fork(after_in_child=self.pool.cache_clear)  # a child has none of the threads

    def _start_pool(self, threads: int, openmp: tuple[int | None, ...] = ()) -> int:
        """The address of a pool of this many threads, counting the caller's. They may be OpenMP's."""
        memory = allocate(POOL_LINE * (POOL_LINES + threads + 1))
        memory.fill(0)
        _never_free(memory)
        pool = aligned(address(memory), POOL_LINE)
        head = ThreadPool.from_address(pool)
        head.threads = threads
        head.functions[:] = function_addresses(libc, POOL_FUNCTIONS)
        if openmp and self._can_borrow:
            head.openmp[:] = openmp
            return pool
        for _ in range(threads - 1):
            # If the system refuses a thread, the others take its share of each loop.
            libc.pthread_create(ctypes.byref(ctypes.c_void_p()), None, self._worker, pool)
        return pool


load_runner = cache(Runner)
