"""The routes that submit, follow and cancel batches."""

import asyncio
import logging
import time
from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from farm.cache import gc, limits
from farm.errors import FarmError
from farm.models.queue import batches as rows
from farm.models.storage.database import Database
from farm.models.tokens import Role
from farm.protocol import messages
from farm.protocol.messages import WORD_PATTERN, Manifest, Progress, Report
from farm.scheduler import accounts, batches, manifests
from farm.scheduler.resolve import look_up
from farm.service.access import Db, Submitter, may_read
from farm.service.intake import checked_request
from farm.service.lookups import Lookups
from farm.service.slots import in_slot
from farm.service.wire import Busy, Refusal, documented, read_body, reply, reply_with_report
from farm.workers import fingerprints

MAX_PENDING_ENTRIES = 1_000_000
MAX_WAIT_SECONDS = 50  # within the minute that proxies commonly allow

router = APIRouter(tags=["batches"])
_log = logging.getLogger(__name__)

BatchId = Annotated[str, Path(pattern=WORD_PATTERN, description="Chosen by the client that submits it.")]


def _existing(batch: BatchId, database: Db) -> str:
    with database.reading() as db:
        try:
            rows.read(db, batch)
        except FarmError as error:
            raise Refusal(HTTPStatus.NOT_FOUND, error) from None
    return batch


Existing = Annotated[str, Depends(_existing)]


@router.put("/batches/{batch}", **documented(Progress, takes=messages.Request))
async def submit_batch(caller: Submitter, batch: BatchId, request: Request, database: Db) -> Response:
    """Build what the farm lacks of these graphs. Sending the same request again changes nothing."""
    body = await read_body(request)
    return await in_slot(request, "submit", partial(_submit, database, batch, body, caller.name), body)


def _submit(database: Database, batch: str, body: bytearray, owner: str) -> Response:
    request = checked_request(database, body)
    with database.reading() as db:
        is_new, pending = not rows.read_progress(db, batch, 1), rows.count_pending(db, owner)
    if is_new and pending + len(request.entries) > MAX_PENDING_ENTRIES:
        problem = f"this token's queue is full: the limit is {MAX_PENDING_ENTRIES:,} entries"
        raise Busy(problem, HTTPStatus.TOO_MANY_REQUESTS)
    asked = batches.create(database, batch, request, fingerprints.current(), owner=owner)
    # Checked even if it was new, as another request may have taken the id meanwhile.
    if (batches.owner(database, batch), manifests.read(database, batch)) != (owner, asked):
        raise Refusal(HTTPStatus.CONFLICT, f'another submission has the id "{batch}"', "choose a new id")
    noun = "entry" if len(request.entries) == 1 else "entries"
    _log.info("submitted by %s, with %d %s", owner, len(request.entries), noun, extra={"batch": batch})
    batches.finish_if_cached(database, batch)
    return _progress(database, batch)


@router.get("/batches", dependencies=[may_read], **documented(list[Progress]))
def list_batches(database: Db) -> Response:
    """The latest batches, newest first, without their errors."""
    return reply(batches.status(database, None))


@router.get("/batches/{batch}", dependencies=[may_read], **documented(Progress))
async def follow_batch(
    batch: Existing,
    request: Request,
    database: Db,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for its end.")] = 0,
) -> Response:
    """A batch's progress and errors, and why its jobs wait."""
    # Between looks, this holds neither a thread nor a database connection.
    deadline, pause = time.monotonic() + wait, 0.01
    while (left := deadline - time.monotonic()) > 0 and not request.app.state.stopping():
        if await request.is_disconnected() or await run_in_threadpool(batches.has_ended, database, batch):
            break
        await asyncio.sleep(min(pause, left))
        pause = min(pause * 1.2, 0.25)
    return await in_slot(request, "progress", partial(_progress, database, batch))


def _progress(database: Database, batch: str) -> Response:
    return reply(batches.status(database, batch)[0])


@router.get("/batches/{batch}/manifest", dependencies=[may_read], **documented(Manifest))
async def get_manifest(batch: Existing, request: Request, database: Db) -> Response:
    """What was submitted, with each graph's hash in place of the graph."""
    return await in_slot(request, "report", lambda: reply(manifests.read(database, batch)))


@router.get("/batches/{batch}/report", dependencies=[may_read], **documented(Report))
async def get_report(
    batch: Existing,
    request: Request,
    database: Db,
    cpu_variants: Annotated[bool, Query(description="Include the variants that the batch built.")] = False,
) -> Response:
    """Each entry's plan or error, and the digests of the artifacts that the plans need."""

    def answer() -> Response:
        return reply_with_report(request, accounts.report(database, batch, cpu_variants=cpu_variants))

    return await in_slot(request, "report", answer)


@router.post("/batches/{batch}/cancel", **documented(Progress))
async def cancel_batch(caller: Submitter, batch: Existing, request: Request, database: Db) -> Response:
    """Cancel a batch. Only its owner or an admin may. A batch that has ended stays as it is."""
    return await in_slot(request, "progress", partial(_cancel, caller, batch, database))


def _cancel(caller: Submitter, batch: str, database: Database) -> Response:
    _check_owner(caller, batch, database, "cancel")
    batches.cancel(database, batch)
    _log.info("cancelled by %s", caller.name, extra={"batch": batch})
    return _progress(database, batch)


@router.post("/batches/{batch}/release", **documented(Progress))
async def release_batch(caller: Submitter, batch: Existing, request: Request, database: Db) -> Response:
    """Its result is collected, and may leave the cache. Only its owner or an admin may, once it has ended."""
    return await in_slot(request, "progress", partial(_release, caller, batch, database))


def _release(caller: Submitter, batch: str, database: Database) -> Response:
    _check_owner(caller, batch, database, "release")
    progress = _progress(database, batch)  # first, as the batch may now go
    batches.release(database, batch)
    if database.is_sqlite:  # which has no scheduler to keep its limit
        gc.enforce(database, limits.size_limit())
    return progress


def _check_owner(caller: Submitter, batch: str, database: Database, verb: str) -> None:
    if caller.role < Role.admin and batches.owner(database, batch) != caller.name:
        raise Refusal(HTTPStatus.FORBIDDEN, f'only its owner or an admin can {verb} the batch "{batch}"')


@router.post("/resolve", dependencies=[may_read], **documented(Report, takes=messages.Request))
async def resolve_graphs(request: Request, database: Db) -> Response:
    """What the farm already has for these graphs. It builds and stores nothing."""
    body = await read_body(request)
    return await in_slot(request, "resolve", partial(_resolve, database, request, body), body)


def _resolve(database: Database, request: Request, body: bytearray) -> Response:
    lookups: Lookups = request.app.state.lookups
    report = look_up(database, fingerprints.current(), checked_request(database, body))
    lookups.count(report.counts.cached, asked=report.counts.kernels)
    return reply_with_report(request, report)
