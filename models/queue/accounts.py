"""What a finished batch built and found cached. It is written once, and never changes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, exists, select

from farm.models.storage.inserts import insert_new
from farm.models.storage.sql import Record, now, prepared
from farm.models.tables import accounts, batches
from farm.runtime.keys import ArtifactKey


class Account(NamedTuple):
    counts: Mapping[str, Any]  # the fields of the protocol's `Counts`
    built: Collection[ArtifactKey]


def add(db: Connection, batch: str, account: Account) -> bool:
    """False if the batch has one already. The caller must keep the batch from being deleted."""
    row = {"batch": batch, "counts": account.counts, "built": sorted(account.built)}
    return insert_new(db, accounts, row)


def lacking(db: Connection, seconds: float) -> Sequence[Record]:
    """The batches that ended in the last so many seconds, and have no account."""
    is_recent = batches.c.finished_at > now(db) - seconds
    return db.execute(
        select(batches).where(is_recent, ~exists().where(accounts.c.batch == batches.c.id))
    ).all()


def read(db: Connection, batch: str) -> Account | None:
    row = _select(db, batch).first()
    return Account(row.counts, {(kernel, target) for kernel, target in row.built}) if row else None


@prepared
def _select(_: Connection, batch: str) -> Executable:
    return select(accounts).where(accounts.c.batch == batch)
