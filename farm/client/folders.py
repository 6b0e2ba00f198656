"""Trimming the folders of FARM_HOME. A file's time of change is its last use."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from farm.cache.limits import HIGH_WATER, LOW_WATER

ARTIFACTS, SAVED_SUBMISSIONS = "artifacts", "receipts"
SUBMISSION_SECONDS = 30 * 86_400  # as long as a farm remembers a batch
_BLOCK = 512


def size(folder: Path) -> int:
    return sum(room for _, room, _ in _files(folder))


def trim(folder: Path, limit: float = math.inf, max_age: float = math.inf, *, dry_run: bool = False) -> int:
    """Remove the files that are too old, and the least recently used until it fits. Gives how many."""
    files, oldest = sorted(_files(folder)), time.time() - max_age
    total, removed = sum(room for _, room, _ in files), 0
    allowed = LOW_WATER * limit if total > HIGH_WATER * limit else total
    for used_at, room, path in files:
        if total <= allowed and used_at >= oldest:
            break
        with suppress(OSError):
            if not dry_run:
                Path(path).unlink()
            removed += 1
        total -= room
    return removed


def _files(folder: Path) -> list[tuple[float, int, str]]:
    """Each file's last use, size on disk and path. Other processes may be removing files meanwhile."""
    found = []
    with suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with suppress(OSError):
                status = file.stat(follow_symlinks=False)
                found.append((status.st_mtime, status.st_blocks * _BLOCK, file.path))
    return found
