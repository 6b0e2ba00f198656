"""Timing a kernel as it runs in a model: its activations are in cache, and its weights are not."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Mapping
from functools import cache

import numpy as np

from farm import ops
from farm.compiler.cpu.runner import build_runner
from farm.ir import Array, Graph, Symbol
from farm.runtime.abi import ENTRY, Frame, Status, ThreadPool, status_error
from farm.runtime.call import KernelFunction
from farm.runtime.libc import math_table
from farm.runtime.loader import Image
from farm.runtime.memory import address, aligned, allocate, copied
from farm.runtime.targets import Target
from farm.workers.tuner.contest import Timer
from farm.workers.verify.samples import sample_inputs

MODEL_BYTES = 64 << 20  # of weights that are read before the same ones are read again
SAMPLE_SECONDS = 2e-4  # the least that a measurement lasts, so that reading the clock is no part of it


class Bench:
    """A kernel's arguments at one size, which all candidates share. Times are one thread's CPU time."""

    def __init__(self, graph: Graph, sizes: Mapping[Symbol, int], target: Target) -> None:
        sized = graph.substitute(sizes)
        self._target = target
        self._inputs = sample_inputs(sized)
        self._arrays = [copied(x) for x in self._inputs]
        self._arrays += [allocate(*ops.static(node.type.bytes)) for node in sized.outputs]
        self._overwritten = [over for _, over in sized.aliases]
        for output, over in sized.aliases:
            self._arrays[len(self._inputs) + output] = self._arrays[over]
        self._buffers = self._rotation(packed_weights(graph))
        self._turn = 0
        self._dims = (ctypes.c_int64 * len(sizes))(*sizes.values())
        self._pool = ThreadPool(threads=1)
        self._frame = Frame(
            parallel=_runner(target).address(0, "farm_parallel"),
            threads=1,
            math=ctypes.addressof(math_table()),
            pool=ctypes.addressof(self._pool),
        )

    def _rotation(self, weights: list[int]) -> Array:
        """Rows of pointers to the arguments, each with its own copy of the weights."""
        total = sum(aligned(self._inputs[n].nbytes) for n in weights)
        count = -(-MODEL_BYTES // total) if total else 1
        rows = np.tile(np.array([address(x) for x in self._arrays], np.int64), (count, 1))
        for n in weights:
            size = self._inputs[n].nbytes
            self._arrays[n] = copies = allocate(count * aligned(size)).reshape(count, -1)
            copies[:, :size] = self._inputs[n].reshape(-1).view(np.uint8)
            # Backwards, so that prefetching past the end of one copy does not warm the next.
            rows[:, n] = address(copies) + aligned(size) * np.arange(count)[::-1]
        return rows

    def timer(self, artifact: bytes) -> Timer:
        image = Image([artifact], self._target)
        self._seconds(image, 1)  # this one meets page faults, and finds how much scratch is needed
        calls = int(SAMPLE_SECONDS / self._seconds(image, 1)) + 1
        return lambda: self._seconds(image, calls)

    def _seconds(self, image: Image, calls: int) -> float:
        kernel, frame = KernelFunction(image.address(0, ENTRY)), ctypes.addressof(self._frame)
        for n in self._overwritten:
            self._arrays[n][...] = self._inputs[n]
        self._turn += calls
        first, (step, _) = address(self._buffers), self._buffers.strides
        rows = [first + turn % len(self._buffers) * step for turn in range(self._turn - calls, self._turn)]
        start = time.thread_time()
        for buffers in rows:
            while (status := kernel(buffers, self._dims, frame)) == Status.NEEDS_SCRATCH:
                self._scratch = allocate(self._frame.scratch_needed)
                self._frame.scratch, self._frame.scratch_size = address(self._scratch), self._scratch.size
            if status == Status.NEGATIVE_SIZE:
                raise status_error(status)
        return max(time.thread_time() - start, 1e-9) / calls


@cache
def _runner(target: Target) -> Image:
    return Image([build_runner(target)], target)


def packed_weights(graph: Graph) -> list[int]:
    """The positions of the inputs that are packed matrices, and so must be weights."""
    packed = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Unpack)}
    return [n for n, x in enumerate(graph.inputs) if x in packed and isinstance(x.type.size, int)]
