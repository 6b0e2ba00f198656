"""The routes that submit, follow and cancel batches."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec.structs import asdict

from farm.cache import gc, limits
from farm.errors import FarmError
from farm.models.queue import batches as rows
from farm.models.storage.database import Database
from farm.models.tokens import Role
from farm.protocol import messages
from farm.protocol.messages import WORD_PATTERN, Accepted, Manifest, Progress, Report
from farm.scheduler import accounts, batches, manifests
from farm.scheduler.resolve import look_up, look_up_cached
from farm.service.access import Db, Submitter, may_read
from farm.service.intake import checked_request
from farm.service.lookups import Lookups
from farm.service.slots import in_slot
from farm.service.wire import Busy, Refusal, documented, read_body, reply, understood
from farm.workers import fingerprints

MAX_PENDING_ENTRIES = 1_000_000
MAX_WAIT_SECONDS = 50  # within the minute that proxies commonly allow
_LOOK_SECONDS = 0.5  # in case the news of a batch's end is lost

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


@router.put("/batches/{batch}", **documented(Accepted, takes=messages.Request))
async def submit_batch(
    caller: Submitter,
    batch: BatchId,
    request: Request,
    database: Db,
    report: Annotated[bool, Query(description="Include the report, if it is wholly cached.")] = False,
) -> Response:
    """Build what the farm lacks of these graphs. Sending the same request again changes nothing.

    A graph may be given by its hash. If the farm lacks any such, the status is 424, and `details` lists them.
    """
    body = await read_body(request)

    def answer() -> Response:
        cached = _submit(database, batch, checked_request(database, body, allow_hashes=True), caller.name)
        [progress] = batches.status(database, batch)
        included = understood(request, cached()) if cached and report else None
        return reply(Accepted(**asdict(progress), report=included))

    return await in_slot(request, "submit", answer, body)


def _submit(
    database: Database, batch: str, request: messages.Request, owner: str
) -> Callable[[], Report] | None:
    """If the batch was wholly cached, gives what makes its report."""
    if not (report := batches.create_if_cached(database, batch, request, fingerprints.current(), owner)):
        with database.reading() as db:
            is_full = rows.count_pending(db, owner) + len(request.entries) > MAX_PENDING_ENTRIES
            if is_full and not rows.find(db, batch):
                problem = f"this token's queue is full: the limit is {MAX_PENDING_ENTRIES:,} entries"
                raise Busy(problem, HTTPStatus.TOO_MANY_REQUESTS)
        if not batches.create(database, batch, request, fingerprints.current(), owner=owner):
            _, asked = manifests.unpack(request)
            if (batches.owner(database, batch), manifests.read(database, batch)) != (owner, asked):
                problem = f'another submission has the id "{batch}"'
                raise Refusal(HTTPStatus.CONFLICT, problem, "choose a new id")
    noun = "entry" if len(request.entries) == 1 else "entries"
    _log.info("submitted by %s, with %d %s", owner, len(request.entries), noun, extra={"batch": batch})
    if report:
        _stay_within_limit(database)
    return report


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
    deadline = time.monotonic() + wait
    with request.app.state.endings.watching(batch) as ending:
        while (left := deadline - time.monotonic()) > 0 and not request.app.state.stopping():
            ending.clear()
            if await request.is_disconnected() or await run_in_threadpool(batches.has_ended, database, batch):
                break
            with suppress(TimeoutError):
                await asyncio.wait_for(ending.wait(), min(_LOOK_SECONDS, left))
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
        return reply(understood(request, accounts.report(database, batch, cpu_variants=cpu_variants)))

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
    _stay_within_limit(database)
    return progress


def _stay_within_limit(database: Database) -> None:
    if database.is_sqlite:  # which has no scheduler to keep its limit
        gc.enforce(database, limits.size_limit())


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
    return reply(understood(request, report))


@router.post("/cached", dependencies=[may_read], **documented(Report, takes=messages.Request))
async def find_cached_graphs(request: Request, database: Db) -> Response:
    """Like `/resolve`, but graphs may be given by their hashes, and none is planned.

    An entry has a plan only if a batch would have nothing to do for it.
    """
    body = await read_body(request)
    return await in_slot(request, "cached", partial(_find_cached, database, request, body), body)


def _find_cached(database: Database, request: Request, body: bytearray) -> Response:
    report = look_up_cached(
        database, fingerprints.current(), checked_request(database, body, allow_hashes=True)
    )
    if report.is_complete:  # a miss is counted by the batch that follows it
        request.app.state.lookups.count(report.counts.cached, asked=report.counts.kernels)
    return reply(understood(request, report))
