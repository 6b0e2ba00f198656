"""From a kernel's JSON to machine code. It does no I/O, and the same arguments always give the same bytes.

`loops` turns the kernel's graph into loop nests. A back end, `cpu` or `gpu`, schedules those, and writes them
as LLVM IR through `codegen`.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # a process that only runs `codegen.llvm` should not wait for NumPy
    from farm.ir.target import Target


class Backend(Protocol):
    """What each back end's package offers. `schedule` is a tuner's text, or empty for the default."""

    def build(self, kernel: bytes, target: Target, schedule: str) -> bytes:
        """The artifact."""

    def llvm_ir(self, kernel: bytes, target: Target, schedule: str) -> str:
        """The text that `build` hands to LLVM."""

    def describe(self, kernel: bytes, target: Target, schedule: str) -> str:
        """The kernel's loops and how they are scheduled, for `farm explain`."""


def backend_of(target: Target) -> Backend:
    # By name, so that neither back end's fingerprint reaches the other's code.
    return import_module(f"{__name__}.{target.backend}")


def build(kernel: bytes, target: Target, schedule: str = "") -> bytes:
    return backend_of(target).build(kernel, target, schedule)


def llvm_ir(kernel: bytes, target: Target, schedule: str = "") -> str:
    return backend_of(target).llvm_ir(kernel, target, schedule)
