"""Jobs. Each change of state is one guarded statement."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, and_, exists, func, or_, select

from farm.errors import FarmError
from farm.models.cache import DEFAULT_SCHEDULE
from farm.models.queue.workers import is_alive
from farm.models.reports import outcomes
from farm.models.storage.sql import among, insert_missing, now, select_among, unlocked
from farm.models.tables import artifacts, batches, jobs, needs, scopes
from farm.runtime.keys import ArtifactKey

MAX_ATTEMPTS = 3
SCHEDULE = "schedule"  # in place of a kind, in the name of the schedulers' queue
WHOLE_BATCH = -1  # in place of an entry's position


class Kind(StrEnum):
    GENERATE = "generate"
    BUILD = "build"
    VERIFY = "verify"
    TUNE = "tune"


BUILDING = (Kind.GENERATE, Kind.BUILD, Kind.VERIFY)


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


class Job(NamedTuple):
    """A job, which is identified by what it produces."""

    kind: Kind
    fingerprint: str
    subject: str  # the hash of the scope to generate, or of the kernel to build, verify or tune
    target: str = ""
    schedule: str = DEFAULT_SCHEDULE  # to verify any other is to build it first
    cpu: str = ""  # the CPU model to tune for

    @property
    def artifact(self) -> ArtifactKey:
        return self.subject, self.target

    @property
    def queue(self) -> str:
        return queue_name(self.kind, self.fingerprint, self.target, self.cpu)


class Backlog(NamedTuple):
    """One batch's unfinished jobs in one queue."""

    queue: str
    batch: str
    due: int  # that need a message
    under_way: int
    owner: str = ""  # the batch's


def queue_name(kind: Kind, fingerprint: str, target: str = "", cpu: str = "") -> str:
    """A worker builds for any target, verifies those that it runs, and tunes for its own CPU model."""
    needed = {Kind.VERIFY: [target], Kind.TUNE: [target, cpu]}
    return ".".join([kind, fingerprint, *needed.get(kind, [])])


def scheduler_queue(planner: str, expander: str, compiler: str) -> str:
    return f"{SCHEDULE}.{planner}.{expander}.{compiler}"


Offer = str | Collection[int]  # the jobs of a batch, or those with these ids

_KEY = [jobs.c[name] for name in Job._fields]
is_active = jobs.c.state.in_([State.QUEUED, State.RUNNING])
_is_queued = jobs.c.state == State.QUEUED
_is_awaited = exists().where(
    needs.c.job == jobs.c.id, needs.c.batch == batches.c.id, batches.c.finished_at.is_(None)
)
is_wanted = or_(
    _is_awaited,
    jobs.c.allowance.is_not_distinct_from(0),  # no batch waits for a schedule to be timed again
)


def _job(row: Row[*tuple[Any, ...]]) -> Job:
    return Job(Kind(row.kind), row.fingerprint, row.subject, row.target, row.schedule, row.cpu)


