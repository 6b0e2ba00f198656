"""Jobs. Each change of state is one guarded statement."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    Update,
    and_,
    exists,
    func,
    literal_column,
    or_,
    select,
)

from farm.errors import FarmError
from farm.models.cache import DEFAULT_SCHEDULE
from farm.models.queue.workers import is_alive
from farm.models.reports import outcomes
from farm.models.storage.inserts import insert_missing
from farm.models.storage.sql import (
    Record,
    advisory_lock,
    among,
    delete_unlocked,
    now,
    prepared,
    selecting,
    unlocked,
)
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
    to_come: int = 0  # at least: the batch's unfinished entries, less its unfinished jobs in every queue


class Required(NamedTuple):
    failed: dict[Job, FarmError]  # those that have already failed for the batch
    new: int  # how many the batch had not needed before


def queue_name(kind: Kind, fingerprint: str, target: str = "", cpu: str = "") -> str:
    """A worker builds for any target, verifies those that it runs, and tunes for its own CPU model."""
    needed = {Kind.VERIFY: [target], Kind.TUNE: [target, cpu]}
    return ".".join([kind, fingerprint, *needed.get(kind, [])])


def scheduler_queue(planner: str, expander: str, compiler: str) -> str:
    return f"{SCHEDULE}.{planner}.{expander}.{compiler}"


Offer = str | Collection[int]  # the jobs of a batch, or those with these ids

_KEY = [jobs.c[name] for name in Job._fields]
is_active = jobs.c.state.in_([literal_column(f"'{x}'") for x in (State.QUEUED, State.RUNNING)])
_is_queued = jobs.c.state == State.QUEUED
_is_awaited = exists().where(
    needs.c.job == jobs.c.id, needs.c.batch == batches.c.id, batches.c.finished_at.is_(None)
)
is_wanted = or_(
    _is_awaited,
    jobs.c.allowance.is_not_distinct_from(0),  # no batch waits for a schedule to be timed again
)


def _job(row: Record) -> Job:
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


def _add(db: Connection, batch: str, new: Iterable[Job], allowance: float | None = None) -> None:
    rows = (job._asdict() | {"queue": job.queue} for job in new)
    fresh = {"state": State.QUEUED, "batch": batch, "attempts": 0, "allowance": allowance}
    insert_missing(db, jobs, rows, queued_at=now(db), **fresh)


def require(db: Connection, batch: str, wanted: Mapping[int, Collection[Job]]) -> Required:
    """Make each entry, by position, wait for these jobs.

    Other batches may be requiring the same ones. Inserts are in order and updates skip locked rows, so none
    deadlocks. An entry whose job is withdrawn meanwhile does not wait for it, and so is soon resolved again.
    """
    distinct = {job for of_entry in wanted.values() for job in of_entry}
    _add(db, batch, distinct)
    found = _kept(db, (job.subject for job in distinct), batch)
    rows = {job: row for row in found if (job := _job(row)) in distinct}
    failed = {job: row for job, row in rows.items() if row.state == State.FAILED and row.tried}
    if ended := [
        x.id for job, x in rows.items() if x.state in (State.DONE, State.FAILED) and job not in failed
    ]:
        _queue_again(db, ended, batch)
    if others := [
        x.id for x in rows.values() if x.state == State.QUEUED and x.batch != batch and not x.tried
    ]:
        _adopt_unwanted(db, others, batch)
    links = (
        {"position": n, "job": rows[x].id} for n, of_entry in wanted.items() for x in of_entry if x in rows
    )
    insert_missing(db, needs, links, batch=batch)
    errors = {job: FarmError(**row.error) for job, row in failed.items()}
    return Required(errors, new=sum(not row.tried for row in rows.values()))


_kept = selecting(
    lambda batch: select(
        *jobs.c["id", "state", "error", "batch"], needed_by(batch).label("tried"), *_KEY
    ).with_for_update(read=True, key_share=True, of=jobs),  # which only keeps them from being deleted
    jobs.c.subject,
)


@prepared
def _queue_again(db: Connection, ids: Collection[int], batch: str) -> Executable:
    """The caller saw no product, but a worker may have committed one since: look again in the statement."""
    blank = dict.fromkeys(("worker", "error", "sent_at", "started_at", "ended_at", "allowance"))
    again = jobs.update().values(state=State.QUEUED, batch=batch, attempts=0, queued_at=now(db), **blank)
    return again.where(unlocked(jobs, among(db, jobs.c.id, ids), ~is_active, ~_has_product()))


@prepared
def _adopt_unwanted(db: Connection, ids: Collection[int], batch: str) -> Executable:
    """A job that only cancelled batches had waited for starts its wait again."""
    unwanted = unlocked(jobs, among(db, jobs.c.id, ids), _is_queued, ~is_wanted)
    return jobs.update().where(unwanted).values(batch=batch, queued_at=now(db))


def require_searches(db: Connection, batch: str, allowances: Mapping[Job, float]) -> dict[Job, FarmError]:
    """Make a batch wait for tune jobs, and give those that have failed for it.

    A job that two batches wait for keeps the larger allowance.
    """
    advisory_lock(db, "searches")  # since the updates below must wait for their rows
    failed, new = require(db, batch, {WHOLE_BATCH: allowances})
    db.execute(batches.update().where(batches.c.id == batch).values(jobs=batches.c.jobs + new))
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
    queued, retries = _count_queued(db, batch).one()
    return queued, retries


@prepared
def _count_queued(_: Connection, batch: str) -> Executable:
    return select(func.count(), func.count().filter(jobs.c.attempts > 0)).where(_is_queued, needed_by(batch))


def awaited_queues(db: Connection, batch: str) -> list[str]:
    return sorted(_awaited_queues(db, batch).scalars())


@prepared
def _awaited_queues(_: Connection, batch: str) -> Executable:
    return select(jobs.c.queue).where(is_active, needed_by(batch)).distinct()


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
    rows, totals = _backlogs(db, resend_seconds).all(), Counter[str]()
    for row in rows:
        totals[row.batch] += row.active
    return [
        Backlog(queue, batch, due, active - due, owner or "", max(0, (pending or 0) - totals[batch]))
        for queue, batch, due, active, owner, pending in rows
    ]


@prepared
def _backlogs(db: Connection, resend_seconds: float) -> Executable:
    wanted = batches.c.owner, batches.c.entries - batches.c.ok - batches.c.failed
    of_batch = (select(x).where(batches.c.id == jobs.c.batch).scalar_subquery() for x in wanted)
    counts = func.count().filter(_is_due(db, resend_seconds)), func.count().label("active")
    query = select(jobs.c.queue, jobs.c.batch, *counts, *of_batch).where(is_active)
    return query.group_by(jobs.c.queue, jobs.c.batch)


def longest_delivery(db: Connection) -> float:
    """The most seconds for which the message of a running job had waited. Tune jobs do not count."""
    return float(_longest_delivery(db).scalar() or 0)


@prepared
def _longest_delivery(_: Connection) -> Executable:
    waited = func.max(jobs.c.started_at - jobs.c.sent_at)
    return select(waited).where(jobs.c.state == State.RUNNING, jobs.c.kind != Kind.TUNE)


def mark_sent(db: Connection, backlog: Backlog, limit: int, resend_seconds: float) -> list[int]:
    """Choose jobs for messages. Those that have had one come last, as it is probably still on its way."""
    return sorted(_mark_sent(db, backlog.queue, backlog.batch, limit, resend_seconds).scalars())


@prepared
def _mark_sent(db: Connection, queue: str, batch: str, limit: int, resend_seconds: float) -> Executable:
    due = jobs.c.queue == queue, jobs.c.batch == batch, _is_due(db, resend_seconds)
    chosen = unlocked(jobs, *due, order=[jobs.c.sent_at.nulls_first(), jobs.c.id], limit=limit)
    return jobs.update().where(chosen).values(sent_at=now(db)).returning(jobs.c.id)


def claim(
    db: Connection, worker: str, queues: Collection[str], offer: Offer, limit: int, *, retry: bool
) -> dict[int, Job]:
    """Take the oldest jobs on offer: those that were tried before if `retry`, and otherwise the others."""
    terms = worker, queues, limit, retry
    rows = _claim_for(db, offer, *terms) if isinstance(offer, str) else _claim_among(db, list(offer), *terms)
    return {row.id: _job(row) for row in sorted(rows)}


def _claiming(
    db: Connection,
    offered: ColumnElement[bool],
    worker: str,
    queues: Collection[str],
    limit: int,
    retry: bool,
) -> Update:
    suitable = _is_queued, among(db, jobs.c.queue, queues), (jobs.c.attempts > 0) == retry
    taken = jobs.update().where(unlocked(jobs, *suitable, offered, order=[jobs.c.id], limit=limit))
    taken = taken.values(state=State.RUNNING, worker=worker, attempts=jobs.c.attempts + 1, started_at=now(db))
    return taken.returning(jobs.c.id, *_KEY)


@prepared
def _claim_for(db: Connection, batch: str, *terms: Any) -> Executable:
    return _claiming(db, needed_by(batch), *terms).values(batch=batch)


@prepared
def _claim_among(db: Connection, ids: Collection[int], *terms: Any) -> Executable:
    return _claiming(db, and_(among(db, jobs.c.id, ids), is_wanted), *terms)


def finish(db: Connection, ids: Collection[int], seconds: Mapping[int, float] = {}) -> None:
    """Mark jobs as done, in the transaction that stores their products, even if the lease was lost.

    A job that is not in `seconds` has taken all the time since it was claimed.
    """
    rows = _finish(db, ids).all()
    outcomes.count_done(db, [(kind, seconds.get(job_id, time)) for job_id, kind, time in rows])


@prepared
def _finish(db: Connection, ids: Collection[int]) -> Executable:
    done = jobs.update().values(state=State.DONE, error=None, ended_at=now(db))
    held = func.coalesce(jobs.c.ended_at - jobs.c.started_at, 0)
    return done.where(among(db, jobs.c.id, ids), jobs.c.state != State.DONE).returning(
        jobs.c.id, jobs.c.kind, held
    )


def fail(db: Connection, worker: str, job_id: int, error: FarmError) -> None:
    failed = db.execute(_failing(db, and_(jobs.c.id == job_id, _held_by(worker)), error))
    outcomes.count(db, "failed", failed.scalars().all())


def _failing(db: Connection, which: ColumnElement[bool], error: FarmError) -> Executable:
    failed = jobs.update().where(which).values(state=State.FAILED, error=error.fields(), ended_at=now(db))
    return failed.returning(jobs.c.kind)


def _held_by(worker: str) -> ColumnElement[bool]:
    return and_(jobs.c.state == State.RUNNING, jobs.c.worker == worker)


def built_for(db: Connection, batch: str) -> set[ArtifactKey]:
    return {(x.subject, x.target) for x in _builds(db, batch) if x.state == State.DONE}


@prepared
def _builds(_: Connection, batch: str) -> Executable:
    return select(*jobs.c["subject", "target", "state"]).where(
        jobs.c.batch == batch, jobs.c.kind == Kind.BUILD
    )


def unwanted(db: Connection, ids: Iterable[int]) -> list[int]:
    return [row.id for row in _unwanted(db, (row.id for row in _orphans(db, ids)))]


# Far cheaper than `is_wanted`, and false of nearly every job.
_is_orphan = jobs.c.batch.not_in(select(batches.c.id).where(batches.c.finished_at.is_(None)))
_orphans = selecting(lambda: select(jobs.c.id).where(_is_orphan), jobs.c.id)
_unwanted = selecting(lambda: select(jobs.c.id).where(~is_wanted), jobs.c.id)


@prepared
def hand_back(_: Connection, worker: str) -> Executable:
    """Give up a worker's jobs through no fault of theirs, so that the attempt does not count."""
    again = jobs.update().values(state=State.QUEUED, sent_at=None, attempts=jobs.c.attempts - 1)
    return again.where(_held_by(worker))


