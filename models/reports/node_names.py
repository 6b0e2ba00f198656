"""The users' names for kernels. A kernel has none, so they come from the plans that launch it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from sqlalchemy import Connection, Select, select

from farm.models import cache
from farm.models.queue.batches import Record
from farm.models.tables import batches, entries, graph_scopes, scopes
from farm.runtime.plan import read_plan

GRAPHS_SEARCHED, GRAPHS_OF_A_KERNEL = 20, 5  # so that a page costs no more as the cache grows
_ENTRIES_READ = 200


class Use(NamedTuple):
    entry: Record
    kernel: str
    nodes: list[str]


def uses_of(db: Connection, kernel: str) -> list[Use]:
    """Some of the inputs that launch a kernel."""
    its_scopes = select(scopes.c.scope).where(scopes.c.kernel == kernel)
    graphs = (
        select(graph_scopes.c.graph).where(graph_scopes.c.scope.in_(its_scopes)).limit(GRAPHS_OF_A_KERNEL)
    )
    found = (
        db.execute(_entries().where(entries.c.graph == x).limit(1)).first() for x in db.scalars(graphs).all()
    )
    return [use for use in _uses(db, filter(None, found)) if use.kernel == kernel]


def search(db: Connection, text: str) -> Iterator[Use]:
    """The nodes of the latest inputs whose names contain the text, in any case."""
    latest: dict[str, Record] = {}
    for batch in db.scalars(
        select(batches.c.id).order_by(batches.c.created_at.desc()).limit(GRAPHS_SEARCHED)
    ).all():
        query = _entries().where(entries.c.batch == batch).order_by(entries.c.position).limit(_ENTRIES_READ)
        for entry in db.execute(query).all() if len(latest) < GRAPHS_SEARCHED else ():
            latest.setdefault(entry.graph, entry)
    for use in _uses(db, list(latest.values())[:GRAPHS_SEARCHED]):
        if nodes := [name for name in use.nodes if text.lower() in name.lower()]:
            yield use._replace(nodes=nodes)


def _entries() -> Select[*tuple[object, ...]]:
    return select(entries, batches.c.planner, batches.c.expander).join_from(entries, batches)


def _uses(db: Connection, rows: Iterable[Record]) -> Iterator[Use]:
    for entry in {row.graph: row for row in rows}.values():
        if stored := cache.read_plans(db, entry.planner, [entry.graph]).get((entry.graph, entry.one_scope)):
            plan = read_plan(stored)
            launches = [*plan.main.launches, *plan.init.launches]
            kernels = cache.read_scopes(db, entry.expander, (x.kernel for x in launches))
            names: dict[str, dict[str, None]] = {}
            for launch in (x for x in launches if x.kernel in kernels):
                names.setdefault(kernels[launch.kernel][0], {}).update(dict.fromkeys(launch.nodes))
            yield from (Use(entry, kernel, list(nodes)) for kernel, nodes in names.items())
