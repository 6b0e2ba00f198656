"""The life of a batch.

The scheduler keeps no state. Each `advance` compares what a batch wants with what the database has, and
asks for the difference. So it can be stopped at any point, and any number may run at once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from farm.cache import warming
from farm.errors import FarmError, located
from farm.models import cache
from farm.models.queue import batches, jobs, workers
from farm.models.queue.jobs import Job
from farm.models.reports import statistics
from farm.models.storage.database import Database
from farm.models.storage.sql import advisory_lock, notify
from farm.protocol.messages import Manifest, Progress, Report, Request
from farm.runtime import abi
from farm.runtime.keys import ArtifactKey
from farm.scheduler import tuning
from farm.scheduler.listings import Choice
from farm.scheduler.manifests import unpack
from farm.scheduler.missing_documents import MissingDocuments, find_missing_documents
from farm.scheduler.resolve import Resolution, Resolver, Wanted, blame, wanted_by
from farm.workers.fingerprints import Fingerprints

# Entries of one batch that are in flight at once. It bounds the cost of an `advance`, and the
# number of jobs that a huge batch can put ahead of a small one.
WINDOW = 256
_LISTED = 20


def create(
    database: Database,
    batch: str,
    request: Request,
    fingerprints: Fingerprints,
    driver: str | None = None,
    owner: str | None = None,
) -> Manifest:
    """Store a batch unless it exists already, and return the request's manifest.

    Without a `driver`, the batch is left to the schedulers.
    """
    documents, manifest = unpack(request)
    row = {"id": batch, "host": request.host, "verify": request.verify, "driver": driver, "owner": owner}
    row |= {
        "cpu": batches.Cpu(request.cpu, request.cpu_variants).stored,
        "tune_seconds": request.tune_seconds,
    }
    entries = [msgspec.structs.asdict(entry) for entry in manifest.entries]
    with database.writing() as db:
        if batches.create(db, row | fingerprints._asdict(), entries):
            cache.add_graphs(db, documents)
            notify(db)
    return manifest


def cancel(database: Database, batch: str) -> None:
    """Cancel a batch. Its jobs go on only if they are running already, or another batch needs them."""
    with database.writing() as db:
        batches.read(db, batch)
        batches.cancel(db, batch)


def release(database: Database, batch: str) -> None:
    """Record that a client has fetched the batch's result, so that its artifacts may be evicted."""
    with database.writing() as db:
        batches.release(db, batch)


def owner(database: Database, batch: str) -> str | None:
    with database.reading() as db:
        name: str | None = batches.read(db, batch).owner
    return name


def pending_entries(database: Database) -> int:
    """The number of unfinished entries in all the live batches."""
    with database.reading() as db:
        return batches.count_pending(db)


def advance(
    database: Database,
    batch: str,
    verifiable: Collection[str],
    window: int = WINDOW,
    served: Collection[str] = (),
) -> bool:
    """Finish, or queue jobs for, each entry that is not waiting for a job. Return whether the batch is done.

    `verifiable` are the targets that some worker can run, and `served` the queues that have a worker.
    """
    with database.reading() as db:
        row = batches.read(db, batch)
        ready = batches.ready_entries(db, batch, window)
    if row.finished_at:
        return True
    cpu = batches.cpu_of(row)
    if batches.is_tuning(row):
        return tuning.advance(database, row, Resolver(stamp(row), row.host, cpu), served)
    if row.entries and not ready:
        return False
    resolver = Resolver(stamp(row), row.host, cpu, verifiable, verify=row.verify)
    resolutions = _resolve_with_plans(database, resolver, row.planner, wanted_by(ready))
    found = {entry.position: resolution for entry, resolution in zip(ready, resolutions, strict=True)}
    used = _artifacts_in_use(resolutions)
    with database.reading() as db:
        damaged = _damaged_artifacts(db, row, used, resolver.choice)
        lost = find_missing_documents(db, found, tuning=bool(row.tune_seconds))

    with database.writing() as db:
        advisory_lock(db, "jobs")  # batches share jobs and artifacts, and would lock them in different orders
        if not batches.hold(db, row):
            return False
        _remake_documents(db, row, ready, lost)
        unusable = damaged | _claim_artifacts(db, row, used, resolver.choice)
        # An entry that is left out here is resolved again by the next call.
        found = {n: x for n, x in found.items() if unusable.isdisjoint(x.artifacts) and n not in lost.entries}
        failed = _queue_jobs(db, row, found, resolver.choice, served)
        return _finish_entries(db, row, found, failed, resolver.choice, window)


