"""Checking submitted graphs. It runs in a child of the service, so it imports none of the service."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

import farm.ops  # noqa: F401  (registers the ops that documents name)
from farm.errors import FarmError, contained, located
from farm.ir import document

MAX_GRAPH_NODES = 500_000
MAX_REQUEST_NODES = 2_000_000


class TooLarge(FarmError):
    """A request is past one of the limits."""


class _NodeLists(msgspec.Struct):
    """Enough of a graph document to count its nodes."""

    input_desc: list[msgspec.Raw] = []
    weight_desc: list[msgspec.Raw] = []
    op_desc: list[msgspec.Raw] = []


def check_graphs(graphs: Sequence[tuple[str, bytes]]) -> None:
    """Each comes with its input's name. All are counted first, so that an oversized request costs little."""
    total = 0
    for name, graph in graphs:
        total += (nodes := _count_nodes(graph))
        check_limit(nodes, MAX_GRAPH_NODES, f"nodes in {name}", "split the model")
        check_limit(total, MAX_REQUEST_NODES, "nodes in the request")
    for name, graph in graphs:
        with located(source=name), contained():
            document.decode(graph)


def check_limit(count: int, limit: int, what: str, hint: str = "send it in parts") -> None:
    if count > limit:
        raise TooLarge(f"too many {what}: the limit is {limit:,}", hint=hint)


def _count_nodes(graph: bytes) -> int:
    try:
        return sum(map(len, msgspec.structs.astuple(msgspec.json.decode(graph, type=_NodeLists))))
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError):
        return 0  # decoding it will say what is wrong
