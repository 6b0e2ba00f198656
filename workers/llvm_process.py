"""Running LLVM in a child process, so that its abort fails one kernel. Run as a module, it is that child.

The child only turns IR text into code. Its parent then need not load LLVM, so the child adds little more than
the start of a Python. It serves until its standard input closes.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.compiler.codegen import llvm
from farm.errors import FarmError

_READY = b"ready\n"
_SECONDS_TO_DIE = 5
_QUOTED_CHARACTERS = 400  # of what LLVM printed


class _Child:
    def __init__(self) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            process_group=0,  # Ctrl-C is the parent's to handle
        )
        self._has_started: bool | None = None
        self.is_usable = True

    def translate(self, request: llvm.Request) -> bytes:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        self.is_usable = False  # if this is interrupted, the answer stays in the pipe
        if self._has_started is None:
            self._has_started = _READY in answers  # line by line, as a `sitecustomize` may print too
        printed = os.fstat(self._errors.fileno()).st_size
        try:
            if self._has_started:
                pickle.dump(request, questions)
                questions.flush()
            answer: bytes | Exception = pickle.load(answers) if self._has_started else llvm.run_llvm(request)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise self._death(printed) from None
        self.is_usable = True
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _death(self, printed_before: int) -> FarmError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
        self._process.kill()  # in case it lives, and only its answer was garbled
        status = self._process.wait()
        self._errors.seek(printed_before)
        return FarmError(
            f"internal error: LLVM died with status {status}",
            details=self._errors.read(_QUOTED_CHARACTERS).decode(errors="replace").splitlines(),
            hint="this is a bug in Kernel Farm; please report it, with the input and the command",
        )

    @property
    def has_died(self) -> bool:
        return bool(self._has_started) and self._process.poll() is not None

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError), self._errors, self._process:
            pass


# By the id of their parent, since a forked process must not share them.
_idle: dict[int, list[_Child]] = {}


@atexit.register
def _close_idle() -> None:
    for child in _idle.pop(os.getpid(), ()):
        child.close()


def _take() -> _Child | None:
    """A child, or None where Python is embedded in a program that cannot start another."""
    with suppress(IndexError):
        while (child := _idle.setdefault(os.getpid(), []).pop()).has_died:
            child.close()
        return child
    with suppress(OSError):
        return _Child() if sys.executable and not hasattr(sys, "frozen") else None
    return None


@contextmanager
def isolated() -> Iterator[None]:
    """Run this block's calls to LLVM in a child, which is kept for the next block unless it fails."""
    child = _take()
    token = llvm.translator.set(child.translate if child else llvm.run_llvm)
    try:
        yield
    finally:
        llvm.translator.reset(token)
        if child and child.is_usable:
            _idle.setdefault(os.getpid(), []).append(child)
        elif child:
            child.close()


def _serve() -> None:
    llvm.binding()
    answers = sys.stdout.buffer
    answers.write(b"\n" + _READY)
    while True:
        answers.flush()
        request = pickle.load(sys.stdin.buffer)
        try:
            answer: bytes | Exception = llvm.run_llvm(request)
        except RuntimeError as error:  # the IR is invalid
            answer = error
        pickle.dump(answer, answers)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if our parent has died
    with suppress(EOFError):
        _serve()
