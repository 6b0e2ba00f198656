"""Bulk reads and writes, and the little that the two databases spell differently."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any
from zlib import crc32

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Integer,
    Row,
    Select,
    Table,
    literal_column,
    select,
    tuple_,
)

CHANNEL = "farm"
_MAX_KEYS = 10_000  # in one statement, well within either database's limit on parameters
_CLOCKS = {
    "sqlite": "((julianday('now') - 2440587.5) * 86400)",
    "postgresql": "extract(epoch from clock_timestamp())",
}


def now(db: Connection) -> ColumnElement[float]:
    """The database's clock, as those of its clients disagree."""
    return literal_column(_CLOCKS[db.dialect.name], Double)


def connection_id(db: Connection) -> ColumnElement[int]:
    """An id that differs between any two transactions that are writing at once."""
    return literal_column("pg_backend_pid()" if db.dialect.name == "postgresql" else "0", Integer)


def advisory_lock(db: Connection, topic: str, *, shared: bool = False) -> None:
    """Take PostgreSQL's advisory lock on a topic, exclusive or `shared`, until the transaction ends.

    SQLite needs none, since it has one writer at a time.
    """
    if db.dialect.name == "postgresql":
        db.exec_driver_sql(f"SELECT pg_advisory_xact_lock{'_shared' * shared}({crc32(topic.encode())})")


def forgo_jit(db: Connection) -> None:
    """Turn off PostgreSQL's JIT for this transaction: it compiles subqueries slower than they run."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql("SET LOCAL jit = off")


def notify(db: Connection) -> None:
    """Wake the schedulers by NOTIFY when this transaction commits. They also poll, so it may be lost."""
    if db.dialect.name == "postgresql":
        db.exec_driver_sql(f"NOTIFY {CHANNEL}")


def unlocked(
    table: Table,
    *conditions: ColumnElement[bool],
    order: Iterable[ColumnElement[Any]] = (),
    limit: int | None = None,
) -> ColumnElement[bool]:
    """A condition that selects rows with SKIP LOCKED, so that changing them can never deadlock."""
    chosen = select(*table.primary_key).where(*conditions).order_by(*order).limit(limit)
    # Unless it is materialized, PostgreSQL may run it again for each row, and pass the limit.
    held = (
        chosen.with_for_update(skip_locked=True, key_share=True, of=table).cte().prefix_with("MATERIALIZED")
    )
    return tuple_(*table.primary_key).in_(select(held))


def among(column: ColumnElement[Any], keys: Iterable[Any]) -> Iterator[ColumnElement[bool]]:
    """`column IN keys`, as conditions small enough for one statement each."""
    ordered = sorted(set(keys))
    for start in range(0, len(ordered), _MAX_KEYS):
        yield column.in_(ordered[start : start + _MAX_KEYS])


def select_among(
    db: Connection, query: Select[*tuple[Any, ...]], column: ColumnElement[Any], keys: Iterable[Any]
) -> list[Row[*tuple[Any, ...]]]:
    return [row for part in among(column, keys) for row in db.execute(query.where(part))]


def upsert(db: Connection, table: Table) -> Any:
    """An INSERT that has the `on_conflict` methods."""
    return import_module(f"sqlalchemy.dialects.{db.dialect.name}").insert(table)


def insert_missing(db: Connection, table: Table, rows: Iterable[Mapping[str, Any]], **common: Any) -> None:
    """Insert the rows whose keys are new. Writers that took keys in different orders would deadlock."""
    ordered = sorted(rows, key=lambda row: tuple(row.values()))
    if ordered:
        db.execute(upsert(db, table).values(**common).on_conflict_do_nothing(), ordered)
