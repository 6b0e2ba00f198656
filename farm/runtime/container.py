"""The bytes of a `.farm` file: a prefix, aligned pieces of data, and a directory of them.

The checksums only find damage. XXH64 is about as fast as reading the weights, and takes few lines of C.
"""

from __future__ import annotations

import hashlib
import struct
from typing import NamedTuple

import msgspec
import xxhash

from farm.errors import FarmError
from farm.ir import Array
from farm.runtime.memory import aligned

MAGIC = b"\x89FARM\r\n\x1a"
REMAKE = "copy the bundle again, or build it again with farm submit"
_VERSIONS = struct.Struct("<8xII")  # of the bundle format, and of the calling convention
_CHECKSUM = struct.Struct("<Q")  # of all that follows it, seeded with the versions' eight bytes
_EXTENT = struct.Struct("<QQ24x")  # the file's size, and where the directory starts, which ends the file
_CHECKED = _VERSIONS.size + _CHECKSUM.size
PREFIX_SIZE = _CHECKED + _EXTENT.size
_HEADER_1 = struct.Struct("<16xQ32s")  # version 1: the size of a JSON header, and its SHA-256


class Span(msgspec.Struct, frozen=True, array_like=True):
    offset: int  # from the start of the file
    size: int

    def of(self, file: Array) -> bytes:
        return file[self.offset : self.offset + self.size].tobytes()


class Writer:
    def __init__(self) -> None:
        self._pieces: list[bytes | memoryview] = []
        self._spans: dict[bytes, Span] = {}
        self._size = PREFIX_SIZE

    def store(self, data: bytes | memoryview) -> Span:
        """Equal pieces are stored once."""
        if (digest := xxhash.xxh3_128_digest(data)) not in self._spans:
            self._spans[digest] = Span(self._size, len(data))
            self._pieces += data, bytes(aligned(len(data)) - len(data))
            self._size += aligned(len(data))
        return self._spans[digest]

    def finish(self, directory: bytes, version: int, convention: int) -> list[bytes | memoryview]:
        versions = _VERSIONS.pack(version, convention)[len(MAGIC) :]
        rest = [_EXTENT.pack(self._size + len(directory), self._size), *self._pieces, directory]
        checksum = xxhash.xxh64(seed=int.from_bytes(versions, "little"))
        for piece in rest:
            checksum.update(piece)
        return [MAGIC, versions, _CHECKSUM.pack(checksum.intdigest()), *rest]


class Contents(NamedTuple):
    directory: memoryview
    data: Array  # what offsets count from


def versions(file: Array) -> tuple[int, int]:
    return _VERSIONS.unpack(_up_to(file, PREFIX_SIZE)[: _VERSIONS.size])


def open_version_2(file: Array) -> Contents:
    size, start = _EXTENT.unpack_from(file.data, _CHECKED)
    _up_to(file, size)
    seed = int.from_bytes(file[len(MAGIC) : _VERSIONS.size].data, "little")
    if (xxhash.xxh64_intdigest(file[_CHECKED:].data, seed),) != _CHECKSUM.unpack_from(
        file.data, _VERSIONS.size
    ):
        raise damaged("it does not match its checksum")
    return Contents(file[start:].data, file)


class _Header1(msgspec.Struct):
    data_size: int
    data_xxh3: str


def open_version_1(file: Array) -> Contents:
    size, digest = _HEADER_1.unpack_from(file.data)
    start = _HEADER_1.size + size
    text = _up_to(file, start)[_HEADER_1.size :]
    if hashlib.sha256(text).digest() != digest:
        raise damaged("its header does not match its SHA-256")
    header = msgspec.json.decode(text, type=_Header1)
    _up_to(file, start + header.data_size)
    if xxhash.xxh3_128_hexdigest(file[start:].data) != header.data_xxh3:
        raise damaged("its weights and code do not match their checksum")
    return Contents(text, file[start:])


def _up_to(file: Array, end: int) -> memoryview:
    if file.size < end:
        raise FarmError(f"the bundle is truncated: it ends at byte {file.size:,} of {end:,}", hint=REMAKE)
    return file[:end].data


def damaged(cause: str) -> FarmError:
    return FarmError(f"the bundle is damaged: {cause}", hint=REMAKE)
