"""The one account of a batch, which the command line, the API, the metrics and the pages all show.

It is drawn up when the batch ends, so that a later purge or verdict does not rewrite history.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from farm.cache import warming
from farm.errors import FarmError, Unwritable, located
from farm.models import cache
from farm.models.queue import accounts, batches, jobs
from farm.models.queue.accounts import Account
from farm.models.reports import statistics
from farm.models.storage.database import Database
from farm.models.storage.sql import ENDED, notify
from farm.protocol.messages import Counts, Report
from farm.runtime import abi
from farm.scheduler.resolve import Resolution, Resolver, stamp, wanted_by

_OVERDUE_SECONDS = 3600


def draw_up(
    db: Connection, batch: batches.Record, resolver: Resolver, resolutions: Sequence[Resolution]
) -> Account:
    """Store the account of a batch that has ended, from the resolutions of all of its entries."""
    built = set() if batch.finished_at and not batch.jobs else jobs.built_for(db, batch.id)
    counts, cached = resolver.counts(resolutions, built)
    account = Account(msgspec.to_builtins(counts), built)
    if not accounts.add(db, batch.id, account):
        return accounts.read(db, batch.id) or account
    # A batch from before there were accounts has been counted already.
    if batch.inputs is not None and not batch.cancelled_at and not batch.id.startswith(warming.PREFIX):
        statistics.count_uses(db, batch.compiler, cached, misses=counts.kernels - counts.cached)
    notify(db, ENDED, batch.id)
    return account


def settle(database: Database, batch: batches.Record) -> None:
    """Draw up the account of a batch that has ended, unless it has one."""
    with database.reading() as db:
        if accounts.read(db, batch.id):
            return
        resolver = Resolver(stamp(batch), batch.host, batches.cpu_of(batch))
        resolutions = resolver.resolve(db, wanted_by(batches.read_entries(db, batch.id)))
    _draw_up_late(database, batch, resolver, resolutions)


def _draw_up_late(
    database: Database, batch: batches.Record, resolver: Resolver, resolutions: Sequence[Resolution]
) -> Account | None:
    """None if the database is read-only, or the batch has just been deleted."""
    with suppress(Unwritable), database.writing() as db:
        cache.exclude_eviction(db)
        if batches.find(db, batch.id):
            return draw_up(db, batch, resolver, resolutions)
    return None


def settle_overdue(database: Database) -> None:
    """Draw up the accounts that were missed, because a process died just as their batches ended."""
    with database.reading() as db:
        overdue = accounts.lacking(db, _OVERDUE_SECONDS)
    for batch in overdue:
        with suppress(FarmError):  # its report will say why
            settle(database, batch)


def report(database: Database, batch: str, *, cpu_variants: bool = False) -> Report:
    """A batch's report. It is resolved again, so that no artifact that has since failed is served.

    It has variants only if both the batch and this caller ask for them.
    """
    with database.reading() as db:
        row, entries = batches.read(db, batch), batches.read_entries(db, batch)
        with located(source=f"batch {batch}"):
            abi.CONVENTION.reader(row.abi)
        model, has_variants = batches.cpu_of(row)
        resolver = Resolver(stamp(row), row.host, batches.Cpu(model, has_variants and cpu_variants))
        resolutions = resolver.resolve(db, wanted_by(entries))
        account = accounts.read(db, batch)
        built = account.built if account else jobs.built_for(db, batch)
        searches = jobs.count_searches(db, batch) if row.tune_seconds else 0
    resolutions = [
        dataclasses.replace(x, error=FarmError(**entry.error)) if entry.error else x
        for entry, x in zip(entries, resolutions, strict=True)
    ]
    found = resolver.report(resolutions, built)
    if row.finished_at and (cpu_variants or not has_variants):
        account = account or _draw_up_late(database, row, resolver, resolutions)
        found = replace(found, counts=msgspec.convert(account.counts, Counts)) if account else found
    tuned = replace(found.tuning, searches=searches, untuned=row.untuned or [])
    return replace(found, tuning=tuned, abi=row.abi)
