import base64
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from farm.client.remote import RemoteFarm
from farm.models import cache, tables
from farm.models.storage.database import Database
from farm.protocol.messages import MAX_KEYS
from farm.workers import fingerprints
from tests.farm.cluster import eventually
from tests.service.running import HOST, Service, request_for


def built(service, *sizes):
    service.http.put("/batches/b", json=request_for(*sizes)).raise_for_status()
    service.build()
    report = service.http.get("/batches/b/report").json()
    return report, [outcome["kernels"][0] for outcome in report["outcomes"]]


def test_an_id_belongs_to_one_submission_even_in_a_race(service):
    def put(body):
        return service.http.put("/batches/b", json=body).status_code

    bodies = [request_for(*range(1, n + 1)) for n in range(1, 7)]
    with ThreadPoolExecutor(6) as pool:
        codes = list(pool.map(put, bodies))
    assert sorted(codes) == [200] + [409] * 5
    winner = bodies[codes.index(200)]
    assert [put(winner), put(winner | {"verify": True})] == [200, 409]
    [batch] = service.http.get("/batches").json()
    manifest = service.http.get("/batches/b/manifest").json()
    assert batch["entries"] == len(manifest["entries"]) == len(winner["entries"])


def test_followers_hold_no_thread_or_connection_and_all_hear_the_end(service):
    service.http.put("/batches/b", json=request_for(1))
    assert service.http.get("/batches/b?wait=0.05").json()["waiting"] == ["no scheduler is running"]
    with ThreadPoolExecutor(60) as pool:  # more than the service has of either
        followers = [pool.submit(service.http.get, "/batches/b?wait=25") for _ in range(60)]
        eventually(lambda: len(service.recorder.requests) == 62)
        assert service.http.get("/ready").status_code == 200
        assert not any(follower.done() for follower in followers)
        service.build()
        assert {follower.result().json()["state"] for follower in followers} == {"done"}


def test_one_artifact(service):
    _, [kernel] = built(service, 5)
    url = f"/artifacts/{kernel}/{HOST}"
    got, head = service.http.get(url), service.http.head(url)
    assert got.content.startswith(b"\x7fELF")
    assert got.headers["ETag"] == head.headers["ETag"] == f'"{hashlib.sha256(got.content).hexdigest()}"'
    assert (head.content, int(head.headers["Content-Length"])) == (b"", len(got.content))
    for tags, status in [(f'"x", W/{got.headers["ETag"]}', 304), ("*", 304), ('"x"', 200)]:
        assert service.http.get(url, headers={"If-None-Match": tags}).status_code == status
    assert service.http.head(f"/artifacts/{'0' * 64}/{HOST}").status_code == 404
    assert {service.http.request(x, url, content=b"code").status_code for x in ("PUT", "POST")} == {405}


def test_thousands_at_once_without_the_damaged_or_the_failed(service):
    _, [good, damaged, failed] = built(service, 1, 2, 3)
    with service.database.writing() as db:
        db.execute(tables.artifacts.update().where(tables.artifacts.c.kernel == damaged).values(code=b"x"))
        cache.add_verdicts(db, fingerprints.current().compiler, {(failed, HOST): "wrong"})
    keys = [[kernel, HOST] for kernel in (good, damaged, failed, *(f"{n:064x}" for n in range(9000)))]
    [found] = service.http.post("/artifacts/lookup", json={"keys": keys, "code": True}).json()["artifacts"]
    code = service.http.get(f"/artifacts/{good}/{HOST}").content
    assert base64.b64decode(found.pop("code")) == code
    digest = hashlib.sha256(code).hexdigest()
    assert found == {"kernel": good, "target": HOST, "digest": digest, "size": len(code)}
    assert service.http.post("/artifacts/lookup", json={"keys": keys[::2]}).json()["artifacts"] == [found]
    assert [service.http.get(f"/artifacts/{x}/{HOST}").status_code for x in (damaged, failed)] == [404, 404]


def test_a_batch_older_than_the_service_keeps_its_artifacts(service, monkeypatch):
    before, [kernel] = built(service, 4)
    upgraded = fingerprints.current()._replace(compiler="upgraded")
    monkeypatch.setattr(fingerprints, "current", lambda: upgraded)
    assert service.http.get("/batches/b/report").json() == before
    lookup = {"keys": [[kernel, HOST]]}
    assert service.http.post("/artifacts/lookup", json=lookup).json()["artifacts"] == []
    lookup["compiler"] = before["listing"]["compiler"]
    [found] = service.http.post("/artifacts/lookup", json=lookup).json()["artifacts"]
    assert found in before["listing"]["artifacts"]


def test_the_client_finds_more_keys_than_one_request_takes(service, home):
    _, [first, last] = built(service, 1, 2)
    kernels = [first, *(f"{n:064x}" for n in range(MAX_KEYS)), last]
    with closing(RemoteFarm(service.url, "", home)) as farm:
        assert [x.kernel for x in farm.find([(x, HOST) for x in kernels]).artifacts] == [first, last]


def test_a_batch_of_another_calling_convention_is_not_handed_out(service):
    built(service, 1)
    with service.database.writing() as db:
        db.execute(tables.batches.update().values(abi=0))
    response = service.http.get("/batches/b/report")
    assert response.status_code == 410 and "version 0 of the calling convention" in response.json()["message"]


def test_resolving_builds_nothing(service):
    built(service, 1)
    report = service.http.post("/resolve", json=request_for(1, 2)).json()
    assert [outcome["plan"] is not None for outcome in report["outcomes"]] == [True, False]
    assert len(service.http.get("/batches").json()) == 1


def test_a_database_outage_is_a_503_that_passes(postgres, database_url, tmp_path):
    with Service(Database.from_url(database_url), tmp_path) as service:
        postgres.stop()
        responses = [service.http.get(path) for path in ("/health", "/ready", "/batches")]
        postgres.start()
        assert [response.status_code for response in responses] == [200, 503, 503]
        assert "postgres" not in responses[2].text
        assert service.http.get("/ready").status_code == 200


def test_the_openapi_document_is_whole(service):
    response = service.http.get("/openapi.json")
    schemas = response.json()["components"]["schemas"]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) == schemas.keys()
    assert schemas["Request"]["required"] == ["graphs", "entries", "host"]
