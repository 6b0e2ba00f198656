"""Bundles: a plan, its weights and its code for each target, and the `.farm` file that holds them.

A file has all that a loader needs ready to run: the bytecode, and each CPU target's linked code. It also
keeps the plan and the artifacts that those were made from, for GPUs, profiles and tools.
docs/reference/bundles.md describes the format.
"""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np

from farm.errors import FarmError
from farm.ir import Array
from farm.ir.lazy import cached_property
from farm.runtime import abi, container
from farm.runtime.bytecode import Bytecode
from farm.runtime.code import Code, Linked, LinkedCode
from farm.runtime.container import MAGIC, PREFIX_SIZE, REMAKE, Span
from farm.runtime.files import WatchedFile, accessing, replacing
from farm.runtime.memory import allocate, dense
from farm.runtime.plan import Plan, Signature, Tensor, read_plan
from farm.runtime.targets import BUILDABLE, Target, baseline_of
from farm.versions import Format

_MAPPED_BYTES = 1 << 20  # a smaller file is read, which spares each run the check that it is unchanged


class Provenance(msgspec.Struct, frozen=True):
    """What the farm knew of one target's kernels when the bundle was made."""

    verified: int
    tuned: int


@dataclass(frozen=True)
class _Ready:
    """What a file holds of the results of assembling and linking."""

    bytecode: Bytecode
    code: Mapping[str, LinkedCode]


@dataclass(frozen=True)
class Bundle:
    signature: Signature
    plan: Plan
    weights: Sequence[Array]  # as `plan.weights`
    code: Mapping[str, Code]  # by target name
    requires: tuple[str, ...] = ()  # features of `FORMAT`
    provenance: Mapping[str, Provenance] = field(default_factory=dict)  # by target name
    file: WatchedFile | None = field(default=None, compare=False)  # if the weights are mapped from one
    ready: _Ready | None = field(default=None, compare=False)

    @property
    def abi(self) -> int:
        [convention] = {code.abi for code in self.code.values()}  # one farm built them all
        return convention

    @property
    def version(self) -> int:
        """Of the file that it was read from."""
        return _FIRST_LINKED if self.ready else 1

    @cached_property
    def bytecode(self) -> Bytecode:
        if self.ready:
            return self.ready.bytecode
        from farm.runtime.assembler import assemble

        return assemble(self.plan, self.signature, self.abi)

    def linked(self, target: Target) -> LinkedCode:
        """All that a CPU target runs. A variant takes what it lacks from its baseline."""
        if self.ready and target.name in self.ready.code:
            return self.ready.code[target.name]
        base = self.code[baseline_of(target).name]
        whole = replace(base, kernels={**base.kernels, **self.code[target.name].kernels})
        return whole.linked(self.plan.main.kernels, target)

    def write(self, path: str | os.PathLike[str], mode: int = 0o666) -> None:
        """Write the bundle atomically. An old file is replaced, so programs loaded from it keep running."""
        if self.file:
            self.file.check()
        with accessing(path, "write", "bundle"), replacing(Path(path).expanduser(), mode) as file:
            file.writelines(_encode(self))

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Bundle:
        """Read a bundle and check every byte. The weights are memory-mapped, so processes share them."""
        with accessing(path, "read", "bundle"), Path(path).expanduser().open("rb") as file:
            if not (start := file.read(len(MAGIC))):
                raise FarmError("the file is empty", hint=REMAKE)
            if not MAGIC.startswith(start):
                raise FarmError("not a bundle", hint="farm submit -o DIR makes a bundle from a model")
            pages = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            contents = np.frombuffer(pages, np.uint8)
            if contents.size < _MAPPED_BYTES:
                (copy := allocate(contents.size))[:] = contents
                return _decode(copy)
            prefix = contents[:PREFIX_SIZE].tobytes()
            watched = WatchedFile(file, lambda: _is_intact(contents, prefix))
            return replace(_decode(contents), file=watched)


def _is_intact(contents: Array, prefix: bytes) -> bool:
    """Whether the file has the same prefix, and still matches the checksums that the prefix leads to."""
    with suppress(FarmError):
        return contents[: len(prefix)].tobytes() == prefix and bool(_decode(contents))
    return False


