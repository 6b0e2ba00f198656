"""The routes that look artifacts up. None takes one: only workers write them."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Header, Path, Query, Request, Response

from farm.models import cache
from farm.models.storage.database import Database
from farm.protocol.handshake import PROTOCOL_HEADER
from farm.protocol.messages import (
    ANY_CPU,
    DIGESTS_PATTERN,
    KERNEL_PATTERN,
    MAX_KEYS,
    WORD_PATTERN,
    Key,
    Listing,
    Lookup,
)
from farm.scheduler.listings import list_artifacts, note_use, with_code
from farm.service.access import Db, may_read
from farm.service.checks import check_limit
from farm.service.lookups import Lookups
from farm.service.slots import in_slot
from farm.service.wire import Refusal, decode, documented, read_body, reply
from farm.workers import fingerprints

MAX_CODE_BYTES = 256 << 20
_MAX_LOOKUP_BYTES = 4 << 20
_FOR_EVER = {"Cache-Control": "public, max-age=31536000, immutable", "Vary": PROTOCOL_HEADER}
_BINARY = "application/octet-stream"

router = APIRouter(prefix="/artifacts", tags=["artifacts"], dependencies=[may_read])
code_router = APIRouter(prefix="/code", tags=["artifacts"], dependencies=[may_read])


@router.post("/lookup", **documented(Listing, takes=Lookup))
async def look_up_artifacts(request: Request, database: Db) -> Response:
    """Which of these pairs of kernel and target the farm has and, if asked, their code."""
    body = await read_body(request, _MAX_LOOKUP_BYTES)
    return await in_slot(request, "lookup", lambda: _look_up(database, request.app.state.lookups, body))


def _look_up(database: Database, lookups: Lookups, body: bytearray) -> Response:
    lookup = decode(body, Lookup)
    check_limit(len(lookup.keys), MAX_KEYS, "keys in the request")
    with database.reading() as db:
        compiler = lookup.compiler or fingerprints.current().compiler
        listing = list_artifacts(db, compiler, lookup.cpu, lookup.keys)
        if lookup.code:
            check_limit(sum(x.size for x in listing.artifacts), MAX_CODE_BYTES, "bytes of code asked for")
            listing = with_code(db, listing)
    if not lookup.compiler:  # or it fetches what an earlier answer listed
        note_use(database, listing)
        lookups.count(len(listing.artifacts), asked=len({(x.kernel, x.target) for x in lookup.keys}))
    return reply(listing)


@router.head("/{kernel}/{target}", include_in_schema=False)
@router.get(
    "/{kernel}/{target}",
    response_class=Response,
    responses=documented(bytes)["responses"]
    | {200: {"content": {_BINARY: {}}}, 304: {"description": "It matches `If-None-Match`"}},
)
def get_artifact(
    kernel: Annotated[str, Path(pattern=KERNEL_PATTERN)],
    target: Annotated[str, Path(pattern=WORD_PATTERN)],
    request: Request,
    database: Db,
    cpu: Annotated[str, Query(pattern=WORD_PATTERN, description="Prefer one tuned for this.")] = ANY_CPU,
    if_none_match: Annotated[str, Header()] = "",
) -> Response:
    """An artifact's bytes. The `ETag` is their SHA-256. `HEAD` gives the headers alone."""
    with database.reading() as db:
        found = with_code(db, list_artifacts(db, fingerprints.current().compiler, cpu, [Key(kernel, target)]))
    note_use(database, found)
    request.app.state.lookups.count(len(found.artifacts), asked=1)
    if not found.artifacts:
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no artifact of {kernel} for {target}")
    [artifact] = found.artifacts
    # An upgrade, tuning or a failed verification changes the answer, so caches must ask each time.
    headers = {"ETag": f'"{artifact.digest}"', "Cache-Control": "private, no-cache"}
    if headers["ETag"] in if_none_match or if_none_match == "*":
        return Response(status_code=HTTPStatus.NOT_MODIFIED, headers=headers)
    return Response(artifact.code, headers=headers, media_type=_BINARY)


@code_router.get(
    "/{digests}",
    response_class=Response,
    responses=documented(bytes)["responses"] | {200: {"content": {_BINARY: {}}}},
)
async def get_code(
    digests: Annotated[str, Path(pattern=DIGESTS_PATTERN)], request: Request, database: Db
) -> Response:
    """The artifacts that have these SHA-256 digests, one after another. A proxy may cache this for ever."""

    def answer() -> Response:
        with database.reading() as db:
            code = cache.read_code_by_digest(db, wanted := digests.split(","))
        if lacking := [x for x in wanted if x not in code]:
            raise Refusal(HTTPStatus.NOT_FOUND, f"no artifact has the digest {lacking[0]}")
        return Response(b"".join(code[x] for x in wanted), headers=_FOR_EVER, media_type=_BINARY)

    return await in_slot(request, "lookup", answer)
