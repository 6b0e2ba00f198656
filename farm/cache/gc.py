"""Garbage collection: keeps the cache within its size limit, and purges artifacts on request."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from sqlalchemy import Connection, select

from farm.cache.limits import HIGH_WATER, LOW_WATER
from farm.models import cache
from farm.models.cache import garbage
from farm.models.reports import counters
from farm.models.storage import space
from farm.models.storage.database import Database
from farm.models.storage.sql import advisory_lock, now

_LEAST_SHARE = 0.03
_MOST_ROWS = 50_000  # in one step, since batches wait for it


class Collected(NamedTuple):
    removed: Counter[str]  # rows, by table
    before: int  # bytes
    after: int


def collect(database: Database, limit: int, max_age: float = math.inf, *, dry_run: bool = False) -> Collected:
    """Remove what is unneeded or too old and then, to fit in `limit`, what was used least recently."""
    with database.reading() as db:
        before = space.on_disk(db)
    if dry_run:
        with database.writing() as db:
            rehearsal = db.begin_nested()
            removed = _remove(lambda: nullcontext(db), limit, max_age)
            after = space.in_use(db)
            rehearsal.rollback()
        return Collected(removed, before, after)
    removed = _remove(database.writing, limit, max_age)
    space.give_back(database, limit)
    with database.reading() as db:
        return Collected(removed, before, space.on_disk(db))


def _remove(
    writing: Callable[[], AbstractContextManager[Connection]], limit: int, max_age: float
) -> Counter[str]:
    with writing() as db:
        cache.exclude_writers(db)
        began = float(db.execute(select(now(db))).scalar_one())
        removed = garbage.evict(db, max(0, began - max_age))
    allowed = HIGH_WATER * limit
    while True:
        with writing() as db:
            size = space.in_use(db)
            # Rows differ in size, so each step takes half of what seems to be needed.
            share = max(_LEAST_SHARE, (1 - LOW_WATER * limit / max(size, 1)) / 2)
            if size <= allowed or (until := garbage.horizon(db, share, _MOST_ROWS)) is None:
                return removed
            if until > began:  # or a busy farm could keep us here for ever
                return removed
            cache.exclude_writers(db)
            removed += garbage.evict(db, until)
        allowed = LOW_WATER * limit


def enforce(database: Database, limit: int) -> Collected | None:
    """Collect only if the cache is nearly full and something may go. Otherwise this takes no lock."""
    with database.reading(transaction=True) as db:
        size = space.on_disk(db)
        if size <= HIGH_WATER * limit or garbage.horizon(db, 0, 0) is None:
            return None
        if size <= limit and space.in_use(db) <= HIGH_WATER * limit:
            return None
    return collect(database, limit)


def fold_counters(database: Database) -> None:
    with database.writing() as db:
        advisory_lock(db, "counters")
        counters.fold(db)


def purge(database: Database, kernels: Collection[str], workers: Collection[str]) -> int:
    """Remove the artifacts of these kernels or workers (by id or host), and return how many."""
    with database.writing() as db:
        known = garbage.list_builders(db) if workers else []
        builders = [x for x in known if x in workers or x.rsplit("-", 2)[0] in workers]
        cache.exclude_writers(db)
        return garbage.purge(db, kernels, builders)
