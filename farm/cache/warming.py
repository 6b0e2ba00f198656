"""Warms the cache by resubmitting what was submitted or used recently.

Graphs are resubmitted, and not kernels, since a new planner or new expanders turn them into other kernels.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from farm.models import cache
from farm.models.cache import inventory
from farm.models.queue.batches import cpu_of
from farm.models.storage.database import Database
from farm.protocol.messages import Entry, Request

PREFIX = "warm-"  # of a warming batch's id; such a batch does not count as a use of its graphs
_ENTRIES = 1000  # in one batch


def recent_requests(database: Database, seconds: float) -> Iterator[tuple[str, Request]]:
    """Requests for the recent entries, each with a new batch id."""
    alike = defaultdict(list)
    with database.reading() as db:
        for row in inventory.recent_entries(db, seconds, PREFIX):
            alike[row.host, row.verify, cpu_of(row)].append(row)
    for (host, verify, cpu), rows in alike.items():
        for start in range(0, len(rows), _ENTRIES):
            part = rows[start : start + _ENTRIES]
            with database.reading() as db:
                documents = cache.read_graphs(db, (row.graph for row in part))
            places = {graph: n for n, graph in enumerate(documents)}
            entries = [
                Entry(x.name, places[x.graph], x.one_scope, x.target) for x in part if x.graph in places
            ]
            graphs = [msgspec.Raw(document) for document in documents.values()]
            request = Request(graphs, entries, host, verify, cpu.model, cpu_variants=cpu.variants)
            yield PREFIX + os.urandom(6).hex(), request
