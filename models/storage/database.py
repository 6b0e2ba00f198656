"""Connections and transactions, and setting a database up on first use."""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Any

from sqlalchemy import (
    URL,
    Column,
    Connection,
    Engine,
    MetaData,
    String,
    Table,
    create_engine,
    inspect,
    select,
    text,
)
from sqlalchemy.exc import DBAPIError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from farm.errors import FarmError, Unwritable
from farm.models import cache
from farm.models.cache import checksums
from farm.models.storage import listeners, sqlite
from farm.models.storage.sql import NOTIFICATIONS, Channel, advisory_lock
from farm.models.tables import REVISION, metadata

_POSTGRESQL_DEFAULTS = {
    "application_name": "kernel-farm",
    "client_encoding": "utf8",  # a database made under LANG=C would give bytes for text
    # Without these, a connection to a host that has vanished waits for hours.
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "20000",
}
STALL_SECONDS = 15  # PostgreSQL ends a writer that is silent for so long, and so frees its locks
_URL_HINT = "write it as postgresql://USER:PASSWORD@HOST/NAME, with any special characters percent-encoded"

# Alembic's own table, used directly because importing Alembic takes longer than most builds.
_version = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


class DatabaseUnavailable(FarmError):
    """The database is out of reach, or gave a transaction up. Trying again may succeed."""


def _postgresql_url(text: str) -> URL:
    """libpq reads it, so it may name several hosts. No message quotes it, as it holds a password."""
    import psycopg

    settings: dict[str, Any] = {}
    # After a bare "@" in a password, the rest of it would be shown as the host.
    if (scheme := re.match(r"postgres(ql(\+psycopg)?)?://", text)) and text.count("@") <= 1:
        with suppress(psycopg.Error, UnicodeError):
            settings = psycopg.conninfo.conninfo_to_dict(f"postgresql://{text[scheme.end() :]}")
            settings = _POSTGRESQL_DEFAULTS | settings
    if not settings or not re.fullmatch("[0-9,]*", settings.get("port", "")):
        raise FarmError("the database's URL is not a PostgreSQL URL", hint=_URL_HINT)
    user, password, name = (settings.pop(key, None) for key in ("user", "password", "dbname"))
    if "," not in (port := settings.get("port", "")):  # libpq gives one port to every host
        settings["port"] = ",".join([port] * len(settings.get("host", "").split(",")))
    return URL.create("postgresql+psycopg", user, password, database=name, query=settings)


def _name_of(url: URL) -> str:
    hosts, ports = (str(url.query.get(key, "")).split(",") for key in ("host", "port"))
    places = ",".join(f"{host}:{port}".rstrip(":") for host, port in zip(hosts, ports, strict=False))
    return f"postgresql://{places}/{url.database or ''}"


