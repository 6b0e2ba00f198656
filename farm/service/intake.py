"""Checking what a client submits. The cheap checks come first, so that an oversized request costs little."""

from __future__ import annotations

from http import HTTPStatus

from farm.errors import FarmError
from farm.ir.document import digest
from farm.models import cache
from farm.models.storage.database import Database
from farm.protocol.messages import Request
from farm.runtime.targets import TARGETS
from farm.service.checks import TooLarge, check_graphs, check_limit
from farm.service.wire import Refusal, decode
from farm.workers.confinement import confined

MAX_ENTRIES = 200_000
MAX_REPEATED_BYTES = 1 << 30  # a report repeats a graph's plan for each of its entries


def checked_request(database: Database, body: bytearray) -> Request:
    request = decode(body, Request)
    check_limit(len(request.entries) + len(request.unread), MAX_ENTRIES, "entries in the request")
    names = {entry.graph: entry.name for entry in reversed(request.entries)}
    if len(names) != len(request.graphs) or max(names, default=-1) >= len(names):
        raise Refusal(HTTPStatus.BAD_REQUEST, "each entry must name a graph, and each graph have an entry")
    repeated = sum(len(request.graphs[entry.graph]) for entry in request.entries)
    check_limit(repeated, MAX_REPEATED_BYTES, "bytes of graphs, counted once for each entry")
    if unknown := {request.host, *(entry.target for entry in request.entries)} - TARGETS.keys():
        problem = f'unknown target "{min(unknown)}"; this farm builds for {", ".join(TARGETS)}'
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, problem)
    graphs = {digest(data): (names[n], data) for n, data in enumerate(map(bytes, request.graphs))}
    with database.reading() as db:
        checked_before = cache.stored_graphs(db, graphs)
    try:
        if new := [x for key, x in graphs.items() if key not in checked_before]:
            confined("checking the graphs", check_graphs, new)
    except FarmError as error:
        if isinstance(error, TooLarge):
            raise
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None
    return request
