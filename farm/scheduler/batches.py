"""The life of a batch.

The scheduler keeps no state. Each `advance` compares what a batch wants with what the database has, and
asks for the difference. So it can be stopped at any point, and any number may run at once.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Literal

import msgspec
from sqlalchemy import Connection

from farm.errors import FarmError
from farm.models import cache
from farm.models.queue import batches, jobs, workers
from farm.models.queue.batches import SLICE, WHOLE, Share
from farm.models.storage.database import Database
from farm.models.storage.sql import notify
from farm.protocol.messages import Counts, GraphsLacking, Progress, Report, Request, Unread
from farm.scheduler import tuning
from farm.scheduler.accounts import draw_up, settle
from farm.scheduler.manifests import unpack
from farm.scheduler.resolve import Resolver, resolve_stored, stamp
from farm.scheduler.steps import Step
from farm.workers.fingerprints import Fingerprints

# Entries of one batch that are in flight at once. It bounds the cost of finding those that are ready, and the
# number of jobs that a huge batch can put ahead of a small one.
WINDOW = 512
TURN_SECONDS = (
    1.0  # after which an `advance` begins no further step, and so gives its thread to another batch
)
_LISTED = 20
_UNTAKEN_SECONDS = 30


def create(
    database: Database,
    batch: str,
    request: Request,
    fingerprints: Fingerprints,
    driver: str | None = None,
    owner: str | None = None,
) -> bool:
    """Store a batch, and return False if it exists already. Without a `driver`, it is for the schedulers."""
    with database.writing() as db:
        if is_new := _store(db, batch, request, fingerprints, driver=driver, owner=owner):
            notify(db)
    return is_new


def create_if_cached(
    database: Database, batch: str, request: Request, fingerprints: Fingerprints, owner: str
) -> Callable[[], Report] | None:
    """Store a new batch as finished if it needs no work, and so no scheduler. Gives what makes its report."""
    if request.tune_seconds:
        return None
    with database.reading() as db:
        resolver, resolutions = resolve_stored(db, fingerprints, request)
    if not all(x.is_complete for x in resolutions):
        return None
    used = {key for resolution in set(resolutions) for key in resolution.artifacts}
    with database.writing() as db:
        cache.exclude_eviction(db)
        if cache.lacking_code(db, fingerprints.compiler, used, resolver.choice.schedules):
            return None
        if not _store(db, batch, request, fingerprints, owner=owner, finished=True):
            return None
        row = batches.read(db, batch)
        chosen = resolver.choice.schedules
        cache.mark_used(db, row.compiler, cache.unused_lately(db, row.compiler, chosen), chosen)
        tuning.keep_timings(db, row, resolver.choice, used)
        draw_up(db, row, resolver, resolutions)
    return partial(resolver.report, resolutions)


def _store(
    db: Connection,
    batch: str,
    request: Request,
    fingerprints: Fingerprints,
    *,
    finished: bool = False,
    **who: str | None,
) -> bool:
    documents, manifest = unpack(request)
    row = {"id": batch, "host": request.host, "verify": request.verify, "tune_seconds": request.tune_seconds}
    row |= {"cpu": batches.Cpu(request.cpu, request.cpu_variants).stored, **who, **fingerprints._asdict()}
    entries = [msgspec.structs.asdict(entry) for entry in manifest.entries]
    unread = [{"name": x.name, "dims": {}, "error": _error_of(x)} for x in request.unread]
    named = {entry.graph for entry in manifest.entries} - documents.keys()
    cache.exclude_eviction(db)
    stored = cache.graph_sizes(db, named)
    if lacking := named - (stored.keys() if finished else cache.undamaged_graphs(db, stored)):
        raise GraphsLacking("the farm lacks these graphs", details=sorted(lacking), hint="send them whole")
    if is_new := batches.create(db, row, entries, unread, finished=finished):
        cache.add_graphs(db, documents)
    return is_new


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
    with database.writing(durable=False) as db:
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
    share: Share = WHOLE,
    on_report: Callable[[Report], object] | None = None,
) -> bool:
    """Finish, or queue jobs for, the entries that are ready. Return whether the batch is done.

    `verifiable` are the targets that some worker can run, and `served` the queues that have a worker.
    `on_report` is given the report, if the last step has it at hand.
    """
    deadline = time.monotonic() + TURN_SECONDS
    while True:
        with database.reading() as db:
            row = batches.read(db, batch)
            if row.finished_at:
                return True
            if batches.is_tuning(row):
                break
            step = Step(db, row, verifiable, window, share)
        if batches.pending_in(row) and not step.entries:
            return False
        step.plan(database)
        if step.record(database, on_report):
            return True
        if len(step.entries) < SLICE or time.monotonic() > deadline:
            return False
    resolver = Resolver(stamp(row), row.host, batches.cpu_of(row))
    if has_finished := tuning.advance(database, row, resolver, served):
        settle(database, row)
    return has_finished


def status(database: Database, batch: str | None) -> list[Progress]:
    """One batch with its errors, or the latest batches."""
    with database.reading() as db:
        rows, errors = batches.read_progress(db, batch, _LISTED), []
        if batch is not None and (rows[0] if rows else batches.read(db, batch)).failed:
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
            for row in rows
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
