"""Runs the user's command, with a folder of our hooks ahead of its own Python packages."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from farm.errors import UsageError


def search_path(first: Path) -> str:
    """PYTHONPATH, with this folder in front."""
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))


def become(command: Sequence[str], hooks: Path, settings: Mapping[str, str]) -> NoReturn:
    """The process is replaced, so its signals and its exit code are the command's own."""
    environment = {**os.environ, **settings, "PYTHONPATH": search_path(hooks)}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environment)
    except (OSError, ValueError) as error:
        raise UsageError(f'cannot run "{command[0]}": {getattr(error, "strerror", error)}') from None
