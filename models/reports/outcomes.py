"""Running totals of what became of jobs. They outlive the jobs' own rows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate
from math import inf
from typing import Literal, NamedTuple

from sqlalchemy import Connection

from farm.models.reports import counters

# Times are counted in whole ticks. Sums of fractions vary with their order, so a total could seem to fall.
TICKS_PER_SECOND = 1_000_000
_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300, inf)


class Outcomes(NamedTuple):
    """The totals for one kind of job."""

    retried: float
    failed: float
    seconds: float  # of those that are done
    done_within: dict[float, float]  # how many took at most so many seconds


def count(db: Connection, event: Literal["retried", "failed"], kinds: Iterable[str]) -> None:
    counters.add(db, Counter((f"jobs_{event}", kind) for kind in kinds))


def count_done(db: Connection, times: Iterable[tuple[str, float]]) -> None:
    """Count finished jobs, each given as its kind and its seconds."""
    amounts = Counter[counters.Key]()
    for kind, seconds in times:
        amounts["jobs_done", kind, str(next(bound for bound in _BOUNDS if seconds <= bound))] += 1
        amounts["job_ticks", kind] += round(max(seconds, 0) * TICKS_PER_SECOND)
    counters.add(db, amounts)


def of_kind(totals: defaultdict[counters.Key, float], kind: str) -> Outcomes:
    """One kind's totals, from the result of `counters.read`."""
    within = accumulate(totals["jobs_done", kind, str(bound)] for bound in _BOUNDS)
    return Outcomes(
        retried=totals["jobs_retried", kind],
        failed=totals["jobs_failed", kind],
        seconds=totals["job_ticks", kind] / TICKS_PER_SECOND,
        done_within=dict(zip(_BOUNDS, within, strict=True)),
    )
