import json
import logging
import os
import socket
from signal import SIGKILL

import httpx

from farm.cli.logs import JsonFormatter
from farm.models.compilers import BACKENDS
from tests.farm.cluster import client, eventually, write_kernels
from tests.service.scraping import Scrape


def test_a_whole_farm_can_be_watched(cluster, postgres, redis, tmp_path):
    cluster.up()
    token = cluster.token

    def scrape():
        headers = {"Authorization": f"Bearer {token}"}
        return Scrape(httpx.get(f"{cluster.url}/v1/metrics", headers=headers, trust_env=False))

    def lines(name):
        return [json.loads(line) for line in cluster.processes[f"{name}-1"].output().splitlines()]

    kernels = write_kernels(tmp_path / "kernels", 3)
    for command in (["submit", kernels], ["submit", kernels], ["lookup", kernels / "000001.json"]):
        assert client(cluster, *command).returncode == 0
    eventually(lambda: scrape()("farm_cache_hits_total", request="lookup"))
    found = scrape()
    assert [found(f"farm_cache_{x}_total", request="submit") for x in ("hits", "misses")] == [3, 3]
    # The one builder serves a queue for each back end.
    workers = [found("farm_pool_workers", kind=x) for x in ("schedule", "generate", "build")]
    assert workers == [1, 1, len(BACKENDS)]
    assert found("farm_job_seconds_count", kind="generate") == 3

    # Give uvicorn and Celery something to say.
    with socket.create_connection(("127.0.0.1", cluster.port)) as connection:
        connection.sendall(f"{token}\n\n".encode())
        connection.recv(100)
    running = next(line for line in lines("worker") if line["message"] == "running jobs")
    os.kill(running["pid"], SIGKILL)
    eventually(lambda: any(line["level"] == "error" for line in lines("worker")))
    cluster.stop()

    assert any(line["logger"].startswith("uvicorn") for line in lines("serve"))
    assert running["jobs"] and running["worker"]
    for role in ("serve", "scheduler", "worker"):
        assert {line["role"] for line in lines(role)} == {role}
        assert running["batch"] in {line.get("batch") for line in lines(role)}
        assert not any(secret in str(lines(role)) for secret in (token, postgres.password, redis.password))


def formatted(text):
    error = ValueError(text)
    fields = {"msg": "%s", "args": (text,), "levelname": "INFO", "exc_info": (ValueError, error, None)}
    return JsonFormatter("serve").format(logging.makeLogRecord(fields | {"batch": text}))


def test_any_text_stays_inside_its_field():
    text = '"}\n{"level": "error"} \x1b[2J \x9b \u2028 \udcff %s é'
    line = formatted(text)
    assert line.isascii() and line.isprintable()
    assert json.loads(line)["message"] == json.loads(line)["batch"] == text


def test_a_quoted_secret_is_masked():
    text = f"farm_{'hunter2' * 7} redis://:hunter2@cache:6379 postgresql://db/farm?password=hunter2&port=1"
    line = formatted(text)
    assert "hunter2" not in line
    assert (
        json.loads(line)["message"] == "*** redis://***@cache:6379 postgresql://db/farm?password=***&port=1"
    )
