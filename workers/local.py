"""Workers on this machine. Run as a module, it is one more process that takes jobs."""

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
_PIPE_BYTES = 1 << 20  # more than a pipe holds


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
    """Processes that take jobs. Each stops when its standard input closes, as it does if we die.

    A line on its input names the batch to look at, and it writes a line when it starts and after each chunk.
    """

    def __init__(self, home: Path) -> None:
        self._home, self._role = home, "build"
        self._processes: list[subprocess.Popen[bytes]] = []
        self._started: set[subprocess.Popen[bytes]] = set()

    def build(self, batch: str, size: int) -> None:
        """Have at least `size` processes look for the batch's jobs."""
        self._offer("build", batch, size)

    def tune(self, batch: str) -> None:
        """Keep just one process, which tunes: a candidate may crash it, and others would be noise."""
        self._offer("tune", batch, 1)

    def _offer(self, role: str, batch: str, size: int) -> None:
        if role != self._role:
            self.drain()
            self._role = role
        self.wait(0)
        while len(self._processes) < size:
            self._processes.append(self._start())
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError, BlockingIOError):  # it has died, or been stopped
                os.write(process.stdin.fileno(), f"{batch}\n".encode())

    def wait(self, seconds: float) -> None:
        """Until a process has finished a chunk or has died, or for so many seconds."""
        by_pipe, readable = {x.stdout.fileno(): x for x in self._processes if x.stdout}, select.poll()
        for pipe in by_pipe:
            readable.register(pipe, select.POLLIN)
        for pipe, _ in readable.poll(1000 * seconds):
            process = by_pipe[pipe]
            if os.read(pipe, _PIPE_BYTES):
                self._started.add(process)
                continue
            # One that a job killed is replaced. One that never started would only fail again.
            has_started = process in self._started
            self._dismiss(process)
            if not has_started:
                raise FarmError(f"a worker process could not start: its exit status was {process.returncode}")

    def _start(self) -> subprocess.Popen[bytes]:
        command, environment = invocation(__name__, str(self._home), self._role, *fingerprints.current())
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            process_group=0,  # Ctrl-C is ours to handle
        )
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)
        return process

    def _dismiss(self, process: subprocess.Popen[bytes]) -> None:
        self._processes.remove(process)
        self._started.discard(process)
        process.communicate()

    def drain(self, keep: int = 0) -> None:
        """Let all but so many processes finish their chunks: killing one would cost its jobs an attempt."""
        for process in self._processes[keep:]:
            self._dismiss(process)

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        self.drain()


class _Offers:
    """A pool's process reads them from its standard input. Only the latest counts."""

    batch = ""

    def latest(self, *, wait: bool = False) -> str:
        """The batch to work on, or "" once we are dismissed."""
        while select.select([sys.stdin], [], [], None if wait else 0)[0]:
            if not (lines := os.read(sys.stdin.fileno(), _PIPE_BYTES).split()):
                return ""
            self.batch, wait = lines[-1].decode(), False
        return self.batch


def _build(database: Database, worker: Worker, batch: str, _: _Offers) -> bool:
    if chunk := jobs.claim(database, worker, batch, retries=True):
        jobs.run(database, worker, chunk, expendable=True)
    return bool(chunk)


def _tune(database: Database, worker: Worker, batch: str, offers: _Offers) -> bool:
    from farm.workers.tuner import tuning

    tuner = worker._replace(queues=tune_queues())
    return tuning.take_turn(database, tuner, batch, lambda: offers.latest() != batch)


def _help(home: Path, role: str) -> None:
    work = _tune if role == "tune" else _build
    database, offers, has_worked = Database.in_folder(home), _Offers(), False
    with local_worker(database, home) as worker:
        print(flush=True)
        while batch := offers.latest(wait=not has_worked):
            if has_worked := work(database, worker, batch, offers):
                print(flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if our parent has died already
    if tuple(sys.argv[3:]) != fingerprints.current():
        sys.exit("error: Kernel Farm's files have changed since this batch began")
    _help(Path(sys.argv[1]), sys.argv[2])
