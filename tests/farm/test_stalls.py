"""Whatever holds a real farm up is stopped, or named."""

import signal
import subprocess
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from farm.models.reports import statistics
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.scheduler import batches, manifests
from tests.farm.cluster import client, eventually, write_kernels
from tests.farm.rig import QUICK, Rig
from tests.servers import require
from tests.service.scraping import Scrape

ENDLESS_PLANNING = """
def plan_document(document, one_scope, plan=plan_document):
    (CONTROLS / "planner").write_text(str(__import__("os").getpid()))
    while b"7777" in document:
        pass
    return plan(document, one_scope)
"""


@pytest.fixture
def rig(tmp_path, postgres, redis):
    settings = QUICK | {"planner/planning.py": ENDLESS_PLANNING, "scheduler/daemon.py": "STUCK_SECONDS = 6"}
    with Rig(tmp_path, postgres, redis, settings) as rig:
        yield rig


def test_cancelling_stops_planning_and_frees_a_worker(rig):
    rig.staff(worker=1, scheduler=1)
    endless = rig.submit(write_kernels(rig.folder / "endless", 1, first=7777))
    planner = int(eventually(lambda: (path := rig.controls / "planner").exists() and path.read_text()))
    batches.cancel(rig.database, endless)
    eventually(lambda: not Path(f"/proc/{planner}").exists(), 20)

    rig.hold_builds(2)  # the kernel's and the runner's
    slow = rig.submit(rig.kernels(1))
    eventually(lambda: rig.jobs("running"))
    [kernel] = (job.subject for job in rig.jobs("running", "queued") if job.subject != "runner")
    (rig.controls / f"slow-{kernel}").touch()
    rig.release_builds()
    eventually(lambda: kernel in rig.builds())
    with rig.database.reading() as db:
        assert sum(x.running for x in statistics.pools(db) if x.kind == "build")
    batches.cancel(rig.database, slow)
    assert rig.finish(rig.submit(rig.kernels(1))).counts.built == 1
    assert rig.builds().count(kernel) == 1


def test_a_scheduler_ends_on_sigterm_while_it_plans_and_by_itself_when_stuck(rig):
    scheduler = rig.start("scheduler")
    rig.submit(write_kernels(rig.folder / "endless", 1, first=7777))
    eventually((rig.controls / "planner").exists)
    scheduler.signal(signal.SIGTERM)
    assert scheduler.wait() == 0

    batch = rig.submit(rig.kernels(1))
    [entry] = manifests.read(rig.database, batch).entries
    (rig.controls / f"slow-{entry.graph}").touch()
    scheduler = rig.start("scheduler")
    assert scheduler.wait() == 1
    assert "in _plan" in scheduler.output()
    eventually(lambda: "no scheduler is running" in rig.progress(batch).waiting)


def test_a_writer_that_freezes_among_its_rows_is_ended(database_url):
    with closing(Database.from_url(database_url)) as database:
        database.upgrade()
        with pytest.raises(DatabaseUnavailable), database.writing() as db:
            db.exec_driver_sql("LOCK TABLE graphs")
            wire = db.connection.driver_connection.pgconn
            wire.enter_pipeline_mode()
            wire.send_query_params(b"SELECT 1", None)
            wire.send_flush_request()
            wire.flush()
            assert not database.end_stalled_writers()
            eventually(lambda: database.end_stalled_writers(0.1), 10)
            with database.reading() as other:
                assert other.exec_driver_sql("SELECT count(*) FROM graphs").scalar() == 0


def test_a_broker_that_refuses_is_named(cluster, redis, tmp_path):
    cluster.broker_url = cluster.broker_url.replace(redis.password, "wrong-password")
    cluster.up()
    batch = client(cluster, "submit", write_kernels(tmp_path / "k", 1), "--no-wait").stdout.strip()
    headers = {"Authorization": f"Bearer {cluster.token}"}
    with httpx.Client(base_url=cluster.url, headers=headers, trust_env=False) as http:
        eventually(lambda: Scrape(http.get("/v1/metrics"))("farm_schedulers_without_broker"))
        http.post("/sign-in", data={"token": cluster.token})
        texts = [
            client(cluster, "status", batch).stdout,
            *(http.get(x).text for x in ("/", f"/batches/{batch}")),
        ]
    assert all("scheduler cannot use the broker" in text and "wrong-password" not in text for text in texts)


def test_the_alerts_fire_when_they_should():
    rules = Path(__file__).with_name("alerts.yml")
    done = subprocess.run([require("promtool"), "test", "rules", rules], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
