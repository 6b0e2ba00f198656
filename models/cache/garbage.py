"""The queries of garbage collection, which decide what may be evicted.

Artifacts and batches are evicted by age, unless a batch holds them. Every other row lasts while another row
refers to it.

For example, an old batch is evicted. Its plans are then unreferenced and go too, and after them its graphs
and scopes. Its kernels stay for as long as their artifacts do, which other batches may still be using.

Callers must `cache.exclude_writers`, so that no batch is promised a row that is being deleted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    and_,
    case,
    exists,
    func,
    or_,
    select,
    tuple_,
    union_all,
)

from farm.models import cache, compilers
from farm.models.queue.jobs import State, is_active
from farm.models.queue.workers import is_alive
from farm.models.storage.sql import among, forgo_jit, now, unlocked
from farm.models.tables import (
    artifacts,
    batches,
    entries,
    graph_scopes,
    graphs,
    jobs,
    kernels,
    needs,
    plans,
    schedules,
    scopes,
    workers,
)
from farm.runtime.keys import RUNNER

DAY = 86_400
GRACE_SECONDS = 600  # for a client to collect a batch that has ended
_ABANDONED_SECONDS = DAY  # for somebody to resume a batch
_SUPERSEDED_SECONDS = 7 * DAY  # to go back on an upgrade
_HISTORY_SECONDS = 30 * DAY

_winners = select(schedules.c.kernel, schedules.c.target).where(schedules.c.schedule != "")
_is_default = artifacts.c.schedule == cache.DEFAULT_SCHEDULE
# This is tested first, since SQLite is slow at NOT IN over tuples.
_is_tuned = artifacts.c.kernel.in_(_winners.with_only_columns(schedules.c.kernel))
_is_winner = and_(
    _is_tuned,
    tuple_(*artifacts.c["kernel", "target", "schedule"]).in_(_winners.add_columns(schedules.c.schedule)),
)
_is_fallback = and_(_is_tuned, _is_default, tuple_(*artifacts.c["kernel", "target"]).in_(_winners))
_has_not_failed = artifacts.c.passed.is_not(False)
_is_evictable = and_(_has_not_failed, ~_is_winner, ~_is_fallback)


class Spared(NamedTuple):
    batches: int  # that hold their artifacts
    held: int  # this and the rest count artifacts, each once
    tuned: int
    failed: int


def _is_holding(db: Connection) -> ColumnElement[bool]:
    """Whether a batch pins its artifacts: while it runs, and then until its release or timeout.

    Never null.
    """
    is_attended = or_(
        batches.c.created_at > now(db) - _ABANDONED_SECONDS,
        is_alive(db, batches.c.driver),
        is_alive(db, batches.c.scheduler),
    )
    is_awaited = and_(batches.c.released_at.is_(None), batches.c.finished_at > now(db) - GRACE_SECONDS)
    return case((batches.c.finished_at.is_(None), is_attended), else_=is_awaited)


def _is_free(db: Connection) -> ColumnElement[bool]:
    """An artifact that no holding batch's plans lead to."""
    holds = _is_holding(db), compilers.includes(batches.c.compiler, artifacts.c.compiler)
    is_launched = exists().where(
        scopes.c.kernel == artifacts.c.kernel,
        graph_scopes.c.scope == scopes.c.scope,
        entries.c.graph == graph_scopes.c.graph,
        batches.c.id == entries.c.batch,
        *holds,
    )
    return and_(~is_launched, ~exists().where(artifacts.c.kernel == RUNNER, *holds))


def spared(db: Connection) -> Spared:
    def count(table: Table, *conditions: ColumnElement[bool]) -> int:
        return db.execute(select(func.count()).select_from(table).where(*conditions)).scalar_one()

    forgo_jit(db)
    return Spared(
        batches=count(batches, _is_holding(db)),
        held=count(artifacts, _is_evictable, ~_is_free(db)),
        tuned=count(artifacts, _has_not_failed, or_(_is_winner, _is_fallback)),
        failed=count(artifacts, ~_has_not_failed),
    )


