"""The operator's commands."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from farm.client import embedded, submission
from farm.client.inputs import read_variants
from farm.models import tables
from farm.models.storage.database import Database
from scripts.processes import Process, free_port
from tests.batch_inputs import FARM, farm_process, write_kernel
from tests.farm.cluster import eventually, write_kernels
from tests.service.running import HOST


@pytest.mark.parametrize("postgresql", [False, True])
def test_tokens(cli, request, monkeypatch, postgresql):
    if postgresql:
        monkeypatch.setenv("FARM_DATABASE_URL", request.getfixturevalue("database_url"))
        assert "farm db upgrade" in cli("token", "list").err
    assert cli("db", "upgrade").code == 0
    [token] = cli("token", "create", "ci", "--role", "submit").out.split()
    assert cli("token", "create", "ci", "--role", "read").code == 1
    assert cli("token", "create", "a b", "--role", "read").code == 2
    mistake = cli("token", "revoke", token)
    assert (mistake.code, token in mistake.err) == (1, False)
    assert cli("token", "revoke", "ci").code == 0
    [listed] = cli("token", "list", "--json").json
    assert (listed["name"], listed["role"], bool(listed["revoked_at"])) == ("ci", "submit", True)
    assert cli("token", "list").out.splitlines()[1].startswith("ci    submit")


def test_a_database_out_of_reach_exits_3_and_keeps_its_password(cli, postgres, database_url, monkeypatch):
    monkeypatch.setenv("FARM_DATABASE_URL", f"{database_url}?password=secret")
    postgres.stop()
    results = [cli("token", "list"), cli("db", "upgrade")]
    postgres.start()
    assert [(result.code, "secret" in result.err) for result in results] == [(3, False)] * 2


@pytest.mark.parametrize("command", ["worker", "scheduler", "serve"])
def test_without_the_server_extra(cli, monkeypatch, command):
    for module in ("celery", "fastapi"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "pip install '.[server]'" in cli(command).err


def test_a_lone_service_builds_and_a_wait_outlives_its_death(cli, tmp_path, monkeypatch):
    port = free_port()
    token = cli("token", "create", "ci", "--role", "submit").out.strip()
    environment = dict(os.environ)

    def serve():
        service = Process([*FARM, "serve", "--port", port], tmp_path / "log", env=environment)
        service.wait_until(lambda: cli("status").code == 0)
        return service

    monkeypatch.setenv("FARM_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("FARM_TOKEN", token)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "client"))
    for size in range(1, 41):
        write_kernel(Path(f"in/{size}.json"), size)
    service = serve()
    try:
        client = farm_process("submit", "in", "-o", "out")
        eventually(lambda: list(Path("client").glob("receipts/*")))
        service.kill()
        assert "trying again" in client.stderr.readline()
        service = serve()
        assert "40 built" in client.communicate(timeout=60)[0]
        assert len(list(Path("out").iterdir())) == 40
    finally:
        status = service.stop()
    assert status == -signal.SIGTERM
    assert token not in service.output() and "Traceback" not in service.output()


def test_a_lone_service_leaves_a_large_batch_for_a_smaller_one(home, tmp_path):
    def serve(count):
        variants = read_variants([write_kernels(tmp_path / str(count), count, first=count)], {})
        batch = submission.submit(farm, variants, [HOST], verify=False)
        with database.writing() as db:
            db.execute(tables.batches.update().values(owner="ann"))
        return batch

    with (
        closing(embedded.EmbeddedFarm(home, unattended=True)) as farm,
        closing(Database.in_folder(home)) as database,
        ThreadPoolExecutor(1) as thread,
    ):
        large = serve(200)
        driving = thread.submit(farm.drive_next_served)
        eventually(lambda: farm.status(large)[0].jobs)
        small = serve(1)
        driving.result()
        farm.drive_next_served()
        assert [farm.status(batch)[0].state for batch in (large, small)] == ["running", "done"]
