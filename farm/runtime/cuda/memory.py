"""Memory on the GPU, and the stream that orders the work on it. Both need the device to be current."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from farm.errors import GpuUnavailable
from farm.ir.types import MAX_BYTES
from farm.runtime.cuda.device import device
from farm.runtime.memory import address

ALIGNMENT = 256  # what the driver gives, and enough that a warp's accesses straddle no extra line
_ZEROS = 1 << 24  # bytes that are cleared at once


class Block:
    """Uninitialised bytes, freed with this object. No stream may be using them by then."""

    def __init__(self, size: int) -> None:
        gpu = device()
        full = gpu.api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        status, pointer = gpu.attempt("cuMemAlloc", max(size, 1)) if size <= MAX_BYTES else (full, 0)
        if status == full:
            _, free, total = gpu.attempt("cuMemGetInfo")
            raise GpuUnavailable(
                f"out of GPU memory: {size:,} bytes are needed, "
                f"but the {gpu.name} has {free:,} free, of {total:,}"
            )
        if status:
            raise gpu.failure("cuMemAlloc", status)
        self.address, self.size = int(pointer), size
        gpu.release_with(self, "cuMemFree", pointer)


class Stream:
    """Work that is done in order, and by `wait` at the latest. Host memory must last until then."""

    def __init__(self) -> None:
        self._gpu = gpu = device()
        self.handle = gpu.call("cuStreamCreate", gpu.api.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        gpu.release_with(self, "cuStreamDestroy", self.handle)

    def copy(self, destination: int, source: int, size: int) -> None:
        """The driver tells from each address whether it is the host's or the GPU's."""
        if size > 0:
            self._gpu.call("cuMemcpyAsync", destination, source, size, self.handle)

    def wait(self) -> None:
        self._gpu.call("cuStreamSynchronize", self.handle)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Wait on leaving, also after an error, which would otherwise free memory that is in use."""
        try:
            yield
        finally:
            self.wait()


def zeros(size: int, stream: Stream) -> Block:
    source, block = np.zeros(min(size, _ZEROS), np.uint8), Block(size)
    with stream.finishing():
        for start in range(0, size, _ZEROS):
            stream.copy(block.address + start, address(source), min(size - start, _ZEROS))
    return block
