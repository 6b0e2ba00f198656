"""Workers on this machine. Run as a module, it is one more process that helps with a batch."""

from __future__ import annotations

import fcntl
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from farm.errors import FarmError, Unwritable
from farm.models.queue import jobs as job_rows
from farm.models.queue import workers
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database
from farm.models.storage.sqlite import HOME_HINT
from farm.runtime.targets import BUILDABLE, runnable_targets, runnable_variants
from farm.workers import fingerprints, jobs

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25


def longer(pause: float) -> float:
    """The seconds to wait after finding no work again. Each look takes the database's write lock."""
    return min(max(1.25 * pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def invocation(module: str, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """A command and an environment that run a module of this very package, and none in the current folder."""
    search = os.pathsep.join(filter(None, [str(fingerprints.PACKAGE.parent), os.environ.get("PYTHONPATH")]))
    return [sys.executable, "-P", "-m", module, *arguments], os.environ | {"PYTHONPATH": search}


@contextmanager
def local_worker(database: Database, home: Path) -> Iterator[Worker]:
    """Become a worker that takes every kind of job but tuning.

    It holds a lock that the kernel releases however the process ends, so nobody waits for a dead one's lease.
    """
    worker = Worker(jobs.new_name(), fingerprints.current().queues(job_rows.BUILDING, BUILDABLE))
    path = _lock_path(home, worker.id)
    try:
        lock = path.open("x")
    except OSError as error:
        raise Unwritable(
            f"cannot write in FARM_HOME: {error.strerror}", source=str(home), hint=HOME_HINT
        ) from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            # It is listed only for the CPUs that it runs, as asking for a GPU is slow.
            with jobs.leased(database, worker._replace(queues=_queues(job_rows.BUILDING))):
                yield worker
        finally:
            path.unlink(missing_ok=True)


def _queues(kinds: Iterable[job_rows.Kind]) -> list[str]:
    targets = [x.name for x in (*runnable_targets(), *runnable_variants())]
    return fingerprints.current().queues(kinds, targets)


def tune_queues() -> list[str]:
    return _queues([job_rows.Kind.TUNE])


def recover(database: Database, home: Path) -> None:
    """Forget the workers that have died, and queue their jobs again."""
    with database.writing() as db:
        for worker in workers.list_ids(db):
            if not _is_locked(path := _lock_path(home, worker)):
                workers.remove(db, worker)
                path.unlink(missing_ok=True)
        job_rows.recover(db)


def recover_if_any_died(database: Database, home: Path) -> None:
    """As `recover`, but without the write lock while all is well."""
    with database.reading() as db:
        names = workers.list_ids(db)
    if not all(_is_locked(_lock_path(home, worker)) for worker in names):
        recover(database, home)


def _lock_path(home: Path, worker: str) -> Path:
    return home / f"{worker}.lock"


def _is_locked(path: Path) -> bool:
    try:
        with suppress(FileNotFoundError), path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


class ProcessPool:
    """Processes that take a batch's jobs. Each stops when its standard input closes, as it does if we die."""

    def __init__(self, home: Path, batch: str) -> None:
        self._home, self._batch, self._role = home, batch, "build"
        self._processes: list[subprocess.Popen[bytes]] = []

    def grow_to(self, size: int) -> None:
        for process in [process for process in self._processes if process.poll() is not None]:
            self._processes.remove(process)
            started, _ = process.communicate()
            # One that a job killed is replaced. One that never started would only fail again.
            if not started:
                raise FarmError(f"a worker process could not start: its exit status was {process.returncode}")
        while len(self._processes) < size:
            self._processes.append(self._start())

    def tune(self) -> None:
        """Keep just one process, which tunes: a candidate may crash it, and others would be noise."""
        if self._role != "tune":
            self.drain()
            self._role = "tune"
        self.grow_to(1)

    def _start(self) -> subprocess.Popen[bytes]:
        command, environment = invocation(
            __name__, str(self._home), self._batch, self._role, *fingerprints.current()
        )
        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            process_group=0,  # Ctrl-C is ours to handle
        )

    def drain(self) -> None:
        """Let each process finish its chunk: killing it would cost those jobs an attempt."""
        while self._processes:
            self._processes.pop().communicate()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.communicate()


def _is_dismissed(pause: float = 0) -> bool:
    return bool(select.select([sys.stdin], [], [], pause)[0])


def _build(database: Database, worker: Worker, batch: str) -> bool:
    if chunk := jobs.claim(database, worker, batch, retries=True):
        jobs.run(database, worker, chunk, expendable=True)
    return bool(chunk)


def _tune(database: Database, worker: Worker, batch: str) -> bool:
    from farm.workers.tuner import tuning

    return tuning.take_turn(database, worker._replace(queues=tune_queues()), batch, _is_dismissed)


def _help(home: Path, batch: str, role: str) -> None:
    work = _tune if role == "tune" else _build
    database = Database.in_folder(home)
    with local_worker(database, home) as worker:
        print(worker.id, flush=True)
        pause = 0.0
        while not _is_dismissed(pause):
            pause = 0 if work(database, worker, batch) else longer(pause)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if our parent has died already
    if tuple(sys.argv[4:]) != fingerprints.current():
        sys.exit("error: Kernel Farm's files have changed since this batch began")
    _help(Path(sys.argv[1]), sys.argv[2], sys.argv[3])
