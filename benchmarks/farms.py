"""Whole farms on this machine, and the CPU time of their parts."""

import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psycopg

import farm
from farm.runtime.threads import usable_cpus
from scripts.cluster import FARM, Cluster
from scripts.servers import Postgres, Redis

COMMANDS = {"Service": "serve", "Scheduler": "scheduler", "Workers": "worker"}


class Kernels(NamedTuple):
    folder: Path
    count: int


class Run(NamedTuple):
    seconds: float
    cpu: dict  # seconds, by component
    jobs: int


def query(url, statement, parameters=None):
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement, parameters)
        return cursor.description and cursor.fetchone()[0]


def cpu_seconds(*roots):
    """Of these processes and all their descendants, living or reaped."""
    children, ticks = defaultdict(list), defaultdict(int)
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            fields = (path / "stat").read_text().rpartition(")")[2].split()
            children[int(fields[1])].append(int(path.name))
            ticks[int(path.name)] = sum(map(int, fields[11:15]))
    family = list(roots)
    for pid in family:
        family += children[pid]
    return sum(ticks[pid] for pid in family) / os.sysconf("SC_CLK_TCK")


def clients_cpu_seconds():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def edited_copy(folder, appended):
    """A copy of the package, with text appended to some of its files."""
    shutil.copytree(Path(farm.__file__).parent, folder / "farm")
    for file, text in appended.items():
        with (folder / "farm" / file).open("a") as source:
            source.write(f"{text}\n")
    return folder


def client_environment(settings, home):
    others = {name: value for name, value in os.environ.items() if not name.startswith("FARM_")}
    return others | settings | {"FARM_HOME": str(home)}


def submit(kernels, settings, code=None):
    """The seconds that `farm submit` takes, from an empty home."""
    with tempfile.TemporaryDirectory() as home:
        start = time.perf_counter()
        command = [*FARM, "submit", kernels.folder, "--json"]
        printed = subprocess.check_output(command, env=client_environment(settings, home), cwd=code)
        seconds = time.perf_counter() - start
    summary = json.loads(printed)
    assert summary["built"] == summary["kernels"] == kernels.count, "some were not distinct, or not built"
    return seconds


class Farm(NamedTuple):
    cluster: Cluster
    postgres: Postgres
    redis: Redis

    def cpu(self):
        """Seconds so far, by component."""
        pids = {name: [x.pid for x in self.cluster.running(command)] for name, command in COMMANDS.items()}
        pids |= {"PostgreSQL": [self.postgres.process.pid], "Redis": [self.redis.process.pid]}
        return {"Client": clients_cpu_seconds()} | {name: cpu_seconds(*x) for name, x in pids.items()}

    def jobs(self):
        return query(self.cluster.database_url, "SELECT count(*) FROM jobs")

    def measure(self, work):
        jobs, cpu, start = self.jobs(), self.cpu(), time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        return Run(seconds, {name: x - cpu[name] for name, x in self.cpu().items()}, self.jobs() - jobs)

    def run(self, kernels):
        return self.measure(lambda: submit(kernels, self.cluster.env, self.cluster.code))


@contextmanager
def new_farm(postgres, code=None):
    """With an empty database, and no process running yet. `code` has another copy of the package."""
    with (
        tempfile.TemporaryDirectory() as logs,
        Redis.temporary() as redis,
        Cluster(Path(logs), postgres.new_database(), redis.url) as cluster,
    ):
        cluster.code = code
        yield Farm(cluster, postgres, redis)


@contextmanager
def warm_farm(postgres, warm_up, code=None):
    """With a worker process for each core, which has built the kernels `warm_up`."""
    with new_farm(postgres, code) as farm:
        submit(warm_up, farm.cluster.up(concurrency=usable_cpus()).env, code)
        yield farm
