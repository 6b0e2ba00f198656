"""The cache's rows as they travel between databases, and merging them into one.

A record leaves out the columns that the receiver computes. The tags and the order of the fields are version 1
of the export format, and do not follow the tables. A new column needs a field at the end, with a default that
suits old exports. Release 0.1 would ignore that field, so one that changes a row's meaning needs version 2.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import asdict
from sqlalchemy import Connection, Table, select

from farm.ir.document import digest
from farm.models import cache, tables
from farm.models.cache import DEFAULT_SCHEDULE, checksums
from farm.models.storage.inserts import insert_missing
from farm.models.storage.sql import among, now, upsert
from farm.models.tables import artifacts, schedules
from farm.runtime.plan import read_plan


class _Record(msgspec.Struct, array_like=True):
    pass


class GraphRecord(_Record, tag="graph"):
    document: bytes


class KernelRecord(_Record, tag="kernel"):
    document: bytes


class ArtifactRecord(_Record, tag="artifact"):
    kernel: str
    target: str
    compiler: str
    schedule: str
    passed: bool | None
    fault: str | None
    builder: str
    build_seconds: float
    built_at: float
    used_at: float
    code: bytes


class ScheduleRecord(_Record, tag="schedule"):
    cpu: str
    kernel: str
    target: str
    compiler: str
    schedule: str
    seconds: float
    default_seconds: float
    spent: float
    exhausted: bool
    family: str
    sizes: list[int]
    progress: bytes
    saved_at: float


class ScopeRecord(_Record, tag="scope"):
    scope: str
    expander: str
    kernel: str
    binding: bytes


class PlanRecord(_Record, tag="plan"):
    graph: str
    one_scope: bool
    planner: str
    plan: bytes


Record: TypeAlias = GraphRecord | KernelRecord | ArtifactRecord | ScheduleRecord | ScopeRecord | PlanRecord

# Each comes after what it names, so that a merge that stops early leaves nothing dangling.
TABLES: dict[type[Record], Table] = {
    GraphRecord: tables.graphs,
    KernelRecord: tables.kernels,
    ArtifactRecord: artifacts,
    ScheduleRecord: schedules,
    ScopeRecord: tables.scopes,
    PlanRecord: tables.plans,
}


def merge(db: Connection, records: Sequence[Any]) -> int:
    """Add records of one kind, in place of any damaged rows. Gives how many artifacts were new."""
    cache.exclude_writers(db)
    table = TABLES[type(records[0])]
    column = next(iter(table.primary_key))
    keys = [digest(x.document) if column.name == "hash" else getattr(x, column.name) for x in records]
    rows = checksums.whole(db, table, db.execute(select(table).where(among(db, column, keys))))
    present = {checksums.key_of(table, row): row for row in rows}
    cache.remove_damaged(db, checksums.take_noted(db))
    match records[0]:
        case GraphRecord() | KernelRecord():
            add = cache.add_graphs if table is tables.graphs else cache.add_kernels
            add(db, {key: x.document for key, x in zip(keys, records, strict=True) if (key,) not in present})
        case ArtifactRecord():
            return _merge_artifacts(db, records, present)
        case ScheduleRecord():
            _merge_schedules(db, records)
        case ScopeRecord():
            insert_missing(db, table, map(asdict, records))
        case PlanRecord():
            for planner in sorted({x.planner for x in records}):
                plans = {(x.graph, x.one_scope): read_plan(x.plan) for x in records if x.planner == planner}
                cache.add_plans(db, planner, plans)
    return 0


def _merge_artifacts(db: Connection, records: Sequence[ArtifactRecord], present: Mapping[Any, Any]) -> int:
    """Merge artifacts, keeping the later use and any failure. A pass is copied only if the code is equal."""
    moment = float(db.execute(select(now(db))).scalar_one())
    new = []
    for record in records:
        key = checksums.key_of(artifacts, record)
        used_at = min(record.used_at, moment)  # or a clock that ran ahead would keep it from gc
        if (row := present.get(key)) is None:
            new.append(asdict(record) | {"digest": digest(record.code), "used_at": used_at})
            continue
        if record.passed is False or (record.passed and row.passed is None and record.code == row.code):
            cache.set_verdict(db, key, record.passed, record.fault)
        is_earlier = artifacts.c.used_at < used_at
        db.execute(
            artifacts.update().values(used_at=used_at).where(*checksums.at(artifacts, key), is_earlier)
        )
    return cache.insert_artifacts(db, new)


def _merge_schedules(db: Connection, records: Sequence[ScheduleRecord]) -> None:
    """A winner replaces a search that has none. Two winners' times, from two machines, do not compare."""
    insert = upsert(db, schedules)
    is_gain = (schedules.c.schedule == DEFAULT_SCHEDULE) & (insert.excluded.schedule != DEFAULT_SCHEDULE)
    either = insert.on_conflict_do_update(
        index_elements=schedules.primary_key, set_=dict(insert.excluded), where=is_gain
    )
    db.execute(either, [asdict(x) for x in records])
