"""`farm worker`: a Celery pool. Each of its processes is a worker of its own, with its own lease."""

from __future__ import annotations

import ctypes
import gc
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from importlib import import_module
from itertools import chain
from multiprocessing.sharedctypes import RawValue
from typing import TypeVar

from billiard.process import current_process
from celery import signals

from farm.compiler.codegen import llvm
from farm.errors import FarmError
from farm.models.queue import jobs as job_rows
from farm.models.queue.jobs import Kind
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import notify
from farm.runtime.cuda import usable_targets
from farm.runtime.targets import cpu_model, runnable_targets, runnable_variants
from farm.runtime.threads import usable_cpus
from farm.workers import fingerprints, jobs
from farm.workers.broker import TASK, celery_app
from farm.workers.tuner import tuning

RETRY_SECONDS = 1.0
MAX_REFUSALS = 3

log = logging.getLogger(__name__)
T = TypeVar("T")


def run_worker(database_url: str, broker_url: str, *, kinds: Sequence[Kind], concurrency: int | None) -> None:
    """Take jobs until SIGTERM, and then finish those in hand. Tuning cannot be mixed with other kinds."""
    app = celery_app(broker_url)
    gpus = usable_targets() if Kind.VERIFY in kinds else ()
    targets = [target.name for target in (*runnable_targets(), *runnable_variants(), *gpus)]
    pool = Worker(jobs.new_name(), fingerprints.current().queues(kinds, targets), targets, cpu_model())
    # Now, so that the code is what was fingerprinted even if an upgrade replaces the files later.
    for module in chain.from_iterable(fingerprints.ROOTS.values()):
        import_module(module)
    llvm.binding()  # once for the whole pool, and not during each process's first build
    database = Database.from_url(database_url, connections=1)
    with closing(database):  # a connection must not cross a fork
        patiently(database.check)

    process = _PoolProcess(database, pool, tunes=Kind.TUNE in kinds)
    signals.worker_process_init.connect(process.start)
    signals.worker_process_shutdown.connect(process.stop)
    signals.worker_shutting_down.connect(process.drain)
    signals.setup_logging.connect(_quieten_celery)
    app.task(name=TASK, typing=False)(process.work)
    app.conf.worker_proc_alive_timeout = 24 * 3600  # a new process may have to wait for the database
    log.info("serving %s", ", ".join(pool.queues), extra={"worker": pool.id})
    worker = app.Worker(
        hostname=pool.id,
        queues=pool.queues,
        concurrency=concurrency or usable_cpus(),
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    # Celery writes of signals straight to standard output, which would put plain text into the log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # or each forked process's collector would copy every page of ours
    worker.start()
    if worker.exitcode:
        raise SystemExit(worker.exitcode)


def patiently(action: Callable[[], T]) -> T:
    """Retry `action` until the database is reachable."""
    while True:
        try:
            return action()
        except DatabaseUnavailable as error:
            log.warning("%s; trying again", error)
            time.sleep(RETRY_SECONDS)


def insistently(database: Database, action: Callable[[], T]) -> T:
    """Retry `action` through any outage, but give up if a reachable database keeps refusing it."""
    for _ in range(MAX_REFUSALS):
        try:
            return action()
        except DatabaseUnavailable as error:
            log.warning("%s", error)
            time.sleep(RETRY_SECONDS)
            patiently(database.check)
    raise FarmError(f"the database answers, but has refused the same transaction {MAX_REFUSALS} times")


def _quieten_celery(**_: object) -> None:
    """While this is connected, Celery leaves logging as we set it up."""
    logging.getLogger("celery").setLevel(logging.WARNING)


class _PoolProcess:
    """Made in the pool's parent, and started in each process that is forked from it."""

    def __init__(self, database: Database, pool: Worker, *, tunes: bool) -> None:
        self._step = self._search if tunes else self._run_some
        self._database = database
        self._worker = pool
        self._lease = ExitStack()
        self._draining = RawValue(ctypes.c_bool)  # shared, since only the parent is sent SIGTERM

    def drain(self, **_: object) -> None:
        self._draining.value = True

    def start(self, **_: object) -> None:
        # A replacement takes the index of the process that died, so it need not wait for that one's lease.
        self._worker = self._worker._replace(id=f"{self._worker.id}.{current_process().index}")
        patiently(self._forfeit)
        patiently(lambda: self._lease.enter_context(jobs.leased(self._database, self._worker)))

    def stop(self, **_: object) -> None:
        self._lease.close()

    def work(self, ids: Sequence[int], batch: str) -> None:
        offer = set(ids)
        try:
            while offer:
                try:
                    offer = self._step(offer, batch)
                except DatabaseUnavailable as error:  # the claim may have been committed even so
                    log.warning("%s; handing jobs back", error, extra=self._ids(batch, offer))
                    time.sleep(RETRY_SECONDS)
                    patiently(self._hand_back)
        except Exception:
            patiently(self._forfeit)  # or our heartbeat would keep its jobs for ever
            raise

    def _run_some(self, offer: set[int], batch: str) -> set[int]:
        """Claim and run one chunk of the offered jobs, and return those that may be left."""
        chunk = jobs.claim(self._database, self._worker, offer, retries=True)
        if not chunk:
            return set()
        log.info("running jobs", extra=self._ids(batch, chunk))
        results = insistently(
            self._database, lambda: jobs.produce(self._database, self._worker, chunk, expendable=True)
        )
        insistently(self._database, lambda: jobs.commit(self._database, self._worker, results))
        for job_id, error in results.errors.items():
            log.warning("a job has failed: %s", error.message, extra=self._ids(batch, [job_id]))
        if results.done:
            log.info("jobs are done", extra=self._ids(batch, results.done))
        return offer - chunk.keys()

    def _search(self, offer: set[int], batch: str) -> set[int]:
        """A message names one tune job. If its search has to pause, the scheduler sends it again."""
        log.info("offered tune jobs", extra=self._ids(batch, offer))
        tuning.take_turn(self._database, self._worker, offer, lambda: self._draining.value)
        return set()

    def _ids(self, batch: str, job_ids: Iterable[int]) -> dict[str, object]:
        return {"batch": batch, "jobs": sorted(job_ids), "worker": self._worker.id}

    def _hand_back(self) -> None:
        with self._database.writing() as db:
            job_rows.hand_back(db, self._worker.id)

    def _forfeit(self) -> None:
        """Give up the jobs that this worker holds, as if it had died."""
        with self._database.writing() as db:
            job_rows.recover(db, self._worker.id)
            notify(db)
