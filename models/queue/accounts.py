"""What a finished batch built and found cached. It is written once, and never changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, exists, select

from farm.models.queue.batches import Record
from farm.models.storage.sql import now, upsert
from farm.models.tables import accounts, batches
from farm.runtime.keys import ArtifactKey


class Account(NamedTuple):
    counts: Mapping[str, Any]  # the fields of the protocol's `Counts`
    built: Collection[ArtifactKey]


def add(db: Connection, batch: str, account: Account) -> bool:
    """False if the batch has one already, or has just been deleted."""
    if not db.scalar(select(batches.c.id).where(batches.c.id == batch).with_for_update(key_share=True)):
        return False
    row = upsert(db, accounts).values(batch=batch, counts=account.counts, built=sorted(account.built))
    return db.scalar(row.on_conflict_do_nothing().returning(accounts.c.batch)) is not None


def lacking(db: Connection, seconds: float) -> Sequence[Record]:
    """The batches that ended in the last so many seconds, and have no account."""
    is_recent = batches.c.finished_at > now(db) - seconds
    return db.execute(
        select(batches).where(is_recent, ~exists().where(accounts.c.batch == batches.c.id))
    ).all()


def read(db: Connection, batch: str) -> Account | None:
    row = db.execute(select(accounts).where(accounts.c.batch == batch)).first()
    return Account(row.counts, {(kernel, target) for kernel, target in row.built}) if row else None
