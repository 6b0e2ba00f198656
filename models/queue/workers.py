"""The processes that serve a farm, and their leases."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, exists, select

from farm.models.storage.sql import now, unlocked, upsert
from farm.models.tables import batches, workers


class Worker(NamedTuple):
    """One process. A scheduler is one too, with a queue that stands for the batches it can advance."""

    id: str
    queues: Sequence[str] = ()
    targets: Sequence[str] = ()
    cpu: str = ""


def register(db: Connection, worker: Worker, lease_seconds: float) -> None:
    """Register a worker, or renew its lease."""
    lease = {"heartbeat_at": now(db), "lease_until": now(db) + lease_seconds}
    row = upsert(db, workers).values(**worker._asdict(), **lease)
    db.execute(row.on_conflict_do_update(index_elements=["id"], set_=lease))


def extend_leases(db: Connection, seconds: float) -> None:
    """If every lease has run out, as it does while the database is away, give each this much longer."""
    if not staffing(db):
        db.execute(workers.update().where(unlocked(workers)).values(lease_until=now(db) + seconds))


def is_alive(db: Connection, worker: ColumnElement[str]) -> ColumnElement[bool]:
    return exists().where(workers.c.id == worker, workers.c.lease_until > now(db))


def staffing(db: Connection) -> Counter[str]:
    """How many living processes serve each queue."""
    served = db.scalars(select(workers.c.queues).where(workers.c.lease_until > now(db)))
    return Counter(queue for queues in served for queue in queues)


def list_ids(db: Connection) -> list[str]:
    return list(db.scalars(select(workers.c.id)))


def note_trouble(db: Connection, worker: str, trouble: str | None) -> None:
    db.execute(workers.update().where(workers.c.id == worker).values(trouble=trouble))


def troubles(db: Connection) -> list[str]:
    """What hinders each living process that is hindered."""
    living = workers.c.trouble.is_not(None), workers.c.lease_until > now(db)
    return sorted(db.scalars(select(workers.c.trouble).where(*living)))


def remove(db: Connection, worker: str) -> None:
    last_seen = select(workers.c.heartbeat_at).where(workers.c.id == worker).scalar_subquery()
    driven = batches.c.driver == worker, batches.c.finished_at.is_(None), batches.c.stopped_at.is_(None)
    db.execute(batches.update().where(*driven).values(stopped_at=last_seen))
    db.execute(workers.delete().where(workers.c.id == worker))


def remove_expired(db: Connection) -> list[str]:
    expired = workers.delete().where(unlocked(workers, workers.c.lease_until <= now(db)))
    return list(db.scalars(expired.returning(workers.c.id)))
