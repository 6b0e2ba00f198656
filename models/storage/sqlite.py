"""The SQLite file in FARM_HOME: ways to open it, and what to do when it fails."""

from __future__ import annotations

import os
import shutil
import sqlite3
import tempfile
import weakref
from contextlib import closing, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, QueuePool, create_engine, event

from farm.errors import FarmError, Unwritable

OLDEST_VERSION = 3, 35  # the first with RETURNING
_WAIT_SECONDS = 120
_LOG_BYTES = 4 << 20  # what the write-ahead log is cut back to, after a large transaction
HOME_HINT = (
    "free some space, or set FARM_HOME to a folder that you can write, on a local disk; "
    "this one still serves what it has cached"
)
_SHARE_HINT = (
    "to share FARM_HOME, its owner runs `chmod -R g+w` and `chmod g+s` on it; or use one of your own"
)
RESCUE_HINT = (
    "it is damaged: `farm cache export FILE` saves whatever is whole; "
    "then delete farm.db*, and run `farm cache import FILE`"
)
RESTART_HINT = "it is damaged past rescue, but only a cache: delete it, and it will be built again"


class DatabaseDamaged(FarmError):
    """SQLite cannot make sense of some part of its file."""


_FAULTS: dict[str, tuple[type[FarmError], str]] = {
    **dict.fromkeys(("READONLY", "CANTOPEN", "PERM", "IOERR"), (Unwritable, HOME_HINT)),
    "FULL": (Unwritable, "free some space on its disk, and try again; what was cached is still there"),
    "BUSY": (FarmError, "another process has held it for minutes; resume or end that process"),
}


def explain(error: BaseException | None, message: str, source: str | None) -> FarmError:
    _, code, *_ = getattr(error, "sqlite_errorname", "SQLITE_ERROR").split("_")
    kind, hint = _FAULTS.get(code, (DatabaseDamaged, RESCUE_HINT))
    return kind(message, source=source, hint=hint)


def check_version() -> None:
    if sqlite3.sqlite_version_info < OLDEST_VERSION:
        raise FarmError(
            f"FARM_HOME needs SQLite {'.'.join(map(str, OLDEST_VERSION))} or later, "
            f"but this Python has {sqlite3.sqlite_version}",
            hint="use a Python that brings its own, as uv's and conda-forge's do; or set FARM_URL",
        )


def claim(path: Path) -> None:
    """Make the file if it is missing, and refuse one that this user may not write.

    SQLite would ignore the umask's leave for a group to write. Opened by a user who may only read, it would
    leave files beside the database that lock its owner out.
    """
    with suppress(OSError):  # SQLite will say what is wrong
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
    if path.exists() and not os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
        raise Unwritable(
            "cannot use the database: this user may not write it", source=str(path), hint=_SHARE_HINT
        )


@lru_cache(maxsize=4)
def shared_engine(path: Path, _process: int) -> Engine:
    """Kept for its compiled statements, which cost more than a kernel does. Closing drops connections."""
    return _engine(
        path,
        f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}; PRAGMA journal_size_limit = {_LOG_BYTES};"
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON",
    )


def reading_engine(path: Path) -> Engine:
    """For a file that cannot be opened as usual. It takes no lock and makes no file."""
    log = path.with_name(f"{path.name}-wal")
    # An immutable database's log is ignored. A log's index needs a file, unless the locking is exclusive.
    how = "vfs=unix-none" if log.is_file() and log.stat().st_size else "immutable=1"
    return _engine(
        path,
        "PRAGMA locking_mode = EXCLUSIVE; PRAGMA writable_schema = ON",  # the latter opens a truncated file
        creator=partial(
            sqlite3.connect, f"{path.absolute().as_uri()}?mode=ro&{how}", uri=True, check_same_thread=False
        ),
    )


def temporary_copy(db: Connection) -> Engine:
    """An engine for a copy of this database, which is deleted with the engine or when the process ends."""
    source: Any = db.connection.driver_connection
    try:
        path = Path(tempfile.mkdtemp(prefix="kernel-farm-")) / "farm.db"
        engine = _engine(path, "PRAGMA synchronous = OFF")
        weakref.finalize(engine, shutil.rmtree, path.parent, ignore_errors=True)
        with closing(sqlite3.connect(path)) as duplicate:
            source.backup(duplicate)
    except (OSError, sqlite3.Error) as error:
        raise Unwritable(f"cannot copy the database: {error}") from error
    return engine


def _engine(path: Path, pragmas: str, **options: Any) -> Engine:
    def configure(connection: Any, _record: object) -> None:
        connection.isolation_level = None  # we send BEGIN ourselves
        connection.text_factory = partial(str, errors="replace")  # damaged text fails its seal, not its query
        if not path.stat().st_size:  # so that the file can shrink. Later it is too late, and takes a lock.
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        try:
            connection.executescript(pragmas)
        except UnicodeDecodeError:  # of SQLite's own message, which quotes the damage
            raise sqlite3.DatabaseError("malformed database schema") from None

    url = URL.create("sqlite", database=str(path))
    engine = create_engine(url, hide_parameters=True, poolclass=QueuePool, max_overflow=-1, **options)
    event.listen(engine, "connect", configure)
    return engine
