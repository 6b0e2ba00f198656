"""A farm of local processes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from signal import SIGTERM

import httpx

from farm.ir.lazy import cached_property
from scripts.processes import Process, free_port

FARM = (sys.executable, "-m", "farm")


class Cluster:
    """Starts nothing until asked. As a context manager, it kills whatever is left."""

    def __init__(self, folder: Path, database_url: str, broker_url: str, port: int | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.database_url, self.broker_url = database_url, broker_url
        self.pooled_url = database_url  # what workers connect to, which may be a PgBouncer
        self.code: Path | None = None  # a folder with another copy of the package, to run instead
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.processes: dict[str, Process] = {}  # by names such as "worker-2"
        self._started: Counter[str] = Counter()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()

    @property
    def server_env(self) -> dict[str, str]:
        return os.environ | {"FARM_DATABASE_URL": self.database_url, "FARM_BROKER_URL": self.broker_url}

    @property
    def env(self) -> dict[str, str]:
        """What a client adds to its environment."""
        return {"FARM_URL": self.url, "FARM_TOKEN": self.token}

    @cached_property
    def token(self) -> str:
        return self.new_token("local", "admin")

    def new_token(self, name: str, role: str) -> str:
        return self.run("token", "create", name, "--role", role).strip()

    def run(self, *arguments: str) -> str:
        """The output of an operator's command."""
        return subprocess.check_output([*FARM, *arguments], env=self.server_env, cwd=self.code, text=True)

    def up(self, workers: int = 1, concurrency: int = 1) -> Cluster:
        """A whole farm."""
        self.run("db", "upgrade")
        self.start("scheduler")
        for _ in range(workers):
            self.start("worker", "--concurrency", concurrency)
        self.serve()
        return self

    def start(self, command: str, *arguments: object, code: Path | None = None) -> Process:
        """Start `farm COMMAND`. `code` overrides the cluster's."""
        self._started[command] += 1
        name = f"{command}-{self._started[command]}"
        environment = self.server_env | (
            {"FARM_DATABASE_URL": self.pooled_url} if command == "worker" else {}
        )
        # `python -m` looks in the working folder first.
        self.processes[name] = Process(
            [*FARM, command, *arguments], self.folder / f"{name}.log", env=environment, cwd=code or self.code
        )
        return self.processes[name]

    def serve(self, code: Path | None = None) -> Process:
        """Start the service, always at the same address, and wait until it answers."""
        service = self.start("serve", "--port", self.port, code=code)
        service.wait_until(self._answers)
        return service

    def running(self, command: str) -> list[Process]:
        return [
            process
            for name, process in self.processes.items()
            if name.startswith(f"{command}-") and process.running
        ]

    def stop(self) -> None:
        """Let every process drain, all at once."""
        for process in self.processes.values():
            process.signal(SIGTERM)
        for process in self.processes.values():
            process.wait()

    def _answers(self) -> bool:
        try:
            return httpx.get(f"{self.url}/v1/health", trust_env=False).is_success
        except httpx.TransportError:
            return False
