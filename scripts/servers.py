"""PostgreSQL, PgBouncer and Redis on loopback, each with a password and a folder of its own.

A server keeps its address and its folder when it is started again.
"""

from __future__ import annotations

import os
import pwd
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import psycopg
import redis

from scripts.processes import Process, free_port

CONDA_PREFIX = Path(sys.prefix) / "servers"


def find_program(name: str) -> Path | None:
    """Where `make test` installs it, on PATH, or where Debian keeps servers."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [CONDA_PREFIX / "bin", *os.get_exec_path(), *debian, "/usr/sbin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    return Path(found) if found else None


class Server(ABC):
    program_name: ClassVar[str]
    process: Process | None = None

    def __init__(self, folder: Path) -> None:
        if not (program := find_program(self.program_name)):
            raise FileNotFoundError(f"{type(self).__name__} is not installed")
        self.program = program
        folder.mkdir(mode=0o700, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self._password_file = folder / "password"
        if not self._password_file.exists():
            self._password_file.write_text(secrets.token_hex(16))
        self.password = self._password_file.read_text()

    @classmethod
    @contextmanager
    def temporary(cls, **options: Any) -> Iterator[Self]:
        with tempfile.TemporaryDirectory(prefix=f"farm-{cls.__name__.lower()}-") as folder:
            server = cls(Path(folder), **options)
            try:
                server.start()
                yield server
            finally:
                server.kill()

    def start(self) -> None:
        """Returns once it answers. Does nothing if it is running."""
        if not (self.process and self.process.running):
            self.kill()
            self.process = self._launch()
            self.process.wait_until(self._answers)

    def stop(self) -> None:
        if self.process:
            self.process.stop(signal.SIGINT)  # on SIGTERM, PostgreSQL would wait for its clients to leave

    def kill(self) -> None:
        if self.process:
            self.process.kill()

    def _unprivileged(self) -> dict[str, Any]:
        """`Popen`'s options for a server that refuses to run as root."""
        if os.geteuid() != 0:
            return {"cwd": "/"}
        nobody = pwd.getpwnam("nobody")
        for path in (self.folder, self._password_file):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
        return {"cwd": "/", "user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @abstractmethod
    def _launch(self) -> Process: ...

    @abstractmethod
    def _answers(self) -> bool: ...


class Postgres(Server):
    program_name = "initdb"

    def __init__(self, folder: Path, *, fsync: bool = True) -> None:
        super().__init__(folder)
        self._fsync = fsync
        self.url = self._url_of("postgres")

    def new_database(self) -> str:
        """The URL of an empty database."""
        name = f"farm_{secrets.token_hex(6)}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url_of(name)

    def _url_of(self, database: str) -> str:
        return f"postgresql://farm:{self.password}@127.0.0.1:{self.port}/{database}"

    def _launch(self) -> Process:
        options = self._unprivileged()
        data = self.folder.absolute() / "data"
        if not data.exists():
            initdb = [str(self.program), f"--pgdata={data}", "--username=farm", "--auth=scram-sha-256"]
            initdb += [f"--pwfile={self._password_file.absolute()}", "--encoding=UTF8", "--no-locale"]
            initdb += [] if self._fsync else ["--no-sync"]
            subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        server = self.program.resolve().with_name("postgres")
        postgres = [server, "-D", data, "-h", "127.0.0.1", "-p", self.port, "-k", ""]
        postgres += ["-c", f"fsync={self._fsync}"]
        # SIGQUIT is a crash too, but reaches the backends and frees the shared memory.
        return Process(postgres, self.folder / "postgres.log", fatal=signal.SIGQUIT, **options)

    def _answers(self) -> bool:
        return _accepts(self.url)


class PgBouncer(Server):
    """Lends a few connections to PostgreSQL, a transaction at a time, with the settings that Compose uses."""

    program_name = "pgbouncer"

    def __init__(self, folder: Path, *, postgres: Postgres) -> None:
        super().__init__(folder)
        self._postgres = postgres

    def url_for(self, database_url: str) -> str:
        return database_url.replace(f":{self._postgres.port}/", f":{self.port}/")

    def _launch(self) -> Process:
        script = Path(__file__).with_name("pgbouncer.sh")
        environment = {
            "PATH": f"{self.program.parent}:{os.defpath}",
            "TMPDIR": str(self.folder.absolute()),
            "POSTGRES_PASSWORD": self._postgres.password,
        }
        command = [
            "sh",
            "-c",
            script.read_text(),
            "sh",
            "127.0.0.1",
            self.port,
            "127.0.0.1",
            self._postgres.port,
        ]
        return Process(command, self.folder / "pgbouncer.log", env=environment, **self._unprivileged())

    def _answers(self) -> bool:
        return _accepts(self.url_for(self._postgres.url))


def _accepts(database_url: str) -> bool:
    try:
        psycopg.connect(database_url).close()
    except psycopg.OperationalError:
        return False
    return True


class Redis(Server):
    """Saves nothing, so it starts again empty."""

    program_name = "redis-server"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def _launch(self) -> Process:
        settings = self.folder.absolute() / "redis.conf"
        settings.write_text(f'bind 127.0.0.1\nport {self.port}\nrequirepass {self.password}\nsave ""\n')
        return Process([self.program, settings], self.folder / "redis.log", cwd=self.folder)

    def _answers(self) -> bool:
        try:
            with redis.Redis.from_url(self.url) as connection:
                return bool(connection.ping())
        except redis.ConnectionError:
            return False
