"""Checking what a client submits. The cheap checks come first, so that an oversized request costs little."""

from __future__ import annotations

from http import HTTPStatus

from farm.errors import FarmError
from farm.models import cache
from farm.models.storage.database import Database
from farm.protocol.messages import Request, hash_of, is_hash
from farm.runtime.targets import TARGETS
from farm.service.checks import TooLarge, check_graphs, check_limit
from farm.service.wire import MAX_BODY_BYTES, Refusal, decode
from farm.workers.confinement import confined

MAX_ENTRIES = 200_000
MAX_REPEATED_BYTES = 1 << 30  # a report repeats a graph's plan for each of its entries


def checked_request(database: Database, body: bytearray, *, allow_hashes: bool = False) -> Request:
    request = _checked_entries(body)
    names = {entry.graph: entry.name for entry in reversed(request.entries)}
    if not allow_hashes and any(map(is_hash, request.graphs)):
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "this route takes whole graphs, and not their hashes")
    if len(request.entries) * MAX_BODY_BYTES <= MAX_REPEATED_BYTES and all(map(is_hash, request.graphs)):
        return request  # it is within the limit, whatever its graphs' sizes
    hashes = list(map(hash_of, request.graphs))
    with database.reading() as db:
        stored = cache.graph_sizes(db, hashes)
    sizes = [stored.get(key, len(graph)) for key, graph in zip(hashes, request.graphs, strict=True)]
    repeated = sum(sizes[entry.graph] for entry in request.entries)
    check_limit(repeated, MAX_REPEATED_BYTES, "bytes of graphs, counted once for each entry")
    new = {
        key: (names[n], bytes(graph))
        for n, (key, graph) in enumerate(zip(hashes, request.graphs, strict=True))
        if key not in stored and not is_hash(graph)
    }
    try:
        if new:
            confined("checking the graphs", check_graphs, list(new.values()))
    except FarmError as error:
        if isinstance(error, TooLarge):
            raise
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None
    return request


def _checked_entries(body: bytearray) -> Request:
    request = decode(body, Request)
    check_limit(len(request.entries) + len(request.unread), MAX_ENTRIES, "entries in the request")
    named = {entry.graph for entry in request.entries}
    if len(named) != len(request.graphs) or max(named, default=-1) >= len(named):
        raise Refusal(HTTPStatus.BAD_REQUEST, "each entry must name a graph, and each graph have an entry")
    if unknown := {request.host, *(entry.target for entry in request.entries)} - TARGETS.keys():
        problem = f'unknown target "{min(unknown)}"; this farm builds for {", ".join(TARGETS)}'
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, problem)
    return request
