"""What has been made: graphs, plans, scopes, kernels and artifacts. Writing a thing twice is harmless."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Table, and_, select

from farm.errors import Unverifiable
from farm.ir.document import digest
from farm.models import compilers
from farm.models.cache import checksums, evictions
from farm.models.cache.summaries import summarise
from farm.models.reports import counters
from farm.models.storage.sql import advisory_lock, among, insert_missing, now, select_among, unlocked, upsert
from farm.models.tables import (
    artifacts,
    checksummed_columns,
    graph_scopes,
    graphs,
    kernel_ops,
    kernels,
    plans,
    row_checksum,
    scopes,
)
from farm.runtime.keys import ArtifactKey
from farm.runtime.plan import read_plan

DEFAULT_SCHEDULE = ""
DOCUMENTS = "documents"  # the advisory lock that keeps gc from a document that a writer has found present

PlanKey = tuple[str, bool]  # a graph's hash, and whether it is one scope
Chosen = Mapping[ArtifactKey, str]  # schedules; an artifact that has none here has the default
_DEFAULTS: Chosen = {}
_WITHOUT_CODE = select(
    *dict.fromkeys([*artifacts.primary_key, *checksummed_columns(artifacts), *artifacts.c["seal", "size"]])
)


class Verdict(NamedTuple):
    """What is known of an artifact without reading its code."""

    passed: bool | None  # None until it is verified
    fault: str | None  # why it failed, or why it cannot be verified
    digest: str
    schedule: str
    size: int

    @property
    def is_untried(self) -> bool:
        return self.passed is None and self.fault is None


class Built(NamedTuple):
    code: bytes
    seconds: float


class Tuned(NamedTuple):
    """An artifact of a stored schedule. It is never stored without a verdict."""

    schedule: str
    built: Built
    fault: str | None = None


def add_graphs(db: Connection, documents: Mapping[str, bytes]) -> None:
    advisory_lock(db, DOCUMENTS, shared=True)
    read_graphs(db, documents)  # a damaged copy must make way
    remove_damaged(db, checksums.take_noted(db))
    insert_missing(db, graphs, ({"hash": key, "document": data} for key, data in documents.items()))


def add_kernels(db: Connection, documents: Mapping[str, bytes]) -> None:
    if not documents:
        return
    advisory_lock(db, DOCUMENTS, shared=True)
    described = {key: summarise(data) for key, data in documents.items()}
    rows = (
        {"hash": key, "family": x.family, "summary": x.summary, "document": documents[key]}
        for key, x in described.items()
    )
    insert_missing(db, kernels, rows)
    insert_missing(
        db, kernel_ops, ({"kernel": key, "op": op} for key, x in described.items() for op in x.ops)
    )


def read_graphs(db: Connection, hashes: Iterable[str]) -> dict[str, bytes]:
    return _read_documents(db, graphs, hashes)


def stored_graphs(db: Connection, hashes: Iterable[str]) -> set[str]:
    return {row.hash for row in select_among(db, select(graphs.c.hash), graphs.c.hash, hashes)}


def read_kernels(db: Connection, hashes: Iterable[str]) -> dict[str, bytes]:
    return _read_documents(db, kernels, hashes)


def _read_documents(db: Connection, table: Table, hashes: Iterable[str]) -> dict[str, bytes]:
    rows = select_among(db, select(table), table.c.hash, hashes)
    return {row.hash: row.document for row in checksums.whole(db, table, rows)}


def add_plans(db: Connection, planner: str, made: Mapping[PlanKey, bytes]) -> None:
    """Store plans. The caller must store their scopes' documents in the same transaction."""
    rows = ({"graph": graph, "one_scope": one, "plan": plan} for (graph, one), plan in made.items())
    insert_missing(db, plans, rows, planner=planner)
    decoded = ((graph, read_plan(plan)) for (graph, _), plan in made.items())
    named = {(graph, x.kernel) for graph, plan in decoded for x in (*plan.main.launches, *plan.init.launches)}
    insert_missing(db, graph_scopes, ({"graph": graph, "scope": scope} for graph, scope in named))


def read_plans(db: Connection, planner: str, hashes: Iterable[str]) -> dict[PlanKey, bytes]:
    rows = select_among(db, select(plans).where(plans.c.planner == planner), plans.c.graph, hashes)
    return {(row.graph, row.one_scope): row.plan for row in checksums.whole(db, plans, rows)}


