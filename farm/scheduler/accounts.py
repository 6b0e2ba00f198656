"""The one account of a batch, which the command line, the API, the metrics and the pages all show.

It is drawn up when the batch ends, so that a later purge or verdict does not rewrite history.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from farm.cache import warming
from farm.errors import FarmError, Unwritable, located
from farm.models.queue import accounts, batches, jobs
from farm.models.queue.accounts import Account
from farm.models.reports import statistics
from farm.models.storage.database import Database
from farm.protocol.messages import Counts, Report
from farm.runtime import abi
from farm.scheduler.resolve import Resolution, Resolver, stamp, wanted_by

_OVERDUE_SECONDS = 3600


def settle(
    database: Database, batch: batches.Record, resolved: tuple[Resolver, Sequence[Resolution]] | None = None
) -> Account:
    """The account of a batch that has ended. `resolved` saves resolving all of its entries again."""
    with database.reading() as db:
        if account := accounts.read(db, batch.id):
            return account
        if resolved is None:
            resolver = Resolver(stamp(batch), batch.host, batches.cpu_of(batch))
            resolved = resolver, resolver.resolve(db, wanted_by(batches.read_entries(db, batch.id)))
        built = jobs.built_for(db, batch.id)
    counts, cached = resolved[0].counts(resolved[1], built)
    account = Account(msgspec.to_builtins(counts), built)
    with suppress(Unwritable), database.writing() as db:
        if not accounts.add(db, batch.id, account):
            return accounts.read(db, batch.id) or account
        # A batch from before there were accounts has been counted already.
        if batch.inputs is not None and not batch.cancelled_at and not batch.id.startswith(warming.PREFIX):
            statistics.count_uses(db, batch.compiler, cached, misses=counts.kernels - counts.cached)
    return account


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
        built = jobs.built_for(db, batch)
        searches = jobs.count_searches(db, batch) if row.tune_seconds else 0
    for entry, resolution in zip(entries, resolutions, strict=True):
        if entry.error:
            resolution.error = FarmError(**entry.error)
    found = resolver.report(resolutions, built)
    if row.finished_at and (cpu_variants or not has_variants):
        account = settle(database, row, (resolver, resolutions))
        found = replace(found, counts=msgspec.convert(account.counts, Counts))
    tuned = replace(found.tuning, searches=searches, untuned=row.untuned or [])
    return replace(found, tuning=tuned, abi=row.abi)