def needed_by(batch: str | ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(needs.c.job == jobs.c.id, needs.c.batch == batch).correlate_except(needs)


def _has_product() -> ColumnElement[bool]:
    scope = exists().where(scopes.c.scope == jobs.c.subject, scopes.c.expander == jobs.c.fingerprint)
    artifact = exists().where(
        artifacts.c.kernel == jobs.c.subject,
        artifacts.c.target == jobs.c.target,
        artifacts.c.compiler == jobs.c.fingerprint,
        artifacts.c.schedule == jobs.c.schedule,
        jobs.c.kind != Kind.TUNE,
        or_(jobs.c.kind == Kind.BUILD, artifacts.c.passed.is_not(None)),
    )
    return or_(and_(jobs.c.kind == Kind.GENERATE, scope), artifact)


def _fresh(db: Connection, batch: str) -> dict[str, object]:
    return {"state": State.QUEUED, "batch": batch, "attempts": 0, "queued_at": now(db)}


def _add(db: Connection, batch: str, new: Iterable[Job], allowance: float | None = None) -> None:
    rows = (job._asdict() | {"queue": job.queue} for job in new)
    insert_missing(db, jobs, rows, **_fresh(db, batch), allowance=allowance)


def require(db: Connection, batch: str, wanted: Mapping[int, Collection[Job]]) -> dict[Job, FarmError]:
    """Make each entry, by position, wait for these jobs. Returns those that have failed for this batch."""
    distinct = {job for of_entry in wanted.values() for job in of_entry}
    if not distinct:
        return {}
    _add(db, batch, distinct)
    query = select(jobs.c.id, jobs.c.state, jobs.c.error, needed_by(batch).label("tried"), *_KEY)
    found = select_among(db, query, jobs.c.subject, (job.subject for job in distinct))
    rows = {job: row for row in found if (job := _job(row)) in distinct}
    failed = {job: row for job, row in rows.items() if row.state == State.FAILED and row.tried}

    # The caller saw no product, but a worker may have committed one since: look again in the same statement.
    ended = (
        row.id for job, row in rows.items() if row.state in (State.DONE, State.FAILED) and job not in failed
    )
    for these in among(jobs.c.id, ended):
        again = jobs.update().values(
            **_fresh(db, batch),
            worker=None,
            error=None,
            sent_at=None,
            started_at=None,
            ended_at=None,
            allowance=None,
        )
        db.execute(again.where(these, ~is_active, ~_has_product()))

    # A job that only cancelled batches had waited for starts its wait again.
    for these in among(jobs.c.id, (row.id for row in rows.values() if row.state == State.QUEUED)):
        db.execute(
            jobs.update()
            .where(these, _is_queued, ~is_wanted, jobs.c.batch != batch)
            .values(batch=batch, queued_at=now(db))
        )

    links = ({"position": n, "job": rows[job].id} for n, of_entry in wanted.items() for job in of_entry)
    insert_missing(db, needs, links, batch=batch)
    new = sum(not row.tried for row in rows.values())
    db.execute(batches.update().where(batches.c.id == batch).values(jobs=batches.c.jobs + new))
    return {job: FarmError(**row.error) for job, row in failed.items()}


def require_searches(db: Connection, batch: str, allowances: Mapping[Job, float]) -> dict[Job, FarmError]:
    """Like `require`, for tune jobs. A job that two batches wait for keeps the larger allowance."""
    failed = require(db, batch, {WHOLE_BATCH: allowances})
    is_driven = or_(batches.c.driver.is_(None), is_alive(db, batches.c.driver))
    is_shared = _is_awaited.where(batches.c.id != batch, is_driven)
    for job, seconds in allowances.items():
        this = (column == value for column, value in zip(_KEY, job, strict=True))
        may_change = or_(func.coalesce(jobs.c.allowance, 0) <= seconds, ~is_shared)
        db.execute(jobs.update().where(*this, may_change).values(allowance=seconds))
    return failed


def suggest_timing(db: Connection, batch: str, searches: Iterable[Job]) -> None:
    """Queue, once, tune jobs that search nothing: they only time a stored schedule with a new compiler."""
    _add(db, batch, searches, allowance=0)


def count_searches(db: Connection, batch: str) -> int:
    """The tune jobs that have run while a batch waited for them."""
    ran = jobs.c.kind == Kind.TUNE, jobs.c.batch == batch, jobs.c.started_at.is_not(None), needed_by(batch)
    return db.execute(select(func.count()).where(*ran)).scalar_one()


def allowance(db: Connection, worker: str, job_id: int) -> float | None:
    """The seconds that a tune job may use, or None if this worker has lost it or no batch wants it.

    This also resets the job's count of attempts.
    """
    held = jobs.update().where(jobs.c.id == job_id, _held_by(worker), is_wanted)
    seconds: float | None = db.scalar(held.values(attempts=1).returning(jobs.c.allowance))
    return seconds


def count_queued(db: Connection, batch: str) -> tuple[int, int]:
    """How many of a batch's jobs wait for a worker, and how many of those have been tried before."""
    query = select(func.count(), func.count().filter(jobs.c.attempts > 0))
    queued, retries = db.execute(query.where(_is_queued, needed_by(batch))).one()
    return queued, retries


def awaited_queues(db: Connection, batch: str) -> list[str]:
    return sorted(db.scalars(select(jobs.c.queue).where(is_active, needed_by(batch)).distinct()))


def untaken_queues(db: Connection, batch: str, seconds: float) -> list[str]:
    """The queues where a batch's job has waited so long, though no worker is running any job."""
    if db.scalar(select(exists().where(jobs.c.state == State.RUNNING))):
        return []
    waiting = _is_queued, jobs.c.queued_at < now(db) - seconds, needed_by(batch)
    return sorted(db.scalars(select(jobs.c.queue).where(*waiting).distinct()))


def _is_due(db: Connection, resend_seconds: float) -> ColumnElement[bool]:
    return and_(_is_queued, or_(jobs.c.sent_at.is_(None), jobs.c.sent_at < now(db) - resend_seconds))


def backlogs(db: Connection, resend_seconds: float) -> list[Backlog]:
    """Each batch's backlog in each queue. A job is due if it has had no message for `resend_seconds`."""
    owner = select(batches.c.owner).where(batches.c.id == jobs.c.batch).scalar_subquery()
    counts = func.count().filter(_is_due(db, resend_seconds)), func.count()
    query = select(jobs.c.queue, jobs.c.batch, *counts, owner).where(is_active)
    rows = db.execute(query.group_by(jobs.c.queue, jobs.c.batch))
    return [Backlog(queue, batch, due, active - due, name or "") for queue, batch, due, active, name in rows]


def mark_sent(db: Connection, backlog: Backlog, limit: int, resend_seconds: float) -> list[int]:
    """Choose jobs for messages. Those that have had one come last, as it is probably still on its way."""
    due = jobs.c.queue == backlog.queue, jobs.c.batch == backlog.batch, _is_due(db, resend_seconds)
    chosen = unlocked(jobs, *due, order=[jobs.c.sent_at.nulls_first(), jobs.c.id], limit=limit)
    return sorted(db.scalars(jobs.update().where(chosen).values(sent_at=now(db)).returning(jobs.c.id)))


def claim(
    db: Connection, worker: str, queues: Collection[str], offer: Offer, limit: int, *, retry: bool
) -> dict[int, Job]:
    """Take the oldest jobs on offer: those that were tried before if `retry`, and otherwise the others."""
    taken = jobs.update().values(
        state=State.RUNNING, worker=worker, attempts=jobs.c.attempts + 1, started_at=now(db)
    )
    if isinstance(offer, str):
        offered, taken = needed_by(offer), taken.values(batch=offer)
    else:
        offered = and_(jobs.c.id.in_(offer), is_wanted)
    tried = jobs.c.attempts > 0 if retry else jobs.c.attempts == 0
    chosen = unlocked(
        jobs, _is_queued, jobs.c.queue.in_(queues), offered, tried, order=[jobs.c.id], limit=limit
    )
    return {row.id: _job(row) for row in db.execute(taken.where(chosen).returning(jobs.c.id, *_KEY))}


def finish(db: Connection, ids: Iterable[int], seconds: Mapping[int, float] = {}) -> None:
    """Mark jobs as done, in the transaction that stores their products, even if the lease was lost.

    A job that is not in `seconds` has taken all the time since it was claimed.
    """
    held = func.coalesce(jobs.c.ended_at - jobs.c.started_at, 0)
    for these in among(jobs.c.id, ids):
        done = jobs.update().values(state=State.DONE, error=None, ended_at=now(db))
        rows = db.execute(
            done.where(these, jobs.c.state != State.DONE).returning(jobs.c.id, jobs.c.kind, held)
        )
        outcomes.count_done(db, [(kind, seconds.get(job_id, time)) for job_id, kind, time in rows])


def fail(db: Connection, worker: str, job_id: int, error: FarmError) -> None:
    _fail(db, and_(jobs.c.id == job_id, _held_by(worker)), error)


def _fail(db: Connection, which: ColumnElement[bool], error: FarmError) -> None:
    failed = jobs.update().where(which).values(state=State.FAILED, error=error.fields(), ended_at=now(db))
    outcomes.count(db, "failed", db.scalars(failed.returning(jobs.c.kind)).all())


def _held_by(worker: str) -> ColumnElement[bool]:
    return and_(jobs.c.state == State.RUNNING, jobs.c.worker == worker)


def built_for(db: Connection, batch: str) -> set[ArtifactKey]:
    rows = db.execute(select(jobs.c.state, *_KEY).where(jobs.c.batch == batch, jobs.c.kind == Kind.BUILD))
    return {_job(row).artifact for row in rows if row.state == State.DONE}


def unwanted(db: Connection, ids: Iterable[int]) -> list[int]:
    return [row.id for row in select_among(db, select(jobs.c.id).where(~is_wanted), jobs.c.id, ids)]


def hand_back(db: Connection, worker: str) -> None:
    """Give up a worker's jobs through no fault of theirs, so that the attempt does not count."""
    again = jobs.update().values(state=State.QUEUED, sent_at=None, attempts=jobs.c.attempts - 1)
    db.execute(again.where(_held_by(worker)))


def recover(db: Connection, dead: str | None = None) -> list[int]:
    """Requeue the jobs whose worker is `dead` or has no lease, unless they have no attempts left."""
    lost = jobs.c.state == State.RUNNING, or_(jobs.c.worker == dead, ~is_alive(db, jobs.c.worker))
    error = FarmError(f"its worker died or hung, {MAX_ATTEMPTS} times")
    _fail(db, unlocked(jobs, *lost, jobs.c.attempts >= MAX_ATTEMPTS), error)
    return _requeue(db, unlocked(jobs, *lost, jobs.c.attempts < MAX_ATTEMPTS))


def retry(db: Connection, worker: str, job_id: int, error: FarmError) -> None:
    """Requeue a job after a transient error. If it has no attempts left, it fails with `error`."""
    if not _requeue(db, and_(jobs.c.id == job_id, _held_by(worker), jobs.c.attempts < MAX_ATTEMPTS)):
        fail(db, worker, job_id, error)


def _requeue(db: Connection, which: ColumnElement[bool]) -> list[int]:
    again = jobs.update().where(which)
    rows = db.execute(again.values(state=State.QUEUED, sent_at=None).returning(jobs.c.id, jobs.c.kind)).all()
    outcomes.count(db, "retried", (row.kind for row in rows))
    return sorted(row.id for row in rows)


def withdraw(db: Connection, served: Collection[str]) -> None:
    """Drop the queued jobs that no batch waits for, and those that need a CPU or GPU that nobody has."""
    unrunnable = and_(jobs.c.kind.in_([Kind.VERIFY, Kind.TUNE]), jobs.c.queue.not_in(served))
    db.execute(jobs.delete().where(unlocked(jobs, _is_queued, or_(~is_wanted, unrunnable))))
