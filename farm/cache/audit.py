"""Checking all that the cache holds, and removing what is damaged so that it is made again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from farm.errors import FarmError, Unwritable, contained
from farm.ir.document import digest
from farm.models import cache, compilers
from farm.models.cache import checksums, records
from farm.models.cache.checksums import Damage
from farm.models.queue.jobs import Job, Kind
from farm.models.storage import scan
from farm.models.storage.database import Database
from farm.models.storage.sqlite import RESCUE_HINT, DatabaseDamaged
from farm.models.tables import artifacts
from farm.runtime.keys import RUNNER
from farm.workers.jobs import timed_build


@dataclass
class Audit:
    checked: Counter[str] = field(default_factory=Counter)  # by table
    damaged: list[Damage] = field(default_factory=list)
    rebuilt: int = 0
    different: list[Damage] = field(default_factory=list)  # whole, but not what the compiler makes
    unchecked: list[Damage] = field(default_factory=list)  # their kernels are gone, so they cannot be rebuilt
    removed: bool = True


def audit(database: Database, rebuild_for: str | None) -> Audit:
    """Check every row's checksum, and remove the damaged rows.

    If `rebuild_for` is this compiler's name, its artifacts are also rebuilt and compared.
    """
    done = Audit()
    ours = compilers.fingerprints(rebuild_for) if rebuild_for else []
    stored: list[tuple[Job, str]] = []
    with database.reading(transaction=True) as db:
        if not scan.is_intact(db):
            raise DatabaseDamaged("the database fails SQLite's integrity check", hint=RESCUE_HINT)
        for table in records.TABLES.values():
            for row in scan.in_order(db, table):
                done.checked[table.name] += 1
                if not checksums.is_whole(table, row):
                    done.damaged.append(Damage(table, checksums.key_of(table, row)))
                elif table is artifacts and row.compiler in ours and row.passed is not False:
                    job = Job(Kind.BUILD, row.compiler, row.kernel, row.target, row.schedule)
                    stored.append((job, row.digest))
    for job, expected in stored:
        _rebuild(database, job, expected, done)
    if done.damaged or done.different:
        try:
            with database.writing() as db:
                cache.exclude_writers(db)
                cache.remove_damaged(db, done.damaged)
                _drop(db, done.different)
        except Unwritable:
            done.removed = False
    return done


def _rebuild(database: Database, job: Job, expected: str, done: Audit) -> None:
    this = Damage(artifacts, (job.subject, job.target, job.fingerprint, job.schedule))
    with database.reading() as db:
        kernel = b"" if job.subject == RUNNER else cache.read_kernels(db, [job.subject]).get(job.subject)
        if kernel is None:
            key = job.subject, job.target
            if cache.read_verdicts(db, job.fingerprint, [key], {key: job.schedule}):  # gc may have taken both
                done.unchecked.append(this)
            return
    try:
        with contained():
            is_same = digest(timed_build(job, kernel, job.schedule).code) == expected
    except FarmError:
        is_same = False
    done.rebuilt += 1
    if not is_same:
        done.different.append(this)


def _drop(db: Connection, found: Sequence[Damage]) -> None:
    for _, (kernel, target, compiler, schedule) in found:
        cache.drop_artifacts(db, compiler, [(kernel, target)], {(kernel, target): schedule})
