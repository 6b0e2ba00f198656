"""Trimming the folders of FARM_HOME. A file's last use is when it was last read or changed."""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from pathlib import Path

from farm.cache.limits import HIGH_WATER, LOW_WATER, size_limit

ARTIFACTS, SAVED_SUBMISSIONS = "artifacts", "receipts"
SUBMISSION_SECONDS = 30 * 86_400  # as long as a farm remembers a batch
_MAX_PREPARED_FILES = 2000  # since each compile that keeps a bundle lists them
_BLOCK = 512


def prepared(home: Path) -> Path:
    """This user's folder of prepared bundles. Several users may share a home, but not their weights."""
    return home / f"prepared-{os.getuid()}"


def room(home: Path, limit: float | None = None) -> float:
    """The bytes that prepared bundles may take: what the rest of the cache leaves of its limit."""
    return max(0, (size_limit() if limit is None else limit) - size(home) - size(home / ARTIFACTS))


def trim_prepared(
    home: Path, limit: float | None = None, max_age: float = math.inf, *, dry_run: bool = False
) -> int:
    if not prepared(home).exists():
        return 0
    return trim(prepared(home), room(home, limit), max_age, max_files=_MAX_PREPARED_FILES, dry_run=dry_run)


def mark_used(path: Path) -> None:
    """The time of change is left alone, as a program that maps the file would check all of it again."""
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def size(folder: Path) -> int:
    return sum(taken for _, taken, _ in _files(folder))


def trim(
    folder: Path,
    limit: float = math.inf,
    max_age: float = math.inf,
    *,
    max_files: float = math.inf,
    dry_run: bool = False,
) -> int:
    """Remove the files that are too old, and the least recently used until it fits. Gives how many."""
    files, oldest = sorted(_files(folder)), time.time() - max_age
    total, removed = sum(taken for _, taken, _ in files), 0
    allowed = LOW_WATER * limit if total > HIGH_WATER * limit else total
    for used_at, taken, path in files:
        if total <= allowed and used_at >= oldest and len(files) - removed <= max_files:
            break
        with suppress(OSError):
            if not dry_run:
                Path(path).unlink()
            removed += 1
        total -= taken
    return removed


def _files(folder: Path) -> list[tuple[float, int, str]]:
    """Each file's last use, size on disk and path. Other processes may be removing files meanwhile."""
    found = []
    with suppress(OSError), os.scandir(folder) as listing:
        for file in listing:
            with suppress(OSError):
                status = file.stat(follow_symlinks=False)
                found.append((max(status.st_atime, status.st_mtime), status.st_blocks * _BLOCK, file.path))
    return found
