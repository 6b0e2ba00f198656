"""The life of a batch.

The scheduler keeps no state. Each `advance` compares what a batch wants with what the database has, and
asks for the difference. So it can be stopped at any point, and any number may run at once.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import msgspec
from sqlalchemy import Connection

from farm.errors import FarmError
from farm.models import cache
from farm.models.queue import batches, jobs, workers
from farm.models.queue.jobs import Job
from farm.models.storage.database import Database
from farm.models.storage.sql import advisory_lock, notify
from farm.protocol.messages import Counts, Manifest, Progress, Request, Unread
from farm.runtime.keys import ArtifactKey
from farm.runtime.targets import BUILDABLE
from farm.scheduler import tuning
from farm.scheduler.accounts import settle
from farm.scheduler.listings import Choice
from farm.scheduler.manifests import unpack
from farm.scheduler.missing_documents import MissingDocuments, find_missing_documents
from farm.scheduler.resolve import Resolution, Resolver, Wanted, blame, stamp, wanted_by
from farm.workers.fingerprints import Fingerprints

# Entries of one batch that are in flight at once. It bounds the cost of an `advance`, and the
# number of jobs that a huge batch can put ahead of a small one.
WINDOW = 256
PLANNING_SECONDS = 5.0  # after which an `advance` gives its thread to the next batch
_LISTED = 20
_UNTAKEN_SECONDS = 30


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
    unread = [{"name": x.name, "dims": {}, "error": _error_of(x)} for x in request.unread]
    with database.writing() as db:
        if batches.create(db, row | fingerprints._asdict(), entries, unread):
            cache.add_graphs(db, documents)
            notify(db)
    return manifest


def _error_of(x: Unread) -> dict[str, object]:
    return FarmError(x.message, place=x.place, details=x.details, hint=x.hint).fields()


def cancel(database: Database, batch: str) -> None:
    """Cancel a batch. Its jobs go on only if another batch needs them."""
    with database.writing() as db:
        batches.cancel(db, batch)
        row = batches.read(db, batch)
    settle(database, row)


def has_ended(database: Database, batch: str) -> bool:
    with database.reading() as db:
        return batches.read(db, batch).finished_at is not None


def release(database: Database, batch: str) -> None:
    """Record that a client has fetched the batch's result, so that its artifacts may be evicted."""
    with database.writing() as db:
        batches.release(db, batch)


def owner(database: Database, batch: str) -> str | None:
    with database.reading() as db:
        name: str | None = batches.read(db, batch).owner
    return name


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
        if has_finished := tuning.advance(database, row, Resolver(stamp(row), row.host, cpu), served):
            settle(database, row)
        return has_finished
    if row.ok + row.failed < row.entries and not ready:
        return False
    resolver = Resolver(stamp(row), row.host, cpu, verifiable, verify=row.verify)
    resolutions = _resolve_with_plans(database, resolver, row.planner, wanted_by(ready))
    return _record(database, row, ready, resolver, resolutions, window, served)


def finish_if_cached(database: Database, batch: str) -> None:
    """Finish a small batch that needs no work, so that it waits for no scheduler, however busy those are."""
    with database.reading() as db:
        row = batches.read(db, batch)
        if row.finished_at or row.tune_seconds or row.entries > WINDOW:
            return
        resolver = Resolver(stamp(row), row.host, batches.cpu_of(row), BUILDABLE, verify=row.verify)
        ready = batches.ready_entries(db, batch, WINDOW)
        resolutions = resolver.resolve(db, wanted_by(ready))
        if not ready or not all(x.is_complete for x in resolutions):
            return
        served = workers.staffing(db)
    _record(database, row, ready, resolver, resolutions, WINDOW, served)


def _record(
    database: Database,
    row: batches.Record,
    ready: Sequence[batches.Record],
    resolver: Resolver,
    resolutions: Sequence[Resolution],
    window: int,
    served: Collection[str],
) -> bool:
    """Act on the resolutions of the `ready` entries. Those that are not planned yet stay ready."""
    pairs = zip(ready, resolutions, strict=True)
    found = {entry.position: x for entry, x in pairs if x.plan or x.missing or x.error}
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
        has_finished = _finish_entries(db, row, found, failed, window)
    if has_finished:
        settle(database, row, (resolver, resolutions) if len(found) == row.entries else None)
    return has_finished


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
    window: int,
) -> bool:
    """Finish the entries that have no job left to wait for, and return whether the batch has finished."""
    # An entry that cannot succeed still waits for its other jobs, so that its counts are settled.
    ended = {position: x for position, x in found.items() if x.missing.keys() <= failed.keys()}
    if len(ended) > window // 4 or (ended and batch.tune_seconds):
        notify(db)  # there may be more to do, and no job whose end would wake a scheduler
    return batches.finish_entries(db, batch.id, {n: _error(x, failed) for n, x in ended.items()})


def _resolve_with_plans(
    database: Database, resolver: Resolver, planner: str, wanted: Sequence[Wanted]
) -> list[Resolution]:
    with database.reading() as db:
        resolutions = resolver.resolve(db, wanted)
        unplanned = resolver.unplanned(wanted)
        graphs = cache.read_graphs(db, (graph for graph, _ in unplanned))
    if not unplanned:
        return resolutions
    plans, scopes = resolver.plan(unplanned, graphs, PLANNING_SECONDS)
    with database.writing() as db:
        cache.add_graphs(db, scopes)
        cache.add_plans(db, planner, {key: msgspec.json.encode(plan) for key, plan in plans.items()})
    with database.reading() as db:
        return resolver.resolve(db, wanted)


def _error(resolution: Resolution, failed: Mapping[Job, FarmError]) -> FarmError | None:
    # A tuned schedule that cannot be checked only leaves the default in use.
    errors = (blame(failed[job], job, nodes) for job, nodes in resolution.missing.items() if not job.schedule)
    return resolution.error or next(errors, None)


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
                inputs=row.inputs,
                failed_inputs=row.failed_inputs,
                counts=msgspec.convert(row.counts, Counts | None),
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
    if awaited := jobs.awaited_queues(db, batch.id):
        reasons += dict.fromkeys(f"the scheduler {trouble}" for trouble in workers.troubles(db))
    reasons += [f"no worker for this queue: {queue}" for queue in awaited if queue not in served]
    untaken = jobs.untaken_queues(db, batch.id, _UNTAKEN_SECONDS) if awaited and not reasons else ()
    return reasons + [f"its idle workers take no job, and may not reach the broker: {x}" for x in untaken]
