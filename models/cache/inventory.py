"""What the cache holds, and what it has been asked for lately."""

from __future__ import annotations

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, exists, func, or_, select

from farm.models.queue.batches import Record, State
from farm.models.storage.sql import now
from farm.models.tables import artifacts, batches, entries, graph_scopes, graphs, kernels, schedules, scopes


def count_rows(db: Connection) -> dict[str, int]:
    tables = kernels, graphs, schedules, batches
    return {x.name: db.execute(select(func.count()).select_from(x)).scalar_one() for x in tables}


def by_compiler(db: Connection) -> Sequence[Record]:
    """Totals of the artifacts for each compiler and target, the last used first."""
    used_at = func.max(artifacts.c.used_at).label("used_at")
    query = select(
        *artifacts.c["compiler", "target"],
        func.count().label("artifacts"),
        func.sum(artifacts.c.size).label("bytes"),
        func.count().filter(artifacts.c.passed.is_(True)).label("verified"),
        func.count().filter(artifacts.c.passed.is_(None)).label("unverified"),
        func.count().filter(artifacts.c.passed.is_(False)).label("failed"),
        func.count().filter(artifacts.c.schedule != "").label("tuned"),
        used_at,
    )
    return db.execute(query.group_by(*artifacts.c["compiler", "target"]).order_by(used_at.desc())).all()


def recent_entries(db: Connection, seconds: float, skipped_prefix: str) -> Sequence[Record]:
    """The distinct successful entries that were submitted or used recently, with options, latest first."""
    options = *batches.c["host", "cpu", "verify"], *entries.c["graph", "one_scope", "target"]
    is_recent = or_(batches.c.created_at > now(db) - seconds, _was_used(db, seconds, skipped_prefix))
    recent = is_recent, ~batches.c.id.startswith(skipped_prefix)
    query = select(*options, func.max(entries.c.name).label("name")).select_from(entries.join(batches))
    query = query.where(*recent, entries.c.state == State.OK).group_by(*options)
    return db.execute(query.order_by(func.max(batches.c.created_at).desc(), *options)).all()


def _was_used(db: Connection, seconds: float, skipped_prefix: str) -> ColumnElement[bool]:
    """Whether one of an entry's kernels was last used lately, and not while a skipped batch ran."""
    skipped = batches.alias()
    during = artifacts.c.used_at.between(skipped.c.created_at, func.coalesce(skipped.c.finished_at, now(db)))
    # Hex digits follow the prefix. Unlike LIKE, a range uses the index.
    is_skipped = skipped.c.id.between(skipped_prefix + "0", skipped_prefix + "g")
    return exists().where(
        graph_scopes.c.graph == entries.c.graph,
        scopes.c.scope == graph_scopes.c.scope,
        artifacts.c.kernel == scopes.c.kernel,
        artifacts.c.target == entries.c.target,
        artifacts.c.used_at > now(db) - seconds,
        ~exists().where(is_skipped, during),
    )
