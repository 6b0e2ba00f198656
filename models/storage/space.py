"""How much room the database takes, and giving room back."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Table, UniqueConstraint, func, select, text
from sqlalchemy.exc import DBAPIError

from farm.models.storage.database import Database
from farm.models.tables import metadata

_PATIENCE_MS = 1000  # for SQLite's readers, since its writers wait meanwhile
_WORTH_REWRITING = 0.9  # the share of a table that is in use, at most


class _Overhead(NamedTuple):
    """What PostgreSQL adds to the bytes of the values."""

    fixed: int  # pages that even one row needs, and maps of the others
    per_row: int
    fill: float  # of a page


_TABLE, _INDEX = _Overhead(48 << 10, 32, 0.9), _Overhead(16 << 10, 16, 0.7)


def on_disk(db: Connection) -> int:
    """The database's bytes on disk, without the write-ahead log. This takes constant time."""
    if db.dialect.name == "sqlite":
        return _pragma(db, "page_count") * _pragma(db, "page_size")
    query = text("SELECT sum(pg_total_relation_size(name)) FROM unnest(CAST(:names AS text[])) AS name")
    return int(db.execute(query, {"names": list(metadata.tables)}).scalar_one())


def in_use(db: Connection) -> int:
    """The bytes in use, without free space. On PostgreSQL this is an estimate, and reads every table."""
    if db.dialect.name == "sqlite":
        return on_disk(db) - _pragma(db, "freelist_count") * _pragma(db, "page_size")
    return sum(_estimate(db, table) for table in metadata.tables.values())


def _pragma(db: Connection, name: str) -> int:
    return int(db.exec_driver_sql(f"PRAGMA {name}").scalar_one())


def _estimate(db: Connection, table: Table) -> int:
    unique = (x.columns for x in table.constraints if isinstance(x, UniqueConstraint))
    indexes = [table.primary_key.columns, *(x.columns for x in table.indexes), *unique]
    totals = select(func.count(), *(func.sum(func.pg_column_size(column)) for column in table.c))
    rows, *sums = db.execute(totals).one()
    sizes = dict(zip(table.c, sums, strict=True))

    def size(columns: Iterable[Column[Any]], overhead: _Overhead) -> int:
        values = sum(sizes[column] or 0 for column in columns)
        return overhead.fixed + int((rows * overhead.per_row + values) / overhead.fill)

    return size(table.c, _TABLE) + sum(size(columns, _INDEX) for columns in indexes)


def give_back(database: Database, limit: int) -> None:
    """Vacuum the database, to return free space to the file system.

    PostgreSQL reuses free space, but shrinks a table only by rewriting it while all its users wait. So tables
    are rewritten only while the files exceed `limit`.
    """
    with database.outside_transactions() as db:
        if db.dialect.name == "sqlite":
            connection: Any = db.connection.driver_connection
            try:
                connection.executescript(  # `execute` would free one page
                    "PRAGMA incremental_vacuum;"
                    f"PRAGMA busy_timeout = {_PATIENCE_MS}; PRAGMA wal_checkpoint(TRUNCATE)"
                )
            except sqlite3.Error as error:
                raise DBAPIError(None, None, error) from error
            return
        db.exec_driver_sql(f"VACUUM (SKIP_LOCKED) {', '.join(metadata.tables)}")
        for name, table in metadata.tables.items():
            size = db.execute(select(func.pg_total_relation_size(name))).scalar_one()
            if on_disk(db) > limit and _estimate(db, table) < _WORTH_REWRITING * size:
                db.exec_driver_sql(f"VACUUM (FULL, SKIP_LOCKED) {name}")
