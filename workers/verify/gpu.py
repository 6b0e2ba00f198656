"""Verifying on a GPU, from a child process.

After a kernel's fault, CUDA refuses all work until its process ends, and once started it does not survive a
fork. So neither a worker nor a client's own process starts it for a verify job.
"""

from __future__ import annotations

from farm.errors import FarmError, Unverifiable
from farm.runtime.targets import Target
from farm.workers import fingerprints
from farm.workers.children import Child, Task


class GpuVerifier:
    """Verifies artifacts in a child process, which is replaced after any failure."""

    def __init__(self, seconds: float) -> None:
        """The child ends itself if one artifact takes this long."""
        self._task = Task("running it on the GPU", seconds)
        self._child: Child | None = None

    def verify(self, kernel: bytes, artifact: bytes, target: Target) -> str | None:
        """As `farm.workers.verify.verifier.verify`."""
        self._child, compiler = self._child or Child(), fingerprints.current().compiler
        try:
            fault = self._child.call(self._task, _verify, compiler, kernel, artifact, target)
        except FarmError as error:
            if not isinstance(error, Unverifiable):
                self.close()
            raise
        if fault:
            self.close()
        return fault

    def close(self) -> None:
        if self._child:
            self._child.close()
            self._child = None


def _verify(compiler: str, kernel: bytes, artifact: bytes, target: Target) -> str | None:
    from farm.workers.verify.verifier import verify

    if compiler != fingerprints.current().compiler:
        raise FarmError("Kernel Farm's files have changed since this worker began")
    return verify(kernel, artifact, target)
