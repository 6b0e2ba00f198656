"""Batches and their entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple, TypeAlias

from sqlalchemy import ColumnElement, Connection, Row, Select, and_, case, exists, func, or_, select

from farm.errors import FarmError
from farm.models.queue.jobs import WHOLE_BATCH, is_active, needed_by
from farm.models.queue.workers import is_alive
from farm.models.storage.sql import among, insert_missing, now, unlocked, upsert
from farm.models.tables import accounts, batches, entries, jobs, needs, workers
from farm.runtime import abi

Record: TypeAlias = Row[*tuple[Any, ...]]


class State(StrEnum):
    PENDING = "pending"
    OK = "ok"
    FAILED = "failed"


class Cpu(NamedTuple):
    """The CPU that a batch is for. It is stored in one column, which release 0.1 reads as a model's name."""

    model: str
    variants: bool  # the batch also builds its targets' variants

    @property
    def stored(self) -> str:
        return self.model + _WITH_VARIANTS * self.variants


def cpu_of(batch: Record) -> Cpu:
    return Cpu(batch.cpu.removesuffix(_WITH_VARIANTS), batch.cpu.endswith(_WITH_VARIANTS))


_WITH_VARIANTS = "+variants"  # no model's name has a "+"
_is_live = batches.c.finished_at.is_(None)
_was_read = entries.c.graph != ""
# Owners take turns: each one's smallest batch comes before anybody's second.
_smallest_first = batches.c.entries, batches.c.created_at
_in_turn = func.row_number().over(partition_by=batches.c.owner, order_by=_smallest_first), *_smallest_first


def is_tuning(batch: Record) -> bool:
    """Whether a batch has reached its tuning phase, which begins once all its entries have ended."""
    return bool(batch.tune_seconds) and batch.ok + batch.failed == batch.entries


def create(
    db: Connection,
    batch: Mapping[str, Any],
    its_entries: Sequence[Mapping[str, Any]],
    unread: Sequence[Mapping[str, Any]] = (),
) -> bool:
    """Insert a batch. If it exists, do nothing and return False, so that a submission can be repeated.

    `unread` has the name, the dims and the error of each input that the client could not read.
    """
    row = upsert(db, batches).values(
        **batch,
        abi=abi.CONVENTION.newest,
        tries=0,
        inputs=len({x["name"] for x in (*its_entries, *unread)}),
        entries=len(its_entries) + len(unread),
        ok=0,
        failed=len(unread),
        jobs=0,
        created_at=now(db),
    )
    if db.scalar(row.on_conflict_do_nothing().returning(batches.c.id)) is None:
        return False
    rows = ({"position": position, **entry} for position, entry in enumerate(its_entries))
    insert_missing(db, entries, rows, batch=batch["id"], state=State.PENDING)
    rows = ({"position": position, **entry} for position, entry in enumerate(unread, len(its_entries)))
    blank = {"graph": "", "one_scope": False, "target": ""}
    insert_missing(db, entries, rows, batch=batch["id"], state=State.FAILED, **blank)
    return True


def read(db: Connection, batch: str) -> Record:
    row = db.execute(select(batches).where(batches.c.id == batch)).first()
    if row is None:
        raise FarmError(f'there is no batch "{batch}"', hint="`farm status` lists the latest")
    return row


def read_live(db: Connection) -> Sequence[Record]:
    """The unfinished batches, in turn, with whether a living scheduler has each."""
    query = select(batches, is_alive(db, batches.c.scheduler).label("is_taken")).where(_is_live)
    return db.execute(query.order_by(*_in_turn)).all()


def read_due(db: Connection, scheduler: str, window: int) -> Sequence[Record]:
    """A scheduler's batches that are ready for a next step, or that it has yet to advance, in turn."""
    may_tune = and_(batches.c.ok + batches.c.failed == batches.c.entries, ~_waits(batches.c.id, WHOLE_BATCH))
    is_due = or_(batches.c.tries > 0, _ready(batches.c.id, window).exists(), may_tune)
    query = select(batches).where(_is_live, batches.c.scheduler == scheduler, is_due)
    return db.execute(query.order_by(*_in_turn)).all()


