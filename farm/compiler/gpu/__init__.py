"""The back end for NVIDIA GPUs. Its artifacts are PTX that follows `farm.runtime.cuda.abi`.

GPU kernels are not tuned, so `schedule` is always empty.
"""

from __future__ import annotations

from farm.compiler.codegen.llvm import emit_assembly
from farm.compiler.gpu.description import describe_launch
from farm.compiler.gpu.module import emit_module
from farm.compiler.gpu.schedule import can_join, choose_schedules, threads_of
from farm.compiler.loops.groups import make_groups
from farm.compiler.loops.pipeline import arguments, make_stages, open_sizes
from farm.ir import document
from farm.ir.collector import uncollected
from farm.ir.target import Target
from farm.runtime.cuda.abi import Header


class Scheduled:
    def __init__(self, kernel: bytes, target: Target) -> None:
        self._target = target
        self._graph, self._symbols = document.decode(kernel)
        groups = make_groups(make_stages(self._graph, target), can_join)
        self.schedules = list(choose_schedules(groups))

    def module(self) -> tuple[Header, str]:
        count = len(arguments(self._graph))
        return emit_module(self.schedules, count, self._symbols, open_sizes(self._graph), self._target)


@uncollected()
def build(kernel: bytes, target: Target, schedule: str) -> bytes:
    header, text = Scheduled(kernel, target).module()
    return header.line() + emit_assembly(text, target).encode()


def llvm_ir(kernel: bytes, target: Target, schedule: str) -> str:
    return Scheduled(kernel, target).module()[1]


def describe(kernel: bytes, target: Target, schedule: str) -> str:
    lines = []
    for n, launch in enumerate(Scheduled(kernel, target).schedules):
        lines.append(f"launch {n + 1}, in blocks of {threads_of(launch)} threads")
        lines += (f"  {kind:<18}{details}" for kind, details in describe_launch(launch))
    return "\n".join(lines)