def _artifacts_in_use(resolutions: Sequence[Resolution]) -> set[ArtifactKey]:
    """The artifacts of the entries that are fully built, and so are about to be verified or served."""
    built = (x for x in resolutions if not x.error and all(job.kind is jobs.Kind.VERIFY for job in x.missing))
    return {key for resolution in built for key in resolution.artifacts}


def _damaged_artifacts(
    db: Connection, batch: batches.Record, used: set[ArtifactKey], choice: Choice
) -> set[ArtifactKey]:
    """The artifacts that fail their digests. Reading one has it removed, so that it is built again."""
    return used - cache.read_code(db, batch.compiler, used, choice.schedules).keys()


def _remake_documents(
    db: Connection, batch: batches.Record, ready: Sequence[batches.Record], lost: MissingDocuments
) -> None:
    """Forget the plans and scopes whose documents are missing, so that their steps run again."""
    unplanned = (entry.graph for entry in ready if entry.position in lost.plans)
    cache.forget_sources(db, batch.planner, unplanned, lost.kernels)


def _claim_artifacts(
    db: Connection, batch: batches.Record, used: set[ArtifactKey], choice: Choice
) -> set[ArtifactKey]:
    """Mark the artifacts as used, and return those that were evicted after they were resolved."""
    return used - cache.mark_used(db, batch.compiler, used, choice.schedules)


def _queue_jobs(
    db: Connection,
    batch: batches.Record,
    found: Mapping[int, Resolution],
    choice: Choice,
    served: Collection[str],
) -> dict[Job, FarmError]:
    """Queue the jobs that the entries lack, and return those that have already failed for this batch."""
    if not batch.driver:
        jobs.suggest_timing(db, batch.id, tuning.outdated(batch, choice, served))
    return jobs.require(db, batch.id, {position: x.missing for position, x in found.items()})


def _finish_entries(
    db: Connection,
    batch: batches.Record,
    found: Mapping[int, Resolution],
    failed: Mapping[Job, FarmError],
    choice: Choice,
    window: int,
) -> bool:
    """Finish the entries that have no job left to wait for, and return whether the batch has finished."""
    # An entry that cannot succeed still waits for its other jobs, so that its counts are settled.
    ended = {position: x for position, x in found.items() if x.missing.keys() <= failed.keys()}
    if len(ended) > window // 4 or (ended and batch.tune_seconds):
        notify(db)  # there may be more to do, and no job whose end would wake a scheduler
    _count_uses(db, batch, ended, choice)
    return batches.finish_entries(db, batch.id, {n: _error(x, failed) for n, x in ended.items()})


def _count_uses(
    db: Connection, batch: batches.Record, ended: Mapping[int, Resolution], choice: Choice
) -> None:
    """A kernel is a miss for the entry that had it built, or that goes without it, and otherwise a hit."""
    uses = [(position, key) for position, resolution in ended.items() for key in resolution.kernels]
    if uses and not batch.id.startswith(warming.PREFIX):
        built = jobs.built_first_for(db, batch.id, ended) if batch.jobs else set()
        usable = {key for key, verdict in choice.verdicts.items() if verdict.passed is not False}
        hits = Counter(key for position, key in uses if key in usable and (position, key) not in built)
        statistics.count_uses(db, batch.compiler, hits, misses=len(uses) - hits.total())


