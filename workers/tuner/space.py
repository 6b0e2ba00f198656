"""The schedules that a search may try for a kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from farm.compiler.cpu import Lowered
from farm.compiler.cpu.knobs import Knobs, choices, decode_knobs, encode_knobs
from farm.compiler.cpu.schedule import Schedule
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import extent
from farm.errors import FarmError, contained
from farm.ir import Graph, Symbol, document
from farm.ir.dims import TYPICAL_DIMENSION, substitute, typical
from farm.workers.verify.samples import affordable_sizes

DIMENSIONS = (TYPICAL_DIMENSION, 11, 1, 4 * TYPICAL_DIMENSION)
MOST_STAGES = 8  # only the costliest are tuned
# Candidates are timed on one thread, so they must keep this share of the tasks that many threads would need.
TASK_SHARE = 0.75
AMPLE_TASKS = 32


def trial_sizes(graph: Graph) -> list[dict[Symbol, int]]:
    """Values for the symbols: first those to tune for, then others at which tuning must do no harm."""
    found = []
    for size in DIMENSIONS:
        if (sizes := affordable_sizes(graph, size)) not in found:
            with suppress(FarmError):  # ranges are widened, so a kernel need not be valid at every size
                graph.substitute(sizes)
                found.append(sizes)
    if not found:
        raise FarmError("it cannot be tuned: no sampled size is valid")
    return found


class _StageList(msgspec.Struct):
    """Enough of a stored schedule to count its stages."""

    stages: list[msgspec.Raw]


class Space:
    """A move sets one knob of one stage. The most promising moves come first."""

    def __init__(self, lowered: Lowered) -> None:
        self._lowered = lowered
        self._sizes = trial_sizes(lowered.graph)
        stages = sorted(range(len(lowered.stages)), key=lambda n: -_cost(lowered.stages[n]))[:MOST_STAGES]
        self.moves = [(n, name, x) for name, values in choices().items() for n in stages for x in values]
        default = self._tasks(lowered.schedules(lowered.knobs("")))
        self._least_tasks = [TASK_SHARE * min(tasks, AMPLE_TASKS) for tasks in default]

    def moved(self, schedule: str, move: int) -> str:
        stage, name, value = self.moves[move]
        knobs = self._lowered.knobs(schedule)
        knobs[stage] = msgspec.structs.replace(knobs[stage], **{name: value})
        return encode_knobs(knobs)

    def fitted(self, schedule: str) -> list[str]:
        """The schedules for this kernel that a stored one suggests.

        If it was stored for another number of stages, nothing says which stage is which. So each of its
        settings is tried on all the stages at once.
        """
        try:
            stored = decode_knobs(schedule, len(msgspec.json.decode(schedule, type=_StageList).stages))
        except (msgspec.DecodeError, FarmError):
            return []
        if len(stored) == (count := len(self._lowered.stages)):
            return [schedule]
        return [encode_knobs([knobs] * count) for knobs in dict.fromkeys(stored) if knobs != Knobs()]

    def identity(self, schedule: str) -> str | None:
        """A digest of the loops that a schedule gives, or None if the schedule must not be tried."""
        try:
            with contained():
                loops = self._lowered.schedules(self._lowered.knobs(schedule))
        except FarmError:  # it is stale, or the compiler fails on it
            return None
        if any(tasks < least for tasks, least in zip(self._tasks(loops), self._least_tasks, strict=True)):
            return None
        return document.digest(repr(loops).encode())[:12]

    def _tasks(self, loops: Sequence[Schedule]) -> list[int]:
        return [
            math.prod(
                -(-typical(substitute(extent(along), sizes)) // schedule.blocks[along.name])
                for along in group.stages[0].axes
                if along.name in schedule.blocks
            )
            for sizes in self._sizes
            for group, schedule in zip(self._lowered.groups, loops, strict=True)
        ]


def _cost(stage: Stage) -> int:
    reduced = stage.reduces[0].binds if stage.reduces else ()
    return len(stage.terms) * math.prod(typical(extent(along)) for along in (*stage.axes, *reduced))
