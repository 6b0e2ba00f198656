"""The tune job: a search that has the machine to itself, and stores its progress after each candidate."""

from __future__ import annotations

import errno
import fcntl
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from sqlalchemy import Connection

from farm.errors import FarmError, contained
from farm.ir import document
from farm.ir.dims import typical
from farm.models import cache
from farm.models.cache import schedules
from farm.models.cache.schedules import Kinship, Standing
from farm.models.queue import jobs as job_rows
from farm.models.queue.jobs import Job, Offer
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import notify
from farm.runtime.targets import BUILDABLE
from farm.workers import jobs, tuner

# Not under FARM_HOME or TMPDIR, which differ between the users of one machine.
MACHINE_LOCK = Path("/tmp/kernel-farm-tuning")
TURN_SECONDS = 60.0  # then a search goes back in the queue, so that other batches have a turn
LOCK_SECONDS = 5 * TURN_SECONDS  # of waiting for the machine
_LOCK_POLL_SECONDS = 0.05


def take_turn(
    database: Database, worker: Worker, offer: Offer, is_dismissed: Callable[[], bool] = lambda: False
) -> bool:
    """Run one tune job on offer, and say whether there was one.

    It is claimed only once this machine is free, so that another machine may take it meanwhile.
    """
    with ExitStack() as held:
        try:
            if not _lock_machine(held, is_dismissed):
                return False
        except OSError as error:
            return _refuse(
                database, worker, offer, FarmError(f"cannot lock {MACHINE_LOCK}: {error.strerror}")
            )
        chunk = jobs.claim(database, worker, offer, retries=True, limit=1)
        for job_id, job in chunk.items():
            try:
                with contained():
                    _Search(database, worker, job_id, job).run(is_dismissed)
            except DatabaseUnavailable:
                raise
            except FarmError as error:
                jobs.commit(database, worker, jobs.Results({}, {}, {job_id: error}))
        return bool(chunk)


def _refuse(database: Database, worker: Worker, offer: Offer, error: FarmError) -> bool:
    """Fail all the jobs on offer, or their batch would wait for ever. Says whether there were any."""
    refused = False
    while chunk := jobs.claim(database, worker, offer, retries=True):
        jobs.commit(database, worker, jobs.Results({}, {}, dict.fromkeys(chunk, error)))
        refused = True
    return refused


def _lock_machine(held: ExitStack, is_dismissed: Callable[[], bool]) -> bool:
    """Wait for any other search on this machine. The lock is a folder, which every user can open."""
    with suppress(FileExistsError):
        MACHINE_LOCK.mkdir()
        MACHINE_LOCK.chmod(0o755)
    folder = os.open(MACHINE_LOCK, os.O_RDONLY)
    held.callback(os.close, folder)
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        time.sleep(_LOCK_POLL_SECONDS)  # first, so that whoever was waiting goes before the last holder
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if is_dismissed():
            return False
        if time.monotonic() >= deadline:
            reason = f"it was busy for {LOCK_SECONDS:g} s; look for a search that has been stopped"
            raise TimeoutError(errno.ETIMEDOUT, reason)


class _Search:
    def __init__(self, database: Database, worker: Worker, job_id: int, job: Job) -> None:
        self._database, self._worker, self._job_id, self._job = database, worker, job_id, job
        with database.reading() as db:
            self._kernel = cache.read_kernels(db, [job.subject])[job.subject]
            graph, _ = document.decode(self._kernel)
            sizes = [typical(dim) for node in (*graph.parameters, *graph.outputs) for dim in node.shape]
            self._kinship = Kinship(tuner.family(self._kernel), sizes)
            self._seeds = tuner.seeds_for(self._kinship, schedules.read_winners(db, job.cpu, job.target))
            self._progress, self._spent = self._resume(db)
        self._started = time.monotonic()

    def _resume(self, db: Connection) -> tuple[tuner.Progress, float]:
        """A compiler that has not inherited the search begins a new one, by timing the old winner."""
        job = self._job
        if not (standing := schedules.read(db, job.fingerprint, job.cpu, [job.artifact]).get(job.artifact)):
            return tuner.Progress(), 0
        if standing.compiler != job.fingerprint:
            return tuner.Progress(standing.schedule), 0
        stored = schedules.read_progress(db, job.fingerprint, job.cpu, job.artifact)
        try:
            return msgspec.json.decode(stored, type=tuner.Progress), standing.spent
        except msgspec.DecodeError:  # another version's
            return tuner.Progress(standing.schedule), standing.spent

    def run(self, is_dismissed: Callable[[], bool]) -> None:
        """Finishes the job, or else hands it back."""
        target = BUILDABLE[self._job.target]
        steps = tuner.search(self._kernel, target, self._progress, self._seeds, self._note_trial)
        best, goes_on = "", True
        while goes_on:
            with jobs.time_limit():
                progress = next(steps)
                won = (
                    jobs.timed_build(self._job, self._kernel, progress.best)
                    if progress.best != best
                    else None
                )
            best = progress.best
            goes_on = self._store(progress, won, pause=self._elapsed() >= TURN_SECONDS or is_dismissed())

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _note_trial(self, progress: tuner.Progress) -> None:
        with self._database.writing() as db:
            if job_rows.allowance(db, self._worker.id, self._job_id) is not None:
                self._save(db, progress)

    def _store(self, progress: tuner.Progress, won: cache.Built | None, *, pause: bool) -> bool:
        """Says whether the search goes on. A winner and its artifact appear together."""
        job, worker = self._job, self._worker.id
        with self._database.writing() as db:
            allowance = job_rows.allowance(db, worker, self._job_id)
            if allowance is not None:
                if won:
                    cache.add_tuned(
                        db, job.fingerprint, worker, job.artifact, cache.Tuned(progress.best, won)
                    )
                standing = self._save(db, progress)
                if standing.exhausted or standing.spent >= allowance:
                    job_rows.finish(db, [self._job_id])
                elif not pause:
                    return True
            job_rows.hand_back(db, worker)
            notify(db)
        return False

    def _save(self, db: Connection, progress: tuner.Progress) -> Standing:
        job, spent = self._job, self._spent + self._elapsed()
        times = progress.best_seconds, progress.default_seconds
        standing = Standing(progress.best, job.fingerprint, *times, spent, progress.exhausted)
        schedules.save(db, job.cpu, job.artifact, standing, self._kinship, msgspec.json.encode(progress))
        return standing
