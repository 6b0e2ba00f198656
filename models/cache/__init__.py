"""What has been made: graphs, plans, scopes, kernels and artifacts. Writing a thing twice is harmless."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import Any, NamedTuple

from msgspec.json import encode
from sqlalchemy import ColumnElement, Connection, Executable, and_, func, select

from farm.chunks import chunks
from farm.errors import Unverifiable
from farm.ir.document import digest
from farm.models import compilers
from farm.models.cache import checksums, evictions
from farm.models.cache.summaries import summarise
from farm.models.reports import counters
from farm.models.storage.inserts import insert, insert_missing
from farm.models.storage.sql import (
    Record,
    advisory_lock,
    among,
    now,
    prepared,
    selecting,
    unlocked,
)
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
from farm.runtime.plan import Plan

DEFAULT_SCHEDULE = ""
_FRESH_SECONDS = 60  # so that most lookups write nothing
_CHECKED_ARTIFACTS, _CHECKED_BYTES = 2000, 16 << 20  # at once
_EVICTION = "eviction"

PlanKey = tuple[str, bool]  # a graph's hash, and whether it is one scope
Chosen = Mapping[ArtifactKey, str]  # schedules; an artifact that has none here has the default
_DEFAULTS: Chosen = {}
_WITHOUT_CODE = select(
    *dict.fromkeys([*artifacts.primary_key, *checksummed_columns(artifacts), *artifacts.c["seal", "size"]])
)
_graphs = selecting(graphs.select, graphs.c.hash)
_graph_sizes = selecting(
    lambda: select(graphs.c.hash, func.length(graphs.c.document).label("size")), graphs.c.hash
)
_kernels = selecting(lambda: select(kernels.c.hash, kernels.c.document), kernels.c.hash)
_plans = selecting(lambda planner: select(plans).where(plans.c.planner == planner), plans.c.graph)
_scopes = selecting(lambda expander: select(scopes).where(scopes.c.expander == expander), scopes.c.scope)
_of_kernels = selecting(lambda: _WITHOUT_CODE, artifacts.c.kernel)
_of_digests = selecting(artifacts.select, artifacts.c.digest)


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


class Generated(NamedTuple):
    """What a scope was expanded to."""

    kernel: bytes
    binding: bytes
    ops: Collection[str] = ()  # the scope's own


class Built(NamedTuple):
    code: bytes
    seconds: float


class Tuned(NamedTuple):
    """An artifact of a stored schedule. It is never stored without a verdict."""

    schedule: str
    built: Built
    fault: str | None = None


def exclude_eviction(db: Connection) -> None:
    """Keep whatever this transaction finds in the cache until it commits. Any number may do so at once."""
    if db.info.get(_EVICTION) is not (transaction := db.get_transaction()):
        advisory_lock(db, _EVICTION, shared=True)
        db.info[_EVICTION] = transaction


def exclude_writers(db: Connection) -> None:
    """Wait for the transactions that exclude eviction, and keep new ones out, so that rows may be deleted."""
    advisory_lock(db, _EVICTION)


def add_graphs(db: Connection, documents: Mapping[str, bytes]) -> None:
    if not documents:
        return
    exclude_eviction(db)
    new = documents.keys() - read_graphs(db, documents).keys()
    remove_damaged(db, checksums.take_noted(db))  # a damaged copy must make way
    insert_missing(db, graphs, ({"hash": key, "document": documents[key]} for key in new))


def add_kernels(
    db: Connection, documents: Mapping[str, bytes], composites: Iterable[tuple[str, str]] = ()
) -> None:
    """`composites` pairs kernels with ops that they were expanded from, by which they are found too."""
    if not documents:
        return
    exclude_eviction(db)
    described = {key: summarise(data) for key, data in documents.items()}
    rows = (
        {"hash": key, "family": x.family, "summary": x.summary, "document": documents[key]}
        for key, x in described.items()
    )
    insert_missing(db, kernels, rows)
    ops = {(key, op) for key, x in described.items() for op in x.ops}.union(composites)
    insert_missing(db, kernel_ops, ({"kernel": key, "op": op} for key, op in ops))


def read_graphs(db: Connection, hashes: Iterable[str]) -> dict[str, bytes]:
    return {row.hash: row.document for row in checksums.whole(db, graphs, _graphs(db, hashes))}


def graph_sizes(db: Connection, hashes: Iterable[str]) -> dict[str, int]:
    """The bytes of each of these graphs that is stored."""
    return {row.hash: row.size for row in _graph_sizes(db, hashes)}


def undamaged_graphs(db: Connection, sizes: Mapping[str, int]) -> set[str]:
    """Of those that `graph_sizes` gave. It holds only some of them at a time."""
    return {key for some in chunks(sizes, sizes.__getitem__, _CHECKED_BYTES) for key in read_graphs(db, some)}


def read_kernels(db: Connection, hashes: Iterable[str]) -> dict[str, bytes]:
    return {row.hash: row.document for row in checksums.whole(db, kernels, _kernels(db, hashes))}


def add_plans(db: Connection, planner: str, made: Mapping[PlanKey, Plan]) -> None:
    """Store plans. The caller must store their scopes' documents in the same transaction."""
    rows = ({"graph": graph, "one_scope": one, "plan": encode(plan)} for (graph, one), plan in made.items())
    insert_missing(db, plans, rows, planner=planner)
    named = {
        (key[0], x.kernel) for key, plan in made.items() for x in plan.main.launches + plan.init.launches
    }
    insert_missing(db, graph_scopes, ({"graph": graph, "scope": scope} for graph, scope in named))


