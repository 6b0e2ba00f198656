"""What one client can and cannot take from the others."""

import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import httpx
import pytest

from farm.client.transport import Transport
from farm.models.storage.database import Database
from farm.protocol.messages import Progress
from farm.service import intake, server, slots, wire
from farm.workers import confinement
from scripts.processes import free_port
from tests.farm.cluster import eventually
from tests.service.running import Service, request_for


@pytest.fixture
def farm(tmp_path):
    with Service(Database.in_folder(tmp_path), tmp_path) as service:
        yield service


def opened(port, text):
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    connection.sendall(text.encode())
    return connection


def upload(farm, line, length, sent=""):
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
    return opened(farm.http.base_url.port, head + sent)


@contextmanager
def costly_graphs(monkeypatch):
    """Checking a new graph then takes a child a minute. Gives the set of threads that wait for one."""
    waiting = set()

    def confined(*_):
        confinement.confined("checking", int)  # a slot of the cheap kind is left here
        waiting.add(threading.get_ident())
        try:
            confinement.confined("checking", time.sleep, 60)
        finally:
            waiting.remove(threading.get_ident())

    with monkeypatch.context() as patch:
        patch.setattr(intake, "confined", confined)
        yield waiting


def test_slow_uploads_hold_no_slot(farm, monkeypatch):
    monkeypatch.setattr(wire, "BODY_SECONDS", 600)
    with ExitStack() as connections:
        for line in (
            "PUT /v1/batches/x",
            "POST /v1/resolve",
            "POST /v1/explain",
            "POST /v1/artifacts/lookup",
        ) * 5:
            connections.enter_context(upload(farm, line, 9))
        assert farm.http.put("/batches/b", json=request_for(1)).status_code == 200
        for path, body in (
            ("resolve", request_for(1)),
            ("explain", request_for(1)),
            ("artifacts/lookup", {"keys": []}),
        ):
            assert farm.http.post(path, json=body).status_code == 200


def test_large_uploads_share_a_limited_memory(farm, monkeypatch):
    monkeypatch.setattr(wire, "MAX_HELD_BYTES", 6 << 20)
    body, held = " " * (2 << 20), farm.recorder.app.state.bodies
    with upload(farm, "POST /v1/resolve", 3 << 20, body):
        eventually(lambda: sum(size for _, size in list(held.values())) == len(body))
        assert "Retry-After" in farm.http.post("/resolve", content=body).headers
        assert farm.http.post("/resolve", json=request_for(1)).status_code == 200
    eventually(lambda: not held)
    assert farm.http.post("/resolve", content=body).status_code == 400


def test_costly_graphs_keep_out_neither_cached_work_nor_another_token(farm, monkeypatch):
    ann, bob = (farm.headers(name, "submit") for name in ("ann", "bob"))
    assert farm.http.put("/batches/known", json=request_for(1), headers=bob).status_code == 200
    farm.build()
    monkeypatch.setattr(slots, "WAIT_SECONDS", 0.2)
    with ExitStack() as connections:
        with costly_graphs(monkeypatch) as waiting:
            for _ in range(slots.SLOTS["costly"] - 1):
                request = farm.http.build_request("POST", "/resolve", json=request_for(2), headers=ann)
                head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
                text = f"POST /v1/resolve HTTP/1.1\r\n{head}\r\n{request.content.decode()}"
                connections.enter_context(opened(farm.http.base_url.port, text))
            eventually(lambda: len(waiting) == slots.SLOTS["costly"] - 1)
        busy = farm.http.put("/batches/new", json=request_for(3), headers=ann)
        assert (busy.status_code, busy.headers["Retry-After"]) == (503, "2")
        assert farm.http.put("/batches/cached", json=request_for(1), headers=ann).status_code == 200
        assert farm.http.post("/resolve", json=request_for(1), headers=ann).status_code == 200
        assert farm.http.put("/batches/other", json=request_for(3), headers=bob).status_code == 200

        # A client waits while the farm is busy, and the work stops once its clients have left.
        sent = len(farm.recorder.requests)
        with (
            closing(Transport(farm.url, ann["Authorization"].split()[1])) as client,
            ThreadPoolExecutor() as pool,
        ):
            submitted = pool.submit(client.call, "PUT", "/batches/new", Progress, request_for(4))
            eventually(lambda: len(farm.recorder.requests) > sent + 1)
            connections.close()
            eventually(lambda: not waiting, 20)
            assert submitted.result().batch == "new"


