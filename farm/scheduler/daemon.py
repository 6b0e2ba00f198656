"""`farm scheduler`: advances batches, sends their jobs to workers, and recovers what was lost."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from farm.cache import gc
from farm.cache.limits import size_limit
from farm.errors import FarmError, contained
from farm.models.queue import batches as batch_rows
from farm.models.queue import jobs, workers
from farm.models.queue.batches import SLICE, WHOLE, Share
from farm.models.queue.jobs import Kind
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import NEWS, PROGRESS
from farm.planner import planning  # noqa: F401 (loaded now, in case an upgrade replaces the files)
from farm.runtime.targets import BUILDABLE, TARGETS
from farm.scheduler import batches
from farm.scheduler.accounts import settle_overdue
from farm.scheduler.dispatch import MESSAGES_PER_WORKER, dispatch
from farm.scheduler.resolve import stamp
from farm.scheduler.retries import RETRY_SECONDS, share_of, to_take, try_advancing
from farm.workers import fingerprints
from farm.workers.broker import BrokerUnavailable, Publisher
from farm.workers.confinement import Unwanted, warm_up
from farm.workers.fingerprints import Fingerprints
from farm.workers.jobs import (
    CHUNK,
    LEASE_SECONDS,
    STUCK_SECONDS,
    exit_unless_called_again,
    heartbeat_seconds,
    leased,
    new_name,
    repeating,
)

THREADS = 8  # batches advanced at once, so that one that is slow to plan holds up no other
_THREADS_FOR_ONE_OWNER = 6
_SECONDS_TO_LEAVE = 10.0
_IDLE_SECONDS = 0.5
# A large batch keeps its workers busy, so its ready entries are left to gather, and are resolved in bulk.
_GATHERING_SECONDS = 0.6
_TOP_UP_SECONDS = 0.2  # between rounds meanwhile: less than a worker takes for its waiting messages
_RECOVERY_SECONDS = 1.0
COLLECT_SECONDS = 60.0

log = logging.getLogger(__name__)


def run_scheduler(database_url: str, broker_url: str) -> None:
    """Run a scheduler until SIGTERM or SIGINT."""
    stop = threading.Event()

    def leave(*_: object) -> None:
        stop.set()
        exit_unless_called_again(_SECONDS_TO_LEAVE)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, leave)
    database = Database.from_url(database_url, connections=THREADS + 5)
    threading.Thread(target=_keep_collecting, args=(database, size_limit(), stop), daemon=True).start()
    with (
        closing(database),
        # On a thread of its own, as any other may be waiting for a frozen process's locks.
        repeating(partial(_unblock, database), 2 * _RECOVERY_SECONDS),
        closing(_Scheduler(database, broker_url, stop)) as scheduler,
    ):
        threading.Thread(target=warm_up, daemon=True).start()
        while not stop.is_set():
            try:
                scheduler.serve()
            except DatabaseUnavailable as error:
                log.warning("%s; trying again", error)
                time.sleep(RETRY_SECONDS)


def _keep_collecting(database: Database, limit: int, stop: threading.Event) -> None:
    while not stop.wait(COLLECT_SECONDS):
        try:
            with contained():
                settle_overdue(database)
                gc.fold_counters(database)
                if collected := gc.enforce(database, limit):
                    log.info("the cache has gone from %d bytes to %d", collected.before, collected.after)
        except FarmError as error:
            log.warning("the cache could not be trimmed: %s", error)


def _unblock(database: Database) -> None:
    if database.end_stalled_writers():
        log.warning("a silent process's transaction was ended")


def is_stranded(its: Fingerprints, ours: Fingerprints, served: Collection[str]) -> bool:
    """Whether a batch should restart under our fingerprints, because nobody serves its own.

    The test is asymmetric, so two schedulers never take a batch back and forth.
    """

    def has_workers(fingerprints: Fingerprints) -> bool:
        return all(queue in served for queue in fingerprints.queues([Kind.GENERATE, Kind.BUILD]))

    if its == ours:
        return False
    return its.scheduler_queue not in served or (has_workers(ours) and not has_workers(its))


@dataclass
class _Advance:
    """One batch's turn on a thread."""

    owner: str | None
    progressed_at: float
    future: Future[None] = field(init=False)


