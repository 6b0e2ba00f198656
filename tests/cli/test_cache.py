"""`farm cache stats`, `gc`, `purge` and `warm`, and the limit that needs no command."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import onnx
import pytest

import farm
from farm.cache.gc import collect
from farm.models.storage.database import Database
from farm.workers import fingerprints
from tests.ageing import DAY, age
from tests.batch_inputs import dense_model, kernel, write_kernel


@pytest.fixture
def database(home):
    with closing(Database.in_folder(home)) as database:
        yield database


def test_stats_and_gc(cli, tmp_path, database):
    write_kernel(tmp_path / "a.json")
    batch = cli("submit", "a.json", "--verify", "--json").json["batch"]
    stats = cli("cache", "stats", "--json").json
    assert (stats["limit"], stats["artifacts"], stats["kernels"], stats["batches"]) == (5 * 10**9, 2, 1, 1)
    assert [x["verified"] for x in stats["groups"]] == [1]
    assert "of 5.0 GB" in cli("cache", "stats").out

    assert cli("fetch", batch, "-o", "out").code == 0
    age(database, 2 * DAY)
    assert cli("cache", "gc", "--max-age", "3d").out.startswith("removed nothing")
    assert cli("cache", "gc", "--max-age", "1d", "--dry-run").out.startswith("would remove:")
    assert cli("cache", "stats", "--json").json["artifacts"] == 2
    cli("cache", "gc", "--max-age", "1d")
    assert cli("lookup", "a.json").code == 1
    assert cli("submit", "a.json", "--json").json["built"] == 1


@pytest.fixture
def served_from(either_farm, home, tmp_path):
    """The folder with the farm's database."""
    return (tmp_path.parent / "farmcurrent").resolve() if "FARM_URL" in os.environ else home


@pytest.fixture
def gc(cli, served_from, monkeypatch):
    def run(*options):
        with monkeypatch.context() as operator:
            operator.setenv("FARM_HOME", str(served_from))
            return cli("cache", "gc", *options)

    return run


def test_a_batch_holds_only_its_own_and_only_until_it_is_collected(cli, gc, tmp_path):
    left, plain, written = (write_kernel(tmp_path / f"{n}.json", n) for n in (1, 2, 3))
    batch = cli("submit", left, "--no-wait", "--json").json["batch"]
    assert (
        cli("wait", batch).code == cli("submit", plain).code == cli("submit", written, "-o", "out").code == 0
    )
    farm.compile(kernel())
    assert "spared 1 running or uncollected batch, with 2 artifacts" in gc("--max-size", "0").err
    assert [cli("lookup", path).code for path in (left, plain, written)] == [0, 1, 1]
    assert cli("fetch", batch, "-o", "out").code == 0
    gc("--max-age", "0s")
    assert cli("lookup", left).code == 1
    assert "nothing was spared" in gc("--max-size", "0").err


def test_the_limit_is_kept_unasked(cli, tmp_path, served_from, monkeypatch):
    monkeypatch.setenv("FARM_CACHE_SIZE", "400k")
    hot = write_kernel(tmp_path / "hot.json", 1000)
    cli("submit", hot)
    for wave in range(10):
        cli("submit", *(write_kernel(tmp_path / f"{n}.json", n + 1) for n in range(4 * wave, 4 * wave + 4)))
        assert (served_from / "farm.db").stat().st_size <= 400_000
        assert cli("submit", hot, "--json").json["built"] == 0
    assert cli("lookup", "0.json").code == 1


def test_gc_looping_beside_submissions_fails_none(cli, tmp_path, served_from):
    cli("submit", write_kernel(tmp_path / "first.json"))
    ended = threading.Event()

    def loop():
        with closing(Database.in_folder(served_from)) as database:
            while not ended.wait(0.01):
                collect(database, 0)

    with ThreadPoolExecutor() as threads:
        looping = threads.submit(loop)
        try:
            for n in range(4):
                onnx.save(dense_model()[0], tmp_path / f"{n}.onnx")
                assert cli("submit", f"{n}.onnx", "-o", "out").code == 0
        finally:
            ended.set()
        looping.result()
    assert len(list((tmp_path / "out").iterdir())) == 4


