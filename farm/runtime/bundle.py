"""Bundles: a plan, its weights and its artifacts for each target, and the `.farm` file that holds them.

The file is a fixed prefix, a JSON header and data. The prefix has the header's SHA-256, and the header
has each artifact's. It also has a checksum of all the data, by XXH3, which unlike SHA-256 is about as
fast as reading the weights. Each piece of data is aligned, and is stored once however often it is used.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from farm.errors import FarmError
from farm.ir import Array
from farm.runtime import abi
from farm.runtime.files import WatchedFile, accessing, replacing
from farm.runtime.memory import aligned, dense
from farm.runtime.plan import Plan, Signature, Tensor, read_plan
from farm.runtime.targets import Target, baseline_of
from farm.versions import Format

_MAGIC = b"\x89FARM\r\n\x1a"
_PREFIX = struct.Struct("<8sIIQ32s")  # magic, version, ABI version, the header's size and its SHA-256
_REMAKE = "copy the bundle again, or build it again with farm submit"


@dataclass(frozen=True)
class Code:
    """One target's artifacts: the runner, which is empty for a GPU or a variant, and the kernels by hash."""

    runner: bytes
    kernels: Mapping[str, bytes]
    abi: int = abi.CONVENTION.newest  # the version of the calling convention that they follow


@dataclass(frozen=True)
class Bundle:
    signature: Signature
    plan: Plan
    weights: Sequence[Array]  # as `plan.weights`
    code: Mapping[str, Code]  # by target name
    requires: tuple[str, ...] = ()  # features of `FORMAT`
    file: WatchedFile | None = field(default=None, compare=False)  # if the weights are mapped from one

    def code_for(self, target: Target) -> Code:
        """All that a target runs. A variant takes what it lacks from its baseline."""
        base = self.code[baseline_of(target).name]
        return Code(base.runner, {**base.kernels, **self.code[target.name].kernels}, base.abi)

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
            if not (start := file.read(len(_MAGIC))):
                raise FarmError("the file is empty", hint=_REMAKE)
            if not _MAGIC.startswith(start):
                raise FarmError("not a bundle", hint="farm submit -o DIR makes a bundle from a model")
            pages = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            contents = np.frombuffer(pages, np.uint8)
            _, version, *_ = _PREFIX.unpack(prefix := bytes(_up_to(contents, _PREFIX.size)))
            watched = WatchedFile(file, lambda: _is_intact(contents, prefix))
            bundle = FORMAT.reader(version)(contents)
            return replace(bundle, file=watched) if bundle.weights else bundle


def _is_intact(contents: Array, prefix: bytes) -> bool:
    """Whether the file has the same prefix, and still matches the checksums that the prefix leads to."""
    with suppress(FarmError):
        return contents[: len(prefix)].tobytes() == prefix and bool(_decode(contents))
    return False


class _Artifact(msgspec.Struct):
    offset: int  # this and every other offset counts from the start of the data
    size: int
    sha256: str


class _StoredTarget(msgspec.Struct):
    runner: _Artifact
    kernels: dict[str, _Artifact]


class _Header(msgspec.Struct, omit_defaults=True):
    signature: Signature
    plan: msgspec.Raw  # which has a version of its own
    weights: list[int]  # offsets
    targets: dict[str, _StoredTarget]
    data_size: int
    data_xxh3: str
    requires: tuple[str, ...] = ()