def test_a_graph_that_takes_too_long_is_refused(farm, monkeypatch):
    monkeypatch.setattr(confinement, "MAX_SECONDS", 0.05)
    with costly_graphs(monkeypatch):
        refusal = farm.http.post("/resolve", json=request_for(1))
    assert (refusal.status_code, refusal.json()["message"]) == (
        422,
        "checking took longer than the limit of 0.05 s",
    )


def test_a_request_has_one_limit_for_all_its_graphs(farm, monkeypatch):
    monkeypatch.setattr(slots, "MAX_COSTLY_SECONDS", 0.2)
    with costly_graphs(monkeypatch):
        refusal = farm.http.post("/resolve", json=request_for(1))
    assert refusal.status_code == 413
    assert "longer than the limit of 0.2 s" in refusal.json()["message"]


def test_a_graph_counts_against_the_limit_for_each_of_its_entries(farm, monkeypatch):
    monkeypatch.setattr(intake, "MAX_REPEATED_BYTES", 10_000)
    request = request_for(1)
    assert farm.http.post("/resolve", json=request).status_code == 200
    request["entries"] *= 1000
    assert farm.http.post("/resolve", json=request).status_code == 413


def test_a_stuck_request_makes_the_service_unready(farm, monkeypatch):
    monkeypatch.setattr(slots, "STUCK_SECONDS", 0.1)
    monkeypatch.setattr(intake, "decode", lambda *a, decode=intake.decode: freed.wait() and decode(*a))
    freed = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(httpx.post, f"{farm.url}/v1/resolve", json=request_for(1), trust_env=False, timeout=60)
        try:
            eventually(lambda: farm.http.get("/ready").status_code == 503)
        finally:
            freed.set()
    assert farm.http.get("/ready").status_code == 200


def test_a_stuck_service_ends_on_sigterm(home):
    script = """import threading; from farm.cli import main; from farm.service import intake, server
server._DRAIN_SECONDS = 0.1
intake.decode = lambda *_: print("stuck", flush=True) or threading.Event().wait()
main()"""
    port = free_port()

    def request():
        with suppress(ConnectionRefusedError):
            return opened(port, "POST /v1/resolve HTTP/1.1\r\nHost: localhost\r\nContent-Length: 0\r\n\r\n")

    command = [sys.executable, "-c", script, "serve", f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as service:
        try:
            with eventually(request):
                assert service.stdout.readline() == b"stuck\n"
                service.terminate()
                assert service.wait(30) in (0, -signal.SIGTERM)
        finally:
            service.kill()


def test_silent_connections_are_closed(tmp_path, monkeypatch):
    port, servers, run = free_port(), [], server.uvicorn.Server.run
    monkeypatch.setattr(server, "HEADER_SECONDS", 0.3)
    monkeypatch.setattr(server.sys, "setswitchinterval", lambda _: None)
    monkeypatch.setattr(server.uvicorn.Server, "run", lambda self, *a: servers.append(self) or run(self, *a))
    whole = "GET /v1/health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with closing(Database.in_folder(tmp_path)) as database, ThreadPoolExecutor() as pool:
        pool.submit(server.serve, database, "127.0.0.1", port)
        try:
            eventually(lambda: servers)
            for text in ("", whole[:-5], whole + whole[:-5]):
                with opened(port, text) as connection:
                    assert connection.makefile("rb").read().count(b"200 OK") == text.count(whole)
            # So is one that never reads its replies.
            with opened(port, "GET /v1/openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 400):
                eventually(lambda: servers[0].server_state.connections)
                eventually(lambda: not servers[0].server_state.connections, 20)
        finally:
            servers[0].should_exit = True
