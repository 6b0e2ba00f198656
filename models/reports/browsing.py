"""Lists for people, a page at a time. Each page starts after a key, so none costs more as its table grows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, select, tuple_

from farm.models.queue.batches import Record, State, progress_query
from farm.models.queue.jobs import State as JobState
from farm.models.storage.sql import among
from farm.models.tables import artifacts, batches, entries, jobs, kernel_ops, kernels

ROWS = 25
JOBS = 2000
_PAST_HEX = "g"  # sorts after every digit of a hash, in any collation


class Page(NamedTuple):
    rows: Sequence[Record]
    more: bool


def _page(db: Connection, query: Select[*tuple[Any, ...]], size: int = ROWS) -> Page:
    rows = db.execute(query.limit(size + 1)).all()
    return Page(rows[:size], len(rows) > size)


def _after(db: Connection, query: Select[*tuple[Any, ...]], key: ColumnElement[Any], after: object) -> Page:
    return _page(db, query.where(key > after).order_by(key))


def latest_batches(db: Connection, after: Record | None) -> Page:
    query = progress_query(db).order_by(batches.c.created_at.desc(), batches.c.id.desc())
    if after:
        query = query.where(tuple_(batches.c.created_at, batches.c.id) < (after.created_at, after.id))
    return _page(db, query)


def inputs(db: Connection, batch: str, after: int) -> Page:
    return _after(db, select(entries).where(entries.c.batch == batch), entries.c.position, after)


def failures(db: Connection, batch: str, after: int) -> Page:
    failed = select(entries).where(entries.c.batch == batch, entries.c.state == State.FAILED)
    return _after(db, failed, entries.c.position, after)


def entry(db: Connection, batch: str, position: int) -> Record | None:
    return db.execute(select(entries).where(entries.c.batch == batch, entries.c.position == position)).first()


def started_jobs(db: Connection, batch: str, after: int) -> Page:
    """A page of the jobs that a batch caused, and that have started."""
    query = select(*jobs.c["id", "kind", "state", "worker", "started_at", "ended_at"])
    started = jobs.c.batch == batch, jobs.c.state != JobState.QUEUED, jobs.c.worker.is_not(None)
    return _page(db, query.where(*started, jobs.c.id > after).order_by(jobs.c.id), JOBS)


def kernels_by_prefix(db: Connection, prefix: str, after: str = "") -> Page:
    # A range, as neither database uses an ordinary index for LIKE. It has one start, or SQLite may seek to
    # the earlier.
    start = kernels.c.hash > after if after >= prefix else kernels.c.hash >= prefix
    query = select(kernels.c.hash, kernels.c.summary).where(start, kernels.c.hash < prefix + _PAST_HEX)
    return _page(db, query.order_by(kernels.c.hash))


def kernels_by_op(db: Connection, op: str, after: str) -> Page:
    summary = select(kernels.c.summary).where(kernels.c.hash == kernel_ops.c.kernel).scalar_subquery()
    query = select(kernel_ops.c.kernel.label("hash"), summary.label("summary"))
    return _after(db, query.where(kernel_ops.c.op == op), kernel_ops.c.kernel, after)


def artifacts_of(db: Connection, hashes: Iterable[str]) -> defaultdict[str, list[Record]]:
    """All that is known of each kernel's artifacts but their code: by target, and then newest first."""
    query = select(*(column for column in artifacts.c if column is not artifacts.c.code))
    rows = db.execute(query.where(among(db, artifacts.c.kernel, list(hashes)))).all()
    found = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.target, -row.built_at)):
        found[row.kernel].append(row)
    return found