def count_pending(db: Connection, owner: str | None = None) -> int:
    """The unfinished entries of one owner's live batches, or of all."""
    query = select(func.sum(batches.c.entries - batches.c.ok - batches.c.failed)).where(_is_live)
    return db.scalar(query if owner is None else query.where(batches.c.owner == owner)) or 0


def _is_unchanged(batch: Record) -> ColumnElement[bool]:
    stamp = (batches.c[name] == getattr(batch, name) for name in ("id", "planner", "expander", "compiler"))
    return and_(_is_live, *stamp)


def hold(db: Connection, batch: Record) -> bool:
    """Lock a batch until we commit. False if it has moved on, or been stamped anew, since it was read."""
    same = _is_unchanged(batch), batches.c.ok == batch.ok, batches.c.failed == batch.failed
    return db.scalar(select(batches.c.id).where(*same).with_for_update(key_share=True)) is not None


def take(db: Connection, batch: Record, scheduler: str) -> bool:
    """Assign a batch to a scheduler, unless another has taken it since it was read.

    This counts as an attempt, in case the batch crashes the scheduler.
    """
    free = unlocked(batches, _is_unchanged(batch), batches.c.scheduler.is_not_distinct_from(batch.scheduler))
    taken = batches.update().where(free).values(scheduler=scheduler, tries=batches.c.tries + 1)
    return db.scalar(taken.returning(batches.c.id)) is not None


def record_attempt(db: Connection, batch: str, error: FarmError | None) -> None:
    """Count a failed attempt to advance a batch or, on success, reset the count."""
    tries, fields = (batches.c.tries + 1, error.fields()) if error else (0, None)
    db.execute(batches.update().where(batches.c.id == batch).values(tries=tries, error=fields))


def give_up(db: Connection, batch: Record, error: FarmError) -> None:
    """Fail every entry that is unfinished."""
    if hold(db, batch):
        pending = entries.update().where(entries.c.batch == batch.id, entries.c.state == State.PENDING)
        db.execute(pending.values(state=State.FAILED, error=error.fields()))
        ended = batches.update().values(failed=batches.c.entries - batches.c.ok, finished_at=now(db))
        db.execute(ended.where(batches.c.id == batch.id))


def restamp(db: Connection, batch: Record, stamp: Mapping[str, str]) -> None:
    """Begin a batch again under other fingerprints: what it had made under the old ones no longer counts."""
    if hold(db, batch):
        db.execute(
            batches.update()
            .where(batches.c.id == batch.id)
            .values(
                **stamp,
                abi=abi.CONVENTION.newest,
                scheduler=None,
                ok=0,
                failed=len(read_unread(db, batch.id)),
                jobs=0,
            )
        )
        ended = entries.update().where(
            entries.c.batch == batch.id, entries.c.state != State.PENDING, _was_read
        )
        db.execute(ended.values(state=State.PENDING, error=None))
        db.execute(needs.delete().where(needs.c.batch == batch.id))


def cancel(db: Connection, batch: str) -> None:
    """Cancel a batch, unless it has finished."""
    db.execute(
        batches.update()
        .where(batches.c.id == batch, _is_live)
        .values(finished_at=now(db), cancelled_at=now(db))
    )


def release(db: Connection, batch: str) -> None:
    """Let a finished batch's artifacts be evicted. A running batch is not affected."""
    db.execute(batches.update().where(batches.c.id == batch, ~_is_live).values(released_at=now(db)))


def read_entries(db: Connection, batch: str) -> Sequence[Record]:
    """Those that have a graph."""
    query = select(entries).where(entries.c.batch == batch, _was_read)
    return db.execute(query.order_by(entries.c.position)).all()


def read_unread(db: Connection, batch: str) -> list[Record]:
    return [entry for entry in read_failures(db, batch) if not entry.graph]


def read_failures(db: Connection, batch: str) -> Sequence[Record]:
    failed = select(entries).where(entries.c.batch == batch, entries.c.state == State.FAILED)
    return db.execute(failed.order_by(entries.c.position)).all()


