"""Running programs on NVIDIA GPUs."""

from __future__ import annotations

import ctypes
import logging
import sys
from functools import cache

from farm.runtime.targets import TARGETS, Target

LIBRARY = "libcuda.so.1"
_PROBE_SECONDS = 60.0
_PROBE = """
from farm.errors import FarmError
from farm.runtime.cuda.device import Device
try:
    print(Device().capability)
except FarmError as error:
    raise SystemExit(error)
"""

_log = logging.getLogger(__name__)


def targets_up_to(capability: int) -> tuple[Target, ...]:
    """The targets that a GPU of this capability runs, best first. PTX also runs on newer GPUs."""
    return tuple(x for x in reversed(TARGETS.values()) if 0 < x.capability <= capability)


@cache
def usable_targets() -> tuple[Target, ...]:
    """What this machine's GPU runs, best first. If it has a driver that cannot be used, the log says why.

    Another process asks the driver, because one that has started it cannot fork children that use it.
    """
    try:
        ctypes.CDLL(LIBRARY)
    except OSError:
        return ()
    import subprocess

    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        answer = subprocess.check_output(command, stderr=subprocess.PIPE, text=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        reason = f"its driver did not answer in {_PROBE_SECONDS:g} s"
    except subprocess.CalledProcessError as error:
        reason = " ".join(error.stderr.split()) or f"asking its driver ended with status {error.returncode}"
    else:
        return targets_up_to(int(answer))
    _log.warning("the GPU cannot be used: %s", reason)
    return ()