class Database:
    def __init__(self, engine: Engine, refusal: FarmError | None = None) -> None:
        """If `refusal` is given, the database is read-only, and that error says why."""
        self._refusal = refusal
        self._engine, url = engine, engine.url
        self.is_sqlite = self._engine.dialect.name == "sqlite"
        self._name = url.database if self.is_sqlite else _name_of(url)
        self._subscriptions = ExitStack()
        self._idle: list[Connection] = []  # SQLite's, since a trip through the pool costs as much as a query

    @classmethod
    def from_url(cls, text: str, connections: int = 10) -> Database:
        """A farm's PostgreSQL database. Nothing is connected or set up yet."""
        engine = create_engine(
            _postgresql_url(text),
            hide_parameters=True,
            pool_size=connections,
            max_overflow=0,
            pool_use_lifo=True,
            isolation_level="AUTOCOMMIT",  # we send BEGIN ourselves
            # PgBouncer would lose a prepared statement, and its plan would not follow a table's growth.
            connect_args={"prepare_threshold": None},
        )
        return cls(engine)

    @classmethod
    def in_folder(cls, home: Path) -> Database:
        """The SQLite database in `home`, ready for use or, failing that, for reading."""
        sqlite.check_version()
        path = home / "farm.db"
        database = cls(sqlite.shared_engine(path, os.getpid()))
        try:
            home.mkdir(parents=True, exist_ok=True)
            folder = os.open(home, os.O_RDONLY)
        except OSError as error:
            raise FarmError(
                f"cannot make it a folder: {error.strerror}",
                source=str(home),
                hint="set FARM_HOME to a folder that you can write, on a local disk",
            ) from None
        try:
            # SQLite fails, rather than waits, when two processes switch a new file to WAL at once.
            fcntl.flock(folder, fcntl.LOCK_EX)
            sqlite.claim(path)
            database.upgrade()
        except FarmError as error:
            database.close()  # or the shared engine would hold on to this file, even once it is replaced
            if not isinstance(error, Unwritable | sqlite.DatabaseDamaged):
                raise
            return cls._only_for_reading(path, error)
        finally:
            os.close(folder)
        return database

    @classmethod
    def _only_for_reading(cls, path: Path, refusal: FarmError) -> Database:
        database = cls(sqlite.reading_engine(path), refusal)
        with suppress(Unwritable, sqlite.DatabaseDamaged):
            with database.reading() as db:
                revision = database._revision(db)
            if revision == REVISION:
                return database
            if revision:
                with closing(database):
                    return database._upgraded_copy(refusal)
        database.close()
        if isinstance(refusal, sqlite.DatabaseDamaged):
            refusal.hint = sqlite.RESTART_HINT
        raise refusal

    def _upgraded_copy(self, refusal: FarmError) -> Database:
        """A temporary, read-only copy of an old SQLite database that cannot be upgraded where it is."""
        with self.outside_transactions() as db:
            duplicate = Database(sqlite.temporary_copy(db))
        duplicate.upgrade()
        duplicate._refusal, duplicate._name = refusal, self._name
        return duplicate

    def reading(self, *, transaction: bool = False) -> AbstractContextManager[Connection]:
        """Each query has a snapshot of its own. Cursors and settings need a `transaction`."""
        return self._transaction("BEGIN" if transaction else None)

    def writing(self, *, durable: bool = True) -> AbstractContextManager[Connection]:
        """A commit that is not `durable` does not wait for the disk, and so may be undone by a crash."""
        if self._refusal:
            raise copy(self._refusal)
        # A deferred SQLite transaction that reads and then writes fails at once if it was overtaken.
        return self._transaction(
            "BEGIN IMMEDIATE"
            if self.is_sqlite
            else f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s'"
            + "; SET LOCAL synchronous_commit = off" * (not durable)
        )

    def end_stalled_writers(self, seconds: float = STALL_SECONDS) -> int:
        """End our sessions that hold locks while their clients are silent, and count them.

        PostgreSQL's own limit misses a client that froze while it sent the rows of one `executemany`.
        """
        query = text("""
            SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
            WHERE (datname, usename, application_name)
                    = (current_database(), current_user, current_setting('application_name'))
                AND backend_xid IS NOT NULL AND wait_event = 'ClientRead'
                AND state_change < now() - make_interval(secs => :seconds)
        """)
        with self.reading() as db:
            return int(db.execute(query, {"seconds": seconds}).scalar_one())

    @contextmanager
    def _transaction(self, opening: str | None) -> Iterator[Connection]:
        with self._explained():
            try:
                db = self._idle.pop()
            except IndexError:
                db = self._engine.connect()
            try:
                if opening:
                    db.exec_driver_sql(opening)
                yield db
                db.commit()
                damage, notifications = checksums.take_noted(db), db.info.pop(NOTIFICATIONS, ())
            except BaseException:
                db.close()  # which rolls back
                raise
            if self.is_sqlite:
                self._idle.append(db)
            else:
                db.close()
        listeners.tell_in_process(self._name, notifications)
        if damage:
            with suppress(Unwritable), self.writing() as db:
                cache.exclude_writers(db)
                cache.remove_damaged(db, damage)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PoolTimeoutError as error:
            raise DatabaseUnavailable(
                "every connection to the database is busy", source=self._name
            ) from error
        except DBAPIError as error:
            reason = str(error.orig).partition("\n")[0]
            message = f"cannot use the database: {reason}"
            if self.is_sqlite:
                raise sqlite.explain(error.orig, message, self._name) from error
            passing = isinstance(error, OperationalError) or error.connection_invalidated
            raise (DatabaseUnavailable if passing else FarmError)(message, source=self._name) from error

    @contextmanager
    def outside_transactions(self) -> Iterator[Connection]:
        """A connection that is used for nothing else afterwards, so its settings may be changed."""
        with self._explained(), self._engine.execution_options(isolation_level="AUTOCOMMIT").connect() as db:
            try:
                yield db
            finally:
                db.invalidate()

    def subscribe(self, channel: Channel, heard: listeners.Subscriber) -> None:
        """Until this is closed, call `heard`, on any thread, for each `sql.notify` that is committed."""
        self._subscriptions.callback(
            listeners.listen_in_process(self._name, channel, heard)
            if self.is_sqlite
            else listeners.listen_to_postgresql(self.outside_transactions, channel, heard)
        )

    def check(self) -> None:
        """Fail unless the database answers, and has our schema."""
        with self.reading() as db:
            revision = self._revision(db)
        if revision != REVISION:
            found = f"has schema {revision}, and ours is {REVISION}" if revision else "has not been set up"
            raise FarmError(f"the database {found}", source=self._name, hint="run `farm db upgrade`")

    def upgrade(self) -> None:
        """Bring the schema up to date. Several processes may do so at once."""
        with self.reading() as db:
            if self._revision(db) == REVISION:
                return
        if not self.is_sqlite:
            with self.writing() as db:
                advisory_lock(db, "schema")
                self._migrate(db)
            return
        # SQLite changes a table by copying and dropping it, and the drop must not cascade to other tables.
        with self.outside_transactions() as db:
            db.exec_driver_sql("PRAGMA foreign_keys = OFF")
            db.exec_driver_sql("BEGIN IMMEDIATE")
            self._migrate(db)
            db.exec_driver_sql("COMMIT")

    def _migrate(self, db: Connection) -> None:
        revision = self._revision(db)
        if revision is None and self.is_sqlite:
            # Every CI runner starts with a new home, and importing Alembic would cost it 0.2 s.
            metadata.create_all(db, checkfirst=False)
            _version.create(db)
            db.execute(_version.insert().values(version_num=REVISION))
        elif revision != REVISION:
            from farm.migrations import migrate

            migrate(db)

    def _revision(self, db: Connection) -> str | None:
        revision = db.scalar(select(_version.c.version_num)) if inspect(db).has_table(_version.name) else None
        if revision is not None and str(revision) > REVISION:
            raise FarmError(
                f"a newer Kernel Farm wrote this database: its schema is {revision}, and ours {REVISION}",
                source=self._name,
                hint="upgrade kernel-farm" + ", or use another FARM_HOME" * self.is_sqlite,
            )
        return revision

    def close(self) -> None:
        self._subscriptions.close()
        while self._idle:
            self._idle.pop().close()
        self._engine.dispose()
