"""Detects damaged rows of the cache by their checksums. A damaged row counts as missing, and is removed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table

from farm.errors import printable
from farm.ir.document import digest
from farm.models.tables import artifacts, row_checksum

_NOTED = "damage"
_log = logging.getLogger(__name__)


class Damage(NamedTuple):
    table: Table
    key: tuple[Any, ...]

    def __str__(self) -> str:
        parts = (part for part in self.key if part and isinstance(part, str))
        return printable(" ".join([self.table.name.removesuffix("s"), *parts]))


def key_of(table: Table, row: object) -> tuple[Any, ...]:
    return tuple(getattr(row, column.name) for column in table.primary_key)


def at(table: Table, key: tuple[Any, ...]) -> list[ColumnElement[bool]]:
    return [column == value for column, value in zip(table.primary_key, key, strict=True)]


def is_whole(table: Table, row: Row[*tuple[Any, ...]]) -> bool:
    """Whether a full row is undamaged. In a damaged SQLite file, its values may be of any type."""
    if "seal" not in table.c:
        return _has_digest(row.document, row.hash)
    # Failed code is never served, so its verdict outlasts damage to it.
    if table is artifacts and row.passed is not False and not _has_digest(row.code, row.digest):
        return False
    return matches_checksum(table, row)


def matches_checksum(table: Table, row: Row[*tuple[Any, ...]]) -> bool:
    """Whether a row matches its checksum.

    It needs only the column `seal` and the columns that this covers.
    """
    values = dict(zip(row._fields, row, strict=True))  # several times faster than `_asdict`
    return bool(values["seal"] == row_checksum(table, values))


def _has_digest(data: object, expected: object) -> bool:
    return isinstance(data, bytes) and digest(data) == expected


def whole(
    db: Connection,
    table: Table,
    rows: Iterable[Row[*tuple[Any, ...]]],
    check: Callable[[Table, Row[*tuple[Any, ...]]], bool] = is_whole,
) -> Iterator[Row[*tuple[Any, ...]]]:
    """Yield the undamaged rows. The others are logged, and `Database` removes them after this transaction."""
    for row in rows:
        if check(table, row):
            yield row
        elif (damage := Damage(table, key_of(table, row))) not in db.info.setdefault(_NOTED, {}):
            db.info[_NOTED][damage] = None
            _log.warning("the cache's %s is damaged, and will be made again", damage)


def take_noted(db: Connection) -> list[Damage]:
    return list(db.info.pop(_NOTED, ()))
