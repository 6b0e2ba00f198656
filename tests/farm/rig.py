"""A real farm to do harm to, and the kinds of harm.

It runs a copy of the package with hooks appended, which files in `Rig.controls` switch on.
"""

import os
import shutil
import signal
from contextlib import ExitStack, closing, suppress
from itertools import count
from pathlib import Path

import msgspec
from redis import Redis
from sqlalchemy import select

import farm
from farm.client import submission
from farm.client.embedded import EmbeddedFarm
from farm.client.inputs import read_variants
from farm.models import cache
from farm.models.queue import workers
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.tables import batches as batch_table
from farm.models.tables import entries as entry_table
from farm.models.tables import jobs
from farm.protocol.messages import Entry, Request
from farm.runtime.keys import needed_artifacts
from farm.runtime.targets import target_named
from farm.scheduler import accounts, batches
from farm.workers import fingerprints
from scripts.cluster import FARM, Cluster
from scripts.processes import Process
from scripts.servers import PgBouncer
from tests.farm.cluster import eventually, write_kernels
from tests.servers import require

HOST = target_named("host").name
HOOKS = {
    "workers/jobs.py": """
def _produce(job, *arguments, produce=_produce):
    if job.kind is Kind.BUILD:
        while (CONTROLS / "hold").exists():
            time.sleep(0.01)
        with (CONTROLS / "builds").open("a") as builds:
            builds.write(job.subject + "\\n")
        if (CONTROLS / f"abort-{job.subject}").exists():
            os.kill(os.getpid(), 9)
        while (CONTROLS / f"slow-{job.subject}").exists():
            time.sleep(0.01)
        if (CONTROLS / f"hang-{job.subject}").exists():
            __import__("ctypes").PyDLL(None).pause()  # with the GIL held
    return produce(job, *arguments)
""",
    "workers/broker.py": """
def _send_task(*arguments, send=Celery.send_task, **options):
    for _ in range(1 + (CONTROLS / "twice").exists()):
        send(*arguments, **options)
Celery.send_task = _send_task
""",
    "scheduler/dispatch.py": """
def choose(database, backlogs, *rest, choose=choose):
    with __import__("contextlib").suppress(FileNotFoundError):
        builds = sum(x.due + x.under_way for x in backlogs)
        if backlogs[0].queue.startswith(Kind.BUILD) and builds < int((CONTROLS / "hold").read_text()):
            return []
    return choose(database, backlogs, *rest)
""",
    "scheduler/steps.py": """
def _plan(step, database, plan=Step.plan):
    while any((CONTROLS / f"slow-{entry.graph}").exists() for entry in step.entries):
        pass
    plan(step, database)
    if step.entries:
        with (CONTROLS / "schedulers").open("a") as schedulers:
            print(__import__("os").getpid(), file=schedulers)
Step.plan = _plan
""",
}
LEASE_SECONDS = 3
QUICK = {"workers/jobs.py": f"LEASE_SECONDS = {LEASE_SECONDS}", "scheduler/dispatch.py": "RESEND_SECONDS = 1"}


