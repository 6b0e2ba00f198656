"""What is cached needs no scheduler, no upload, and at best no request to the farm."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import pytest

import farm
from farm.client import submission
from farm.client.inputs import Variant
from farm.client.remote import RemoteFarm
from farm.models import tables
from farm.scheduler import steps
from scripts.processes import Process, free_port
from tests.batch_inputs import kernel
from tests.farm.cluster import eventually
from tests.servers import require
from tests.service.running import HOST, request_for
from tests.tuning_inputs import assert_multiplies, matmul

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path other; uwsgi_temp_path other;
    scgi_temp_path other;
    proxy_cache_path cache keys_zone=farm:1m;
    server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {farm}; proxy_cache farm; }} }}
}}
"""


def variants(*sizes):
    return [Variant.read(kernel(size), {}) for size in sizes]


def hash_of(size):
    return hashlib.sha256(Variant.read(kernel(size), {}).document).hexdigest()


def submit(service, home, *sizes):
    """The batch's progress, and the graphs of each request."""
    service.recorder.requests.clear()
    with closing(RemoteFarm(service.url, "", home)) as client:
        batch = submission.submit(client, variants(*sizes), [HOST], verify=False)
        sent = [json.loads(body)["graphs"] for _, _, body in service.recorder.requests]
        return client.wait(batch, timeout=0), sent


def test_only_the_graphs_that_the_farm_lacks_are_sent(service, home):
    submit(service, home, 1)
    progress, (first, second) = submit(service, home, 1, 2)
    assert first == [hash_of(1), hash_of(2)]
    assert second == [hash_of(1), *request_for(2)["graphs"]]
    assert (progress.state, len(service.http.get("/batches").json())) == ("running", 2)


def test_a_hash_that_the_farm_lacks_is_named_and_stores_nothing(service):
    request = request_for(1) | {"graphs": [hash_of(1)]}
    refusal = service.http.put("/batches/b", json=request)
    assert (refusal.status_code, refusal.json()["details"]) == (424, [hash_of(1)])
    assert service.http.get("/batches").json() == []
    assert service.http.post("/cached", json=request).json()["outcomes"][0]["plan"] is None
    assert service.http.post("/resolve", json=request).status_code == 422


def test_a_graph_that_is_stored_but_damaged_is_sent_again(service, home):
    submit(service, home, 1)
    with service.database.writing() as db:
        db.execute(tables.graphs.update().values(document=b"rot"))
    progress, sent = submit(service, home, 1)
    service.build()
    assert (len(sent), service.http.get(f"/batches/{progress.batch}").json()["state"]) == (2, "done")


def test_a_cached_batch_of_any_size_ends_in_its_one_request(service, home):
    submit(service, home, 1, 2)
    service.build()
    progress, sent = submit(service, home, *[1, 2] * (steps.MAX_ENTRIES + 1))
    assert (progress.state, progress.ok, progress.counts.cached, len(sent)) == ("done", 514, 2, 1)
    assert service.http.get(f"/batches/{progress.batch}/report").json()["counts"]["cached"] == 2
    assert submit(service, home, 1, 3)[0].state == "running"


def test_an_unverified_kernel_is_not_cached_for_one_who_asks_to_verify(service):
    service.http.put("/batches/a", json=request_for(1))
    service.build()
    for verify in (False, True):
        request = request_for(1) | {"verify": verify}
        assert bool(service.http.post("/cached", json=request).json()["outcomes"][0]["plan"]) is not verify
        accepted = service.http.put(f"/batches/{verify}?report=true", json=request).json()
        assert (accepted["state"], bool(accepted["report"])) == (("done", True), ("running", False))[verify]


def test_code_is_served_by_its_digests(service):
    service.http.put("/batches/a", json=request_for(1))
    service.build()
    listed = service.http.get("/batches/a/report").json()["listing"]["artifacts"]
    first, second = (service.http.get(f"/code/{x['digest']}").content for x in listed)
    assert [hashlib.sha256(x).hexdigest() for x in (first, second)] == [x["digest"] for x in listed]
    both = service.http.get(f"/code/{listed[1]['digest']},{listed[0]['digest']}")
    assert (both.content, "immutable" in both.headers["Cache-Control"]) == (second + first, True)
    missing = service.http.get(f"/code/{listed[0]['digest']},{'0' * 64}")
    assert (missing.status_code, missing.headers["Cache-Control"]) == (404, "no-store")
    assert service.http.get("/code/" + ",".join([listed[0]["digest"]] * 51)).status_code == 400


@contextmanager
def caching_proxy(folder, url):
    folder.mkdir()
    (folder / "nginx.conf").write_text(NGINX.format(port=(port := free_port()), farm=url))
    nginx = Process(
        [require("nginx"), "-p", folder, "-e", "stderr", "-c", "nginx.conf"], folder / "nginx.log"
    )

    def answers():
        try:
            return httpx.get(f"http://127.0.0.1:{port}/v1/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    try:
        nginx.wait_until(answers)
        yield f"http://127.0.0.1:{port}"
    finally:
        nginx.kill()


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_nginx_serves_the_code_to_all_but_the_first_client(service, tmp_path, monkeypatch):
    service.keep_building()
    with caching_proxy(tmp_path / "nginx", service.url) as url:
        monkeypatch.setenv("FARM_URL", url)
        for name in ("ann", "bob", "cy"):
            monkeypatch.setenv("FARM_TOKEN", service.token(name, "submit"))
            monkeypatch.setenv("FARM_HOME", str(tmp_path / name))
            assert_multiplies(farm.compile(matmul()))
    paths = [path.split("/")[2] for _, path, _ in service.recorder.requests]
    assert (paths.count("code"), paths.count("artifacts"), paths[-2:]) == (1, 0, ["cached"] * 2)


def test_a_waiting_client_is_told_of_the_end_without_a_poll(service, monkeypatch):
    monkeypatch.setattr("farm.service.batches._LOOK_SECONDS", 1000)
    service.http.put("/batches/a", json=request_for(1))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(service.http.get, "/batches/a?wait=50", timeout=25)
        eventually(lambda: service.recorder.app.state.endings._waiting)
        service.build()
        assert waiting.result().json()["counts"]["built"] == 1