def read_plans(db: Connection, planner: str, hashes: Iterable[str]) -> dict[PlanKey, bytes]:
    rows = _plans(db, hashes, planner)
    return {(row.graph, row.one_scope): row.plan for row in checksums.whole(db, plans, rows)}


def add_scopes(db: Connection, expander: str, made: Mapping[str, Generated]) -> None:
    hashes = {scope: digest(x.kernel) for scope, x in made.items()}
    composites = ((hashes[scope], op) for scope, x in made.items() for op in x.ops)
    add_kernels(db, {hashes[scope]: x.kernel for scope, x in made.items()}, composites)
    rows = ({"scope": scope, "kernel": hashes[scope], "binding": x.binding} for scope, x in made.items())
    insert_missing(db, scopes, rows, expander=expander)


def read_scopes(db: Connection, expander: str, hashes: Iterable[str]) -> dict[str, tuple[str, bytes]]:
    """Each scope's kernel hash and binding."""
    rows = _scopes(db, hashes, expander)
    return {row.scope: (row.kernel, row.binding) for row in checksums.whole(db, scopes, rows)}


def forget_sources(db: Connection, planner: str, graphs: Collection[str], kernels: Collection[str]) -> None:
    """Have these graphs planned again and these kernels generated again, which stores their documents."""
    db.execute(plans.delete().where(among(db, plans.c.graph, graphs), plans.c.planner == planner))
    db.execute(scopes.delete().where(among(db, scopes.c.kernel, kernels)))


def add_artifacts(db: Connection, compiler: str, builder: str, made: Mapping[ArtifactKey, Built]) -> None:
    """Store artifacts of the default schedule. Each takes over any verdict that its bytes have."""
    known, rows = verdicts_by_digest(db, compiler, made), []
    for key, built in made.items():
        row = _artifact_row(compiler, builder, key, built, DEFAULT_SCHEDULE)
        verdict = known[key].get(row["digest"])
        rows.append(row | {"passed": verdict and verdict.passed, "fault": verdict and verdict.fault})
    insert_artifacts(db, rows, built_at=now(db), used_at=now(db))


def add_tuned(db: Connection, compiler: str, builder: str, key: ArtifactKey, tuned: Tuned) -> None:
    row = _artifact_row(compiler, builder, key, tuned.built, tuned.schedule)
    verdict = {"passed": tuned.fault is None, "fault": tuned.fault}
    insert_artifacts(db, [row | verdict], built_at=now(db), used_at=now(db))


def _artifact_row(
    compiler: str, builder: str, key: ArtifactKey, built: Built, schedule: str
) -> dict[str, Any]:
    kernel, target = key
    return {
        "kernel": kernel,
        "target": target,
        "compiler": compilers.fingerprint(compiler, target),
        "schedule": schedule,
        "digest": digest(built.code),
        "code": built.code,
        "builder": builder,
        "build_seconds": built.seconds,
    }


def insert_artifacts(db: Connection, rows: Iterable[Mapping[str, Any]], **common: object) -> int:
    """Insert artifacts and return how many were new. Every insert comes here, to keep the totals right."""
    sized = ({**row, "size": len(row["code"])} for row in rows)
    sizes = [row.size for row in insert(db, artifacts, sized, _returning_sizes, **common)]
    counters.add(db, {counters.ARTIFACTS: len(sizes), counters.ARTIFACT_BYTES: sum(sizes)})
    return len(sizes)


def _returning_sizes(statement: Any) -> Any:
    return statement.on_conflict_do_nothing().returning(artifacts.c.size)


def delete_artifacts(db: Connection, *conditions: ColumnElement[bool]) -> int:
    """Delete artifacts and return how many. Every delete comes here, to keep the totals right.

    The caller must `exclude_writers`, so that no batch is promised an artifact that is being deleted.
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
    found = (row for group in _grouped(compiler, keys, chosen) for row in _without_code(db, *group))
    rows = checksums.whole(db, artifacts, found, checksums.matches_checksum)
    return {(x.kernel, x.target): Verdict(x.passed, x.fault, x.digest, x.schedule, x.size) for x in rows}


def read_builds(db: Connection, hashes: Iterable[str]) -> list[Record]:
    """These kernels' artifacts without their code, for every target, compiler and schedule."""
    return list(checksums.whole(db, artifacts, _of_kernels(db, hashes), checksums.matches_checksum))


