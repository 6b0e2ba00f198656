"""Bundles that are kept in FARM_HOME, so that compiling an unchanged model again is only a load.

A bundle follows from two things, and both are checked on every start:

- the bytes of the input and its external data, the options and our code, whose hash names a *note*;
- the plan and the artifacts that the farm serves. The note has the request to ask it again, and its answer.

The bundle's own name is a hash of both, so a note never leads to another process's different bundle. The
paths of a model's external files are kept too, since finding them would mean parsing it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_128, xxh3_128_hexdigest

from farm.cache.limits import LOW_WATER
from farm.client import folders
from farm.client.connection import is_remote
from farm.errors import FarmError, UsageError
from farm.home import file_digest, home
from farm.models.storage.witness import witness
from farm.protocol.messages import Report, Request
from farm.runtime.bundle import Bundle
from farm.runtime.files import replacing
from farm.runtime.targets import cpu_model, target_named

T = TypeVar("T")
Ask = Callable[[Request], Report | None]  # as `Farm.cached`

_PRIVATE = 0o600


class _Note(msgspec.Struct):
    request: Request  # with hashes for graphs
    answer: str
    kernels: list[str]
    artifacts: list[str]  # their digests
    witness: str | None = None  # of FARM_HOME's database, when that last gave the answer


def is_enabled() -> bool:
    if (setting := os.environ.get("FARM_KEEP_WEIGHTS", "").strip() or "1") not in ("0", "1"):
        raise UsageError(f'FARM_KEEP_WEIGHTS takes 0 or 1, not "{setting}"')
    return setting == "1"


class Prepared:
    """The place for the bundle of one input with one set of options. A fault in FARM_HOME is only a miss."""

    def __init__(self, input: Any, options: object) -> None:
        self._input, self._folder = input, folders.prepared(home())
        self._contents = _digest_of(input) if is_enabled() and code_digest() else ""
        self._key = self._contents and _hash(
            self._contents, options, target_named("host").name, cpu_model(), code_digest()
        )

    def load(self, ask: Ask) -> Bundle | None:
        listing = self._folder / f"{self._key}.paths"
        note_path = self._note_path(self._read(listing, list[str]) or ())
        if not (note := self._read(note_path, _Note)) or not (current := _confirmed(note, ask)):
            return None
        try:
            bundle = Bundle.read(_bundle_path(note_path, note))
        except FarmError:
            return None
        if current != note:
            with suppress(OSError):
                _write(note_path, current)
        for path in (listing, note_path, _bundle_path(note_path, note)):
            folders.mark_used(path)
        return bundle

    def keep(
        self, bundle: Bundle, request: Request, report: Report, data: Mapping[str, os.stat_result], ask: Ask
    ) -> None:
        """`data` has the input's external files, as `Source.data_files` does."""
        if not self._key or sum(x.nbytes for x in bundle.weights) > LOW_WATER * folders.room(home()):
            return
        listed = report.listing.artifacts
        note = _Note(request, _answer(report), sorted({x.kernel for x in listed}), [x.digest for x in listed])
        with suppress(OSError, FarmError):
            note_path = self._note_path(data)
            is_same = all(_identity((self._input.parent / x).stat()) == _identity(data[x]) for x in data)
            if not is_same or _digest_of(self._input) != self._contents:
                return  # it changed while it was being compiled
            if not (current := _confirmed(note, ask)):
                return  # nor would it be confirmed on the next start
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if old := self._read(note_path, _Note):
                _bundle_path(note_path, old).unlink(missing_ok=True)
            bundle.write(_bundle_path(note_path, note), _PRIVATE)
            _write(note_path, current)
            if data:
                _write(self._folder / f"{self._key}.paths", list(data))
            folders.trim_prepared(home())

    def _note_path(self, data: Iterable[str]) -> Path:
        digests = [(path, file_digest(self._input.parent / path)) for path in data]
        return self._folder / f"{_hash(self._key, digests)}.json"

    def _read(self, path: Path, kind: type[T]) -> T | None:
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            if self._key and self._folder.stat().st_uid == os.getuid():
                return msgspec.json.decode(path.read_bytes(), type=kind)
        return None


def _confirmed(note: _Note, ask: Ask) -> _Note | None:
    """The note with a fresh witness, if the farm still gives its answer."""
    # The witness is taken first, so that a change during the question is noticed the next time.
    seen = None if is_remote() else witness(home(), note.kernels, note.request.cpu, used=note.artifacts)
    if seen and seen == note.witness:
        return note
    if not (report := ask(note.request)) or _answer(report) != note.answer:
        return None
    return msgspec.structs.replace(note, witness=seen) if seen else note


def _bundle_path(note_path: Path, note: _Note) -> Path:
    return note_path.with_name(f"{_hash(note_path.name, note.answer)}.farm")


def _write(path: Path, value: object) -> None:
    with replacing(path, _PRIVATE) as file:
        file.write(msgspec.json.encode(value))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size


def _hash(*parts: object) -> str:
    return xxh3_128_hexdigest(ascii(parts).encode())


def _answer(report: Report) -> str:
    """A digest of all that a bundle runs from a report. A compiler that gives the same bytes keeps it."""
    artifacts = [(*x.key, x.digest) for x in report.listing.artifacts]
    return xxh3_128_hexdigest(msgspec.json.encode([[x.plan for x in report.outcomes], artifacts, report.abi]))


def _digest_of(input: Any) -> str:
    """Empty for an input whose bundle is not kept."""
    if isinstance(input, Path):
        return file_digest(input)
    if not isinstance(input, dict):  # which is one kernel, and has no weights
        with suppress(Exception):  # each version of protobuf refuses 2 GiB in its own way
            return "in memory " + xxh3_128_hexdigest(input.SerializeToString())
    return ""


@cache
def code_digest() -> str:
    """Of every file of this package. The fingerprints would do, but they leave out the readers.

    It is empty if one cannot be read.
    """
    import llvmlite  # only its version

    digest = xxh3_128(llvmlite.__version__.encode())
    for folder, subfolders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith((".py", ".ll")) and not x.startswith(".")):
            try:
                with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                    digest.update(file.read())
            except OSError:
                return ""
    return digest.hexdigest()
