"""Batches and their entries."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Executable, Select, and_, case, func, or_, select

from farm.errors import FarmError
from farm.models.queue.jobs import WHOLE_BATCH, is_active, needed_by
from farm.models.queue.workers import is_alive
from farm.models.storage.inserts import insert_missing, insert_new
from farm.models.storage.sql import Record as Record
from farm.models.storage.sql import among, now, prepared, unlocked
from farm.models.tables import accounts, batches, entries, jobs, needs, workers
from farm.runtime import abi

SLICE = 64  # consecutive entries, which go to one scheduler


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


class Share(NamedTuple):
    """One of so many schedulers' part of a batch: every `of`-th slice, from the one numbered `rank`."""

    rank: int = 0
    of: int = 1


def cpu_of(batch: Record) -> Cpu:
    return Cpu(batch.cpu.removesuffix(_WITH_VARIANTS), batch.cpu.endswith(_WITH_VARIANTS))


_WITH_VARIANTS = "+variants"  # no model's name has a "+"
WHOLE = Share()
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
    *,
    finished: bool = False,
) -> bool:
    """Insert a batch. If it exists, do nothing and return False, so that a submission can be repeated.

    `unread` has the name, the dims and the error of each input that the client could not read.
    A batch that is `finished` from the start has had all of its entries in the cache.
    """
    is_new = insert_new(
        db,
        batches,
        batch,
        created_at=now(db),
        abi=abi.CONVENTION.newest,
        tries=0,
        inputs=len({x["name"] for x in (*its_entries, *unread)}),
        entries=len(its_entries) + len(unread),
        finished_at=now(db) if finished else None,
        ok=len(its_entries) * finished,
        failed=len(unread),
        jobs=0,
    )
    if not is_new:
        return False
    rows = ({"position": position, **entry} for position, entry in enumerate(its_entries))
    insert_missing(db, entries, rows, batch=batch["id"], state=State.OK if finished else State.PENDING)
    rows = ({"position": position, **entry} for position, entry in enumerate(unread, len(its_entries)))
    insert_missing(
        db, entries, rows, batch=batch["id"], state=State.FAILED, graph="", one_scope=False, target=""
    )
    return True


@prepared
def _select(_: Connection, batch: str) -> Executable:
    return select(batches).where(batches.c.id == batch)


def find(db: Connection, batch: str) -> Record | None:
    return _select(db, batch).first()


def read(db: Connection, batch: str) -> Record:
    if (row := find(db, batch)) is None:
        raise FarmError(f'there is no batch "{batch}"', hint="`farm status` lists the latest")
    return row


def read_live(db: Connection) -> Sequence[Record]:
    """The unfinished batches, in turn, with whether a living scheduler leads each."""
    return _live(db).all()


@prepared
def _live(db: Connection) -> Executable:
    query = select(batches, is_alive(db, batches.c.scheduler).label("is_taken"))
    return query.where(_is_live).order_by(*_in_turn)


def read_due(db: Connection, ids: Collection[str], window: int) -> Sequence[Record]:
    """Those of these batches that are ready for a next step, or have just been taken, in turn."""
    return _due(db, ids, window).all() if ids else []


@prepared
def _due(db: Connection, ids: Collection[str], window: int) -> Executable:
    is_built = batches.c.ok + batches.c.failed == batches.c.entries
    may_tune = and_(is_built, _unfinished(batches.c.id, WHOLE_BATCH) == 0)
    is_due = or_(batches.c.tries > 0, _ready(batches.c.id, window).exists(), may_tune)
    return select(batches).where(_is_live, among(db, batches.c.id, ids), is_due).order_by(*_in_turn)


def pending_in(batch: Record) -> int:
    return int(batch.entries - batch.ok - batch.failed)


def count_pending(db: Connection, owner: str | None = None) -> int:
    """The unfinished entries of one owner's live batches, or of all."""
    return sum(count for name, count in _pending_by_owner(db) if owner in (None, name))


@prepared
def _pending_by_owner(_: Connection) -> Executable:
    pending = func.sum(batches.c.entries - batches.c.ok - batches.c.failed)
    return select(batches.c.owner, pending).where(_is_live).group_by(batches.c.owner)