def horizon(db: Connection, share: float, most: int) -> float | None:
    """The last-use time up to which to evict this share of the evictable rows, or None if there are none."""
    forgo_jit(db)
    times = union_all(
        select(artifacts.c.used_at).where(_is_free(db), _is_evictable),
        select(batches.c.created_at).where(~_is_holding(db)),
    ).subquery()
    count = db.execute(select(func.count()).select_from(times)).scalar_one()
    return db.scalar(
        select(times).order_by(times.c.used_at).offset(min(int((count - 1) * share), most)).limit(1)
    )


def evict(db: Connection, until: float) -> Counter[str]:
    """Remove what was last used by then, and all that nothing needs. Counts the rows, by table."""
    forgo_jit(db)
    moment = float(db.execute(select(now(db))).scalar_one())
    newer = artifacts.alias()
    is_superseded = and_(
        artifacts.c.used_at < moment - _SUPERSEDED_SECONDS,
        exists().where(
            *(newer.c[name] == artifacts.c[name] for name in ("kernel", "target", "schedule")),
            newer.c.built_at > artifacts.c.used_at,
            newer.c.compiler != artifacts.c.compiler,
        ),
    )
    is_old, is_beaten = and_(artifacts.c.used_at <= until, _is_evictable), and_(~_is_default, ~_is_winner)
    unwanted = _is_free(db), _has_not_failed, or_(is_old, is_beaten, is_superseded)
    removed = Counter({artifacts.name: cache.delete_artifacts(db, *unwanted)})
    for table, conditions in _unneeded(db, until, moment).items():
        removed[table.name] = db.execute(table.delete().where(*conditions)).rowcount
    return +removed


def _unneeded(db: Connection, until: float, moment: float) -> dict[Table, list[ColumnElement[bool]]]:
    """The conditions for deleting each table's unreferenced rows.

    Tables come after those that refer to them.
    """

    def unnamed(key: ColumnElement[str], *users: ColumnElement[str]) -> list[ColumnElement[bool]]:
        return [~exists().where(user == key) for user in users]

    newer = schedules.alias()
    is_retimed = exists().where(
        *(newer.c[name] == schedules.c[name] for name in ("cpu", "kernel", "target")),
        newer.c.saved_at > schedules.c.saved_at,
    )
    is_submitted = exists().where(
        entries.c.graph == plans.c.graph,
        entries.c.batch == batches.c.id,
        batches.c.planner == plans.c.planner,
    )
    is_timing = and_(is_active, jobs.c.allowance.is_not_distinct_from(0))  # which no batch waits for
    is_idle = jobs.c.state != State.RUNNING, ~is_timing
    return {
        workers: [unlocked(workers, workers.c.lease_until < moment - GRACE_SECONDS)],
        schedules: [schedules.c.saved_at < moment - _SUPERSEDED_SECONDS, is_retimed],
        batches: [~_is_holding(db), batches.c.created_at <= max(until, moment - _HISTORY_SECONDS)],
        jobs: [unlocked(jobs, *is_idle, *unnamed(jobs.c.id, needs.c.job), deleting=True)],
        plans: [~is_submitted],
        graph_scopes: unnamed(graph_scopes.c.graph, plans.c.graph),
        graphs: unnamed(graphs.c.hash, entries.c.graph, graph_scopes.c.scope, jobs.c.subject),
        scopes: [
            or_(
                *unnamed(scopes.c.scope, graph_scopes.c.scope),
                scopes.c.expander.not_in(select(batches.c.expander).distinct()),
            )
        ],
        kernels: [
            *unnamed(kernels.c.hash, artifacts.c.kernel, scopes.c.kernel, jobs.c.subject),
            kernels.c.hash.not_in(select(schedules.c.kernel)),
        ],
    }


def purge(db: Connection, hashes: Collection[str], builders: Collection[str]) -> int:
    """Delete every artifact of these kernels or builders, whatever its verdict, and return how many."""
    chosen = among(db, artifacts.c.kernel, hashes), among(db, artifacts.c.builder, builders)
    return sum(cache.delete_artifacts(db, these) for these in chosen)


def list_builders(db: Connection) -> list[str]:
    return list(db.scalars(select(artifacts.c.builder).distinct()))
