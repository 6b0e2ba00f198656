"""Reading every row of a table, even from a damaged SQLite file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from sqlalchemy import Connection, Integer, Row, Table, literal_column, select
from sqlalchemy.exc import DBAPIError

_ROWS_HELD = 32
_ROWS_IN_A_PAGE = 128  # at most
_LAST_ROWID = 1 << 48


def is_intact(db: Connection) -> bool:
    """Whether SQLite's pages and indexes agree. PostgreSQL is left to its own tools."""
    try:
        return db.dialect.name != "sqlite" or db.exec_driver_sql("PRAGMA integrity_check(1)").scalar() == "ok"
    except DBAPIError:
        return False


def in_order(db: Connection, table: Table) -> Iterator[Row[*tuple[Any, ...]]]:
    yield from db.execute(select(table).order_by(*table.primary_key).execution_options(yield_per=_ROWS_HELD))


def salvaged(db: Connection, table: Table) -> Iterator[Row[*tuple[Any, ...]]]:
    """Read what is left of a damaged table by rowid. Each unreadable row in a run makes it skip further."""
    rowid = literal_column("rowid", Integer)
    start = failures = 0
    while start < _LAST_ROWID:
        try:
            row = db.execute(select(table, rowid).where(rowid >= start).order_by(rowid).limit(1)).first()
        except (DBAPIError, ValueError, TypeError):  # the latter two from a JSON column
            start, failures = start + (1 << failures // _ROWS_IN_A_PAGE), failures + 1
            continue
        if row is None:
            return
        yield row
        start, failures = max(start, row.rowid) + 1, 0
