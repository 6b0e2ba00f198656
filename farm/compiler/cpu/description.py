"""A CPU schedule in words."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from farm.compiler.cpu.schedule import Schedule, Tiling
from farm.compiler.loops.groups import Group
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import extent
from farm.ir import Symbol


def describe_group(group: Group, schedule: Schedule) -> Iterator[str]:
    steps = ", ".join(f"{size} of {name}" for name, size in schedule.blocks.items())
    if sweep := group.sweep:
        steps = "one of " + ", ".join(f"{axis.name} < {extent(axis)}" for axis in sweep.axes)
    yield f"parallel loop, each task taking {steps or 'all of it'}"
    if schedule.lines:
        yield f"  in blocks of {schedule.lines} lines"
    for stage, tiling in zip(group.stages, schedule.tilings, strict=True):
        each = f", for each block of {sweep.blocks.size}" if stage.repeats and sweep and sweep.blocks else ""
        yield f"  stage that writes {', '.join(dict.fromkeys(x.buffer.name for x in stage.stores))}{each}"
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
