"""A manifest is a request without its graphs. It identifies a repeat, and matches files to entries."""

from __future__ import annotations

import msgspec

from farm.models.queue import batches
from farm.models.storage.database import Database
from farm.protocol.messages import Manifest, Request, Submitted, Unread, hash_of, is_hash


def unpack(request: Request) -> tuple[dict[str, bytes], Manifest]:
    """The documents that a request holds, by hash, and the rest of it."""
    hashes = list(map(hash_of, request.graphs))
    documents = {key: bytes(x) for key, x in zip(hashes, request.graphs, strict=True) if not is_hash(x)}
    entries = [Submitted(x.name, hashes[x.graph], x.one_scope, x.target, x.dims) for x in request.entries]
    manifest = Manifest(
        entries,
        request.host,
        request.verify,
        request.cpu,
        request.tune_seconds,
        request.cpu_variants,
        request.unread,
    )
    return documents, manifest


def read(database: Database, batch: str) -> Manifest:
    with database.reading() as db:
        row, entries = batches.read(db, batch), batches.read_entries(db, batch)
        unread = [msgspec.convert(x.error | {"name": x.name}, Unread) for x in batches.read_unread(db, batch)]
    submitted = msgspec.convert(entries, list[Submitted], from_attributes=True)
    cpu = batches.cpu_of(row)
    return Manifest(submitted, row.host, row.verify, cpu.model, row.tune_seconds, cpu.variants, unread)