def is_bundle(path: Path) -> bool:
    """Whether a file is a bundle, by its name (so that a damaged one counts) or else by its first bytes."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_MAGIC)) == _MAGIC:
            return True
    return path.suffix.lower() == ".farm"


def tensor_bytes(tensor: Tensor) -> int:
    """The size of a tensor of fixed shape."""
    return math.prod(map(int, tensor.shape)) * tensor.dtype.size


def tensor_view(tensor: Tensor, memory: Array, offset: int) -> Array:
    return np.ndarray(tuple(map(int, tensor.shape)), tensor.dtype.numpy, memory, offset)


def _encode(bundle: Bundle) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = []
    offsets: dict[bytes, int] = {}
    size = 0

    def store(data: bytes | memoryview) -> int:
        nonlocal size
        if (digest := xxhash.xxh3_128_digest(data)) not in offsets:
            offsets[digest] = size
            pieces.extend((data, bytes(aligned(len(data)) - len(data))))
            size += aligned(len(data))
        return offsets[digest]

    def artifact(data: bytes) -> _Artifact:
        return _Artifact(store(data), len(data), hashlib.sha256(data).hexdigest())

    targets = {
        name: _StoredTarget(
            artifact(code.runner), {k: artifact(code.kernels[k]) for k in sorted(code.kernels)}
        )
        for name, code in sorted(bundle.code.items())
    }
    weights = [store(dense(weight).reshape(-1).view(np.uint8).data) for weight in bundle.weights]
    checksum = xxhash.xxh3_128()
    for piece in pieces:
        checksum.update(piece)
    plan = msgspec.Raw(msgspec.json.encode(bundle.plan))
    header = msgspec.json.encode(
        _Header(bundle.signature, plan, weights, targets, size, checksum.hexdigest(), bundle.requires)
    )
    header = header.ljust(aligned(_PREFIX.size + len(header)) - _PREFIX.size)
    [convention] = {code.abi for code in bundle.code.values()}  # one farm built them all
    versions = FORMAT.version_for(bundle.requires), convention
    prefix = _PREFIX.pack(_MAGIC, *versions, len(header), hashlib.sha256(header).digest())
    return [prefix, header, *pieces]


def _decode(file: Array) -> Bundle:
    _, version, abi_version, header_size, digest = _PREFIX.unpack(_up_to(file, _PREFIX.size))
    abi.CONVENTION.reader(abi_version)
    start = _PREFIX.size + header_size
    text = _up_to(file, start)[_PREFIX.size :]
    if hashlib.sha256(text).digest() != digest:
        raise _damaged("its header does not match its SHA-256")
    try:
        header = msgspec.json.decode(text, type=_Header)
        FORMAT.reader(version, header.requires)
        plan = read_plan(bytes(header.plan))
    except msgspec.DecodeError as error:
        raise FarmError(
            f"the bundle's header is not understood: {error}", hint="upgrade kernel-farm"
        ) from None
    _up_to(file, start + header.data_size)
    data = file[start:]
    if xxhash.xxh3_128_hexdigest(data.data) != header.data_xxh3:
        raise _damaged("its weights and code do not match their checksum")

    def artifact(stored: _Artifact) -> bytes:
        contents = data[stored.offset : stored.offset + stored.size].tobytes()
        if hashlib.sha256(contents).hexdigest() != stored.sha256:
            raise _damaged("an artifact does not match its SHA-256")
        return contents

    def code(stored: _StoredTarget) -> Code:
        kernels = {key: artifact(x) for key, x in stored.kernels.items()}
        return Code(artifact(stored.runner), kernels, abi_version)

    weights = zip(plan.weights, header.weights, strict=True)
    return Bundle(
        header.signature,
        plan,
        [tensor_view(weight.tensor, data, offset) for weight, offset in weights],
        {name: code(target) for name, target in header.targets.items()},
        header.requires,
    )


# A reader takes the whole file.
FORMAT: Format[Callable[[Array], Bundle]] = Format(
    "bundle format", {1: _decode, 2: _decode}, {"state": 2, "ranks": 2, "random": 2}
)


def _up_to(file: Array, end: int) -> memoryview:
    if file.size < end:
        raise FarmError(f"the bundle is truncated: it ends at byte {file.size:,} of {end:,}", hint=_REMAKE)
    return file[:end].data


def _damaged(cause: str) -> FarmError:
    return FarmError(f"the bundle is damaged: {cause}", hint=_REMAKE)
