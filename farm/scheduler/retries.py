"""Which scheduler advances which batch, so that a batch which crashes one fails without harming others.

Each batch has a leader, whose attempts are counted. The other schedulers help with a large batch, but only
while its leader's last attempt has succeeded.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from farm.errors import FarmError, contained
from farm.models.queue import batches as batch_rows
from farm.models.queue.batches import SLICE, WHOLE, Share
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.scheduler import batches
from farm.scheduler.accounts import settle
from farm.workers.confinement import Unwanted, confining

MAX_BATCH_ATTEMPTS = 5  # consecutive takeovers and failures before a batch is given up
_SUSPECT_ATTEMPTS = 2  # after this many, the batch is suspected of crashing schedulers
_TAKEN_AT_ONCE = 32  # so that another scheduler has its chance at the rest
RETRY_SECONDS = 1.0
_LOOK_SECONDS = 0.5

log = logging.getLogger(__name__)


def to_take(live: Sequence[batch_rows.Record], scheduler: str) -> list[batch_rows.Record]:
    """The batches that a scheduler should try to take.

    It holds at most one suspect batch, so that a crash counts against only that suspect.
    """
    free = [batch for batch in live if not batch.is_taken and batch.scheduler != scheduler]
    holds_suspect = any(batch.scheduler == scheduler and batch.tries > _SUSPECT_ATTEMPTS for batch in live)
    suspects = [] if holds_suspect else [batch for batch in free if batch.tries >= _SUSPECT_ATTEMPTS]
    return suspects[:1] + [batch for batch in free if batch.tries < _SUSPECT_ATTEMPTS][:_TAKEN_AT_ONCE]


def share_of(batch: batch_rows.Record, scheduler: str, peers: Sequence[str]) -> Share | None:
    """A scheduler's part of a batch, if it has one. `peers` are the living schedulers, in order.

    Schedulers that disagree on who is alive may resolve an entry twice, which is harmless.
    """
    is_shared = batch.entries > SLICE and not batch.tries and not batch_rows.is_tuning(batch)
    if is_shared and scheduler in peers and batch.scheduler in peers:
        return Share((peers.index(scheduler) - peers.index(batch.scheduler)) % len(peers), len(peers))
    return WHOLE if batch.scheduler == scheduler else None


def try_advancing(
    database: Database,
    batch: batch_rows.Record,
    verifiable: Collection[str],
    window: int,
    served: Collection[str] = (),
    share: Share = WHOLE,
    poll: Callable[[], None] = lambda: None,
) -> None:
    """Advance a batch. An error is logged and counted against the batch, and is not raised.

    `poll` is called while a graph is planned, as in `confining`.
    """
    try:
        if batch.tries > MAX_BATCH_ATTEMPTS:
            _give_up(database, batch)
            return
        with contained(), confining(while_live(database, batch.id, poll)):
            finished = batches.advance(database, batch.id, verifiable, window, served, share)
        if finished:
            log.info("finished", extra={"batch": batch.id})
        elif batch.tries and share == WHOLE:
            with database.writing(durable=False) as db:
                batch_rows.record_attempt(db, batch.id, None)
    except Unwanted:
        pass
    except FarmError as error:
        is_its_fault = not isinstance(error, DatabaseUnavailable)
        log.warning("%s; trying again", error, exc_info=is_its_fault, extra={"batch": batch.id})
        if is_its_fault:
            with suppress(DatabaseUnavailable), database.writing() as db:
                batch_rows.record_attempt(db, batch.id, error)
        time.sleep(RETRY_SECONDS)


def while_live(database: Database, batch: str, poll: Callable[[], None] = lambda: None) -> Callable[[], None]:
    """A poll that also gives the work up once the batch is cancelled."""
    looked_at = time.monotonic()

    def checked() -> None:
        nonlocal looked_at
        poll()
        if time.monotonic() > looked_at + _LOOK_SECONDS:
            with suppress(DatabaseUnavailable):  # which is no fault of the graph's
                if batches.has_ended(database, batch):
                    raise Unwanted
            looked_at = time.monotonic()

    return checked


def _give_up(database: Database, batch: batch_rows.Record) -> None:
    reason = batch.error["message"] if batch.error else "each scheduler that took it died or hung"
    error = FarmError(
        f"its batch could not be advanced in {MAX_BATCH_ATTEMPTS} tries: {reason}",
        hint="submit its inputs apart, to find the one at fault",
    )
    with database.writing() as db:
        batch_rows.give_up(db, batch, error)
    settle(database, batch)
    log.warning("given up: %s", reason, extra={"batch": batch.id})