def _identity(batch: Record) -> tuple[str, str, str, str]:
    return batch.id, batch.planner, batch.expander, batch.compiler


def _is_unchanged(*identity: str) -> ColumnElement[bool]:
    columns = batches.c["id", "planner", "expander", "compiler"]
    return and_(_is_live, *(column == value for column, value in zip(columns, identity, strict=True)))


def hold(db: Connection, batch: Record) -> bool:
    """Have a batch to ourselves until we commit. False if it has changed since it was read."""
    same = _is_unchanged(*_identity(batch)), batches.c.ok == batch.ok, batches.c.failed == batch.failed
    return db.scalar(select(batches.c.id).where(*same).with_for_update()) is not None


def hold_entries(db: Connection, batch: Record, positions: Collection[int]) -> set[int] | None:
    """Lock those of these entries that are unfinished, and give them. Others may hold the batch's others.

    None if the batch has ended or been stamped anew. Otherwise neither can happen until we commit.
    """
    if _share_batch(db, *_identity(batch)).first() is None:
        return None
    return set(_lock_entries(db, batch.id, positions).scalars())


@prepared
def _share_batch(_: Connection, *identity: str) -> Executable:
    # FOR KEY SHARE conflicts with `hold`, but lets other schedulers add to the batch's totals.
    return select(batches.c.id).where(_is_unchanged(*identity)).with_for_update(read=True, key_share=True)


def _are_at(db: Connection, batch: str, positions: Collection[int]) -> ColumnElement[bool]:
    return and_(entries.c.batch == batch, among(db, entries.c.position, positions))


@prepared
def _lock_entries(db: Connection, batch: str, positions: Collection[int]) -> Executable:
    query = select(entries.c.position).where(_are_at(db, batch, positions), entries.c.state == State.PENDING)
    return query.order_by(entries.c.position).with_for_update(key_share=True)


def take(db: Connection, batch: Record, scheduler: str) -> bool:
    """Make a scheduler a batch's leader, unless another has taken it since it was read.

    This counts as an attempt, in case the batch crashes the scheduler.
    """
    return _take(db, scheduler, batch.scheduler, *_identity(batch)).first() is not None


@prepared
def _take(_: Connection, scheduler: str, previous: str | None, *identity: str) -> Executable:
    free = unlocked(batches, _is_unchanged(*identity), batches.c.scheduler.is_not_distinct_from(previous))
    taken = batches.update().where(free).values(scheduler=scheduler, tries=batches.c.tries + 1)
    return taken.returning(batches.c.id)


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
        db.execute(ended.values(state=State.PENDING, error=None, max_unfinished=0))
        db.execute(needs.delete().where(needs.c.batch == batch.id))


def cancel(db: Connection, batch: str) -> None:
    """Cancel a batch, unless it has finished."""
    db.execute(select(batches.c.id).where(batches.c.id == batch).with_for_update())  # as in `hold`
    db.execute(
        batches.update()
        .where(batches.c.id == batch, _is_live)
        .values(finished_at=now(db), cancelled_at=now(db))
    )


@prepared
def release(db: Connection, batch: str) -> Executable:
    """Let a finished batch's artifacts be evicted. A running batch is not affected."""
    return batches.update().where(batches.c.id == batch, ~_is_live).values(released_at=now(db))


def read_entries(db: Connection, batch: str) -> Sequence[Record]:
    """Those that have a graph."""
    return _entries(db, batch).all()


@prepared
def _entries(_: Connection, batch: str) -> Executable:
    return select(entries).where(entries.c.batch == batch, _was_read).order_by(entries.c.position)


def read_unread(db: Connection, batch: str) -> list[Record]:
    return [entry for entry in read_failures(db, batch) if not entry.graph]


def read_failures(db: Connection, batch: str) -> Sequence[Record]:
    failed = select(entries).where(entries.c.batch == batch, entries.c.state == State.FAILED)
    return db.execute(failed.order_by(entries.c.position)).all()


