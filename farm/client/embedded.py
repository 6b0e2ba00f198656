"""A whole farm in this process: the scheduler and a worker take turns on the SQLite database in FARM_HOME.

Run as a module, it sees one batch through.
"""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec

from farm.cache import limits
from farm.client import folders
from farm.errors import FarmError, Unwritable, contained
from farm.ir.lazy import cached_property
from farm.models.queue import batches as rows
from farm.models.queue import drivers
from farm.models.queue.jobs import count_queued
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database
from farm.models.storage.sql import NEWS
from farm.protocol.explanations import Explanation, KernelDetails, View
from farm.protocol.messages import ANY_CPU, Key, Listing, Manifest, Progress, Report, Request, Watch
from farm.runtime.cuda import usable_targets
from farm.runtime.keys import ArtifactKey
from farm.runtime.targets import Target, runnable_targets, runnable_variants, target_named
from farm.runtime.threads import usable_cpus
from farm.scheduler import accounts, batches, listings, manifests
from farm.scheduler.resolve import look_up, look_up_cached, stamp
from farm.scheduler.retries import while_live
from farm.workers import fingerprints, jobs, local
from farm.workers.confinement import Unwanted, confining

_JOBS_PER_PROCESS = 24  # about the kernels of a model that could be built while a process starts
_SERVED_POLL_SECONDS = 0.5
_RETRY_SECONDS = 5
_log = logging.getLogger(__name__)


