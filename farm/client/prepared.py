"""Bundles that are kept in FARM_HOME, so that compiling an unchanged model again is only a load.

A bundle follows from three things, and each is checked on every start:

- the input's bytes, the options and the code of this package, whose hash names a *note*;
- the input's external data, whose hashes are in the note;
- the plan and the artifacts that the farm serves. The note has the request to ask it again, and its answer.

The bundle's own name is a hash of all three, so a note never leads to another process's different bundle.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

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

Ask = Callable[[Request], Report | None]  # as `Farm.cached`

_PRIVATE = 0o600


class _Note(msgspec.Struct):
    request: Request  # with hashes for graphs
    answer: str
    data: dict[str, str]  # the digest of each external file, by its path from the model's folder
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
        self._input, self._began = input, time.time_ns()
        self._contents = _digest_of(input) if is_enabled() else ""
        machine = target_named("host").name, cpu_model()
        self._key = self._contents and _hash(self._contents, options, machine, _code_digest())
        self._folder = folders.prepared(home())

    def load(self, ask: Ask) -> Bundle | None:
        if not (note := self._read_note()) or self._data_digests(note.data) != note.data:
            return None
        if not self._is_current(note, ask):
            return None
        try:
            bundle = Bundle.read(self._bundle_path(note))
        except FarmError:
            return None
        for path in (self._note_path, self._bundle_path(note)):
            folders.mark_used(path)
        return bundle

    def keep(self, bundle: Bundle, request: Request, report: Report, data: Iterable[str], ask: Ask) -> None:
        """`data` has the paths of the input's external files, from its folder."""
        if not self._key or sum(x.nbytes for x in bundle.weights) > LOW_WATER * folders.room(home()):
            return
        listed = report.listing.artifacts
        kernels, digests = sorted({x.kernel for x in listed}), [x.digest for x in listed]
        note, old = (
            _Note(request, _answer(report), self._data_digests(data), kernels, digests),
            self._read_note(),
        )
        with suppress(OSError, FarmError):
            is_settled = all((self._input.parent / x).stat().st_ctime_ns < self._began for x in note.data)
            if not is_settled or _digest_of(self._input) != self._contents:
                return  # it changed while it was being read
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if old:
                self._bundle_path(old).unlink(missing_ok=True)
            bundle.write(self._bundle_path(note), _PRIVATE)
            self._write_note(note)
            if not is_remote():
                self._is_current(note, ask)  # for its witness
            folders.trim_prepared(home())

    def _is_current(self, note: _Note, ask: Ask) -> bool:
        # The witness is taken first, so that a change during the question is noticed the next time.
        seen = None if is_remote() else witness(home(), note.kernels, note.request.cpu, note.artifacts)
        if seen and seen == note.witness:
            return True
        if not (report := ask(note.request)) or _answer(report) != note.answer:
            return False
        if seen:
            with suppress(OSError):
                self._write_note(msgspec.structs.replace(note, witness=seen))
        return True

    def _data_digests(self, paths: Iterable[str]) -> dict[str, str]:
        return {path: file_digest(self._input.parent / path) for path in paths}

    @property
    def _note_path(self) -> Path:
        return self._folder / f"{self._key}.json"

    def _bundle_path(self, note: _Note) -> Path:
        return self._folder / f"{_hash(self._key, note.data, note.answer)}.farm"

    def _read_note(self) -> _Note | None:
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            if self._key and self._folder.stat().st_uid == os.getuid():
                return msgspec.json.decode(self._note_path.read_bytes(), type=_Note)
        return None

    def _write_note(self, note: _Note) -> None:
        with replacing(self._note_path, _PRIVATE) as file:
            file.write(msgspec.json.encode(note))


def _hash(*parts: object) -> str:
    return xxh3_128_hexdigest(ascii(parts).encode())


def _answer(report: Report) -> str:
    """A digest of all that a bundle takes from a report. A compiler that gives the same bytes keeps it."""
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
def _code_digest() -> str:
    """Of every file of this package. The fingerprints would do, but they leave out the readers."""
    import llvmlite  # only its version

    digest = xxh3_128(llvmlite.__version__.encode())
    for folder, subfolders, names in os.walk(Path(__file__).parents[1], followlinks=True):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(x for x in names if x.endswith((".py", ".ll")) and not x.startswith(".")):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (twice as fast)
                digest.update(file.read())
    return digest.hexdigest()
