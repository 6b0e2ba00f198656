"""The processes that serve a farm, and their leases."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Executable, Text, cast, exists, func, select

from farm.models.storage.sql import delete_unlocked, now, prepared, unlocked, upsert
from farm.models.tables import batches, workers


class Worker(NamedTuple):
    """One process. A scheduler is one too, with a queue that stands for the batches it can advance."""

    id: str
    queues: Sequence[str] = ()
    targets: Sequence[str] = ()
    cpu: str = ""


def register(db: Connection, worker: Worker, lease_seconds: float) -> None:
    """Register a worker, or renew its lease."""
    _register(db, lease_seconds, *worker)


@prepared
def _register(db: Connection, seconds: float, *worker: Any) -> Any:
    lease = {"heartbeat_at": now(db), "lease_until": now(db) + seconds}
    row = upsert(db, workers).values(**Worker(*worker)._asdict(), **lease)
    return row.on_conflict_do_update(index_elements=["id"], set_=lease)


def extend_leases(db: Connection, seconds: float) -> None:
    """If every lease has run out, as it does while the database is away, give each this much longer."""
    if not staffing(db):
        db.execute(workers.update().where(unlocked(workers)).values(lease_until=now(db) + seconds))


def is_alive(db: Connection, worker: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(workers.c.id == worker, workers.c.lease_until > now(db))


def staffing(db: Connection) -> Counter[str]:
    """How many living processes serve each queue."""
    staff = Counter[str]()
    for queues, count in _pools(db):
        staff.update(dict.fromkeys(json.loads(queues), count))
    return staff


@prepared
def _pools(db: Connection) -> Executable:
    queues = cast(workers.c.queues, Text)
    return select(queues, func.count()).where(workers.c.lease_until > now(db)).group_by(queues)


def serving_only(db: Connection, queue: str) -> list[str]:
    """The living processes that serve this queue and no other, in order."""
    return sorted(_serving(db, json.dumps([queue])).scalars())


@prepared
def _serving(db: Connection, queues: str) -> Executable:
    return select(workers.c.id).where(workers.c.lease_until > now(db), cast(workers.c.queues, Text) == queues)


def list_ids(db: Connection) -> list[str]:
    return list(_ids(db).scalars())


@prepared
def _ids(_: Connection) -> Executable:
    return select(workers.c.id)


def note_trouble(db: Connection, worker: str, trouble: str | None) -> None:
    db.execute(workers.update().where(workers.c.id == worker).values(trouble=trouble))


def troubles(db: Connection) -> list[str]:
    """What hinders each living process that is hindered."""
    living = workers.c.trouble.is_not(None), workers.c.lease_until > now(db)
    return sorted(db.scalars(select(workers.c.trouble).where(*living)))


def remove(db: Connection, worker: str) -> None:
    _stop_batches(db, worker)
    _delete(db, worker)


@prepared
def _stop_batches(_: Connection, worker: str) -> Executable:
    last_seen = select(workers.c.heartbeat_at).where(workers.c.id == worker).scalar_subquery()
    driven = batches.c.driver == worker, batches.c.finished_at.is_(None), batches.c.stopped_at.is_(None)
    return batches.update().where(*driven).values(stopped_at=last_seen)


@prepared
def _delete(_: Connection, worker: str) -> Executable:
    return workers.delete().where(workers.c.id == worker)


def remove_expired(db: Connection) -> list[str]:
    return list(_delete_expired(db).scalars())


@prepared
def _delete_expired(db: Connection) -> Executable:
    return delete_unlocked(workers, workers.c.lease_until <= now(db)).returning(workers.c.id)