def recover(db: Connection, dead: str | None = None) -> list[int]:
    """Requeue the jobs whose worker is `dead` or has no lease, unless they have no attempts left."""
    outcomes.count(db, "failed", _fail_lost(db, dead).scalars().all())
    return _count_requeued(db, _requeue_lost(db, dead).all())


def _are_lost(db: Connection, dead: str | None, attempts: ColumnElement[bool]) -> ColumnElement[bool]:
    has_no_worker = or_(jobs.c.worker == dead, ~is_alive(db, jobs.c.worker))
    return unlocked(jobs, jobs.c.state == State.RUNNING, has_no_worker, attempts)


@prepared
def _fail_lost(db: Connection, dead: str | None) -> Executable:
    error = FarmError(f"its worker died or hung, {MAX_ATTEMPTS} times")
    return _failing(db, _are_lost(db, dead, jobs.c.attempts >= MAX_ATTEMPTS), error)


@prepared
def _requeue_lost(db: Connection, dead: str | None) -> Executable:
    return _requeueing(_are_lost(db, dead, jobs.c.attempts < MAX_ATTEMPTS))


def retry(db: Connection, worker: str, job_id: int, error: FarmError) -> None:
    """Requeue a job after a transient error. If it has no attempts left, it fails with `error`."""
    again = _requeueing(and_(jobs.c.id == job_id, _held_by(worker), jobs.c.attempts < MAX_ATTEMPTS))
    if not _count_requeued(db, db.execute(again).all()):
        fail(db, worker, job_id, error)


def _requeueing(which: ColumnElement[bool]) -> Executable:
    again = jobs.update().where(which).values(state=State.QUEUED, sent_at=None)
    return again.returning(jobs.c.id, jobs.c.kind)


def _count_requeued(db: Connection, rows: Sequence[Record]) -> list[int]:
    outcomes.count(db, "retried", (row.kind for row in rows))
    return sorted(row.id for row in rows)


@prepared
def withdraw(db: Connection, served: Collection[str]) -> Executable:
    """Drop the queued jobs that no batch waits for, and those that need a CPU or GPU that nobody has."""
    unrunnable = and_(jobs.c.kind.in_([Kind.VERIFY, Kind.TUNE]), ~among(db, jobs.c.queue, served))
    return delete_unlocked(jobs, _is_queued, or_(and_(_is_orphan, ~is_wanted), unrunnable))
