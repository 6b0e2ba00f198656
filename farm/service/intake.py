"""Checking what a client submits. The cheap checks come first, so that an oversized request costs little."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import msgspec

import farm.ops  # noqa: F401  (registers the ops that documents name)
from farm.errors import FarmError, contained, located
from farm.ir import document
from farm.protocol.messages import Request
from farm.runtime.targets import TARGETS
from farm.service.wire import Refusal, check_limit, decode

MAX_ENTRIES = 200_000
MAX_GRAPH_NODES = 500_000
MAX_REQUEST_NODES = 2_000_000


class _NodeLists(msgspec.Struct):
    """Enough of a graph document to count its nodes."""

    input_desc: list[msgspec.Raw] = []
    weight_desc: list[msgspec.Raw] = []
    op_desc: list[msgspec.Raw] = []


def checked_request(body: bytearray) -> Request:
    request = decode(body, Request)
    check_limit(len(request.entries), MAX_ENTRIES, "entries in the request")
    names = {entry.graph: entry.name for entry in reversed(request.entries)}
    if len(names) != len(request.graphs) or max(names, default=-1) >= len(names):
        raise Refusal(HTTPStatus.BAD_REQUEST, "each entry must name a graph, and each graph have an entry")
    if unknown := {request.host, *(entry.target for entry in request.entries)} - TARGETS.keys():
        problem = f'unknown target "{min(unknown)}"; this farm builds for {", ".join(TARGETS)}'
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, problem)
    total = 0
    for position, graph in enumerate(request.graphs):
        total += (nodes := _count_nodes(graph))
        check_limit(nodes, MAX_GRAPH_NODES, f"nodes in {names[position]}", "split the model")
        check_limit(total, MAX_REQUEST_NODES, "nodes in the request")
    for position, graph in enumerate(request.graphs):
        with _blaming(names[position]):
            document.decode(bytes(graph))
    return request


def _count_nodes(graph: msgspec.Raw) -> int:
    try:
        return sum(map(len, msgspec.structs.astuple(msgspec.json.decode(graph, type=_NodeLists))))
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError):
        return 0  # decoding it will say what is wrong


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        with located(source=name), contained():
            yield
    except FarmError as error:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None
