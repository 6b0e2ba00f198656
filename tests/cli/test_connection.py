"""The command line against a farm that is there, away, or wrong."""

import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fastapi import Response

import farm
from farm.client import transport
from farm.service import artifacts
from tests.batch_inputs import farm_process, kernel, write_kernel
from tests.service.running import listening


@pytest.fixture
def closed_port(monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FARM_URL", f"http://127.0.0.1:{reserved.getsockname()[1]}")
        yield reserved


def downloads(remote):
    count = sum(path.startswith("/v1/code/") for _, path, _ in remote.recorder.requests)
    remote.recorder.requests.clear()
    return count


def test_artifacts_are_fetched_once_and_again_if_they_rot(cli, remote, home):
    remote.keep_building()
    write_kernel(Path("k.json"))
    [key] = cli("submit", "k.json", "-o", "first", "--json").json["results"][0]["kernels"]
    assert downloads(remote) == 1
    assert cli("submit", "k.json", "-o", "second").code == cli("lookup", key, "-o", "k.o").code == 0
    assert (cli("lookup", "k.json").code, cli("lookup", "0" * 64).code, downloads(remote)) == (0, 1, 0)
    for path in (home / "artifacts").iterdir():
        path.write_bytes(b"rot")
    assert (cli("submit", "k.json", "-o", "third").code, downloads(remote)) == (0, 1)
    assert Path("first/k.farm").read_bytes() == Path("third/k.farm").read_bytes()
    assert not (home / "farm.db").exists()


def test_an_artifact_that_arrives_damaged_is_not_kept(cli, remote, home, monkeypatch):
    remote.keep_building()
    reply = artifacts.reply
    monkeypatch.setattr(
        artifacts.cache, "read_code_by_digest", lambda _, wanted: dict.fromkeys(wanted, b"rot")
    )
    monkeypatch.setattr(artifacts, "reply", lambda x: reply_with(reply(x), b'"code":"f0VM', b'"code":"AAAA'))
    result = cli("submit", write_kernel(Path("k.json")), "-o", "out")
    assert (result.code, "does not match its digest" in result.err) == (1, True)
    assert not (home / "artifacts").exists() and not Path("out").exists()


def reply_with(response, old, new):
    response.body = response.body.replace(old, new)
    return response


def test_every_request_survives_losing_its_first_reply(cli, remote):
    remote.keep_building()
    app, seen = remote.recorder.app, set()

    async def lossy(scope, receive, send):
        async def discard(message):
            pass

        if (request := (scope["method"], scope["path"])) in seen:
            return await app(scope, receive, send)
        seen.add(request)
        await app(scope, receive, discard)
        return await Response(status_code=502)(scope, receive, send)

    remote.recorder.app = lossy
    assert cli("submit", write_kernel(Path("k.json")), "-o", "out", "--json").json["built"] == 1
    assert len(cli("status", "--json").json) == 1


def test_a_farm_out_of_reach_exits_3_or_builds_locally(cli, closed_port):
    write_kernel(Path("k.json"))
    result = cli("submit", "k.json")
    assert (result.code, "out of reach" in result.err) == (3, True)
    process = farm_process("submit", "k.json", "--local-fallback", "-o", "out")
    assert "building locally" in process.communicate()[1]
    assert (process.returncode, Path("out/k.farm").exists()) == (0, True)


def test_compile_falls_back_only_when_asked(closed_port, caplog):
    with pytest.raises(farm.FarmError, match="out of reach"):
        farm.compile(kernel())
    ones = np.ones(8, "f")
    program = farm.compile(kernel(), local_fallback=True)
    assert program.run({"a": 3 * ones, "b": ones})["c"].tolist() == [2] * 8
    assert "building locally" in caplog.text


def test_a_farm_that_never_answers_exits_3(cli, closed_port, monkeypatch):
    closed_port.listen()
    monkeypatch.setattr(transport, "_FIRST_REPLY_SECONDS", 0.2)
    assert cli("status").code == 3


def test_a_refusal_is_no_reason_to_fall_back(cli, remote, monkeypatch):
    monkeypatch.setenv("FARM_TOKEN", "farm_secret")
    result = cli("submit", write_kernel(Path("k.json")), "--local-fallback")
    assert (result.code, "unknown or revoked" in result.err, "secret" in result.err) == (1, True, False)


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({}, "is not from a farm"),
        ({"Farm-Protocol": "2.1"}, "too old"),
        ({"Farm-Protocol": "1.0"}, "too new"),
        ({"Farm-Protocol": transport.PROTOCOL}, "malformed"),
    ],
)
def test_a_server_that_is_not_our_kind_of_farm(cli, monkeypatch, headers, message):
    with listening(Response("<html>", headers=headers)) as url:
        monkeypatch.setenv("FARM_URL", url)
        result = cli("status")
    assert (result.code, message in result.err) == (1, True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("FARM_URL", "secret"),
        ("FARM_URL", "http://me:secret@127.0.0.1:{port}"),
        ("FARM_URL", "http://127.0.0.1:secret"),
        ("FARM_URL", "http://127.0.0.1:{port}/?token=secret"),
        ("FARM_TOKEN", "a\nsecret"),
        ("FARM_TOKEN", "secret é"),
    ],
)
def test_malformed_settings_are_not_repeated(cli, closed_port, monkeypatch, name, value):
    monkeypatch.setenv(name, value.format(port=closed_port.getsockname()[1]))
    result = cli("status")
    assert (result.code, name in result.err, "secret" in result.err) == (2, True, False)


def test_a_remote_client_loads_no_database_or_compiler(cli, remote):
    remote.keep_building()
    write_kernel(Path("k.json"))
    command = [sys.executable, "-X", "importtime", "-m", "farm", "submit", "k.json", "-o", "out"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert imported & {"urllib3", "sqlalchemy", "llvmlite", "fastapi", "celery"} == {"urllib3"}
