"""Runs the user's command in an environment where MindSpore fuses ops and asks the farm for kernels."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import farm
from farm.client.wrapping import become, search_path
from farm.errors import FarmError
from farm.home import home

# The hook reads these two, but cannot import them.
FOLDER_VARIABLE = "FARM_MINDSPORE_FOLDER"
_SERVER_VARIABLE = "FARM_MINDSPORE_SERVER"
_FLAGS_VARIABLE = "MS_DEV_GRAPH_KERNEL_FLAGS"
_RUNS = "mindspore"


def run_with_mindspore(command: Sequence[str]) -> NoReturn:
    become(command, Path(__file__).with_name("hook"), _settings(_new_folder()))


def _settings(folder: Path) -> dict[str, str]:
    flags = os.environ.get(_FLAGS_VARIABLE, "")
    server = {
        "command": [sys.executable, "-P", "-m", "farm.client.mindspore.server"],
        # The script may change its folder, or its own search path.
        "environment": {"PYTHONPATH": search_path(Path(farm.__file__).parents[1]), "FARM_HOME": str(home())},
    }
    return {
        "MS_COMPILER_CACHE_PATH": str(folder),
        _FLAGS_VARIABLE: flags if "--opt_level" in flags else f"--opt_level=2 {flags}".strip(),
        FOLDER_VARIABLE: str(folder),
        _SERVER_VARIABLE: json.dumps(server),
    }


def _new_folder() -> Path:
    """MindSpore trusts any library in its folder, whatever built it, so each run starts with an empty one.

    A run keeps its folder locked.
    """
    remove_ended_runs()
    runs = home() / _RUNS
    try:
        runs.mkdir(parents=True, exist_ok=True)
        _lock(runs, fcntl.LOCK_EX)  # until the exec, so that nobody sees our folder unlocked
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=runs))
        os.set_inheritable(_lock(folder, fcntl.LOCK_SH), True)
    except OSError as error:
        raise FarmError(f"cannot write to it: {error.strerror}", source=str(runs)) from None
    return folder


def remove_ended_runs(*, dry_run: bool = False) -> int:
    """Remove the kernel folders of the runs that have ended, and return how many."""
    runs, ended = home() / _RUNS, 0
    with suppress(OSError), ExitStack() as locks:
        locks.callback(os.close, _lock(runs, fcntl.LOCK_EX))
        for folder in runs.iterdir():
            with suppress(OSError):
                locks.callback(os.close, _lock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
                if not dry_run:
                    shutil.rmtree(folder)
                ended += 1
    return ended


def _lock(folder: Path, kind: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, kind)
    return descriptor
