"""The compiler for NVIDIA GPUs. It has the CPU's stages and index expressions, and its own schedules."""

from __future__ import annotations

from collections.abc import Iterator

from farm.compiler.codegen.llvm import emit_assembly
from farm.compiler.gpu.module import emit_module
from farm.compiler.gpu.schedule import (
    SIDE,
    THREADS,
    WARP,
    Product,
    Rows,
    Schedule,
    Transposition,
    Walk,
    can_join,
    choose_schedules,
)
from farm.compiler.loops.groups import make_groups
from farm.compiler.loops.stages import aliases, arguments, make_stages, open_sizes
from farm.ir import document
from farm.runtime.cuda.abi import Header
from farm.runtime.targets import Target

KINDS = (
    *("elementwise", "vectorised", "ordered", "thread reduction", "warp reduction", "block reduction"),
    *("column reduction", "fused rows", "transpose", "product"),
)


class Scheduled:
    def __init__(self, kernel: bytes) -> None:
        self._graph, self._symbols = document.decode(kernel)
        groups = make_groups(make_stages(self._graph, in_panels=False), aliases(self._graph), can_join)
        self.schedules = list(choose_schedules(groups))

    def module(self, target: Target) -> tuple[Header, str]:
        count = len(arguments(self._graph))
        return emit_module(self.schedules, count, self._symbols, open_sizes(self._graph), target)


def llvm_ir(kernel: bytes, target: Target) -> str:
    return Scheduled(kernel).module(target)[1]


def build(kernel: bytes, target: Target) -> bytes:
    """PTX that follows `farm.runtime.cuda.abi`."""
    header, text = Scheduled(kernel).module(target)
    return header.line() + emit_assembly(text, target).encode()


def kinds(kernel: bytes) -> set[str]:
    """Those of `KINDS` that its schedules are."""
    return {kind for schedule in Scheduled(kernel).schedules for kind, _ in _parts(schedule)}


def describe(kernel: bytes) -> str:
    lines = []
    for n, schedule in enumerate(Scheduled(kernel).schedules):
        lines.append(f"launch {n + 1}, in blocks of {THREADS} threads")
        lines += (f"  {kind:<18}{details}" for kind, details in _parts(schedule))
    return "\n".join(lines)


def _parts(schedule: Schedule) -> Iterator[tuple[str, str]]:
    match schedule:
        case Rows():
            shared = ", ".join(buffer.name for buffer in schedule.private) or "nothing"
            yield "fused rows", f"{schedule.team} threads for each, with {shared} in shared memory"
            yield from (part for walk in schedule.walks for part in _parts(walk))
        case Transposition():
            yield "transpose", f"read along {schedule.across}, and written along {schedule.vector}"
        case Product(side=side):
            yield (
                "product",
                f"tiles of {SIDE * side}x{SIDE * side}x{schedule.depth}, {side}x{side} in a thread",
            )
        case Walk():
            written = ", ".join(dict.fromkeys(store.buffer.name for store in schedule.stage.stores))
            lanes = f", {schedule.lanes} lanes along {schedule.vector}" * (schedule.lanes > 1)
            split = f", {schedule.split} threads for each result" * (schedule.split > 1)
            yield _kind(schedule), f"writes {written}{lanes}{split}"


def _kind(walk: Walk) -> str:
    if not walk.stage.reduces:
        return "ordered" if walk.stage.ordered else "vectorised" if walk.lanes > 1 else "elementwise"
    if walk.split == 1:
        return "thread reduction"
    if not walk.is_horizontal:
        return "column reduction"
    return "warp reduction" if walk.split <= WARP else "block reduction"
