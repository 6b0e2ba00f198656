"""The routes behind `farm explain`. They build and store nothing."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from farm.explain.graphs import explain_graph
from farm.explain.kernels import explain_kernel
from farm.models.storage.database import Database
from farm.protocol import messages
from farm.protocol.explanations import PREFIX_PATTERN, Explanation, KernelDetails, Unexplainable, View
from farm.protocol.messages import ANY_CPU, WORD_PATTERN
from farm.service.access import Db, may_read
from farm.service.intake import checked_request
from farm.service.slots import in_slot
from farm.service.wire import Refusal, documented, read_body, reply
from farm.workers import fingerprints

router = APIRouter(tags=["explanations"], dependencies=[may_read])


@router.post("/explain", **documented(Explanation, takes=messages.Request))
async def explain(request: Request, database: Db) -> Response:
    """How the first entry is split, and how its kernels differ from a second entry's, or the cache's."""
    body = await read_body(request)
    return await in_slot(request, "explain", lambda: _explain(database, body), body)


def _explain(database: Database, body: bytearray) -> Response:
    request = checked_request(database, body)
    try:
        return reply(explain_graph(database, fingerprints.current().compiler, request))
    except Unexplainable as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None


@router.get("/kernels/{kernel}/{target}", **documented(KernelDetails))
async def get_kernel(
    kernel: Annotated[str, Path(pattern=PREFIX_PATTERN, description="A hash, or its first digits.")],
    target: Annotated[str, Path(pattern=WORD_PATTERN)],
    request: Request,
    database: Db,
    cpu: Annotated[str, Query(pattern=WORD_PATTERN, description="Prefer what is tuned for this.")] = ANY_CPU,
    view: View | None = None,
    against: Annotated[str | None, Query(pattern=PREFIX_PATTERN, description="Another kernel.")] = None,
) -> Response:
    """A kernel's formula, its artifacts and who built them, and how it differs from the nearest."""

    def answer() -> Response:
        compiler = fingerprints.current().compiler
        return reply(explain_kernel(database, compiler, kernel, target, cpu, view, against))

    try:
        return await in_slot(request, "explain", answer)
    except Unexplainable as error:
        raise Refusal(HTTPStatus.NOT_FOUND, error) from None
