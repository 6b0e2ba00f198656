"""Calling functions in a child process, which can crash or be killed and take nothing else with it.

Run as a module, it is that child. It imports only what it is asked to call, and ends when its parent does.
"""

from __future__ import annotations

import atexit
import fcntl
import os
import pickle
import pkgutil
import resource
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from farm.errors import FarmError, contained

T = TypeVar("T")

_READY = b"ready\n"
_POLL_SECONDS = 0.25
_SECONDS_TO_DIE = 5
_QUOTED_CHARACTERS = 400  # of what a child printed as it died


class Task(NamedTuple):
    """What a call does, for messages, and its limits. A limit of 0 is none."""

    name: str
    seconds: float = 0
    bytes: int = 0


class Child:
    """It serves one call at a time. Where no Python can be started, calls are made in this process."""

    def __init__(self, niceness: int = 0, preload: Callable[[], object] | None = None) -> None:
        """The child calls `preload`, a module's function, while this process goes on."""
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: subprocess.Popen[bytes] | None = None
        self._has_started: bool | None = None
        self._is_busy = False
        search = os.pathsep.join(filter(None, map(str, [Path(__file__).parents[2], *sys.path])))
        loading = [f"{preload.__module__}:{preload.__name__}"] if preload else []
        with suppress(OSError):
            if sys.executable and not hasattr(sys, "frozen"):
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(niceness), *loading],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._errors,
                    env=os.environ | {"PYTHONPATH": search},
                    process_group=0,  # Ctrl-C is the parent's to handle
                )

    @property
    def is_usable(self) -> bool:
        """A call that was interrupted leaves its answer in the pipe."""
        has_died = self._process and self._has_started and self._process.poll() is not None
        return not (self._is_busy or has_died)

    def call(
        self,
        task: Task,
        function: Callable[..., T],
        *arguments: object,
        poll: Callable[[], None] | None = None,
    ) -> T:
        """`poll` is called while the child works, and may raise to give the call up."""
        if self._process is None or self._has_started is False:
            return function(*arguments)
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        self._is_busy = True
        if self._has_started is None:
            self._has_started = _READY in answers  # line by line, as a `sitecustomize` may print too
            self._is_busy = False
            return self.call(task, function, *arguments, poll=poll)
        printed = os.fstat(self._errors.fileno()).st_size
        try:
            pickle.dump((task.seconds, task.bytes, function, arguments), questions)
            questions.flush()
            (readable := select.poll()).register(answers, select.POLLIN)
            while poll and not readable.poll(1000 * _POLL_SECONDS):
                poll()
            answer: T | FarmError = pickle.load(answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._death(self._process, task, printed) from None
        self._is_busy = False
        if isinstance(answer, FarmError):
            raise answer
        return answer

    def _death(self, process: subprocess.Popen[bytes], task: Task, printed_before: int) -> FarmError:
        with suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_DIE)
        process.kill()  # in case it lives, and only its answer was garbled
        if (status := process.wait()) in (-signal.SIGALRM, -signal.SIGPROF):
            return FarmError(f"{task.name} took longer than the limit of {task.seconds:g} s")
        self._errors.seek(printed_before)
        return FarmError(
            f"internal error: {task.name} died with status {status}",
            details=self._errors.read(_QUOTED_CHARACTERS).decode(errors="replace").splitlines(),
            hint="this is a bug in Kernel Farm; please report it, with the input and the command",
        )

    def close(self) -> None:
        """Later calls are made in this process."""
        process, self._process = self._process, None
        self._errors.close()
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass


class Pool:
    """Children that are kept between calls, since starting one costs more than most calls do."""

    def __init__(self, start: Callable[[], Child] = Child) -> None:
        self._start = start
        self._idle: dict[int, list[Child]] = {}  # by the parent's id, since a fork must not share them
        atexit.register(self._close)

    @contextmanager
    def borrowed(self) -> Iterator[Child]:
        idle = self._idle.setdefault(os.getpid(), [])
        try:
            while not (child := idle.pop()).is_usable:
                child.close()
        except IndexError:
            child = self._start()
        try:
            yield child
        finally:
            if child.is_usable:
                idle.append(child)
            else:
                child.close()

    def _close(self) -> None:
        for child in self._idle.pop(os.getpid(), ()):
            child.close()


@contextmanager
def _limited(seconds: float, more_bytes: int) -> Iterator[None]:
    """The default action of each signal here is to end the process, which needs no help from Python."""
    limits, flags = resource.getrlimit(resource.RLIMIT_AS), fcntl.fcntl(sys.stdin, fcntl.F_GETFL)
    if more_bytes and limits[0] == resource.RLIM_INFINITY:
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + more_bytes, limits[1]))
    # The limit is on CPU time. A child of low priority may also wait long for a core, but not for ever.
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, seconds * (1 + int(sys.argv[1])))
    fcntl.fcntl(sys.stdin, fcntl.F_SETFL, flags | os.O_ASYNC)  # SIGIO, if the parent's end closes
    try:
        yield
    finally:
        fcntl.fcntl(sys.stdin, fcntl.F_SETFL, flags)
        for timer in (signal.ITIMER_PROF, signal.ITIMER_REAL):
            signal.setitimer(timer, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _serve() -> None:
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    answers.write(b"\n" + _READY)
    while True:
        answers.flush()
        seconds, more_bytes, function, arguments = pickle.load(sys.stdin.buffer)
        answer: Any
        try:
            with contained(), _limited(seconds, more_bytes):
                answer = function(*arguments)
        except FarmError as error:
            answer = error
        pickle.dump(answer, answers)
        del answer, arguments


if __name__ == "__main__":
    for number in (signal.SIGPIPE, signal.SIGALRM, signal.SIGPROF, signal.SIGIO):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor sends it to the parent too, which decides
    fcntl.fcntl(sys.stdin, fcntl.F_SETOWN, os.getpid())
    os.nice(int(sys.argv[1]))
    for name in sys.argv[2:]:
        pkgutil.resolve_name(name)()
    with suppress(EOFError):
        _serve()
