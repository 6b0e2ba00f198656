"""FARM_HOME, and writing files there that other processes may be reading."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from farm.runtime.files import replacing


def home() -> Path:
    if folder := os.environ.get("FARM_HOME"):
        return Path(folder).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("kernel-farm")


def write_whole(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


def file_digest(path: Path) -> str:
    """A file's hash, or "" for something that cannot be read twice, such as a pipe."""
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return ""


def remove_damaged_copies() -> list[Path]:
    """Of the artifacts that were downloaded from a farm, each of which is named by its digest."""
    damaged = []
    for path in sorted((home() / "artifacts").glob("[!.]*")):
        with suppress(OSError):
            if hashlib.sha256(path.read_bytes()).hexdigest() != path.name:
                damaged.append(path)
                path.unlink()
    return damaged