def ready_entries(
    db: Connection, batch: str, window: int, share: Share = WHOLE, limit: int | None = None
) -> Sequence[Record]:
    """Of the first `window` unfinished entries, those in `share` that are to be resolved again."""
    return _ready_share(db, batch, window, *share, limit or window).all()


@prepared
def _ready_share(_: Connection, batch: str, window: int, rank: int, of: int, limit: int) -> Executable:
    ready = _ready(batch, window)
    position = ready.selected_columns.position
    return ready.where(position // SLICE % of == rank).order_by(position).limit(limit)


def _ready(batch: str | ColumnElement[str], window: int) -> Select[*tuple[Any, ...]]:
    pending = select(entries).where(entries.c.batch == batch, entries.c.state == State.PENDING)
    first = pending.order_by(entries.c.position).limit(window).correlate(batches).subquery()
    return select(first).where(_unfinished(batch, first.c.position) <= first.c.max_unfinished)


def _unfinished(batch: str | ColumnElement[str], position: int | ColumnElement[int]) -> ColumnElement[int]:
    """How many jobs an entry waits for."""
    job_is_active = select(is_active).where(jobs.c.id == needs.c.job).scalar_subquery()
    waits = select(func.count()).where(needs.c.batch == batch, needs.c.position == position, job_is_active)
    return waits.correlate_except(needs).scalar_subquery()


def waits_for_searches(db: Connection, batch: str) -> bool:
    return bool(db.scalar(select(_unfinished(batch, WHOLE_BATCH))))


def await_jobs(db: Connection, batch: str, waiting: Sequence[tuple[Record, int]]) -> None:
    """Make each entry, which waits for so many jobs, ready again when one of them ends.

    One with many waits for about an eighth of them, so that resolving it costs a constant for each job.
    """
    changed = defaultdict(list)
    for entry, count in waiting:
        if (max_unfinished := min(count - 1, count * 7 // 8 + 4)) != entry.max_unfinished:
            changed[max_unfinished].append(entry.position)
    for max_unfinished, positions in changed.items():
        _set_max_unfinished(db, batch, positions, max_unfinished)


@prepared
def _set_max_unfinished(
    db: Connection, batch: str, positions: Collection[int], max_unfinished: int
) -> Executable:
    return entries.update().where(_are_at(db, batch, positions)).values(max_unfinished=max_unfinished)


def finish_tuning(db: Connection, batch: str, untuned: Sequence[str]) -> None:
    db.execute(batches.update().where(batches.c.id == batch).values(finished_at=now(db), untuned=untuned))


def finish_entries(
    db: Connection, batch: str, errors: Mapping[int, FarmError | None], new_jobs: int = 0
) -> bool:
    """Finish held entries, as successes if they have no error. Return whether the batch is done.

    Call it late: from here to the commit, the batch's other schedulers cannot do the same.
    """
    if ok := [position for position, error in errors.items() if error is None]:
        _end_entries(db, batch, ok, State.OK, None)
    for position, error in errors.items():
        if error:
            _end_entries(db, batch, [position], State.FAILED, error.fields())
    return _add_to_totals(db, batch, len(ok), len(errors) - len(ok), new_jobs).scalar() is not None


@prepared
def _end_entries(db: Connection, batch: str, positions: list[int], state: State, error: object) -> Executable:
    return entries.update().where(_are_at(db, batch, positions)).values(state=state, error=error)


@prepared
def _add_to_totals(db: Connection, batch: str, ok: int, failed: int, new_jobs: int) -> Executable:
    totals = {"ok": batches.c.ok + ok, "failed": batches.c.failed + failed, "jobs": batches.c.jobs + new_jobs}
    is_done = and_(totals["ok"] + totals["failed"] == batches.c.entries, batches.c.tune_seconds == 0)
    change = batches.update().values(**totals, finished_at=case((is_done, now(db))))
    return change.where(batches.c.id == batch).returning(batches.c.finished_at)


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
    if batch is not None:
        return _progress(db, batch).all()
    return db.execute(progress_query(db).order_by(batches.c.created_at.desc()).limit(limit)).all()


@prepared
def _progress(db: Connection, batch: str) -> Executable:
    return progress_query(db).where(batches.c.id == batch)
