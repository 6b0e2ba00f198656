"""A kernel at each step on its way to machine code. None is stored: the compiler gives the same each time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import msgspec

from farm.compiler import Lowered, gpu, llvm_ir
from farm.compiler.codegen.llvm import emit_assembly
from farm.compiler.cpu.schedule import Tiling
from farm.compiler.loops.terms import Stage, extent
from farm.ir import Symbol
from farm.protocol.explanations import View
from farm.runtime.targets import Target


def render(kernel: bytes, view: View, target: Target, schedule: str) -> str:
    match view:
        case "json":
            return msgspec.json.format(kernel).decode()
        case "schedule" if target.is_gpu:
            return f"the default for {target.name}\n{gpu.describe(kernel)}"
        case "schedule":
            return "\n".join(_schedule(Lowered(kernel), target, schedule))
        case "ir":
            return llvm_ir(kernel, target, schedule)
        case "assembly":
            return emit_assembly(llvm_ir(kernel, target, schedule), target)


def _schedule(lowered: Lowered, target: Target, stored: str) -> Iterator[str]:
    yield f"tuned for {target.name}: {stored}" if stored else f"the default for {target.name}"
    schedules = lowered.schedules(target, lowered.knobs(stored))
    for group, schedule in zip(lowered.groups, schedules, strict=True):
        steps = ", ".join(f"{size} of {name}" for name, size in schedule.blocks.items())
        yield f"parallel loop, each task taking {steps or 'all of it'}"
        if schedule.lines:
            yield f"  in bands of {schedule.lines} lines"
        for stage, tiling in zip(group.stages, schedule.tilings, strict=True):
            yield f"  stage that writes {', '.join(dict.fromkeys(x.buffer.name for x in stage.stores))}"
            yield from (f"    {label:<10}{text}" for label, text in _tiling(stage, tiling).items() if text)


def _tiling(stage: Stage, tiling: Tiling) -> dict[str, str | None]:
    def loops(axes: Iterable[Symbol]) -> str:
        return ", ".join(f"{axis.name} < {extent(axis)}" for axis in axes)

    position = {name: n for n, name in enumerate(tiling.order)}
    ahead = {"the next panel": tiling.prefetch_rows is not None, "the results": tiling.prefetch_results}
    return {
        "loops": loops(sorted(stage.axes, key=lambda axis: position.get(axis.name, -1))),
        "reduces": loops(dict.fromkeys(axis for reduce in stage.reduces for axis in reduce.binds)),
        "vector": tiling.vector and f"{tiling.lanes} lanes along {tiling.vector}",
        "unroll": ", ".join(f"{name} by {copies}" for name, copies in tiling.unroll.items() if copies > 1),
        "transpose": tiling.transposed and f"loads along {tiling.transposed}, in registers",
        "prefetch": " and ".join(what for what, is_fetched in ahead.items() if is_fetched),
    }
