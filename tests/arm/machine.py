"""An Arm machine, emulated by QEMU, with the Python that `python -m scripts.arm_root` fetches."""

import os
import pickle
import shutil
import subprocess
import sys
from contextlib import contextmanager

from farm.errors import FarmError
from scripts.arm_root import PROJECT, PYTHON, ROOT, SITE

QEMU = shutil.which("qemu-aarch64")
IS_PRESENT = bool(QEMU) and ROOT.exists()
HOW_TO_GET = "install qemu-user, and run `python -m scripts.arm_root`"


def python(*arguments, cpu="cortex-a53", **options):
    """A process, by default on a CPU with no optional extension, under a system with the largest pages."""
    settings = {
        "PYTHONHOME": str(ROOT / "usr"),
        "PYTHONPATH": os.pathsep.join([str(PROJECT), str(ROOT / SITE)]),
        "OPENBLAS_NUM_THREADS": "1",
    }
    machine = [QEMU, "-cpu", cpu, "-p", "65536", "-L", ROOT]
    command = [*machine, ROOT / "usr" / "bin" / f"python{PYTHON}", *arguments]
    return subprocess.Popen(command, env=os.environ | settings, cwd=PROJECT, **options)


@contextmanager
def arm_machine():
    """Gives `call(function, *arguments)`, which runs there. One process serves all: it starts slowly."""

    def call(*request):
        _send(request, process.stdin)
        if isinstance(answer := pickle.load(process.stdout), FarmError):
            raise answer
        return answer

    with python("-m", __name__, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield call
        finally:
            process.kill()


def _send(value, pipe):
    pickle.dump(value, pipe)
    pipe.flush()


def _serve():
    while sys.stdin.buffer.peek():
        function, *arguments = pickle.load(sys.stdin.buffer)
        try:
            _send(function(*arguments), sys.stdout.buffer)
        except FarmError as error:
            _send(error, sys.stdout.buffer)


if __name__ == "__main__":
    _serve()