class EmbeddedFarm:
    def __init__(self, home: Path, *, unattended: bool = False) -> None:
        """An `unattended` farm leaves every job to other processes, so that no job can crash it."""
        self._home, self._unattended = home, unattended
        self._entries_served = Counter[str]()  # by owner, since the queue was last empty
        self._reports: dict[str, Report] = {}  # of the batch that has just been driven to its end
        self._resources = ExitStack()
        self._database = self._resources.enter_context(closing(Database.in_folder(home)))

    def close(self) -> None:
        self._resources.close()

    @cached_property
    def _worker(self) -> Worker:
        self._resources.callback(self._stay_within, limits.size_limit())
        return self._resources.enter_context(local.local_worker(self._database, self._home))

    def _stay_within(self, limit: int) -> None:
        try:
            folders.trim_prepared(self._home, limit)
            if folders.size(self._home) > limits.HIGH_WATER * limit:
                from farm.cache.gc import enforce

                enforce(self._database, limit)
        except FarmError as error:
            _log.warning("the cache could not be trimmed: %s", error)

    @cached_property
    def _lasting_pool(self) -> local.ProcessPool:
        """For served batches, since starting a process takes longer than a small batch does."""
        return self._resources.enter_context(closing(local.ProcessPool(self._home)))

    def submit(self, batch: str, request: Request, *, detached: bool = False) -> None:
        driver = None if detached else self._worker.id
        batches.create(self._database, batch, request, fingerprints.current(), driver=driver)
        if detached:
            _detach(self._home, batch)

    def wait(self, batch: str, watch: Watch | None = None, timeout: float = math.inf) -> Progress:
        self._reports.clear()
        started = watched = time.monotonic()
        with closing(local.ProcessPool(self._home)) as pool:
            for _ in self._rounds(batch, pool):
                if (now := time.monotonic()) >= started + timeout:
                    break
                if watch and now >= watched + watch.seconds:
                    watch.show(*self.status(batch))
                    watched = now
        return self._progress(batch)[0]

    def drive_next_served(self) -> bool:
        """Drive the next batch that came over HTTP until it ends or another's turn comes. False if none."""
        with suppress(Unwritable):  # so that the pages show a killed command's batch as interrupted
            local.recover_if_any_died(self._database, self._home)
        if not (row := self._next_served()):
            self._entries_served.clear()
            self._lasting_pool.drain(keep=1)
            return False
        for _ in self._rounds(row.id, self._lasting_pool):
            if (self._next_served() or row).id != row.id:
                break
        else:
            self._entries_served[row.owner] += row.entries
        self._stay_within(limits.size_limit())
        return True

    def _rounds(self, batch: str, pool: local.ProcessPool) -> Iterator[None]:
        """Drive a batch to its end, yielding to the caller before each piece of work."""
        row, pause = self._adopt(batch), 0.0
        advance = partial(self._advance, batch, self._verifiable(row), local.tune_queues())
        while True:
            can_help = stamp(row) == fingerprints.current()
            while True:
                if row.finished_at or (can_help and advance()):
                    return
                yield
                if can_help and rows.is_tuning(row):
                    pool.tune(batch)
                    break
                if not (can_help and self._work(batch, pool)):
                    break
                pause = 0
            pool.wait(pause)  # other commands on this home may hold its jobs, and do not tell us
            # Only when there is nothing to do can another's death be holding us up.
            local.recover(self._database, self._home)
            row, before = self._adopt(batch), row
            pause = local.longer(pause) if row == before else 0

    def _advance(self, batch: str, verifiable: Collection[str], served: Collection[str]) -> bool:
        with (
            suppress(Unwanted),
            confining(while_live(self._database, batch)) if self._unattended else nullcontext(),
        ):
            keep = None if self._unattended else partial(self._reports.__setitem__, batch)
            return batches.advance(self._database, batch, verifiable, served=served, on_report=keep)
        return True  # it was cancelled

    def _verifiable(self, batch: rows.Record) -> list[str]:
        """The targets that this machine can verify.

        The GPU driver starts slowly, so it is asked only if needed.
        """
        gpus: Collection[Target] = ()
        if batch.verify:
            with self._database.reading() as db:
                wanted = rows.read_entries(db, batch.id)
            gpus = usable_targets() if any(target_named(entry.target).is_gpu for entry in wanted) else ()
        return [target.name for target in (*runnable_targets(), *runnable_variants(), *gpus)]

    def _adopt(self, batch: str) -> rows.Record:
        """Take over a batch that has no live driver, and restart it if its fingerprints are not ours."""
        worker = self._worker.id
        with self._database.reading() as db:
            row = rows.read(db, batch)
        if row.finished_at or (row.driver, stamp(row)) == (worker, fingerprints.current()):
            return row
        with self._database.writing() as db:
            drivers.adopt(db, batch, worker)
            row = rows.read(db, batch)
            if row.driver == worker and stamp(row) != fingerprints.current():
                rows.restamp(db, row, fingerprints.current()._asdict())
        return row

    def _work(self, batch: str, pool: local.ProcessPool) -> bool:
        """Run some of a batch's jobs, or start processes to. Return whether this process ran any."""
        chunk = {} if self._unattended else jobs.claim(self._database, self._worker, batch, retries=False)
        if len(chunk) in (0, jobs.CHUNK):  # or none is left for others
            with self._database.reading() as db:
                queued, retries = count_queued(db, batch)
            helpers = min((queued + len(chunk)) // _JOBS_PER_PROCESS, usable_cpus() - 1)
            # A job that may have killed its worker is tried again in a process that we can lose.
            pool.build(batch, helpers + bool(queued) if self._unattended else max(helpers, bool(retries)))
        if chunk:
            jobs.run(self._database, self._worker, chunk)
        return bool(chunk)

    def _next_served(self) -> rows.Record | None:
        """Of the unfinished batches that came over HTTP, the one that leaves its owner least served.

        All are adopted, so that none seems abandoned.
        """
        with self._database.reading() as db:
            served = [row for row in rows.read_live(db) if row.owner]
        for row in served:
            if row.driver != self._worker.id:
                self._adopt(row.id)
        return min(
            served, key=lambda x: (rows.is_tuning(x), self._entries_served[x.owner] + x.entries), default=None
        )

    def cancel(self, batch: str) -> Progress:
        batches.cancel(self._database, batch)
        return self.status(batch)[0]

    def release(self, batch: str) -> None:
        batches.release(self._database, batch)
        self._stay_within(limits.size_limit())

    def status(self, batch: str | None) -> list[Progress]:
        with suppress(Unwritable):
            local.recover(self._database, self._home)
        return self._progress(batch)

    def _progress(self, batch: str | None) -> list[Progress]:
        # A batch that its driver has yet to adopt is not waiting for a scheduler: there is none here.
        return [msgspec.structs.replace(x, waiting=[]) for x in batches.status(self._database, batch)]

    def manifest(self, batch: str) -> Manifest:
        return manifests.read(self._database, batch)

    def report(self, batch: str) -> Report:
        return self._reports.pop(batch, None) or accounts.report(self._database, batch, cpu_variants=True)

    def resolve(self, request: Request) -> Report:
        return look_up(self._database, fingerprints.current(), request)

    def cached(self, request: Request) -> Report | None:
        report = look_up_cached(self._database, fingerprints.current(), request)
        return report if report.is_complete else None

    def explain(self, request: Request) -> Explanation:
        from farm.explain.graphs import explain_graph

        return explain_graph(self._database, fingerprints.current().compiler, request)

    def explain_kernel(
        self, key: str, target: str, cpu: str, view: View | None, against: str | None
    ) -> KernelDetails:
        from farm.explain.kernels import explain_kernel

        return explain_kernel(
            self._database, fingerprints.current().compiler, key, target, cpu, view, against
        )

    def find(self, keys: Collection[ArtifactKey], cpu: str = ANY_CPU) -> Listing:
        with self._database.reading() as db:
            found = listings.list_artifacts(db, fingerprints.current().compiler, cpu, [Key(*x) for x in keys])
        listings.note_use(self._database, found)
        return found

    def download(self, listing: Listing) -> dict[ArtifactKey, bytes]:
        with self._database.reading() as db:
            return listings.read_code(db, listing)


def drive_served_batches(home: Path) -> None:
    """Stand in, from now on, for the scheduler and the workers of a service on this FARM_HOME."""
    farm, news = EmbeddedFarm(home, unattended=True), threading.Event()
    farm._database.subscribe(NEWS, lambda _: news.set())

    def drive() -> None:
        while True:
            try:
                news.clear()
                with contained():
                    if not farm.drive_next_served():
                        news.wait(_SERVED_POLL_SECONDS)
            except FarmError as error:
                _log.warning("%s", error)
                time.sleep(_RETRY_SECONDS)

    threading.Thread(target=drive, daemon=True).start()


def _detach(home: Path, batch: str) -> None:
    # To outlive this process, the child must hold neither its terminal nor its pipes.
    os.posix_spawn(
        sys.executable,
        *local.invocation(__name__, str(home), batch),
        file_actions=[(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)],
        setsid=True,
    )


if __name__ == "__main__":
    with closing(EmbeddedFarm(Path(sys.argv[1]), unattended=True)) as detached:
        detached.wait(sys.argv[2])
