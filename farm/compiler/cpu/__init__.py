"""The back end for CPUs. Its artifacts are ELF objects that follow `farm.runtime.abi`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from farm.compiler.codegen.llvm import emit_object
from farm.compiler.cpu.description import describe_group
from farm.compiler.cpu.knobs import Knobs, decode_knobs
from farm.compiler.cpu.module import emit_module
from farm.compiler.cpu.schedule import Schedule, choose_schedule
from farm.compiler.loops.groups import make_groups
from farm.compiler.loops.pipeline import make_stages, open_sizes
from farm.ir import document
from farm.ir.collector import uncollected
from farm.ir.target import Target
from farm.runtime.loader import undefined_symbols


class Lowered:
    """A kernel's loop nests, which no schedule changes. A tuner builds many schedules from one."""

    def __init__(self, kernel: bytes, target: Target) -> None:
        self.target = target
        self.graph, self.symbols = document.decode(kernel)
        self.groups = make_groups(make_stages(self.graph, target))
        self.stages = [stage for group in self.groups for stage in group.stages]

    def knobs(self, schedule: str) -> list[Knobs]:
        """Raises `StaleSchedule` if the schedule does not fit."""
        return decode_knobs(schedule, len(self.stages))

    def schedules(self, knobs: Sequence[Knobs]) -> list[Schedule]:
        rest = iter(knobs)
        return [
            choose_schedule(group, self.target, list(islice(rest, len(group.stages))))
            for group in self.groups
        ]

    def llvm_ir(self, schedule: str) -> str:
        schedules = self.schedules(self.knobs(schedule))
        return emit_module(self.groups, schedules, self.symbols, open_sizes(self.graph), self.target)

    def build(self, schedule: str) -> bytes:
        artifact = emit_object(self.llvm_ir(schedule), self.target)
        if missing := undefined_symbols(artifact):
            raise RuntimeError(f"the code calls {', '.join(missing)}, which no loader supplies")
        return artifact


@uncollected()
def build(kernel: bytes, target: Target, schedule: str) -> bytes:
    return Lowered(kernel, target).build(schedule)


def llvm_ir(kernel: bytes, target: Target, schedule: str) -> str:
    return Lowered(kernel, target).llvm_ir(schedule)


def describe(kernel: bytes, target: Target, schedule: str) -> str:
    lowered = Lowered(kernel, target)
    pairs = zip(lowered.groups, lowered.schedules(lowered.knobs(schedule)), strict=True)
    return "\n".join(line for pair in pairs for line in describe_group(*pair))