def _resolve_with_plans(
    database: Database, resolver: Resolver, planner: str, wanted: Sequence[Wanted]
) -> list[Resolution]:
    with database.reading() as db:
        resolutions = resolver.resolve(db, wanted)
        unplanned = resolver.unplanned(wanted)
        graphs = cache.read_graphs(db, (graph for graph, _ in unplanned))
    if not unplanned:
        return resolutions
    plans, scopes = resolver.plan(unplanned, graphs)
    with database.writing() as db:
        cache.add_graphs(db, scopes)
        cache.add_plans(db, planner, {key: msgspec.json.encode(plan) for key, plan in plans.items()})
    with database.reading() as db:
        return resolver.resolve(db, wanted)


def _error(resolution: Resolution, failed: Mapping[Job, FarmError]) -> FarmError | None:
    # A tuned schedule that cannot be checked only leaves the default in use.
    errors = (blame(failed[job], job, nodes) for job, nodes in resolution.missing.items() if not job.schedule)
    return resolution.error or next(errors, None)


def report(database: Database, batch: str, *, cpu_variants: bool = False) -> Report:
    """A batch's report. It is resolved again, so that no artifact that has since failed is served.

    It has variants only if both the batch and this caller ask for them.
    """
    with database.reading() as db:
        row, entries = batches.read(db, batch), batches.read_entries(db, batch)
        with located(source=f"batch {batch}"):
            abi.CONVENTION.reader(row.abi)
        model, has_variants = batches.cpu_of(row)
        resolver = Resolver(stamp(row), row.host, batches.Cpu(model, has_variants and cpu_variants))
        resolutions = resolver.resolve(db, wanted_by(entries))
        built = jobs.built_for(db, batch)
        searches = jobs.count_searches(db, batch) if row.tune_seconds else 0
    for entry, resolution in zip(entries, resolutions, strict=True):
        if entry.error:
            resolution.error = FarmError(**entry.error)
    found = resolver.report(resolutions, built)
    tuned = replace(found.tuning, searches=searches, untuned=row.untuned or [])
    return replace(found, tuning=tuned, abi=row.abi)


def status(database: Database, batch: str | None) -> list[Progress]:
    """One batch with its errors, or the latest batches."""
    with database.reading() as db:
        errors = []
        if batch is not None and batches.read(db, batch).failed:
            errors = [entry.error | {"source": label(entry)} for entry in batches.read_failures(db, batch)]
        return [
            Progress(
                batch=row.id,
                state=state_of(row),
                created_at=row.created_at,
                first=row.first,
                entries=row.entries,
                ok=row.ok,
                failed=row.failed,
                jobs=row.jobs,
                jobs_left=row.jobs_left,
                errors=errors,
                waiting=obstacles(db, row),
            )
            for row in batches.read_progress(db, batch, _LISTED)
        ]


def label(entry: batches.Record) -> str:
    """An entry's name in messages, such as `model.onnx [batch=1 seq=1:512]`."""
    dims = (
        f"{name}={x}" if isinstance(x, int) else f"{name}={x[0]}:{x[1]}" for name, x in entry.dims.items()
    )
    return f"{entry.name} [{' '.join(dims)}]" if entry.dims else str(entry.name)


def state_of(batch: batches.Record) -> Literal["running", "interrupted", "done", "failed", "cancelled"]:
    if batch.cancelled_at:
        return "cancelled"
    if batch.finished_at:
        return "failed" if batch.failed else "done"
    return "interrupted" if batch.abandoned else "running"


def obstacles(db: Connection, batch: batches.Record) -> list[str]:
    if batch.finished_at or batch.driver:
        return []
    served = workers.staffing(db)
    reasons = [] if stamp(batch).scheduler_queue in served else ["no scheduler is running"]
    if batch.error:
        reasons.append(f"the scheduler cannot advance it: {batch.error['message']}")
    unserved = (queue for queue in jobs.awaited_queues(db, batch.id) if queue not in served)
    return reasons + [f"no worker for this queue: {queue}" for queue in unserved]


def stamp(batch: batches.Record) -> Fingerprints:
    return Fingerprints(batch.planner, batch.expander, batch.compiler)
