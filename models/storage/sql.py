"""Prepared statements, bulk reads, and the little that the two databases spell differently."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from functools import wraps
from importlib import import_module
from typing import Any, Concatenate, Literal, ParamSpec, TypeAlias
from zlib import crc32

import msgspec
from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    CursorResult,
    Delete,
    Dialect,
    Double,
    Executable,
    Integer,
    Row,
    Select,
    Table,
    TypeDecorator,
    any_,
    bindparam,
    cast,
    func,
    literal_column,
    select,
    tuple_,
    type_coerce,
)
from sqlalchemy.types import NullType

Values = ParamSpec("Values")
Record: TypeAlias = Row[*tuple[Any, ...]]
Channel: TypeAlias = Literal["farm", "farm_ended"]
NEWS: Channel = "farm"  # a scheduler may have something to do
PROGRESS = "progress"  # the payload of news that is only of a batch under way
ENDED: Channel = "farm_ended"  # the batch that the payload names has ended
NOTIFICATIONS = "notifications"  # in a SQLite connection's `info`, until it commits

_CLOCKS = {
    "sqlite": literal_column("((julianday('now') - 2440587.5) * 86400)", Double),
    "postgresql": literal_column("date_part('epoch', clock_timestamp())", Double),
}
_CONNECTION_IDS = {
    "sqlite": literal_column("0", Integer),
    "postgresql": literal_column("pg_backend_pid()", Integer),
}


def prepared(
    build: Callable[Concatenate[Connection, Values], Executable],
) -> Callable[Concatenate[Connection, Values], CursorResult[*tuple[Any, ...]]]:
    """Turn a function that builds a statement into one that runs it.

    Building a statement costs ten times what running it does. So `build` is called only once for each
    database, with placeholders for its arguments. It may put them in the statement, but not look at them.
    """
    statements: dict[str, Executable] = {}

    @wraps(build)
    def run(
        db: Connection, /, *values: Values.args, **named: Values.kwargs
    ) -> CursorResult[*tuple[Any, ...]]:
        assert not named, "pass the values by position"
        parameters = {f"p{n}": value for n, value in enumerate(values)}
        if db.dialect.name not in statements:
            statements[db.dialect.name] = build(db, *map(bindparam, parameters))  # type: ignore[arg-type, call-arg]
        return db.execute(statements[db.dialect.name], parameters)

    return run


def now(db: Connection) -> ColumnElement[float]:
    """The database's clock, as those of its clients disagree."""
    return _CLOCKS[db.dialect.name]


def connection_id(db: Connection) -> ColumnElement[int]:
    """An id that differs between any two transactions that are writing at once."""
    return _CONNECTION_IDS[db.dialect.name]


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


@prepared
def _pg_notify(_: Connection, channel: str, payload: str) -> Executable:
    return select(func.pg_notify(channel, payload))


def notify(db: Connection, channel: Channel = NEWS, payload: str = "") -> None:
    """Tell a channel's subscribers when this transaction commits. It may be lost, so they also poll."""
    if db.dialect.name == "postgresql":
        _pg_notify(db, channel, payload)
    else:
        db.info.setdefault(NOTIFICATIONS, []).append((channel, payload))


def unlocked(
    table: Table,
    *conditions: ColumnElement[bool],
    order: Iterable[ColumnElement[Any]] = (),
    limit: int | None = None,
    deleting: bool = False,
) -> ColumnElement[bool]:
    """A condition that selects rows with SKIP LOCKED, so that changing them can never deadlock."""
    chosen = select(*table.primary_key).where(*conditions).order_by(*order).limit(limit)
    locked = chosen.with_for_update(skip_locked=True, key_share=not deleting, of=table)
    # Unless it is materialized, PostgreSQL may run it again for each row, and pass the limit.
    return tuple_(*table.primary_key).in_(select(locked.cte().prefix_with("MATERIALIZED")))


def delete_unlocked(table: Table, *conditions: ColumnElement[bool]) -> Delete:
    return table.delete().where(unlocked(table, *conditions, deleting=True))


class _Keys(TypeDecorator[Collection[str | int]]):
    """Numbers or printable words, as JSON or as an array's text. psycopg's own arrays are far slower."""

    impl = NullType  # an array that is cast from a typed string would be parsed again for each row
    cache_ok = True

    def process_bind_param(self, value: Collection[str | int] | None, dialect: Dialect) -> str:
        text = msgspec.json.encode(list(value or ())).decode()
        return f"{{{text[1:-1]}}}" if dialect.name == "postgresql" else text


def among(db: Connection, column: ColumnElement[Any], keys: Collection[Any]) -> ColumnElement[bool]:
    """`column IN keys`. The keys are one parameter, so any number of them make the same statement."""
    listed = type_coerce(keys, _Keys)
    if db.dialect.name == "postgresql":
        return column == any_(cast(listed, ARRAY(column.type)))
    return column.in_(select(func.json_each(listed).table_valued("value").c.value))


def selecting(
    query: Callable[..., Select[*tuple[Any, ...]]], column: ColumnElement[Any]
) -> Callable[..., list[Record]]:
    """A prepared `query` of the rows whose `column` is among some keys. Call it as `(db, keys, *values)`."""

    @prepared
    def run(db: Connection, keys: Collection[Any], *values: object) -> Executable:
        return query(*values).where(among(db, column, keys))

    def rows(db: Connection, keys: Iterable[Any], *values: object) -> list[Record]:
        distinct = sorted(set(keys))
        return list(run(db, distinct, *values).all()) if distinct else []

    return rows


def upsert(db: Connection, table: Table) -> Any:
    """An INSERT that has the `on_conflict` methods."""
    return import_module(f"sqlalchemy.dialects.{db.dialect.name}").insert(table)
