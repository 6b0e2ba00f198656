"""compose.yaml, with no Docker engine: Compose reads the file, and we run what it says on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path

import psycopg
import pytest

from scripts.processes import Process, free_port
from tests.farm.cluster import write_kernels
from tests.servers import require

ROOT = Path(__file__).parents[2]
SECRETS = {"POSTGRES_PASSWORD": "0123abcd", "REDIS_PASSWORD": "4567cdef"}


def compose_config(variables):
    command = [require("docker-compose"), "--env-file", os.devnull, "config", "--format", "json"]
    return subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)


def read_services(variables):
    result = compose_config(variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.mark.parametrize("secret", SECRETS)
def test_no_secret_has_a_default(secret):
    others = {name: value for name, value in SECRETS.items() if name != secret}
    for variables in (others, others | {secret: ""}):
        result = compose_config(variables)
        assert result.returncode != 0
        assert secret in result.stderr


def test_only_the_service_is_published_and_the_pools_can_scale():
    services = read_services(SECRETS)
    ports = [(name, x["host_ip"], x["target"]) for name in services for x in services[name].get("ports", [])]
    assert ports == [("service", "127.0.0.1", 8750)]
    assert not any("container_name" in service for service in services.values())
    for name in ("service", "scheduler", "generate", "build", "tune"):
        assert services[name]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_only_its_profile_asks_for_a_gpu():
    plain, services = read_services(SECRETS), read_services(SECRETS | {"COMPOSE_PROFILES": "gpu"})
    gpu = services.pop("gpu")
    assert services == plain and "nvidia" not in json.dumps(plain)
    [device] = gpu["deploy"]["resources"]["reservations"]["devices"]
    assert device["driver"] == "nvidia" and "gpu" in device["capabilities"]
    assert gpu["command"][-2:] == ["--kind", "verify"]
    [(argument, extras)] = gpu["build"]["args"].items()
    assert f"/source[${argument}]" in (ROOT / "Dockerfile").read_text()
    offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any("cuda-bindings" in need for extra in extras.split(",") for need in offered[extra])


def test_a_health_check_shows_no_part_of_a_malformed_password():
    _, _, *check = read_services(SECRETS)["build"]["healthcheck"]["test"]
    environment = {"FARM_DATABASE_URL": f"postgresql://farm:%secret@127.0.0.1:{free_port()}/farm"}
    result = subprocess.run([sys.executable, *check], env=environment, capture_output=True, text=True)
    assert (result.returncode, "secret" in result.stdout + result.stderr) == (1, False)


def test_the_image_is_given_every_linked_folder():
    allowed = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    linked = {path.resolve().name for path in (ROOT / "farm").iterdir() if path.is_symlink()}
    assert linked and linked <= allowed


def test_the_commands_in_the_file_make_a_working_farm(postgres, redis, broker_url, tmp_path, home):
    postgres.start()
    services = read_services({"POSTGRES_PASSWORD": postgres.password, "REDIS_PASSWORD": redis.password})
    with psycopg.connect(postgres.url, autocommit=True) as db:
        db.execute(f"CREATE DATABASE {services['postgres']['environment']['POSTGRES_DB']}")
    port = free_port()
    local = {"@postgres:": "@127.0.0.1:", "@redis:": "@127.0.0.1:", "@pgbouncer:": "@127.0.0.1:"}
    local |= {"0.0.0.0": "127.0.0.1", "6432": str(free_port())}
    local |= {"5432": str(postgres.port), "6379": str(redis.port), "8750": str(port)}
    folders = [Path(sys.executable).parent, postgres.program.resolve().parent, redis.program.parent]
    folders += [require("pgbouncer").parent, "/bin"]
    path = os.pathsep.join(map(str, folders))

    def on_loopback(text):
        return re.sub(r"@\w+:|0\.0\.0\.0|\b\d{4}\b", lambda found: local.get(found[0], found[0]), text)

    def environment(name):
        variables = {key: on_loopback(value) for key, value in services[name]["environment"].items()}
        return variables | {"PATH": path, "HOME": str(tmp_path)}

    def command(program, *arguments):
        return [shutil.which(program, path=path), *map(on_loopback, arguments)]

    def is_healthy(name):
        check = command(*services[name]["healthcheck"]["test"][1:])
        return subprocess.run(check, env=environment(name), capture_output=True).returncode == 0

    with ExitStack() as stack:
        processes = {}
        order = TopologicalSorter({name: service.get("depends_on", ()) for name, service in services.items()})
        for name in order.static_order():
            if name == "pgbouncer":
                shell, script, *arguments = command(*services[name]["command"])
                assert f"COPY {script} /scripts/" in (ROOT / "Dockerfile").read_text()
                started = [shell, "-c", (ROOT / script).read_text(), "sh", *arguments]
                started[started.index("postgres")] = "127.0.0.1"
                user = {"user": "nobody"} if os.geteuid() == 0 else {}  # as in its image
                variables = environment(name) | {"TMPDIR": str(postgres.folder)}
                processes[name] = Process(started, tmp_path / name, env=variables, cwd="/", **user)
                stack.callback(processes[name].kill)
            elif "build" in services[name]:
                started = command(*services[name]["command"])
                processes[name] = Process(started, tmp_path / name, env=environment(name), cwd=tmp_path)
                stack.callback(lambda process=processes[name]: print(process.output()))
                stack.callback(processes[name].kill)
            if name == "migrate":
                assert processes.pop(name).wait() == 0
        checked = [name for name in services if name != "migrate"]
        for name, process in processes.items():
            process.wait_until(partial(is_healthy, name))
        assert all(map(is_healthy, checked))

        create = command("farm", "token", "create", "ci", "--role", "submit")
        token = subprocess.check_output(create, env=environment("service"), text=True).strip()
        client = {"FARM_URL": f"http://127.0.0.1:{port}", "FARM_TOKEN": token, "FARM_HOME": str(home)}
        submit = [*command("farm", "submit", "--verify", "--json"), write_kernels(tmp_path / "kernels", 2)]
        summary = json.loads(subprocess.check_output(submit, env=client, timeout=120))
        assert (summary["built"], summary["unverified"]) == (2, 0)

        leaseholders = ("generate", "build", "tune", "scheduler")
        assert [processes[name].stop() for name in leaseholders] == [0, 0, 0, 0]
        assert not any(map(is_healthy, leaseholders))
        processes["pgbouncer"].kill()
        postgres.stop()
        redis.stop()
        assert not any(map(is_healthy, checked))
