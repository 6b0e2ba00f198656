"""Coordinate descent over the knobs, from the default and the seeds, in steps that can be stored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace

from farm.compiler.cpu import Lowered
from farm.runtime.targets import Target
from farm.workers.tuner.judge import Judge
from farm.workers.tuner.space import Space


class Progress(msgspec.Struct, frozen=True):
    """Where a search stands. `Progress()` is the start, and `Progress(best)` one from an old winner."""

    best: str = ""  # a schedule that has passed verification, or the default
    best_seconds: float = 0.0
    default_seconds: float = 0.0
    tried: tuple[str, ...] = ()  # the identities of the schedules, from the default's on
    exhausted: bool = False  # no seed, and no turn of one knob, is left to try
    move: int = 0  # the next to try
    version: Literal[1] = 1


def search(
    kernel: bytes,
    target: Target,
    progress: Progress,
    seeds: Sequence[str],
    on_trial: Callable[[Progress], object],
) -> Iterator[Progress]:
    """Yields after each candidate, and once more when none is left. This machine must run the target.

    `on_trial` is told beforehand where to resume if the candidate kills this process.
    """
    lowered = Lowered(kernel, target)
    space, judge = Space(lowered), Judge(kernel, lowered, target)
    seeds = [fitted for seed in seeds for fitted in space.fitted(seed)]
    if not progress.tried:
        old_winner = progress.best
        progress = _start(space, judge, next(iter(space.fitted(old_winner)), ""))
        if old_winner:
            yield progress
    while trial := _next_trial(space, seeds, progress):
        candidate, progress = trial
        on_trial(progress)
        if ratio := judge.gain(candidate, progress.best):
            progress = replace(progress, best=candidate, best_seconds=progress.best_seconds * ratio)
        yield progress
    yield replace(progress, exhausted=True)


def _start(space: Space, judge: Judge, old_winner: str) -> Progress:
    default = judge.seconds("")
    progress = Progress("", default, default, (space.identity("") or "",))
    if (identity := space.identity(old_winner)) and identity not in progress.tried:
        progress = replace(progress, tried=(*progress.tried, identity))
        if judge.stands(old_winner):
            return replace(progress, best=old_winner, best_seconds=min(judge.seconds(old_winner), default))
    return progress


def _next_trial(space: Space, seeds: Sequence[str], progress: Progress) -> tuple[str, Progress] | None:
    """The next candidate, and the progress to record if it loses."""
    for candidate, move in _candidates(space, seeds, progress):
        if (identity := space.identity(candidate)) and identity not in progress.tried:
            return candidate, replace(progress, tried=(*progress.tried, identity), move=move, exhausted=False)
    return None


def _candidates(space: Space, seeds: Sequence[str], progress: Progress) -> Iterator[tuple[str, int]]:
    """Each candidate, with the move to resume from: the seeds, and then one cycle through the moves."""
    for seed in seeds:
        yield seed, progress.move
    for move in range(progress.move, progress.move + len(space.moves)):
        yield space.moved(progress.best, move % len(space.moves)), move + 1
