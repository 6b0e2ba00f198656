"""The command line, the API, the metrics and the pages tell one story of a batch, and keep to it."""

import re
import signal
from contextlib import closing
from html import unescape
from pathlib import Path

import onnx
import pytest

from farm.client import inputs
from farm.client.embedded import EmbeddedFarm
from farm.models import tables
from farm.models.reports import statistics
from farm.models.storage.database import Database
from farm.scheduler import batches
from tests.batch_inputs import dense_model, farm_process, write_kernel
from tests.farm.cluster import eventually, write_kernels
from tests.formats.evaluation import model
from tests.service.running import Service, request_for
from tests.service.scraping import Scrape

TARGETS = "--target=host", "--target=aarch64", "--target=cuda-sm90"


@pytest.fixture(params=["embedded", "remote"])
def site(request, home, monkeypatch, tmp_path):
    """The service of the farm that the command line uses."""
    is_remote = request.param == "remote"
    database = (
        Database.from_url(request.getfixturevalue("database_url")) if is_remote else Database.in_folder(home)
    )
    with Service(database, tmp_path if is_remote else home) as service:
        if is_remote:
            monkeypatch.setenv("FARM_URL", service.url)
            service.keep_building()
        yield service


def text_of(site, path):
    page = site.http.get(f"{site.url}{path}")
    assert page.status_code == 200
    return " ".join(unescape(re.sub("<[^>]*>", " ", page.text)).split())


def write_broken():
    Path("cut.onnx").write_bytes(dense_model()[0].SerializeToString()[:40])
    onnx.save(model("(float[2] x) => (float[] y) { y = Nonsense(x) }"), "odd.onnx")
    return "cut.onnx", "odd.onnx"


def test_inputs_that_cannot_be_read_fail_the_batch_everywhere(cli, site):
    result = cli("submit", write_kernel(Path("k.json")), *write_broken(), *TARGETS, "--json")
    batch, errors = result.json["batch"], {x["error"] for x in result.json["results"]} - {None}
    assert (result.code, result.json["state"], len(errors)) == (1, "failed", 2)

    status = cli("status", batch, "--json").json
    assert status == site.http.get(f"/batches/{batch}").json()
    assert (status["state"], status["inputs"], status["failed_inputs"]) == ("failed", 3, 2)
    assert status["counts"] == {name: result.json[name] for name in status["counts"]}
    assert all(error in cli("status", batch).out for error in errors)
    waited = cli("wait", batch, "--json")
    assert (waited.code, {x["error"] for x in waited.json["results"]} - {None}) == (1, errors)

    assert "2 of 3 inputs failed" in cli("status", batch).out

    page = text_of(site, f"/batches/{batch}")
    assert "k.json and 2 more failed" in page
    assert "Inputs 3 2 failed Kernels 3 3 built, 0 cached, 0 failed, 3 unverified" in page
    assert "unsupported op: Nonsense" in page
    assert "unsupported op: Nonsense" in text_of(site, f"/batches/{batch}/inputs/4")


def test_fetch_fails_as_the_batch_did(cli, site):
    batch = cli("submit", write_kernel(Path("k.json")), *write_broken(), "--json").json["batch"]
    fetched = cli("fetch", batch, "-o", "out")
    assert (fetched.code, Path("out/k.farm").exists()) == (1, True)
    assert "2 of 3 inputs failed" in fetched.out
    assert cli("fetch", batch, "k.json", "-o", "out").code == 0


def test_an_error_sends_no_tensor(cli, site):
    numbers = ", ".join(map(str, range(9100, 9140)))
    text = f"(float[2] x) => (float[] y) <int64[40] w = {{{numbers}}}> {{ y = Tile(x, w) }}"
    onnx.save(model(text), "m.onnx")
    result = cli("submit", "m.onnx", "--json").json
    [error] = site.http.get(f"/batches/{result['batch']}").json()["errors"]
    assert "9107" in result["results"][0]["error"]
    assert error["message"].startswith("[...] does not have")


def test_a_batch_of_only_bad_inputs_was_not_in_the_cache(cli, site):
    summary = cli("submit", *write_broken(), "--json").json
    assert summary["state"] == "failed"
    assert "in the cache" not in text_of(site, f"/batches/{summary['batch']}")


def test_a_bugs_message_stays_with_the_client(cli, site, monkeypatch):
    def read(*_):
        raise ValueError("[0.125, 0.375]")

    monkeypatch.setattr(inputs.formats, "read", read)
    result = cli("submit", write_kernel(Path("k.json")), "--json")
    [error] = cli("status", result.json["batch"], "--json").json["errors"]
    assert ("0.375" in result.err, error["message"]) == (True, "internal error: ValueError")


def test_hits_are_counted_as_the_command_counts_them_and_history_stays(cli, site):
    def hits():
        eventually(lambda: all(x["counts"] for x in site.http.get("/batches").json()))
        found = Scrape(site.http.get("/metrics"))
        return [found(f"farm_cache_{x}_total", request="submit") for x in ("hits", "misses")]

    first = cli("submit", write_kernel(Path("a.json")), write_kernel(Path("same.json")), "--json").json
    assert hits() == [first["cached"], first["built"]] == [0, 1]
    second = cli("submit", "a.json", "--json").json
    assert hits() == [1, 1]

    def story():
        waited = cli("wait", second["batch"], "--json").json
        row = text_of(site, f"/batches/{second['batch']}/inputs/0")
        return waited["built"], waited["cached"], " cached " in row, " built " in row

    assert story() == (0, 1, True, False)
    with site.database.writing() as db:
        db.execute(tables.artifacts.delete())
    assert story()[:2] == (0, 1)
    assert cli("submit", "a.json", "--json").json["built"] == 1
    assert story() == (0, 1, True, False)
    assert cli("wait", first["batch"], "--json").json["built"] == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_submit_is_interrupted_and_its_clock_stops(home, tmp_path, number):
    with (
        Service(Database.in_folder(home), home) as site,
        closing(EmbeddedFarm(home, unattended=True)) as server,
    ):
        command = farm_process("submit", write_kernels(tmp_path / "kernels", 20), "--verify", *TARGETS)
        [progress] = eventually(lambda: site.http.get("/batches").json())
        command.send_signal(signal.SIGSTOP)
        with site.database.reading() as db:
            verifiers = [x.queue for x in statistics.pools(db) if x.kind == "verify" and x.workers]
        command.send_signal(number)
        command.send_signal(signal.SIGCONT)
        command.communicate()
        server.drive_next_served()  # as `farm serve` does
        page = text_of(site, f"/batches/{progress['batch']}")
        assert "interrupted" in page and "Ran for" in page
        assert text_of(site, f"/batches/{progress['batch']}") == page
    assert verifiers and not any("aarch64" in x or "cuda" in x for x in verifiers)


def test_a_job_that_a_cancelled_batch_left_starts_its_wait_again(home):
    with Service(Database.in_folder(home), home) as site:
        for batch in "ab":
            site.http.put(f"/batches/{batch}", json=request_for(5))
            batches.advance(site.database, batch, [])
            with site.database.writing() as db:
                [pool] = (x for x in statistics.pools(db) if x.kind == "generate")
                db.execute(tables.jobs.update().values(queued_at=0))
            assert (pool.queued, pool.oldest_seconds < 600) == (1, True)
            site.http.post(f"/batches/{batch}/cancel")
