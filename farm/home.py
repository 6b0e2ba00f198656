"""FARM_HOME, and writing files there that other processes may be reading."""

from __future__ import annotations

import hashlib
import mmap
import os
from contextlib import suppress
from pathlib import Path

import xxhash

from farm.runtime.files import replacing

# Past its start, a file is mapped to hash it, which is four times as fast as reading it.
_READ_BYTES, _MAPPED_BYTES = 1 << 20, 32 << 20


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
            with path.open("rb") as file:
                digest = xxhash.xxh3_128(file.read(_READ_BYTES))
                size = os.fstat(file.fileno()).st_size
                for start in range(_READ_BYTES, size, _MAPPED_BYTES):
                    length, flags = min(_MAPPED_BYTES, size - start), mmap.MAP_SHARED | mmap.MAP_POPULATE
                    with mmap.mmap(file.fileno(), length, flags, mmap.PROT_READ, offset=start) as pages:
                        digest.update(pages)
                return digest.hexdigest()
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
