"""Running totals, which outlive the rows that they count.

Each connection adds to rows of its own, so no writer waits for another. Reading sums them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, func, select

from farm.models.storage.inserts import insert
from farm.models.storage.sql import connection_id, delete_unlocked
from farm.models.tables import counters

Key = tuple[str, ...]  # a name, and then the values of its labels

ARTIFACTS: Key = ("artifacts",)
ARTIFACT_BYTES: Key = ("artifact_bytes",)


def add(db: Connection, amounts: Mapping[Key, float]) -> None:
    rows = ({"name": key[0], "labels": "\t".join(key[1:]), "value": x} for key, x in amounts.items() if x)
    insert(db, counters, rows, _adding, writer=connection_id(db))


def _adding(statement: Any) -> Any:
    more = {"value": counters.c.value + statement.excluded.value}
    return statement.on_conflict_do_update(index_elements=counters.primary_key, set_=more)


def read(db: Connection) -> defaultdict[Key, float]:
    """The total of each counter. A counter that nothing has added to reads as 0."""
    key = counters.c.name, counters.c.labels
    rows = db.execute(select(*key, func.sum(counters.c.value)).group_by(*key).order_by(*key))
    return defaultdict(float, {_key(name, labels): value for name, labels, value in rows})


def fold(db: Connection) -> None:
    """Merge other connections' rows into ours, so that they do not pile up. Callers must not overlap."""
    theirs = delete_unlocked(counters, counters.c.writer != connection_id(db))
    totals: defaultdict[Key, float] = defaultdict(float)
    for name, labels, value in db.execute(theirs.returning(*counters.c["name", "labels", "value"])):
        totals[_key(name, labels)] += value
    add(db, totals)


def _key(name: str, labels: str) -> Key:
    return (name, *labels.split("\t")) if labels else (name,)
