"""Kernel JSON to machine code: decode, stages, groups, schedules, LLVM IR, object."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from farm.compiler import gpu
from farm.compiler.codegen.llvm import emit_object
from farm.compiler.cpu.knobs import Knobs, StaleSchedule, decode_knobs
from farm.compiler.cpu.module import emit_module
from farm.compiler.cpu.schedule import Schedule, choose_schedule
from farm.compiler.loops.groups import make_groups
from farm.compiler.loops.stages import aliases, make_stages, open_sizes
from farm.ir import document
from farm.runtime.loader import undefined_symbols
from farm.runtime.targets import Target

__all__ = ["Lowered", "StaleSchedule", "build", "llvm_ir"]


class Lowered:
    """A kernel, taken as far as it goes with no target and no schedule."""

    def __init__(self, kernel: bytes) -> None:
        self.graph, self.symbols = document.decode(kernel)
        self.groups = make_groups(make_stages(self.graph), aliases(self.graph))
        self.stages = [stage for group in self.groups for stage in group.stages]

    def knobs(self, schedule: str) -> list[Knobs]:
        return decode_knobs(schedule, len(self.stages))

    def schedules(self, target: Target, knobs: Sequence[Knobs]) -> list[Schedule]:
        rest = iter(knobs)
        return [
            choose_schedule(group, target, list(islice(rest, len(group.stages)))) for group in self.groups
        ]

    def llvm_ir(self, target: Target, schedule: str) -> str:
        schedules = self.schedules(target, self.knobs(schedule))
        return emit_module(self.groups, schedules, self.symbols, open_sizes(self.graph), target)

    def build(self, target: Target, schedule: str) -> bytes:
        artifact = emit_object(self.llvm_ir(target, schedule), target)
        if missing := undefined_symbols(artifact):
            raise RuntimeError(f"the code calls {', '.join(missing)}, which no loader supplies")
        return artifact


def llvm_ir(kernel: bytes, target: Target, schedule: str = "") -> str:
    return gpu.llvm_ir(kernel, target) if target.is_gpu else Lowered(kernel).llvm_ir(target, schedule)


def build(kernel: bytes, target: Target, schedule: str = "") -> bytes:
    """An ELF object that follows `farm.runtime.abi`, or PTX. The same arguments always give the same bytes.

    `schedule` is a tuner's, or empty for the default. One that does not fit raises `StaleSchedule`.
    GPU kernels are not tuned.
    """
    return gpu.build(kernel, target) if target.is_gpu else Lowered(kernel).build(target, schedule)
