"""Calling one kernel, with no plan and no runner: for verify jobs and tests."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

from farm.ir import Array
from farm.runtime.abi import ENTRY, Context, Status, status_error
from farm.runtime.libc import math_table
from farm.runtime.loader import Image
from farm.runtime.memory import allocate
from farm.runtime.targets import Target

_THREADS = 3  # several, so that a kernel's use of each thread's own scratch is exercised
KernelFunction = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
_Task = CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64)
_Parallel = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p, c_int64)


def _in_turn(context: int, task: int, data: int, count: int) -> int:
    run, status = _Task(task), 0
    for index in range(count):
        status |= run(data, index, index * _THREADS // count)
    return status


def call_kernel(
    artifact: bytes,
    target: Target,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    dims: Sequence[int] = (),
) -> None:
    """Fill `outputs`. The arrays must be dense and aligned, and have the kernel's types."""
    arrays = [*inputs, *outputs]
    if not all(array.flags.c_contiguous and array.flags.aligned for array in arrays):
        raise ValueError("a kernel's arrays must be contiguous and aligned")
    if target.is_gpu:
        from farm.runtime.cuda.call import call_on_gpu

        call_on_gpu(artifact, target, inputs, outputs, dims)
        return
    image = Image([artifact], target)
    kernel = KernelFunction(image.address(0, ENTRY))
    buffers = (c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    sizes = (c_int64 * len(dims))(*dims)
    parallel = _Parallel(_in_turn)
    context = Context(
        parallel=ctypes.cast(parallel, c_void_p), threads=_THREADS, math=ctypes.addressof(math_table())
    )
    while (status := kernel(buffers, sizes, ctypes.byref(context))) == Status.NEEDS_SCRATCH:
        scratch = allocate(context.scratch_needed)
        scratch.fill(0xFF)  # NaNs, so that reading scratch before writing it shows
        context.scratch, context.scratch_size = scratch.ctypes.data, scratch.size
    if status != Status.OK:
        raise status_error(status)