class Rig(ExitStack):
    def __init__(self, folder, postgres, redis, settings=QUICK):
        super().__init__()
        self.folder, self.postgres, self.redis = folder, postgres, redis
        self.controls = folder / "controls"
        self.controls.mkdir()
        (self.controls / "builds").touch()
        self._numbers, self._next_size = count(), 1
        self._draining = []
        self.code = folder / "code"
        shutil.copytree(Path(farm.__file__).parent, self.code / "farm")
        for file, text in (*HOOKS.items(), *settings.items()):
            self._append(file, f"from pathlib import Path\nCONTROLS = Path({str(self.controls)!r})\n{text}")
        postgres.start()
        redis.start()
        self.flush_redis()
        self.cluster = self.enter_context(Cluster(folder, postgres.new_database(), redis.url))
        self.database = self.enter_context(closing(Database.from_url(self.cluster.database_url)))
        self.database.upgrade()

    def pool_connections(self):
        """Workers started from now on go through PgBouncer."""
        require(PgBouncer.program_name)
        bouncer = self.enter_context(PgBouncer.temporary(postgres=self.postgres))
        self.cluster.pooled_url = bouncer.url_for(self.cluster.database_url)

    def _append(self, file, text):
        with (self.code / "farm" / file).open("a") as source:
            source.write(f"{text}\n")

    @property
    def fingerprints(self):
        return fingerprints.of_package(self.code / "farm")

    def new_version(self):
        """Processes started from now on have other fingerprints."""
        self.code = shutil.copytree(self.code, self.folder / f"code-{next(self._numbers)}")
        self._append("ir/dims.py", "UPGRADED = True")

    def start(self, command, *arguments):
        if command == "serve":
            return self.cluster.serve(self.code)
        options = ("--concurrency", 1) if command == "worker" else ()
        return self.cluster.start(command, *options, *arguments, code=self.code)

    def staff(self, **sizes):
        """Start processes until so many of each command are running."""
        for command, size in sizes.items():
            for _ in range(size - len(self.cluster.running(command))):
                self.start(command)

    def hold_builds(self, at_least=0):
        """Make each build wait. None is sent until `at_least` are queued: a held worker generates nothing."""
        (self.controls / "hold").write_text(str(at_least))

    def release_builds(self):
        (self.controls / "hold").unlink(missing_ok=True)

    def staffing(self):
        with self.database.reading() as db:
            return workers.staffing(db)

    def rows(self, query):
        """Waits for the database, if it is away."""

        def attempt():
            with suppress(DatabaseUnavailable), self.database.reading() as db:
                return [db.execute(query).all()]

        return eventually(attempt)[0]

    def jobs(self, *states, kind="build"):
        return self.rows(
            select(jobs).where(jobs.c.kind == kind, jobs.c.state.in_(states)).order_by(jobs.c.id)
        )

    def builds(self):
        """The kernel of every build that began."""
        return (self.controls / "builds").read_text().split()

    def kernels(self, number):
        """A folder of kernels that this farm has never seen."""
        first, self._next_size = self._next_size, self._next_size + number
        return write_kernels(self.folder / f"kernels-{first}", number, first)

    def client(self, *arguments, command="submit"):
        """`farm COMMAND`, in the background and with an empty home."""
        name = f"client-{next(self._numbers)}"
        environment = os.environ | {"FARM_URL": self.cluster.url, "FARM_HOME": str(self.folder / name)}
        process = Process(
            [*FARM, command, *arguments], self.folder / f"{name}.log", env=environment, cwd=self.code
        )
        self.callback(process.kill)
        return process

    def submit(self, path, *, target=HOST, verify=False, **tuning):
        """Straight into the database."""
        variants = read_variants([path], {})
        entries = [Entry(x.path, n, x.one_scope, target) for n, x in enumerate(variants)]
        request = Request([msgspec.Raw(x.document) for x in variants], entries, HOST, verify, **tuning)
        batch = f"batch-{next(self._numbers)}"
        batches.create(self.database, batch, request, self.fingerprints)
        return batch

    def progress(self, batch):
        [progress] = batches.status(self.database, batch)
        return progress

    def finish(self, batch):
        eventually(lambda: self.progress(batch).state != "running")
        return accounts.report(self.database, batch)

    def clean_run(self, path):
        """The artifacts of embedded mode."""
        with closing(EmbeddedFarm(self.folder / "clean")) as embedded:
            batch = submission.submit(embedded, read_variants([path], {}), [HOST], verify=False)
            embedded.wait(batch)
            plans = (outcome.plan for outcome in embedded.report(batch).outcomes)
            keys = {key for plan in plans for key in needed_artifacts(plan, HOST, HOST)}
            return embedded.download(embedded.find(keys))

    def assert_built_cleanly(self, path):
        """By the latest batch that had the folder, and for every kernel in it."""
        expected = self.clean_run(path)
        assert len(expected) == len(list(path.iterdir())) + 1  # and the runner
        query = (
            select(batch_table.c.compiler).join(entry_table).where(entry_table.c.name.startswith(f"{path}/"))
        )
        [(compiler,)] = self.rows(query.order_by(batch_table.c.created_at.desc()).limit(1))
        with self.database.reading() as db:
            assert cache.read_code(db, compiler, expected) == expected

    def assert_logs_are_clean(self):
        for process in self.cluster.processes.values():
            for secret in (self.postgres.password, self.redis.password):
                assert secret not in process.output()

    def kill_worker(self):
        self.cluster.running("worker")[0].kill()

    def stop_worker(self):
        self._freeze("worker")

    def drain_worker(self):
        self._drain(self.cluster.running("worker")[0])

    def kill_scheduler(self):
        self._replace("scheduler")

    def stop_scheduler(self):
        self._freeze("scheduler")
        self.start("scheduler")

    def kill_service(self):
        self._replace("serve")

    def flush_redis(self):
        with Redis.from_url(self.redis.url) as connection:
            connection.flushall()

    def restart_redis(self):
        self.redis.kill()
        self.redis.start()

    def restart_postgres(self):
        self.postgres.kill()
        self.postgres.start()

    def deliver_twice(self):
        (self.controls / "twice").touch()

    def upgrade(self):
        """Replace every process with one of other fingerprints."""
        self.new_version()
        for command in ("worker", "scheduler"):
            for process in self.cluster.running(command):
                self.start(command)
                self._drain(process)
        self._replace("serve")

    def heal(self):
        """Undo the faults that last."""
        (self.controls / "twice").unlink(missing_ok=True)
        for process in self.cluster.processes.values():
            if process.running:
                process.signal(signal.SIGCONT, group=True)
        while self._draining:
            self._draining.pop().wait()

    def _drain(self, process):
        process.signal(signal.SIGTERM)
        self._draining.append(process)

    def _freeze(self, command):
        self.cluster.running(command)[0].signal(signal.SIGSTOP, group=True)

    def _replace(self, command):
        for process in self.cluster.running(command):
            process.kill()
        self.start(command)


FAULTS = (
    Rig.kill_worker,
    Rig.stop_worker,
    Rig.drain_worker,
    Rig.kill_scheduler,
    Rig.stop_scheduler,
    Rig.kill_service,
    Rig.flush_redis,
    Rig.restart_redis,
    Rig.restart_postgres,
    Rig.deliver_twice,
    Rig.upgrade,
)
