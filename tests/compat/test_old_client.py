"""The client of release 0.1, installed from this repository's history, against today's farm."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import onnxruntime
import pytest

import farm
from farm.errors import OutOfReach
from scripts.cluster import Cluster
from scripts.processes import free_port
from tests.compat.frozen import FROZEN
from tests.integer_model import X, integer_model
from tests.test_minilm import padded_batch
from tests.tuning_inputs import assert_multiplies, matmul

RELEASE = "225b472da0362dbdb5812108b8b825233554d2c3"
ROOT = FROZEN.parents[2]
TARGETS = ("x86-64-v2", "x86-64-v3")
RUN = """import sys, farm, numpy
outputs = farm.load("out/model.farm", target=sys.argv[1]).run(dict(numpy.load("inputs.npz")))
numpy.savez("outputs.npz", **outputs)"""

pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="it runs code for x86-64")


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    """The Python of an environment in which release 0.1 is installed."""
    if subprocess.run(["git", "cat-file", "-e", RELEASE], cwd=ROOT, capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this checkout lacks the commit {RELEASE}")
    venv = tmp_path_factory.mktemp("release")
    python = venv / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (site,) = venv.glob("lib/python*/site-packages")
    # The package is pure Python, so this is what pip would install, without the time to build a wheel.
    archive = ["git", "archive", RELEASE, "farm", "workers", "models", "migrations"]
    subprocess.run(["tar", "-x", "-C", venv], input=subprocess.check_output(archive, cwd=ROOT), check=True)
    shutil.copytree(venv / "farm", site / "farm")
    # Borrow the dependencies. A folder added this way does not bring its editable installs along.
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.fixture
def old(old_python, database_url, broker_url, tmp_path):
    """Runs that Python in the test's folder, as a client of today's farm. Gives what it prints."""

    def run(*arguments):
        environment = cluster.env | {"FARM_HOME": str(tmp_path / "old-home")}
        command = [old_python, *map(str, arguments)]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    with Cluster(tmp_path / "cluster", database_url, broker_url) as cluster:
        cluster.up(workers=2)
        assert run("-c", "import farm; print(farm.__file__)").startswith(str(old_python.parents[1]))
        yield run


def test_the_old_client_works_with_todays_farm(old, minilm, tmp_path):
    def command(*arguments):
        return json.loads(old("-m", "farm", *arguments, "--json"))

    targets = [f"--target={name}" for name in TARGETS]
    summary = command("submit", minilm, "--dim=batch_size=1", *targets, "-o", "out")
    assert summary["state"] == "done" and summary["built"] == summary["kernels"] > 0
    inputs = padded_batch(1, 19)
    np.savez(tmp_path / "inputs.npz", **inputs)
    [expected] = onnxruntime.InferenceSession(minilm).run(None, inputs)
    for target in TARGETS:
        old("-c", RUN, target)
        today = farm.load(tmp_path / "out/model.farm", target=target).run(inputs)["last_hidden_state"]
        np.testing.assert_allclose(today, expected, rtol=0, atol=1e-4)
        with np.load(tmp_path / "outputs.npz") as outputs:
            np.testing.assert_array_equal(outputs["last_hidden_state"], today)

    small = FROZEN / "inputs/dense.onnx"
    batch = command("submit", small, "--verify", "--no-wait")["batch"]
    key = command("wait", batch)["results"][0]["kernels"][0]
    assert command("status", batch)["state"] == "done"
    assert command("fetch", batch, "-o", "out")["results"][0]["bundle"] == "out/dense.farm"
    assert command("lookup", small)["hit"] and command("lookup", key)["verified"]
    assert {x["state"] for x in command("explain", small)["findings"]} == {"cached"}
    assert "absent" in {x["state"] for x in command("explain", small, "--dim=rows=5")["findings"]}
    assert command("explain", key)["formula"]


def test_the_old_farm_serves_todays_client_and_refuses_exact_in_words(old_python, tmp_path, monkeypatch):
    environment, port = os.environ | {"FARM_HOME": str(tmp_path / "old-home"), "PYTHONPATH": ""}, free_port()
    command, options = [old_python, "-m", "farm"], {"env": environment, "cwd": tmp_path, "text": True}
    token = subprocess.check_output([*command, "token", "create", "ann", "--role=submit"], **options)
    monkeypatch.setenv("FARM_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("FARM_TOKEN", token.strip())
    with subprocess.Popen([*command, "serve", f"--port={port}"], **options) as server:
        try:
            for _ in range(30):  # each try waits a second for it to listen
                with pytest.raises(farm.FarmError) as refusal:
                    farm.compile(FROZEN / "inputs/dense.onnx", exact=True)
                if not isinstance(refusal.value, OutOfReach):
                    break
            for _ in range(2):
                assert_multiplies(farm.compile(matmul()))
        finally:
            server.kill()
    assert refusal.value.message == "the farm is too old to build with `exact`"


def test_release_0_1_takes_only_the_baseline(old_python, cli, remote, tmp_path):
    def old(*arguments, **options):
        options["env"] = os.environ | {"PYTHONPATH": "", "FARM_HOME": str(tmp_path / "old-home")}
        return subprocess.check_output([old_python, *arguments], text=True, timeout=120, **options)

    remote.keep_building()
    expected = integer_model(tmp_path / "model.onnx")
    today = cli("submit", "model.onnx", "--target=x86-64-v3", "-o", "out", "--json").json
    assert today["unverified_by_target"].pop("x86-64-v3-vnni") == 1
    waited = json.loads(old("-m", "farm", "wait", today["batch"], "--json"))
    assert waited["unverified_by_target"] == today["unverified_by_target"]
    assert waited["kernels"] == waited["built"] == today["kernels"] - 1

    np.savez("inputs.npz", x=X)
    with pytest.raises(subprocess.CalledProcessError) as refused:
        old("-c", RUN, "host", stderr=subprocess.STDOUT)
    assert "version 2 of the format" in refused.value.output
    old("-m", "farm", "submit", "model.onnx", "--target=x86-64-v3", "-o", "out")
    old("-c", RUN, "host")
    with np.load("outputs.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], expected)
