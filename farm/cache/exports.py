"""The cache as one file: a fixed prefix, then a gzip stream of frames.

The prefix has the stream's SHA-256. A frame is its size, then a MessagePack list of records of one kind.
"""

from __future__ import annotations

import gzip
import hashlib
import os
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from sqlalchemy import Row, Table

from farm.errors import FarmError
from farm.models import compilers
from farm.models.cache import checksums, records
from farm.models.cache.records import Record
from farm.models.storage import scan
from farm.models.storage.database import Database
from farm.runtime.files import accessing, replacing
from farm.versions import Format
from farm.workers.fingerprints import Fingerprints

# A reader decodes one frame to today's records.
FORMAT: Format[Callable[[bytes], list[Record]]] = Format(
    "export format", {1: msgspec.msgpack.Decoder(list[Record]).decode}
)
_MAGIC = b"\x89FARMX\r\n"
_PREFIX = struct.Struct("<8sI32s")  # magic, version, the SHA-256 of all that follows
_SIZE = struct.Struct("<I")
_FRAME_BYTES = 1 << 20  # a frame ends with the record that passes this
_MAX_FRAME_BYTES = 1 << 30
_AGAIN = "nothing was imported; copy the file again, or make it again with farm cache export"


@dataclass
class Exported:
    counts: Counter[str] = field(default_factory=Counter)  # by table
    damaged: int = 0  # rows that were left out
    salvaged: bool = False  # the database is damaged, so rows may be missing that nobody can count


@dataclass
class Imported:
    counts: Counter[str] = field(default_factory=Counter)  # by table
    new_artifacts: int = 0
    other_compilers: Counter[str] = field(default_factory=Counter)  # their artifacts


def write(database: Database, path: Path) -> Exported:
    done = Exported()
    with (
        database.reading(transaction=True) as db,
        accessing(path, "write", "export"),
        replacing(path) as file,
    ):
        done.salvaged = not scan.is_intact(db)
        rows = scan.salvaged if done.salvaged else scan.in_order
        file.seek(_PREFIX.size)
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as stream:
            for kind, table in records.TABLES.items():
                for frame in _frames(_whole_records(kind, table, rows(db, table), done)):
                    stream.write(_SIZE.pack(len(frame)) + frame)
        if not any(done.counts.values()) and path.exists():
            hint = "check FARM_HOME, or delete the file first"
            raise FarmError("there is nothing to export, so it is left as it is", source=str(path), hint=hint)
        db.rollback()  # SQLite refuses to commit once it has met damage
        file.flush()
        with Path(file.name).open("rb") as written:
            checksum = _checksum(written)
        os.pwrite(file.fileno(), _PREFIX.pack(_MAGIC, FORMAT.version_for(()), checksum), 0)
        os.fsync(file.fileno())  # its source may be deleted next
    return done


def _whole_records(
    kind: type[Record], table: Table, rows: Iterable[Row[*tuple[Any, ...]]], done: Exported
) -> Iterator[Record]:
    for row in rows:
        values = [kind.__struct_config__.tag, *(getattr(row, name) for name in kind.__struct_fields__)]
        try:
            record = msgspec.convert(values, kind) if checksums.is_whole(table, row) else None
        except msgspec.ValidationError:
            record = None
        if record:
            done.counts[table.name] += 1
            yield record
        else:
            done.damaged += 1


def _frames(of_a_kind: Iterable[Record]) -> Iterator[bytes]:
    held: list[msgspec.Raw] = []
    size = 0
    for record in of_a_kind:
        held.append(msgspec.Raw(msgspec.msgpack.encode(record)))
        size += len(held[-1])
        if size >= _FRAME_BYTES:
            yield msgspec.msgpack.encode(held)
            held, size = [], 0
    if held:
        yield msgspec.msgpack.encode(held)


def merge(database: Database, path: Path, ours: Fingerprints) -> Imported:
    """Check a whole export and then import it, in one transaction per frame so that batches can go on."""
    done = Imported()
    with accessing(path, "read", "export"), path.open("rb") as file:
        decode = _check(file)
        for frame in _read_frames(file, decode):
            # Another planner's plan may not even decode, and takes little time to make again.
            usable = [x for x in frame if not isinstance(x, records.PlanRecord) or x.planner == ours.planner]
            if not usable:
                continue
            with database.writing() as db:
                done.new_artifacts += records.merge(db, usable)
            done.counts[records.TABLES[type(usable[0])].name] += len(usable)
            builders = (x.compiler for x in usable if isinstance(x, records.ArtifactRecord))
            done.other_compilers.update(x for x in builders if x not in compilers.fingerprints(ours.compiler))
        # Merge the documents again: gc may have removed one before the rows that refer to it arrived.
        for frame in takewhile(_has_documents, _read_frames(file, decode)):
            with database.writing() as db:
                records.merge(db, frame)
    return done


def _has_documents(frame: list[Record]) -> bool:
    return any(isinstance(x, records.GraphRecord | records.KernelRecord) for x in frame)


def _check(file: BinaryIO) -> Callable[[bytes], list[Record]]:
    """Fail unless the export is whole, and return the reader of its frames."""
    if not file.seekable():
        raise FarmError("an export is read twice, so it cannot come from a pipe", hint="save it as a file")
    prefix = file.read(_PREFIX.size)
    if not _MAGIC.startswith(prefix[: len(_MAGIC)]):
        raise FarmError(
            "not an export of a cache",
            hint="farm cache export makes one; copy it as binary, and unpack it if zipped",
        )
    if len(prefix) < _PREFIX.size:
        raise FarmError("the export is truncated" if prefix else "the file is empty", hint=_AGAIN)
    _, version, checksum = _PREFIX.unpack(prefix)
    decode = FORMAT.reader(version)
    if _checksum(file) != checksum:
        raise FarmError("the export is damaged or truncated: it does not match its SHA-256", hint=_AGAIN)
    return decode


def _checksum(file: Any) -> bytes:
    file.seek(_PREFIX.size)
    return hashlib.file_digest(file, "sha256").digest()


def _read_frames(file: BinaryIO, decode: Callable[[bytes], list[Record]]) -> Iterator[list[Record]]:
    file.seek(_PREFIX.size)
    try:
        with gzip.GzipFile(fileobj=file) as stream:
            while head := stream.read(_SIZE.size):
                [size] = _SIZE.unpack(head)
                if size > _MAX_FRAME_BYTES:
                    raise ValueError(f"a frame has {size:,} bytes")
                frame = decode(stream.read(size))
                if len(set(map(type, frame))) > 1:
                    raise ValueError("a frame has records of several kinds")
                yield frame
    except (ValueError, EOFError, struct.error, zlib.error, gzip.BadGzipFile, msgspec.DecodeError) as error:
        raise FarmError(f"the export is not understood: {error}", hint="upgrade kernel-farm") from None
