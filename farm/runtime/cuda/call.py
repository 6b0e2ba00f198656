"""Calling one GPU kernel on arrays of the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from farm.errors import FarmError
from farm.ir import Array
from farm.runtime.abi import status_error
from farm.runtime.cuda.device import device
from farm.runtime.cuda.kernel import Launches, LoadedKernel
from farm.runtime.cuda.memory import Block, Stream
from farm.runtime.memory import address
from farm.runtime.targets import Target

# What a caller keeps after its own arrays does not reach the GPU, so each copy there gets a guard.
_GUARD = np.full(256, 0x7B, np.uint8)


class _Mirror:
    """A copy of an array on the GPU."""

    def __init__(self, array: Array, stream: Stream) -> None:
        self._array, self._stream = array, stream
        self._block = Block(array.nbytes + _GUARD.size)
        self.address = self._block.address
        stream.copy(self.address, address(array), array.nbytes)
        stream.copy(self.address + array.nbytes, address(_GUARD), _GUARD.size)

    def fetch(self, name: str) -> None:
        guard, size = np.empty_like(_GUARD), self._array.nbytes
        with self._stream.finishing():
            self._stream.copy(address(self._array), self.address, size)
            self._stream.copy(address(guard), self.address + size, guard.size)
        if not np.array_equal(guard, _GUARD):
            raise FarmError(f"{name}: the kernel wrote past its end")


def call_on_gpu(
    artifact: bytes, target: Target, inputs: Sequence[Array], outputs: Sequence[Array], dims: Sequence[int]
) -> None:
    """Run one kernel on the GPU.

    `GpuUnavailable` is the machine's fault, and any other error the kernel's.
    """
    device().best_target([target])
    with device().current():
        stream, status = Stream(), np.zeros(1, np.int32)
        kernel = LoadedKernel(artifact, len(dims))
        configuration = kernel.configure(dims)
        scratch = np.full(configuration.scratch, 0xFF, np.uint8)  # NaNs, so that reading it too soon shows
        arrays = [*inputs, *outputs, scratch, status]
        mirrors: dict[tuple[int, int], _Mirror] = {}  # an output may be an input again
        with stream.finishing():
            for array in arrays:
                if _span(array) not in mirrors:
                    mirrors[_span(array)] = _Mirror(array, stream)
        *buffers, on_scratch, on_status = (mirrors[_span(array)] for array in arrays)
        launches = Launches(stream)
        launches.add(configuration, [x.address for x in buffers], on_scratch.address, on_status.address)
        with stream.finishing():
            launches.enqueue()
        on_status.fetch("the status")
        if status[0]:
            raise status_error(status[0])
        on_scratch.fetch("the scratch")
        for n, mirror in enumerate(buffers[len(inputs) :]):
            mirror.fetch(f"output {n}")


def _span(array: Array) -> tuple[int, int]:
    return address(array), array.nbytes
