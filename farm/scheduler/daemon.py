"""`farm scheduler`: advances batches, sends their jobs to workers, and recovers what was lost."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing

from farm.cache import gc
from farm.cache.limits import size_limit
from farm.errors import FarmError, contained
from farm.models.queue import batches as batch_rows
from farm.models.queue import jobs, workers
from farm.models.queue.jobs import Kind
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import advisory_lock
from farm.planner import planning  # noqa: F401 (loaded now, in case an upgrade replaces the files)
from farm.runtime.targets import BUILDABLE, TARGETS
from farm.scheduler import batches
from farm.scheduler.dispatch import MESSAGES_PER_WORKER, dispatch
from farm.scheduler.retries import RETRY_SECONDS, to_take, try_advancing
from farm.workers import fingerprints
from farm.workers.broker import BrokerUnavailable, Publisher
from farm.workers.fingerprints import Fingerprints
from farm.workers.jobs import CHUNK, LEASE_SECONDS, heartbeat_seconds, leased, new_name

THREADS = 8  # batches advanced at once, so that one that is slow to plan holds up no other
_IDLE_SECONDS = 0.5
_SLICE_SECONDS = 0.2  # how long a round waits for the batches that it begins to advance
_RECOVERY_SECONDS = 1.0
COLLECT_SECONDS = 60.0

log = logging.getLogger(__name__)


def run_scheduler(database_url: str, broker_url: str) -> None:
    """Run a scheduler until SIGTERM or SIGINT."""
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    database = Database.from_url(database_url, connections=THREADS + 4)
    threading.Thread(target=_keep_collecting, args=(database, size_limit(), stop), daemon=True).start()
    with closing(database), closing(_Scheduler(database, broker_url)) as scheduler:
        while not stop.is_set():
            try:
                scheduler.serve(stop)
            except DatabaseUnavailable as error:
                log.warning("%s; trying again", error)
                time.sleep(RETRY_SECONDS)


def _keep_collecting(database: Database, limit: int, stop: threading.Event) -> None:
    while not stop.wait(COLLECT_SECONDS):
        try:
            with contained():
                gc.fold_counters(database)
                if collected := gc.enforce(database, limit):
                    log.info("the cache has gone from %d bytes to %d", collected.before, collected.after)
        except FarmError as error:
            log.warning("the cache could not be trimmed: %s", error)


def is_stranded(stamp: Fingerprints, ours: Fingerprints, served: Collection[str]) -> bool:
    """Whether a batch should restart under our fingerprints, because nobody serves its own (`stamp`).

    The test is asymmetric, so two schedulers never take a batch back and forth.
    """

    def has_workers(fingerprints: Fingerprints) -> bool:
        return all(queue in served for queue in fingerprints.queues([Kind.GENERATE, Kind.BUILD]))

    if stamp == ours:
        return False
    return stamp.scheduler_queue not in served or (has_workers(ours) and not has_workers(stamp))


class _Scheduler:
    def __init__(self, database: Database, broker_url: str) -> None:
        self._database = database
        self._publisher = Publisher(broker_url)
        self._fingerprints = fingerprints.current()
        self._member = Worker(new_name(), [self._fingerprints.scheduler_queue])
        self._threads = ThreadPoolExecutor(THREADS)
        self._advancing: dict[str, Future[None]] = {}
        self._last_served: dict[str, float] = {}  # by queue, for a lease: its worker may be restarting
        self._next_recovery = self._next_dispatch = 0.0

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def serve(self, stop: threading.Event) -> None:
        """Schedule until `stop` is set or the database becomes unreachable."""
        self._database.check()
        with self._database.writing() as db:
            # No lease could be renewed during a database outage, so give live workers time to renew.
            workers.extend_leases(db, 2 * heartbeat_seconds())
        # Assume that each verify queue had a worker a moment ago, since this scheduler was not watching.
        # Not a variant's: on a farm without its CPU extension, every quantised model would wait.
        verifying = self._fingerprints.queues([Kind.VERIFY], TARGETS)
        self._last_served |= dict.fromkeys(verifying, time.monotonic())
        with leased(self._database, self._member), self._database.listening() as wait_for_news:
            log.info("serving %s", self._fingerprints.scheduler_queue, extra={"worker": self._member.id})
            while not stop.is_set():
                wait_for_news(self._round())

    def _round(self) -> float:
        """Run one scheduling round, and return the seconds to sleep unless a notification comes."""
        with self._database.reading() as db:
            live, staffing = batch_rows.read_live(db), workers.staffing(db)
        now = time.monotonic()
        recent = {queue: when for queue, when in self._last_served.items() if when > now - LEASE_SECONDS}
        self._last_served = recent | dict.fromkeys(staffing, now)
        if now > self._next_recovery:
            self._recover(live, staffing)
            self._next_recovery = time.monotonic() + _RECOVERY_SECONDS

        ours = [batch for batch in live if batches.stamp(batch) == self._fingerprints]
        taken = self._take(to_take(ours, self._member.id))
        # A batch that is still being advanced misses this round's news, and so needs another round.
        slow = self._advancing = {batch: x for batch, x in self._advancing.items() if not x.done()}
        if not taken and all(batch.scheduler != self._member.id for batch in ours):
            return _IDLE_SECONDS
        late = wait(self._begin_advancing(staffing), _SLICE_SECONDS).not_done
        if time.monotonic() > self._next_dispatch:
            self._dispatch(staffing)
        return 0 if taken else _SLICE_SECONDS / 2 if slow or late else _IDLE_SECONDS

    def _take(self, free: Sequence[batch_rows.Record]) -> bool:
        """Try to take these batches, and return whether any was taken."""
        if not free:
            return False
        with self._database.writing() as db:
            taken = [batch for batch in free if batch_rows.take(db, batch, self._member.id)]
        for batch in taken:
            noun = "entry" if batch.entries == 1 else "entries"
            log.info("taken, with %d %s", batch.entries, noun, extra={"batch": batch.id})
        return bool(taken)

    def _begin_advancing(self, staffing: Mapping[str, int]) -> Collection[Future[None]]:
        verifying = zip(BUILDABLE, self._fingerprints.queues([Kind.VERIFY], BUILDABLE), strict=True)
        verifiable = [target for target, queue in verifying if queue in self._last_served]
        builders = max(staffing.get(queue, 0) for queue in self._fingerprints.queues([Kind.BUILD]))
        # Enough for each builder to have a chunk in hand, and its messages waiting.
        appetite = builders * CHUNK * (1 + MESSAGES_PER_WORKER)
        window = max(batches.WINDOW, appetite)
        with self._database.reading() as db:
            due = batch_rows.read_due(db, self._member.id, window)
        begun = {
            batch.id: self._threads.submit(
                try_advancing, self._database, batch, verifiable, window, set(self._last_served)
            )
            for batch in due
            if batch.id not in self._advancing
        }
        self._advancing = self._advancing | begun
        return begun.values()

    def _dispatch(self, staffing: Mapping[str, int]) -> None:
        try:
            dispatch(self._database, self._publisher, staffing)
        except BrokerUnavailable as error:
            log.warning("%s; trying again", error)
            self._next_dispatch = time.monotonic() + RETRY_SECONDS

    def _recover(self, live: Collection[batch_rows.Record], served: Collection[str]) -> None:
        with self._database.writing() as db:
            advisory_lock(db, "jobs")  # before any row is locked, as `advance` does
            for worker in workers.remove_expired(db):
                log.warning("a process has lost its lease", extra={"worker": worker})
            if lost := jobs.recover(db):
                log.warning("jobs have lost their worker, and are queued again", extra={"jobs": lost})
            jobs.withdraw(db, self._last_served.keys())
            for batch in live:
                if is_stranded(batches.stamp(batch), self._fingerprints, served):
                    log.warning("planned again, as nobody serves its fingerprints", extra={"batch": batch.id})
                    batch_rows.restamp(db, batch, self._fingerprints._asdict())
