"""Inserting many rows at once.

SQLite runs one statement for each row. PostgreSQL would spend longer on those than on the rows themselves, so
it gets one statement, and the rows as one JSON parameter, unless they are large.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import msgspec
from sqlalchemy import (
    JSON,
    ColumnElement,
    Connection,
    LargeBinary,
    Table,
    Text,
    bindparam,
    cast,
    column,
    func,
    select,
)

from farm.models.storage.sql import upsert
from farm.models.tables import row_checksum

_MAX_JSON_BYTES = 4 << 20  # of blobs, which take several times their size on the way as JSON
_statements: dict[object, Any] = {}


def insert_missing(db: Connection, table: Table, rows: Iterable[Mapping[str, Any]], /, **common: Any) -> None:
    """Insert the rows whose keys are new. `common` has values for all of them, which may be SQL."""
    insert(db, table, rows, _skip_present, **common)


def insert_new(db: Connection, table: Table, row: Mapping[str, Any], /, **more: Any) -> bool:
    """Like `insert_missing` for one row, and says whether it was new."""
    return bool(insert(db, table, [row], _returning_new, **more))


def _skip_present(statement: Any) -> Any:
    return statement.on_conflict_do_nothing()


def _returning_new(statement: Any) -> Any:
    return statement.on_conflict_do_nothing().returning(*statement.table.primary_key)


def insert(
    db: Connection,
    table: Table,
    rows: Iterable[Mapping[str, Any]],
    finish: Callable[[Any], Any],
    /,
    **common: Any,
) -> Sequence[Any]:
    """Insert rows, and give any that the statement returns.

    `finish` adds ON CONFLICT and RETURNING. It and any SQL in `common` must be the same objects on each call,
    since the statement is kept.
    """
    computed = {name: x for name, x in common.items() if isinstance(x, ColumnElement)}
    values = {name: x for name, x in common.items() if name not in computed}
    if not (whole := [{**row, **values} for row in rows]):
        return []
    # Writers that took keys in different orders would deadlock.
    whole.sort(key=itemgetter(*[x.name for x in table.primary_key if x.name in whole[0]] or whole[0]))
    if "seal" in table.c:
        for row in whole:
            row["seal"] = row_checksum(table, row)
    names = tuple(whole[0])
    blobs = [name for name in names if isinstance(table.c[name].type, LargeBinary)]
    is_json = (
        db.dialect.name == "postgresql" and sum(len(x[y]) for x in whole for y in blobs) < _MAX_JSON_BYTES
    )
    if (key := (is_json, table, names, finish, *computed.items())) not in _statements:
        statement = _from_json(db, table, names, computed) if is_json else upsert(db, table).values(computed)
        _statements[key] = finish(statement)
    result = db.execute(_statements[key], {"rows": _as_json(table, whole)} if is_json else whole)
    return result.all() if result.returns_rows else []


def _from_json(db: Connection, table: Table, names: Sequence[str], computed: Mapping[str, Any]) -> Any:
    records = func.json_to_recordset(cast(bindparam("rows", type_=Text), JSON))
    rows = records.table_valued(*(column(name, Text) for name in names)).render_derived(with_types=True)
    typed = (cast(rows.c[name], table.c[name].type) for name in names)
    return upsert(db, table).from_select([*names, *computed], select(*typed, *computed.values()), False)


def _as_json(table: Table, rows: Sequence[dict[str, Any]]) -> str:
    """Each value is one that PostgreSQL can cast from text to its column's type."""
    for name in rows[0]:
        if isinstance(kind := table.c[name].type, LargeBinary | JSON):
            for row in rows:
                if row[name] is not None:
                    row[name] = json.dumps(row[name]) if isinstance(kind, JSON) else f"\\x{row[name].hex()}"
    return msgspec.json.encode(rows).decode()