def add_scopes(db: Connection, expander: str, made: Mapping[str, tuple[bytes, bytes]]) -> None:
    """Record each scope's kernel JSON and binding."""
    add_kernels(db, {digest(kernel): kernel for kernel, _ in made.values()})
    rows = ({"scope": scope, "kernel": digest(k), "binding": binding} for scope, (k, binding) in made.items())
    insert_missing(db, scopes, rows, expander=expander)
    # So that a kernel is also found by the composite ops that it was expanded from.
    written = ((digest(made[key][0]), summarise(data).ops) for key, data in read_graphs(db, made).items())
    insert_missing(db, kernel_ops, ({"kernel": key, "op": op} for key, names in written for op in names))


def read_scopes(db: Connection, expander: str, hashes: Iterable[str]) -> dict[str, tuple[str, bytes]]:
    """Each scope's kernel hash and binding."""
    rows = select_among(db, select(scopes).where(scopes.c.expander == expander), scopes.c.scope, hashes)
    return {row.scope: (row.kernel, row.binding) for row in checksums.whole(db, scopes, rows)}


def forget_sources(db: Connection, planner: str, graphs: Iterable[str], kernels: Iterable[str]) -> None:
    """Have these graphs planned again and these kernels generated again, which stores their documents."""
    for these in among(plans.c.graph, graphs):
        db.execute(plans.delete().where(these, plans.c.planner == planner))
    for these in among(scopes.c.kernel, kernels):
        db.execute(scopes.delete().where(these))


def add_artifacts(db: Connection, compiler: str, builder: str, made: Mapping[ArtifactKey, Built]) -> None:
    """Store artifacts that were built with the default schedule."""
    _add_artifacts(db, compiler, builder, made, schedule=DEFAULT_SCHEDULE)


def add_tuned(db: Connection, compiler: str, builder: str, key: ArtifactKey, tuned: Tuned) -> None:
    schedule, built, fault = tuned
    _add_artifacts(db, compiler, builder, {key: built}, schedule=schedule, passed=fault is None, fault=fault)


def _add_artifacts(
    db: Connection, compiler: str, builder: str, made: Mapping[ArtifactKey, Built], **common: object
) -> None:
    rows = (
        {"kernel": kernel, "target": target, "digest": digest(code), "code": code, "build_seconds": seconds}
        | {"compiler": compilers.fingerprint(compiler, target)}
        for (kernel, target), (code, seconds) in made.items()
    )
    insert_artifacts(db, rows, **common, builder=builder, built_at=now(db), used_at=now(db))


def insert_artifacts(db: Connection, rows: Iterable[Mapping[str, Any]], **common: object) -> int:
    """Insert artifacts and return how many were new. Every insert comes here, to keep the totals right."""
    ordered = sorted(rows, key=lambda row: (row["kernel"], row["target"]))
    if not ordered:
        return 0
    insert = upsert(db, artifacts).values(**common).on_conflict_do_nothing()
    sized = [{**row, "size": len(row["code"])} for row in ordered]
    sizes = db.scalars(insert.returning(artifacts.c.size), sized).all()
    counters.add(db, {counters.ARTIFACTS: len(sizes), counters.ARTIFACT_BYTES: sum(sizes)})
    return len(sizes)


def delete_artifacts(db: Connection, *conditions: ColumnElement[bool]) -> int:
    """Delete artifacts and return how many. Every delete comes here, to keep the totals right.

    The caller must hold the advisory lock "jobs", so that no batch is promised an artifact that is being
    deleted.
    """
    columns = artifacts.c["kernel", "target", "compiler", "schedule", "size"]
    rows = db.execute(artifacts.delete().where(*conditions).returning(*columns)).all()
    evictions.note(db, ((x.kernel, x.target, x.compiler) for x in rows if x.schedule == DEFAULT_SCHEDULE))
    size = sum(x.size for x in rows if isinstance(x.size, int))  # a damaged one may be of any type
    counters.add(db, {counters.ARTIFACTS: -len(rows), counters.ARTIFACT_BYTES: -size})
    return len(rows)


