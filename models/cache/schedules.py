"""What tuning has found, for each kernel, target and CPU model.

Each compiler has rows of its own, since two may be tuning at once during an upgrade. A compiler inherits
another's row, and so its search, if it builds the same bytes for the default and for the winner.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, select

from farm.models import cache, compilers
from farm.models.cache import DEFAULT_SCHEDULE
from farm.models.cache.checksums import whole
from farm.models.storage.inserts import insert_missing
from farm.models.storage.sql import Record, now, selecting, upsert
from farm.models.tables import schedules
from farm.runtime.keys import ArtifactKey

_for_cpu = selecting(lambda cpu: select(schedules).where(schedules.c.cpu == cpu), schedules.c.kernel)


class Standing(NamedTuple):
    """The best schedule so far, and how far the search has gone."""

    schedule: str
    compiler: str
    seconds: float
    default_seconds: float
    spent: float
    exhausted: bool


class Kinship(NamedTuple):
    """A kernel's family and sizes, by which the tuner finds similar kernels."""

    family: str
    sizes: Sequence[int]


def read(
    db: Connection, compiler: str, cpu: str, keys: Collection[ArtifactKey]
) -> dict[ArtifactKey, Standing]:
    """This compiler's standings, or else the latest of any other."""
    rows = _read(db, compiler, cpu, keys)
    return {key: Standing(*(getattr(row, name) for name in Standing._fields)) for key, row in rows.items()}


def _read(
    db: Connection, compiler: str, cpu: str, keys: Collection[ArtifactKey]
) -> dict[ArtifactKey, Record]:
    ours = compilers.fingerprints(compiler)
    rows = whole(db, schedules, _for_cpu(db, (kernel for kernel, _ in keys), cpu))
    ranked = sorted(rows, key=lambda row: (row.compiler in ours, row.saved_at))  # the last is kept
    return {(row.kernel, row.target): row for row in ranked if (row.kernel, row.target) in keys}


def inherit(db: Connection, compiler: str, cpu: str, keys: Collection[ArtifactKey]) -> set[ArtifactKey]:
    """Take over each standing whose default and winner this compiler has built alike. Gives their keys."""
    builds = cache.read_builds(db, (kernel for kernel, _ in keys))
    digests = {
        (x.kernel, x.target, x.compiler, x.schedule): x.digest for x in builds if x.passed is not False
    }
    inherited = {}
    for key, row in _read(db, compiler, cpu, keys).items():
        ours = compilers.fingerprint(compiler, row.target)
        old, new = (
            [digests.get((*key, fingerprint, x)) for x in (DEFAULT_SCHEDULE, row.schedule)]
            for fingerprint in (row.compiler, ours)
        )
        if old == new and all(new):
            inherited[key] = row._asdict() | {"compiler": ours}
            del inherited[key]["saved_at"]
    insert_missing(db, schedules, inherited.values(), saved_at=now(db))
    return set(inherited)


def read_progress(db: Connection, compiler: str, cpu: str, key: ArtifactKey) -> bytes:
    kernel, target = key
    query = select(schedules.c.progress).where(_on(cpu, target), schedules.c.kernel == kernel)
    is_ours = schedules.c.compiler == compilers.fingerprint(compiler, target)
    return bytes(db.execute(query.where(is_ours)).scalar_one())


def read_winners(db: Connection, cpu: str, target: str) -> list[tuple[Kinship, str]]:
    """Each schedule that has beaten its default, newest first, whichever compiler and kernel it was for."""
    won = select(schedules).where(_on(cpu, target), schedules.c.schedule != DEFAULT_SCHEDULE)
    rows = whole(db, schedules, db.execute(won.order_by(schedules.c.saved_at.desc())))
    return [(Kinship(row.family, row.sizes), row.schedule) for row in rows]


def save(
    db: Connection, cpu: str, key: ArtifactKey, standing: Standing, kinship: Kinship, progress: bytes
) -> None:
    kernel, target = key
    standing = standing._replace(compiler=compilers.fingerprint(standing.compiler, target))
    state = standing._asdict() | kinship._asdict() | {"progress": progress, "saved_at": now(db)}
    row = upsert(db, schedules).values(cpu=cpu, kernel=kernel, target=target, **state)
    state["seal"] = row.excluded.seal
    db.execute(row.on_conflict_do_update(index_elements=schedules.primary_key, set_=state))


def _on(cpu: str, target: str) -> ColumnElement[bool]:
    return and_(schedules.c.cpu == cpu, schedules.c.target == target)
