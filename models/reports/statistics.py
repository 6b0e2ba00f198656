"""How the farm is doing. No read here costs more for a larger cache or a longer history."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from farm.models import compilers, tables
from farm.models.cache import DEFAULT_SCHEDULE
from farm.models.queue import batches, jobs
from farm.models.queue.workers import staffing
from farm.models.reports import counters
from farm.models.reports.outcomes import TICKS_PER_SECOND
from farm.models.storage.sql import now, selecting
from farm.models.tables import artifacts
from farm.runtime.keys import ArtifactKey

_TIMES = artifacts.c["kernel", "target", "compiler", "build_seconds"]
_build_times = selecting(
    lambda: select(*_TIMES).where(artifacts.c.schedule == DEFAULT_SCHEDULE), artifacts.c.kernel
)


class Usage(NamedTuple):
    """Running totals. Each kernel in the account of a batch is one hit or one miss."""

    hits: int = 0
    misses: int = 0
    lookup_hits: int = 0
    lookup_misses: int = 0
    ticks_saved: int = 0  # what the hits took to build

    @property
    def seconds_saved(self) -> float:
        return self.ticks_saved / TICKS_PER_SECOND

    @property
    def hit_rate(self) -> float | None:
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None


class QueueLoad(NamedTuple):
    """A queue and the processes that serve it. The schedulers' queue holds batches, and the others jobs."""

    queue: str
    workers: int
    queued: int
    running: int
    oldest_seconds: float  # for which one of the queued has waited

    @property
    def kind(self) -> str:
        return self.queue.partition(".")[0]


def usage(db: Connection) -> Usage:
    totals = counters.read(db)
    return Usage._make(int(totals[name,]) for name in Usage._fields)


def add_usage(db: Connection, more: Usage) -> None:
    counters.add(db, {(name,): amount for name, amount in more._asdict().items()})


def count_uses(db: Connection, compiler: str, hits: Collection[ArtifactKey], misses: int) -> None:
    """Count hits and misses.

    Call it in the transaction that stores the account, so that they count once.
    """
    ours, rows = compilers.fingerprints(compiler), _build_times(db, (kernel for kernel, _ in hits))
    saved = sum(
        seconds for kernel, target, builder, seconds in rows if builder in ours and (kernel, target) in hits
    )
    add_usage(db, Usage(len(hits), misses, ticks_saved=round(saved * TICKS_PER_SECOND)))


def pools(db: Connection, always: Collection[str] = ()) -> list[QueueLoad]:
    """The queues that have work or a worker, and those that are `always` listed."""
    staff = staffing(db)
    queued, running, oldest = Counter[str](), Counter[str](), defaultdict[str, float](float)
    for queue, is_running, count, age in (*_job_loads(db), *_batch_loads(db)):
        (running if is_running else queued)[queue] += count
        if not is_running:
            oldest[queue] = max(oldest[queue], age)
    names = sorted({*always, *staff, *queued, *running})
    return [QueueLoad(x, staff[x], queued[x], running[x], oldest[x]) for x in names]


_Load = tuple[str, bool, int, float]  # a queue, whether these are running, how many, and the greatest age


def _job_loads(db: Connection) -> list[_Load]:
    job = tables.jobs.c
    query = select(job.queue, job.state, func.count(), now(db) - func.min(job.queued_at))
    rows = db.execute(
        query.where(jobs.is_active, jobs.is_wanted | (job.state == jobs.State.RUNNING)).group_by(
            job.queue, job.state
        )
    )
    return [(queue, state == jobs.State.RUNNING, count, age) for queue, state, count, age in rows]


def _batch_loads(db: Connection) -> list[_Load]:
    time = float(db.execute(select(now(db))).scalar_one())
    return [
        (jobs.scheduler_queue(x.planner, x.expander, x.compiler), x.is_taken, 1, time - x.created_at)
        for x in batches.read_live(db)
        if not x.driver
    ]


def count_workers(db: Connection) -> int:
    """The number of live workers, schedulers included."""
    return db.execute(select(func.count()).where(tables.workers.c.lease_until > now(db))).scalar_one()