def remove_damaged(db: Connection, found: Iterable[checksums.Damage]) -> None:
    """Delete damaged rows, except those that have been made again since they were found."""
    for table, key in sorted(found, key=str):
        this = checksums.at(table, key)
        row = db.execute(select(table).where(*this).with_for_update()).first()
        if row is None or checksums.is_whole(table, row):
            continue
        if table is artifacts:
            delete_artifacts(db, *this)
        else:
            db.execute(table.delete().where(*this))


def read_verdicts(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> dict[ArtifactKey, Verdict]:
    """The verdicts of the artifacts that exist and match their row checksums."""
    found = (
        row
        for these in _artifacts_at(compiler, keys, chosen)
        for row in db.execute(_WITHOUT_CODE.where(these))
    )
    rows = checksums.whole(db, artifacts, found, checksums.matches_checksum)
    return {(x.kernel, x.target): Verdict(x.passed, x.fault, x.digest, x.schedule, x.size) for x in rows}


def add_verdicts(
    db: Connection, compiler: str, results: Mapping[ArtifactKey, str | Unverifiable | None]
) -> None:
    """Store the results of verification: None for a pass, the text of a fault, or why there is no verdict."""
    for key, result in sorted(results.items()):
        passed = None if isinstance(result, Unverifiable) else result is None
        stored = compilers.fingerprint(compiler, key[1])
        set_verdict(db, (*key, stored, DEFAULT_SCHEDULE), passed, None if passed else str(result))


def set_verdict(db: Connection, key: tuple[str, ...], passed: bool | None, fault: str | None) -> None:
    """Store a verdict.

    A failure is final. A damaged row is skipped, as a new checksum would hide the damage.
    """
    this = checksums.at(artifacts, key)
    found = db.execute(_WITHOUT_CODE.where(*this).with_for_update()).all()
    for row in checksums.whole(db, artifacts, found, checksums.matches_checksum):
        if row.passed is None or (row.passed and passed is not None):
            verdict = {"passed": passed, "fault": fault}
            change = artifacts.update().values(
                **verdict, seal=row_checksum(artifacts, row._asdict() | verdict)
            )
            db.execute(change.where(*this))


def read_code(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> dict[ArtifactKey, bytes]:
    """Read artifacts' code, leaving out any that is damaged or has failed verification."""
    queries = (select(artifacts).where(these) for these in _artifacts_at(compiler, keys, chosen))
    rows = checksums.whole(db, artifacts, (row for query in queries for row in db.execute(query)))
    return {(row.kernel, row.target): row.code for row in rows if row.passed is not False}


def mark_used(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> set[ArtifactKey]:
    """Update the artifacts' last-use time, and return those that still exist."""
    used = artifacts.update().values(used_at=now(db)).returning(artifacts.c.kernel, artifacts.c.target)
    rows = (row for these in _artifacts_at(compiler, keys, chosen) for row in db.execute(used.where(these)))
    return {(kernel, target) for kernel, target in rows}


def unused_for(db: Connection, compiler: str, chosen: Chosen, seconds: float) -> list[ArtifactKey]:
    unused = select(artifacts.c.kernel, artifacts.c.target).where(artifacts.c.used_at < now(db) - seconds)
    rows = (
        row for these in _artifacts_at(compiler, chosen, chosen) for row in db.execute(unused.where(these))
    )
    return [(kernel, target) for kernel, target in rows]


def mark_seen(db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen) -> None:
    """Like `mark_used`, but skips rows that another writer has locked, and so needs no advisory lock."""
    for these in _artifacts_at(compiler, keys, chosen):
        db.execute(artifacts.update().where(unlocked(artifacts, these)).values(used_at=now(db)))


def drop_artifacts(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> None:
    """Delete artifacts, except failed ones: the same faulty code would be built again and served."""
    for these in _artifacts_at(compiler, keys, chosen):
        delete_artifacts(db, these, artifacts.c.passed.is_not(False))


def _artifacts_at(
    compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen
) -> Iterator[ColumnElement[bool]]:
    alike = defaultdict(list)
    for kernel, target in keys:
        alike[target, chosen.get((kernel, target), DEFAULT_SCHEDULE)].append(kernel)
    for (target, schedule), hashes in sorted(alike.items()):
        for part in among(artifacts.c.kernel, hashes):
            yield and_(
                part,
                artifacts.c.target == target,
                artifacts.c.compiler == compilers.fingerprint(compiler, target),
                artifacts.c.schedule == schedule,
            )
