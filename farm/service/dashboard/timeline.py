"""Where a batch's jobs go in a picture with a lane for each worker. Places are percentages of its width."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from farm.models.queue.batches import Record
from farm.models.queue.jobs import Kind, State

_TICKS = 5  # at most, after the first
_SHORTEST_SECONDS = 0.01


@dataclass
class Chunk:
    """Jobs that a worker claimed together. Only the chunk as a whole is timed."""

    start: float
    end: float
    kinds: Counter[str] = field(default_factory=Counter)  # with failed jobs as a kind of their own


class Bar(NamedTuple):
    left: float
    width: float
    kind: str
    chunk: Chunk


class Timeline(NamedTuple):
    lanes: dict[str, list[Bar]]
    ticks: list[tuple[float, float]]  # each one's place, and its seconds since the batch was submitted

    @property
    def kinds(self) -> list[str]:
        drawn = {bar.kind for lane in self.lanes.values() for bar in lane}
        return [kind for kind in (*Kind, State.FAILED) if kind in drawn]


def lay_out(jobs: Sequence[Record], submitted_at: float, now: float) -> Timeline:
    """Place a batch's jobs on a timeline. `jobs` must not be empty."""
    lanes: defaultdict[str, list[Chunk]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.started_at):
        start, end = job.started_at - submitted_at, (job.ended_at or now) - submitted_at
        lane = lanes[job.worker]
        if not lane or start >= lane[-1].end:
            lane.append(Chunk(start, end))
        lane[-1].end = max(lane[-1].end, end)
        lane[-1].kinds[job.state if job.state == State.FAILED else job.kind] += 1
    first = min(lane[0].start for lane in lanes.values())
    last = max(first + _SHORTEST_SECONDS, *(lane[-1].end for lane in lanes.values()))
    step = _round_up((last - first) / _TICKS)
    first = first // step * step
    scale = 100 / (last - first)

    def bars(chunk: Chunk) -> Iterator[Bar]:
        left = (chunk.start - first) * scale
        for kind, count in chunk.kinds.items():
            width = (chunk.end - chunk.start) * scale * count / chunk.kinds.total()
            yield Bar(left, width, kind, chunk)
            left += width

    return Timeline(
        {worker: [bar for chunk in lane for bar in bars(chunk)] for worker, lane in lanes.items()},
        [(n * step * scale, first + n * step) for n in range(math.ceil((last - first) / step))],
    )


def _round_up(seconds: float) -> float:
    power = 10.0 ** math.floor(math.log10(seconds))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= seconds)
