import json
import random
import socket

import pytest

from farm.errors import FarmError
from farm.ir.document import decode
from farm.models.storage.database import Database
from farm.service import batches, checks, wire
from tests.service.running import HOST, Service, request_for


@pytest.fixture(scope="module")
def refuser(tmp_path_factory):
    """Nothing that is sent to it should be stored, so tests share it."""
    folder = tmp_path_factory.mktemp("farm")
    with Service(Database.in_folder(folder), folder) as service:
        yield service
        assert service.http.get("/batches").json() == []


def with_entry(**changes):
    request = request_for(1)
    request["entries"][0] |= changes
    return json.dumps(request)


def with_graph(text):
    return json.dumps(request_for(1) | {"graphs": ["GRAPH"]}).replace('"GRAPH"', text)


def test_a_malformed_graph_gets_the_command_lines_message(refuser):
    request = request_for(3, name="mine.json")
    request["graphs"][0]["input_desc"][0]["shape"] = [4]
    with pytest.raises(FarmError) as local:
        decode(json.dumps(request["graphs"][0]).encode())
    for method, path in [("PUT", "/batches/b"), ("POST", "/resolve")]:
        response = refuser.http.request(method, path, json=request)
        assert (response.status_code, response.json()) == (
            422,
            local.value.fields() | {"source": "mine.json"},
        )


BAD_BODIES = {
    "empty": "",
    "binary": b"\xff\x00",
    "bad text": with_entry(name="NAME").encode().replace(b"NAME", b"\xff"),
    "cut short": with_entry()[:-9],
    "negative position": with_entry(graph=-1),
    "missing graph": with_entry(graph=1),
    "spare graph": json.dumps(request_for(1) | {"entries": []}),
    "NUL": with_entry(name="a\0b"),
    "surrogate": with_entry(name="\ud800"),
    "long name": with_entry(name="x" * 9000),
    "unknown target": with_entry(target="vax"),
    "unknown host": json.dumps(request_for(1) | {"host": "host"}),
    "no graph": with_graph("7"),
    "nested": with_graph("[" * 200_000 + "]" * 200_000),
    "many nodes": with_graph('{"op_desc":[' + "{}," * checks.MAX_GRAPH_NODES + "{}]}"),
    "many values": with_graph("[" + "0," * wire.MAX_VALUES + "0]"),
}


@pytest.mark.parametrize("case", BAD_BODIES)
def test_bad_bodies(refuser, case):
    response = refuser.http.put("/batches/b", content=BAD_BODIES[case])
    assert response.status_code in ((413,) if case.startswith("many") else (400, 422))
    assert response.json()["message"]


def test_an_oversized_body_is_refused_unread_or_as_it_arrives(refuser):
    with socket.create_connection(("127.0.0.1", refuser.http.base_url.port), timeout=10) as connection:
        head = f"PUT /v1/batches/b HTTP/1.1\r\nHost: localhost\r\nContent-Length: {1 << 40}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * (1 << 20) for _ in range(5))
    assert refuser.http.post("/artifacts/lookup", content=chunks).status_code == 413
    keys = [["0" * 64, HOST]] * 10_001
    assert refuser.http.post("/artifacts/lookup", json={"keys": keys}).status_code == 413


def stalled(service, line):
    connection = socket.create_connection(("127.0.0.1", service.http.base_url.port), timeout=10)
    connection.sendall(f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n".encode())
    return connection


def test_a_stalled_body_is_refused(refuser, monkeypatch):
    monkeypatch.setattr(wire, "BODY_SECONDS", 0.05)
    with stalled(refuser, "PUT /v1/batches/b") as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_odd_text_is_refused_or_kept_as_it_is(service):
    for odd in ("%00", "a%0A", "%FF", "%27;--", "..%2F..", "x" * 65, "é"):
        for path in ("/batches/{}", "/batches/{}/report", "/batches/b?wait={}", "/artifacts/runner/{}"):
            assert service.http.get(path.format(odd)).status_code in (400, 404)
        assert service.http.put(f"/batches/{odd}", json=request_for(1)).status_code in (400, 404)
    for lookup in ({"keys": [["\0", HOST]]}, {"keys": [["runner", "\0"]]}, {"keys": [], "compiler": "\0"}):
        assert service.http.post("/artifacts/lookup", json=lookup).status_code == 400
    request = request_for(1, name="<b>'\"\n\x1b[31m%s é")
    request["graphs"][0]["op_desc"][0]["label"] = "a\0b"
    assert service.http.put("/batches/b", json=request).json()["first"] == request["entries"][0]["name"]
    assert service.http.get("/batches/b?wait=nan").status_code == 400
    service.build()
    assert service.http.get("/batches/b").json()["state"] == "done"


def test_a_full_queue_refuses_new_batches_but_not_a_retry(service, monkeypatch):
    monkeypatch.setattr(batches, "MAX_PENDING_ENTRIES", 3)
    codes = [service.http.put(f"/batches/{x}", json=request_for(1, 2)).status_code for x in "aba"]
    assert codes == [200, 429, 200]
    service.http.post("/batches/a/cancel")
    assert service.http.put("/batches/b", json=request_for(1, 2)).status_code == 200


def test_spoilt_requests_never_meet_a_bug(refuser):
    def slots(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from slots(value[key])

    rng = random.Random(0)
    values = [None, -1, 0, 1, 2**62, 10**30, 0.5, "", "\0", "s0", "Add", "int8", "1//0", [], [[]], [0, 0], {}]
    for _ in range(300):
        request = request_for(2)
        container, key = rng.choice(list(slots(request)))
        container[key] = rng.choice(values)
        response = refuser.http.post("/resolve", json=request)
        assert response.status_code in (200, 400, 422) and "internal error" not in response.text, request
