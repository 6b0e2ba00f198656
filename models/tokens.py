"""Access tokens. Only their digests are stored; they are random, so a fast hash is enough."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, Row, exists, func, select

from farm.errors import FarmError, UsageError
from farm.ir.document import digest
from farm.models.storage.sql import now, prepared, upsert
from farm.models.tables import tokens


class Role(IntEnum):
    """A token's role. Each role includes the rights of those before it."""

    read = 1
    submit = 2
    admin = 3


class Holder(NamedTuple):
    name: str
    role: Role


def create(db: Connection, name: str, role: Role) -> str:
    """Create a token. A revoked token's name can be reused, and the new token then owns its batches."""
    token = f"farm_{secrets.token_urlsafe(32)}"
    fresh = {
        "digest": digest(pass_of(token).encode()),
        "role": role.name,
        "created_at": now(db),
        "revoked_at": None,
    }
    insert = upsert(db, tokens).values(name=_checked(name), **fresh)
    is_revoked = tokens.c.revoked_at.is_not(None)
    insert = insert.on_conflict_do_update(index_elements=["name"], set_=fresh, where=is_revoked)
    if not db.execute(insert.returning(tokens.c.name)).first():
        raise FarmError(f'there is a token named "{name}" already', hint="revoke it, or choose another name")
    return token


def revoke(db: Connection, name: str) -> None:
    change = tokens.update().values(revoked_at=func.coalesce(tokens.c.revoked_at, now(db)))
    if not db.execute(change.where(tokens.c.name == _checked(name))).rowcount:
        # Not repeated, as people paste the token itself here.
        raise FarmError("no token has that name", hint="`farm token list` shows the names")


def read_all(db: Connection) -> Sequence[Row[*tuple[Any, ...]]]:
    shown = select(tokens.c.name, tokens.c.role, tokens.c.created_at, tokens.c.revoked_at)
    return db.execute(shown.order_by(tokens.c.name)).all()


def any_created(db: Connection) -> bool:
    return bool(_any(db).scalar())


@prepared
def _any(_: Connection) -> Executable:
    return select(exists(select(tokens.c.name)))


def pass_of(token: str) -> str:
    """The value of a dashboard cookie.

    It does not reveal the token, and the stored digest does not reveal it.
    """
    return digest(token.encode())


def holder(db: Connection, token: str) -> Holder | None:
    return pass_holder(db, pass_of(token))


def pass_holder(db: Connection, its_pass: str) -> Holder | None:
    row = _valid(db, digest(its_pass.encode())).first()
    return Holder(row.name, Role[row.role]) if row else None


@prepared
def _valid(_: Connection, its_digest: str) -> Executable:
    return select(tokens).where(tokens.c.digest == its_digest, tokens.c.revoked_at.is_(None))


def _checked(name: str) -> str:
    if not re.fullmatch(r"[\w.@-]{1,64}", name, re.ASCII):
        raise UsageError("a token's name has 1 to 64 letters, digits and the signs . _ @ -")
    return name
