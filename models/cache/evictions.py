"""Which artifacts were removed, so that a later miss can say so.

It is a hash table of fixed size, where a newcomer replaces what it collides with, so it needs no gc.
"""

from __future__ import annotations

from collections.abc import Iterable
from hashlib import blake2b

from sqlalchemy import Connection, exists, select

from farm.models import compilers
from farm.models.storage.sql import upsert
from farm.models.tables import evictions

SLOTS = 16_384


def _mark(kernel: str, target: str, compiler: str) -> int:
    hashed = blake2b(f"{kernel} {target} {compiler}".encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), signed=True)


def note(db: Connection, removed: Iterable[tuple[str, str, str]]) -> None:
    """Record evicted artifacts, each given as a kernel, a target and a compiler."""
    if marks := {mark % SLOTS: mark for mark in (_mark(*key) for key in removed)}:
        insert = upsert(db, evictions)
        insert = insert.on_conflict_do_update(index_elements=["slot"], set_={"mark": insert.excluded.mark})
        db.execute(insert, [{"slot": slot, "mark": mark} for slot, mark in sorted(marks.items())])


def is_noted(db: Connection, kernel: str, target: str, compiler: str) -> bool:
    mark = _mark(kernel, target, compilers.fingerprint(compiler, target))
    return bool(db.scalar(select(exists().where(evictions.c.slot == mark % SLOTS, evictions.c.mark == mark))))
