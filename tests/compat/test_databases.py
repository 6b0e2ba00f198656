"""A SQLite home, a PostgreSQL database and an export of release 0.1 open whole."""

import sqlite3
from pathlib import Path

import httpx
import numpy as np

import farm
from scripts.cluster import Cluster
from tests.compat.frozen import FACTS, FROZEN, read_rows

CACHE_TABLES = ("graphs", "kernels", "artifacts", "schedules", "scopes")
X86 = ("--target", "x86-64-v3")


def test_an_upgrade_keeps_every_row_and_each_passes_its_checksum(cli, old_database):
    facts, connect = old_database
    before = read_rows(connect)
    assert cli("db", "upgrade").code == 0
    audit = cli("cache", "verify", "--json")
    assert (audit.code, audit.json["damaged"]) == (0, [])
    assert audit.json["checked"].items() >= facts["checked"].items()
    assert read_rows(connect) == before


def assert_verdicts_and_schedules_are_kept(cli):
    groups = cli("cache", "stats", "--json").json["groups"]
    [group] = [x for x in groups if (x["compiler"], x["target"]) == (FACTS["compiler"], "x86-64-v3")]
    assert (group["failed"], group["tuned"]) == (1, 1)


def test_gc_spares_the_failed_verdict_and_the_tuned_schedule(cli, old_database):
    assert cli("db", "upgrade").code == cli("cache", "gc", "--max-size", "1k").code == 0
    assert_verdicts_and_schedules_are_kept(cli)


def test_the_export_imports_whole(cli, home):
    assert cli("cache", "import", FROZEN / "cache.export").code == 0
    assert cli("cache", "verify").code == 0
    assert_verdicts_and_schedules_are_kept(cli)
    # The export is of the frozen home. An import skips other planners' plans, and may lower `used_at`.
    original = f"{(FROZEN / 'home/farm.db').as_uri()}?immutable=1"
    imported, exported = (
        read_rows(connect, CACHE_TABLES, without=("used_at", "family", "summary"))
        for connect in (
            lambda: sqlite3.connect(home / "farm.db"),
            lambda: sqlite3.connect(original, uri=True),
        )
    )
    assert imported == exported


def assert_batches_are_usable(cli, facts):
    """On this machine, or on the farm at FARM_URL."""
    batches = facts["batches"]
    for frozen in facts["status"]:
        if frozen["batch"] != batches["unfinished"]:
            found = cli("status", frozen["batch"], "--json").json
            assert all(found[x] == frozen[x] for x in ("state", "first", "entries", "ok", "failed", "jobs"))
    [error] = cli("status", batches["failed"], "--json").json["errors"]
    assert "failed verification" in error["message"]
    builds = cli("explain", FACTS["failed_kernel"], *X86, "--json").json["builds"]
    assert [x["passed"] for x in builds if x["compiler"] == FACTS["compiler"]] == [False]
    assert cli("wait", batches["done"], "--json").json["state"] == "done"
    assert cli("wait", batches["unfinished"], "--timeout", 60, "--json").json["state"] == "done"

    a, b = np.arange(24, dtype=np.float32), np.ones(24, np.float32)
    assert (
        cli("fetch", batches["unfinished"], "-o", "out").code == 0
    )  # finds the input by its saved submission
    np.testing.assert_array_equal(farm.load("out/unfinished.farm").run({"a": a, "b": b})["c"], a + b)
    assert cli("fetch", batches["subtract"], "-o", "out").code == 0  # with the code that 0.1 built
    np.testing.assert_array_equal(
        farm.load("out/subtract.farm").run({"a": a[:8], "b": b[:8]})["c"], a[:8] - 1
    )


def assert_tokens_keep_their_roles(url, facts):
    def statuses(token):
        with httpx.Client(
            base_url=url, headers={"Authorization": f"Bearer {token}"}, trust_env=False
        ) as http:
            return (
                http.get("/v1/batches").status_code,
                http.put("/v1/batches/new", content=b"not JSON").status_code,
                http.post(f"/v1/batches/{facts['batches']['cancelled']}/cancel").status_code,
            )

    # The token "submit" owns the PostgreSQL batches, and nobody owns those of the home.
    as_submitter = 200 if facts is FACTS["postgresql"] else 403
    assert {name: statuses(token) for name, token in facts["tokens"].items()} == {
        "read": (200, 403, 403),
        "submit": (200, 400, as_submitter),
        "admin": (200, 400, 200),
        "revoked": (401, 401, 401),
    }


def test_the_batches_of_the_home_are_usable(cli, old_home):
    assert_batches_are_usable(cli, FACTS["sqlite"])


def test_the_tokens_of_the_home_keep_their_roles(old_home, tmp_path):
    with Cluster(tmp_path / "cluster", "", "") as cluster:
        cluster.serve()
        assert_tokens_keep_their_roles(cluster.url, FACTS["sqlite"])


def test_a_farm_goes_on_from_the_dump(cli, old_postgresql, broker_url, tmp_path, monkeypatch):
    with Cluster(tmp_path / "cluster", old_postgresql, broker_url) as cluster:
        cluster.up()
        assert_tokens_keep_their_roles(cluster.url, FACTS["postgresql"])
        monkeypatch.setenv("FARM_URL", cluster.url)
        monkeypatch.setenv("FARM_TOKEN", FACTS["postgresql"]["tokens"]["submit"])
        assert_batches_are_usable(cli, FACTS["postgresql"])


def test_warming_builds_what_the_home_had(cli, old_home):
    assert cli("cache", "warm").code == 0
    for name in ("dense.onnx", "subtract.json"):
        assert cli("lookup", Path("inputs", name), *X86).code == 0


def test_the_tuned_schedule_is_served(cli, old_home):
    options = ("--cpu-model", FACTS["cpu_model"], *X86, "--json")
    summary = cli("submit", "inputs/tuned.onnx", *options).json
    assert summary["results"][0]["kernels"] == [FACTS["tuned_kernel"]]
    assert cli("lookup", FACTS["tuned_kernel"], *options).json["schedule"] == FACTS["tuned_schedule"]
