"""The GPU: finding it, and calling its driver."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from farm.errors import FarmError, GpuUnavailable
from farm.ir.lazy import cached_property
from farm.runtime.cuda import LIBRARY, targets_up_to
from farm.runtime.targets import Target

_OLDEST_DRIVER = 12000  # cuda-bindings finds every function through one that came with CUDA 12.0
_LOG_BYTES = 4096
DEFAULT_STREAM = 1  # the driver's number for it, and that of `__cuda_array_interface__`
_FAULTS_OF_CODE = {
    "CUDA_ERROR_INVALID_PTX",
    "CUDA_ERROR_ILLEGAL_ADDRESS",
    "CUDA_ERROR_MISALIGNED_ADDRESS",
    "CUDA_ERROR_INVALID_ADDRESS_SPACE",
    "CUDA_ERROR_ILLEGAL_INSTRUCTION",
    "CUDA_ERROR_INVALID_PC",
    "CUDA_ERROR_HARDWARE_STACK_ERROR",
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
    "CUDA_ERROR_LAUNCH_FAILED",
}


class Device:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves. `api` is NVIDIA's binding of the driver."""

    def __init__(self) -> None:
        self._version = _driver_version()
        self.name = "GPU"  # until the driver has told
        try:
            from cuda.bindings import driver
        except ImportError:
            raise GpuUnavailable(
                "a GPU is used through the package cuda-bindings, which is not installed",
                hint="pip install cuda-bindings",
            ) from None
        self.api: Any = driver
        self._process = os.getpid()
        if failure := self.attempt("cuInit", 0)[0]:
            raise GpuUnavailable(f"an NVIDIA GPU is needed, but the driver finds none to use: {failure.name}")
        self._handle = self.call("cuDeviceGet", 0)
        self.name = self.call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = map(self._attribute, ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"))
        self.capability = 10 * major + minor

    def best_target(self, targets: Collection[Target]) -> Target:
        runnable = targets_up_to(self.capability)
        for target in runnable:
            if target in targets:
                return target
        least = min(targets, key=lambda x: x.capability)
        raise GpuUnavailable(
            f"{least.name} needs a GPU of compute capability {least.capability / 10} or more, "
            f"but this {self.name} has {self.capability / 10}",
            hint=f"build it with --target {runnable[0].name if runnable else 'host'}",
        )

    @contextmanager
    def current(self) -> Iterator[None]:
        """Let this thread use the GPU, and then give it back whatever context another library had set."""
        if os.getpid() != self._process:
            raise GpuUnavailable(
                "the GPU cannot be used in a process that was forked after CUDA had started",
                hint='load the program after the fork, or start processes by the "spawn" method',
            )
        self.call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def holds(self, address: int) -> bool:
        """Whether the address is of this GPU's memory."""
        kinds = self.api.CUpointer_attribute
        asked = [kinds.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, kinds.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
        kind, ordinal = self.call("cuPointerGetAttributes", len(asked), asked, address)
        return bool(kind == self.api.CUmemorytype.CU_MEMORYTYPE_DEVICE and ordinal == 0)

    def copy(self, destination: int, source: int, size: int) -> None:
        """Copy bytes between the host's addresses or the GPU's, and wait until that is done."""
        with self.current():
            self.call("cuMemcpyAsync", destination, source, size, DEFAULT_STREAM)
            self.call("cuStreamSynchronize", DEFAULT_STREAM)

    def release_with(self, owner: object, function: str, handle: object) -> None:
        """Call `function` on `handle` once `owner` is gone. At exit, the driver frees everything itself."""
        weakref.finalize(owner, self._release, function, handle).atexit = False

    def call(self, function: str, *arguments: object) -> Any:
        """The function's result, if it has one."""
        status, *results = self.attempt(function, *arguments)
        if status:
            raise self.failure(function, status)
        return results[0] if results else None

    def attempt(self, function: str, *arguments: object) -> Any:
        """The function's status, and then its results."""
        try:
            return getattr(self.api, function)(*arguments)
        except RuntimeError as error:  # the public base of the binding's FunctionNotFoundError
            raise GpuUnavailable(
                f"the NVIDIA driver, for CUDA {self._version}, is too old for this cuda-bindings: {error}",
                hint=f"upgrade the driver, or pip install 'cuda-bindings=={self._version.split('.')[0]}.*'",
            ) from None

    def load_module(self, ptx: bytes) -> object:
        """Have the driver compile PTX. If it cannot, the error has its compiler's log."""
        log, option = bytearray(_LOG_BYTES), self.api.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        try:
            return self.call("cuModuleLoadDataEx", ptx + b"\0", len(options), options, [log, len(log)])
        except FarmError as error:
            error.details += log.partition(b"\0")[0].decode(errors="replace").splitlines()
            raise

    def failure(self, function: str, status: Any) -> FarmError:
        kind = FarmError if status.name in _FAULTS_OF_CODE else GpuUnavailable
        return kind(
            f"the {self.name}'s driver, for CUDA {self._version}, failed in {function}: {status.name}"
        )

    @cached_property
    def _context(self) -> object:
        """The GPU's primary context, which other libraries share. It is slow to make, so it is kept."""
        return self.call("cuDevicePrimaryCtxRetain", self._handle)

    def _release(self, function: str, handle: object) -> None:
        with suppress(FarmError), self.current():  # after a fork or a fault there is nothing to free
            self.call(function, handle)

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._handle))


@cache
def device() -> Device:
    return Device()


def _driver_version() -> str:
    """The driver's version, which must be new enough. It avoids cuda-bindings, which fails on old drivers."""
    needed = f"an NVIDIA driver for CUDA {_version_text(_OLDEST_DRIVER)} or later is needed"
    version = ctypes.c_int()
    try:
        ctypes.CDLL(LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        raise GpuUnavailable(f"{needed}, but there is none: {LIBRARY} was not found") from None
    if version.value < _OLDEST_DRIVER:
        raise GpuUnavailable(f"{needed}, but this one is for CUDA {_version_text(version.value)}")
    return _version_text(version.value)


def _version_text(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