def ready_entries(db: Connection, batch: str, window: int) -> Sequence[Record]:
    """Of the first `window` unfinished entries, those that wait for no job."""
    return db.execute(_ready(batch, window)).all()


def _ready(batch: str | ColumnElement[str], window: int) -> Select[*tuple[Any, ...]]:
    pending = select(entries).where(entries.c.batch == batch, entries.c.state == State.PENDING)
    first = pending.order_by(entries.c.position).limit(window).correlate(batches).subquery()
    return select(first).where(~_waits(batch, first.c.position))


def _waits(batch: str | ColumnElement[str], position: int | ColumnElement[int]) -> ColumnElement[bool]:
    job_is_active = select(is_active).where(jobs.c.id == needs.c.job).scalar_subquery()
    waits = exists().where(needs.c.batch == batch, needs.c.position == position, job_is_active)
    return waits.correlate_except(needs)


def waits_for_searches(db: Connection, batch: str) -> bool:
    return bool(db.scalar(select(_waits(batch, WHOLE_BATCH))))


def finish_tuning(db: Connection, batch: str, untuned: Sequence[str]) -> None:
    db.execute(batches.update().where(batches.c.id == batch).values(finished_at=now(db), untuned=untuned))


def finish_entries(db: Connection, batch: str, errors: Mapping[int, FarmError | None]) -> bool:
    """Finish entries by position, as successes if they have no error. Return whether the batch is done."""
    pending = entries.update().where(entries.c.batch == batch, entries.c.state == State.PENDING)
    pending = pending.returning(entries.c.position)
    ok = failed = 0
    for these in among(entries.c.position, (n for n, error in errors.items() if error is None)):
        ok += len(db.execute(pending.where(these).values(state=State.OK)).all())
    for position, error in errors.items():
        if error:
            failure = pending.values(state=State.FAILED, error=error.fields())
            failed += len(db.execute(failure.where(entries.c.position == position)).all())
    ended = batches.c.ok + batches.c.failed + (ok + failed)
    totals = (
        batches.update()
        .where(batches.c.id == batch)
        .values(
            ok=batches.c.ok + ok,
            failed=batches.c.failed + failed,
            finished_at=case((and_(ended == batches.c.entries, batches.c.tune_seconds == 0), now(db))),
        )
    )
    return db.scalar(totals.returning(batches.c.finished_at)) is not None


def progress_query(db: Connection) -> Select[*tuple[Any, ...]]:
    first = select(entries.c.name).where(entries.c.batch == batches.c.id, entries.c.position == 0)
    jobs_left = select(func.count()).select_from(jobs).where(is_active, needed_by(batches.c.id))
    failed = entries.c.batch == batches.c.id, entries.c.state == State.FAILED
    failed_inputs = select(func.count(entries.c.name.distinct())).where(*failed)
    heartbeat = select(workers.c.heartbeat_at).where(workers.c.id == batches.c.driver)
    is_abandoned = batches.c.driver.is_not(None) & ~is_alive(db, batches.c.driver)
    last_seen = func.coalesce(batches.c.stopped_at, heartbeat.scalar_subquery(), batches.c.created_at)
    end = func.coalesce(batches.c.finished_at, case((is_abandoned, last_seen), else_=now(db)))
    return select(
        batches,
        is_abandoned.label("abandoned"),
        case((end > batches.c.created_at, end - batches.c.created_at), else_=0).label("seconds"),
        first.scalar_subquery().label("first"),
        case((_is_live, jobs_left.scalar_subquery()), else_=0).label("jobs_left"),
        case((batches.c.failed > 0, failed_inputs.scalar_subquery()), else_=0).label("failed_inputs"),
        select(accounts.c.counts).where(accounts.c.batch == batches.c.id).scalar_subquery().label("counts"),
    )


def read_progress(db: Connection, batch: str | None, limit: int) -> Sequence[Record]:
    """The progress of one batch or, if `batch` is None, of the latest batches."""
    query = progress_query(db)
    chosen = query if batch is None else query.where(batches.c.id == batch)
    return db.execute(chosen.order_by(batches.c.created_at.desc()).limit(limit)).all()