class _Scheduler:
    def __init__(self, database: Database, broker_url: str, stop: threading.Event) -> None:
        self._database, self._stop = database, stop
        self._publisher = Publisher(broker_url)
        self._fingerprints = fingerprints.current()
        self._member = Worker(new_name(), [self._fingerprints.scheduler_queue])
        self._threads = ThreadPoolExecutor(THREADS)
        self._advancing: dict[str, _Advance] = {}
        self._next_turns: dict[str, float] = {}  # of large batches
        self._news, self._is_in_bulk = threading.Event(), False
        database.subscribe(NEWS, self._hear)
        self._trouble: str | None = None
        self._last_served: dict[str, float] = {}  # by queue, for a lease: its worker may be restarting
        self._next_recovery = self._next_dispatch = self._delivery = 0.0

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _hear(self, payload: object) -> None:
        """While all our batches are large, rounds come by the clock, and not after each chunk."""
        if not (self._is_in_bulk and payload == PROGRESS):
            self._news.set()

    def _watch(self) -> None:
        """End this process if it, or any of its threads, stops making progress. Its lease then runs out."""
        self._advancing = {batch: x for batch, x in self._advancing.items() if not x.future.done()}
        now = time.monotonic()
        oldest = min((x.progressed_at for x in self._advancing.values()), default=now)
        if not self._stop.is_set():
            exit_unless_called_again(oldest + STUCK_SECONDS - now)

    def serve(self) -> None:
        """Schedule until told to stop, or the database becomes unreachable."""
        self._watch()
        self._database.check()
        with self._database.writing() as db:
            # No lease could be renewed during a database outage, so give live workers time to renew.
            workers.extend_leases(db, 2 * heartbeat_seconds())
        # Assume that each verify queue had a worker a moment ago, since this scheduler was not watching.
        # Not a variant's: on a farm without its CPU extension, every quantised model would wait.
        verifying = self._fingerprints.queues([Kind.VERIFY], TARGETS)
        self._last_served |= dict.fromkeys(verifying, time.monotonic())
        with leased(self._database, self._member):
            log.info("serving %s", self._fingerprints.scheduler_queue, extra={"worker": self._member.id})
            self._trouble = None  # it went with the last lease
            while not self._stop.is_set():
                self._news.clear()
                self._news.wait(self._round())

    def _round(self) -> float:
        """Run one scheduling round, and return the seconds to sleep unless there is news."""
        with self._database.reading() as db:
            live, staffing = batch_rows.read_live(db), workers.staffing(db)
            queue = self._fingerprints.scheduler_queue
            peers = workers.serving_only(db, queue) if live and staffing[queue] > 1 else []
        now = time.monotonic()
        recent = {queue: when for queue, when in self._last_served.items() if when > now - LEASE_SECONDS}
        self._last_served = recent | dict.fromkeys(staffing, now)
        if now > self._next_recovery:
            self._recover(live, staffing)
            self._next_recovery = time.monotonic() + _RECOVERY_SECONDS

        self._watch()
        ours = [batch for batch in live if stamp(batch) == self._fingerprints]
        shares = {x.id: share for x in ours if (share := share_of(x, self._member.id, peers))}
        shares |= dict.fromkeys(self._take(to_take(ours, self._member.id)), WHOLE)
        large = {x.id for x in ours if batch_rows.pending_in(x) > SLICE or shares.get(x.id, WHOLE) != WHOLE}
        self._is_in_bulk = bool(shares) and large.issuperset(shares)
        if not shares:
            return _IDLE_SECONDS
        builders = max(staffing[queue] for queue in self._fingerprints.queues([Kind.BUILD]))
        # Enough for each builder to have a chunk in hand and its messages waiting, and as much again.
        appetite = 2 * builders * CHUNK * (1 + MESSAGES_PER_WORKER)
        self._begin_advancing(shares, large, max(batches.WINDOW, appetite, 2 * SLICE * len(peers)))
        if time.monotonic() > self._next_dispatch:
            self._dispatch(staffing)
        return _TOP_UP_SECONDS if large & shares.keys() else _IDLE_SECONDS

    def _take(self, free: Sequence[batch_rows.Record]) -> list[str]:
        """Try to become the leader of these batches, and return those that were taken."""
        if not free:
            return []
        with self._database.writing(durable=False) as db:
            taken = [batch for batch in free if batch_rows.take(db, batch, self._member.id)]
        for batch in taken:
            noun = "entry" if batch.entries == 1 else "entries"
            log.info("taken, with %d %s", batch.entries, noun, extra={"batch": batch.id})
        return [batch.id for batch in taken]

    def _begin_advancing(self, shares: Mapping[str, Share], large: Collection[str], window: int) -> None:
        """Give threads to the batches that are due. No owner gets all of the threads."""
        now = time.monotonic()
        self._next_turns = {batch: when for batch, when in self._next_turns.items() if when > now}
        with self._database.reading() as db:
            rested = shares.keys() - self._advancing.keys() - self._next_turns.keys()
            due = batch_rows.read_due(db, list(rested), window)
        if not due:
            return
        verifying = zip(BUILDABLE, self._fingerprints.queues([Kind.VERIFY], BUILDABLE), strict=True)
        verifiable = [target for target, queue in verifying if queue in self._last_served]
        busy = Counter(x.owner for x in self._advancing.values())
        for batch in due:
            if busy.total() < THREADS and busy[batch.owner] < _THREADS_FOR_ONE_OWNER:
                busy[batch.owner] += 1
                self._advancing[batch.id] = turn = _Advance(batch.owner, now)
                arguments = batch, verifiable, window, set(self._last_served), shares[batch.id]
                turn.future = self._threads.submit(
                    try_advancing, self._database, *arguments, partial(self._poll, turn)
                )
                turn.future.add_done_callback(lambda _: self._hear(PROGRESS))  # it may have missed some
                if batch.id in large:
                    self._next_turns[batch.id] = now + _GATHERING_SECONDS

    def _poll(self, turn: _Advance) -> None:
        turn.progressed_at = time.monotonic()
        if self._stop.is_set():
            raise Unwanted

    def _dispatch(self, staffing: Mapping[str, int]) -> None:
        try:
            dispatch(self._database, self._publisher, staffing, self._delivery)
            trouble = None
        except BrokerUnavailable as error:
            log.warning("%s; trying again", error)
            self._next_dispatch, trouble = time.monotonic() + RETRY_SECONDS, error.message
        if trouble or self._trouble:
            with self._database.writing() as db:
                workers.note_trouble(db, self._member.id, trouble)
            self._trouble = trouble

    def _recover(self, live: Collection[batch_rows.Record], served: Collection[str]) -> None:
        with self._database.writing(durable=False) as db:
            for worker in workers.remove_expired(db):
                log.warning("a process has lost its lease", extra={"worker": worker})
            if lost := jobs.recover(db):
                log.warning("jobs have lost their worker, and are queued again", extra={"jobs": lost})
            self._delivery = jobs.longest_delivery(db)
            jobs.withdraw(db, list(self._last_served))
        for batch in live:
            if is_stranded(stamp(batch), self._fingerprints, served):
                log.warning("planned again, as nobody serves its fingerprints", extra={"batch": batch.id})
                with self._database.writing() as db:  # holding no job, for which a step of it may wait
                    batch_rows.restamp(db, batch, self._fingerprints._asdict())
