"""What a candidate must do to replace the best schedule so far."""

from __future__ import annotations

import statistics
from functools import cache, lru_cache

from farm.compiler.cpu import Lowered
from farm.errors import FarmError, contained
from farm.runtime.targets import Target
from farm.workers.tuner.bench import Bench
from farm.workers.tuner.contest import contest
from farm.workers.tuner.space import trial_sizes
from farm.workers.verify.verifier import Verifier

GAIN = 0.985  # a smaller gain can come of where code and data happen to lie
HARMLESS = 1.03  # of the default's time, at a dynamic kernel's other sizes
SCREENING_ODDS, CONFIRMING_ODDS = 5, 100


class Judge:
    def __init__(self, kernel: bytes, lowered: Lowered, target: Target) -> None:
        self._verifier = Verifier(kernel, target)
        self._build = lru_cache(maxsize=4)(lowered.build)
        self._sizes = sizes = trial_sizes(lowered.graph)
        self._bench = cache(lambda n: Bench(lowered.graph, sizes[n], target))

    def seconds(self, schedule: str) -> float:
        timer = self._bench(0).timer(self._build(schedule))
        return statistics.median(timer() for _ in range(5))

    def gain(self, candidate: str, best: str) -> float | None:
        """The candidate's time over the best's, if it is significantly faster and passes verification."""
        typical, others = self._bench(0), map(self._bench, range(1, len(self._sizes)))
        if not (self._builds(candidate) and self._contest(typical, candidate, best, GAIN, SCREENING_ODDS)):
            return None
        # Some of many candidates pass by luck, so only fresh measurements of freshly loaded code count.
        ratio = self._contest(typical, candidate, best, GAIN, CONFIRMING_ODDS)
        if ratio and all(self._contest(bench, candidate, "", HARMLESS, SCREENING_ODDS) for bench in others):
            return None if self._verifier.fault(self._build(candidate)) else ratio
        return None

    def stands(self, old_winner: str) -> bool:
        """Whether an old winner still verifies, and the default is not significantly faster."""
        if not self._builds(old_winner) or self._verifier.fault(self._build(old_winner)):
            return False
        return not self._contest(self._bench(0), "", old_winner, GAIN, CONFIRMING_ODDS)

    def _builds(self, schedule: str) -> bool:
        try:
            with contained():
                self._build(schedule)
        except FarmError:
            return False
        return True

    def _contest(self, bench: Bench, ours: str, theirs: str, below: float, odds: float) -> float | None:
        return contest(*(bench.timer(self._build(x)) for x in (ours, theirs)), below=below, odds=odds)