def test_a_plan_without_its_artifact_is_a_miss(cli, tmp_path, either_farm, monkeypatch):
    path = write_kernel(tmp_path / "a.json")

    def purge():
        with monkeypatch.context() as operator:
            if "FARM_URL" in os.environ:
                [folder] = tmp_path.parent.glob("farmcurrent")
                operator.setenv("FARM_HOME", str(folder))
            assert cli("cache", "purge", key).out == "purged 1 artifact\n"

    batch = cli("submit", path, "--json").json["batch"]
    [key] = cli("lookup", path, "--json").json["results"][0]["kernels"]
    purge()
    missed = cli("lookup", path)
    assert (missed.code, missed.err, cli("lookup", key).code) == (1, "", 1)
    assert "submit it again" in cli("fetch", batch, "-o", "out").err
    assert cli("submit", path, "--json").json["built"] == 1
    purge()
    a, b = np.arange(8, dtype="f"), np.ones(8, "f")
    np.testing.assert_array_equal(farm.compile(kernel()).run({"a": a, "b": b})["c"], a - b)


def test_after_an_upgrade_warm_makes_everything_hit(cli, tmp_path, database, monkeypatch):
    write_kernel(tmp_path / "stale.json")
    cli("submit", "stale.json")
    age(database, 8 * DAY)
    onnx.save(dense_model()[0], tmp_path / "model.onnx")
    kernels = cli("submit", "model.onnx", "--verify", "--json").json["kernels"]
    monkeypatch.setattr(fingerprints, "current", lambda: fingerprints.Fingerprints("p", "e", "c"))
    age(database, 4 * DAY)
    assert cli("cache", "warm").out == f"warmed 1 graph, and built {kernels} kernels\n"
    assert (cli("lookup", "model.onnx").code, cli("lookup", "stale.json").code) == (0, 1)
    age(database, 4 * DAY)
    assert cli("cache", "warm").out.startswith("warmed 0 graphs")
    assert (
        cli("status", cli("submit", "model.onnx", "--verify", "--json").json["batch"], "--json").json["jobs"]
        == 0
    )


def test_a_lookup_keeps_a_graph_warm(cli, tmp_path, database, monkeypatch):
    cli("submit", write_kernel(tmp_path / "idle.json", 1), write_kernel(tmp_path / "used.json", 2))
    for upgrade in "12":
        age(database, 8 * DAY)
        assert cli("lookup", "used.json").code == 0
        upgraded = fingerprints.Fingerprints(f"p{upgrade}", f"e{upgrade}", f"c{upgrade}")
        monkeypatch.setattr(fingerprints, "current", lambda upgraded=upgraded: upgraded)
        assert cli("cache", "warm").out.startswith("warmed 1 graph,")
        assert (cli("lookup", "used.json").code, cli("lookup", "idle.json").code) == (0, 1)


def test_an_import_is_no_use(cli, tmp_path, database, monkeypatch):
    cli("submit", write_kernel(tmp_path / "dropped.json", 1), write_kernel(tmp_path / "kept.json", 2))
    age(database, DAY)
    cli("cache", "export", "file")
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "next run"))
    cli("cache", "import", "file")
    assert cli("submit", "kept.json", "--json").json["cached"] == 1
    cli("cache", "gc", "--max-age", "1h")
    assert (cli("lookup", "kept.json").code, cli("lookup", "dropped.json").code) == (0, 1)


def test_gc_trims_the_folders_of_home(cli, home):
    for path, days in {"artifacts/new": 0, "artifacts/old": 9, "receipts/new": 9, "receipts/old": 40}.items():
        (file := home / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(os.urandom(100_000))
        os.utime(file, (0, file.stat().st_mtime - days * DAY))
    (home / "mindspore/run-ended").mkdir(parents=True)
    cli("cache", "gc", "--max-size", "200k", "--dry-run")
    assert len(list(home.glob("*/*"))) == 5
    cli("cache", "gc", "--max-size", "200k")
    assert sorted(home.glob("*/*")) == [home / "artifacts/new", home / "receipts/new"]


@pytest.mark.parametrize(
    "arguments",
    ["gc --max-size=-1", "gc --max-size 1X", "gc --max-age 30", "warm --since nan", "purge", "purge abc"],
)
def test_bad_options(cli, arguments):
    result = cli("cache", *arguments.split())
    assert (result.code, result.err[:6]) == (2, "error:")