def is_bundle(path: Path) -> bool:
    """Whether a file is a bundle, by its name (so that a damaged one counts) or else by its first bytes."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return True
    return path.suffix.lower() == ".farm"


def tensor_bytes(tensor: Tensor) -> int:
    """The size of a tensor of fixed shape."""
    return math.prod(map(int, tensor.shape)) * tensor.dtype.size


def tensor_view(tensor: Tensor, memory: Array, offset: int) -> Array:
    return np.ndarray(tuple(map(int, tensor.shape)), tensor.dtype.numpy, memory, offset)


class _Artifact(msgspec.Struct):
    offset: int
    size: int


class _Artifacts(msgspec.Struct):
    runner: _Artifact
    kernels: dict[str, _Artifact]


class _Source(msgspec.Struct, omit_defaults=True):
    """What the bundle was linked from, in JSON. It is all the header that version 1 has."""

    signature: Signature
    plan: msgspec.Raw  # which has a version of its own
    weights: list[int]  # offsets
    targets: dict[str, _Artifacts]
    provenance: dict[str, Provenance] = {}


class _Image(msgspec.Struct, array_like=True):
    span: Span
    entries: tuple[int, ...]


class _Target(msgspec.Struct, array_like=True):
    name: str
    images: tuple[_Image, ...]  # the runner and the kernels, or none for a GPU


class _Requirements(msgspec.Struct, array_like=True):
    requires: tuple[str, ...]


class _Directory(_Requirements, array_like=True):
    targets: list[_Target]
    bytecode: Bytecode
    weights: list[Span]
    source: Span


def _encode(bundle: Bundle) -> list[bytes | memoryview]:
    writer = container.Writer()

    def artifact(data: bytes) -> _Artifact:
        return _Artifact(*msgspec.structs.astuple(writer.store(data)))

    def images(name: str) -> tuple[_Image, ...]:
        linked = bundle.ready.code.get(name) if bundle.ready else None
        if name in BUILDABLE and not BUILDABLE[name].is_gpu:
            linked = bundle.linked(BUILDABLE[name])
        return tuple(_Image(writer.store(x.image), x.entries) for x in linked or ())

    weights = [writer.store(dense(weight).reshape(-1).view(np.uint8).data) for weight in bundle.weights]
    targets = [_Target(name, images(name)) for name in sorted(bundle.code)]
    artifacts = {
        name: _Artifacts(artifact(code.runner), {k: artifact(code.kernels[k]) for k in sorted(code.kernels)})
        for name, code in sorted(bundle.code.items())
    }
    plan, offsets = msgspec.Raw(msgspec.json.encode(bundle.plan)), [x.offset for x in weights]
    source = _Source(bundle.signature, plan, offsets, artifacts, dict(sorted(bundle.provenance.items())))
    stored = writer.store(msgspec.json.encode(source))
    directory = _Directory(bundle.requires, targets, bundle.bytecode, weights, stored)
    version = max(FORMAT.version_for(bundle.requires), _FIRST_LINKED)
    return writer.finish(msgspec.msgpack.encode(directory), version, bundle.abi)


def _decode(file: Array) -> Bundle:
    version, convention = container.versions(file)
    read = FORMAT.reader(version)
    abi.CONVENTION.reader(convention)
    try:
        return read(file)
    except (msgspec.DecodeError, TypeError, ValueError):  # the last two are for a weight out of bounds
        raise container.damaged("its directory is malformed") from None


def _read_version_1(file: Array) -> Bundle:
    header, data = container.open_version_1(file)
    return _from_source(header, data, container.versions(file)[1])


def _read_version_2(file: Array) -> Bundle:
    text, data = container.open_version_2(file)
    version, convention = container.versions(file)
    FORMAT.reader(version, msgspec.msgpack.decode(text, type=_Requirements).requires)
    directory = msgspec.msgpack.decode(text, type=_Directory)
    code = {
        target.name: LinkedCode(*(Linked(x.span.of(data), x.entries) for x in target.images))
        for target in directory.targets
        if target.images
    }
    bundle = _from_source(directory.source.of(data), data, convention)
    return replace(bundle, requires=directory.requires, ready=_Ready(directory.bytecode, code))


def _from_source(text: bytes | memoryview, data: Array, convention: int) -> Bundle:
    source = msgspec.json.decode(text, type=_Source)
    plan = read_plan(bytes(source.plan))

    def artifact(stored: _Artifact) -> bytes:
        return Span(stored.offset, stored.size).of(data)

    code = {
        name: Code(artifact(x.runner), {key: artifact(y) for key, y in x.kernels.items()}, convention)
        for name, x in source.targets.items()
    }
    weights = [
        tensor_view(x.tensor, data, offset) for x, offset in zip(plan.weights, source.weights, strict=True)
    ]
    return Bundle(source.signature, plan, weights, code, provenance=source.provenance)


_FIRST_LINKED = 2
# A reader takes the whole file.
FORMAT: Format[Callable[[Array], Bundle]] = Format("bundle format", {1: _read_version_1, 2: _read_version_2})