def verdicts_by_digest(
    db: Connection, compiler: str, keys: Collection[ArtifactKey]
) -> dict[ArtifactKey, dict[str, Verdict]]:
    """What this compiler's verifier has said of any code for these keys, whichever compiler built it."""
    known: dict[ArtifactKey, dict[str, Verdict]] = {key: {} for key in keys}
    for x in sorted(read_builds(db, (kernel for kernel, _ in keys)), key=lambda x: x.passed is False):
        verdict = Verdict(x.passed, x.fault, x.digest, x.schedule, x.size)
        is_ours = compilers.share_verifier(x.compiler, compilers.fingerprint(compiler, x.target))
        if (x.kernel, x.target) in known and is_ours and not verdict.is_untried:
            known[x.kernel, x.target][x.digest] = verdict  # a failure comes last, and so is kept
    return known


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
    for row in checksums.whole(db, artifacts, _lock_artifact(db, *key).all(), checksums.matches_checksum):
        if row.passed is None or (row.passed and passed is not None):
            seal = row_checksum(artifacts, row._asdict() | {"passed": passed, "fault": fault})
            _write_verdict(db, passed, fault, seal, *key)


@prepared
def _lock_artifact(_: Connection, *key: str) -> Executable:
    return _WITHOUT_CODE.where(*checksums.at(artifacts, key)).with_for_update()


@prepared
def _write_verdict(_: Connection, passed: bool | None, fault: str | None, seal: str, *key: str) -> Executable:
    return (
        artifacts.update().values(passed=passed, fault=fault, seal=seal).where(*checksums.at(artifacts, key))
    )


def read_code(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> dict[ArtifactKey, bytes]:
    """Read artifacts' code, leaving out any that is damaged or has failed verification."""
    found = (row for group in _grouped(compiler, keys, chosen) for row in _with_code(db, *group))
    rows = checksums.whole(db, artifacts, found)
    return {(row.kernel, row.target): row.code for row in rows if row.passed is not False}


def lacking_code(db: Connection, compiler: str, keys: Set[ArtifactKey], chosen: Chosen) -> Set[ArtifactKey]:
    """Those that `read_code` would leave out. It holds only some of the code at a time."""
    parts = chunks(keys, lambda _: 1, _CHECKED_ARTIFACTS)
    return keys - {key for some in parts for key in read_code(db, compiler, some, chosen)}


def read_code_by_digest(db: Connection, digests: Iterable[str]) -> dict[str, bytes]:
    """Like `read_code`, whatever the kernel and the compiler."""
    rows = checksums.whole(db, artifacts, _of_digests(db, digests))
    return {row.digest: row.code for row in rows if row.passed is not False}


def unused_lately(db: Connection, compiler: str, chosen: Chosen) -> list[ArtifactKey]:
    rows = (row for group in _grouped(compiler, chosen, chosen) for row in _unused_lately(db, *group))
    return [(kernel, target) for kernel, target in rows]


def mark_used(db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS) -> None:
    """Update last-use times. It waits for no lock, since every batch uses the same runner."""
    for group in _grouped(compiler, keys, chosen):
        _mark_used(db, *group)


def drop_artifacts(
    db: Connection, compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen = _DEFAULTS
) -> None:
    """Delete artifacts, except failed ones: the same faulty code would be built again and served."""
    for group in _grouped(compiler, keys, chosen):
        delete_artifacts(db, _is_in(db, *group), artifacts.c.passed.is_not(False))


def _grouped(compiler: str, keys: Iterable[ArtifactKey], chosen: Chosen) -> Iterator[tuple[Any, ...]]:
    """The arguments of `_is_in`, for each target and schedule."""
    alike = defaultdict(list)
    for kernel, target in keys:
        alike[target, chosen.get((kernel, target), DEFAULT_SCHEDULE)].append(kernel)
    for (target, schedule), hashes in sorted(alike.items()):
        yield hashes, target, compilers.fingerprint(compiler, target), schedule


def _is_in(
    db: Connection, hashes: Collection[str], target: str, fingerprint: str, schedule: str
) -> ColumnElement[bool]:
    alike = (
        artifacts.c.target == target,
        artifacts.c.compiler == fingerprint,
        artifacts.c.schedule == schedule,
    )
    return and_(among(db, artifacts.c.kernel, hashes), *alike)


@prepared
def _without_code(db: Connection, *group: Any) -> Executable:
    return _WITHOUT_CODE.where(_is_in(db, *group))


@prepared
def _with_code(db: Connection, *group: Any) -> Executable:
    return select(artifacts).where(_is_in(db, *group))


@prepared
def _unused_lately(db: Connection, *group: Any) -> Executable:
    # The "+ 0" keeps both databases from reading the index by use, which would cover most of the cache.
    is_stale = artifacts.c.used_at + 0 < now(db) - _FRESH_SECONDS
    return select(artifacts.c.kernel, artifacts.c.target).where(_is_in(db, *group), is_stale)


@prepared
def _mark_used(db: Connection, *group: Any) -> Executable:
    return artifacts.update().where(unlocked(artifacts, _is_in(db, *group))).values(used_at=now(db))
