"""Verifying on a GPU, from a child process. Run as a module, it is that child.

After a kernel's fault, CUDA refuses all work until its process ends, and once started it does not survive a
fork. So neither a worker nor a client's own process starts it for a verify job.
"""

from __future__ import annotations

import pickle
import signal
import subprocess
import sys
from contextlib import suppress

from farm.errors import FarmError, Unverifiable, contained
from farm.runtime.targets import Target
from farm.workers import fingerprints


class GpuVerifier:
    """Verifies artifacts in a child process, which is replaced after any failure."""

    def __init__(self, seconds: float) -> None:
        """The child ends itself if one artifact takes this long, even if we have died."""
        self._seconds = seconds
        self._child: subprocess.Popen[bytes] | None = None

    def verify(self, kernel: bytes, artifact: bytes, target: Target) -> str | None:
        """As `farm.workers.verify.verifier.verify`."""
        child = self._child = self._child or self._start()
        assert child.stdin and child.stdout
        try:
            pickle.dump((kernel, artifact, target), child.stdin)
            child.stdin.flush()
            answer: str | FarmError | None = pickle.load(child.stdout)
        except (BrokenPipeError, EOFError):
            answer = FarmError(f"the process that ran it on the GPU died or hung, with status {child.wait()}")
        if answer is not None and not isinstance(answer, Unverifiable):
            self.close()
        if isinstance(answer, FarmError):
            raise answer
        return answer

    def close(self) -> None:
        if self._child:
            self._child.kill()
            self._child.communicate()
            self._child = None

    def _start(self) -> subprocess.Popen[bytes]:
        from farm.workers.local import invocation

        command, environment = invocation(__name__, str(self._seconds), fingerprints.current().compiler)
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0
        )


def _answer(seconds: float) -> None:
    from farm.workers.verify.verifier import verify

    answer: str | FarmError | None
    question = pickle.load(sys.stdin.buffer)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with contained():
            answer = verify(*question)
    except FarmError as error:
        answer = error
    signal.setitimer(signal.ITIMER_REAL, 0)
    pickle.dump(answer, sys.stdout.buffer)
    sys.stdout.flush()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # leave quietly if our parent has died
    if sys.argv[2] != fingerprints.current().compiler:
        sys.exit("error: Kernel Farm's files have changed since this worker began")
    with suppress(EOFError):
        while True:
            _answer(float(sys.argv[1]))
