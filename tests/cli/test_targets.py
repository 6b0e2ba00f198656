"""One submission for x86-64, Arm and a GPU."""

import re
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
import farm.compiler
import farm.workers.generate
from farm.runtime.bundle import Bundle
from farm.runtime.cuda import usable_targets
from farm.runtime.targets import target_named
from tests.batch_inputs import dense_model, write_kernel

HOST, GPU = target_named("host").name, "cuda-sm90"
OTHER = "x86-64-v3" if HOST == "aarch64" else "aarch64"
FLEET = [HOST, OTHER, GPU]
OPTIONS = [f"--target={target}" for target in FLEET]
X = np.linspace(-1, 1, 24, dtype="f").reshape(4, 6)

pytestmark = pytest.mark.skipif(bool(usable_targets()), reason="these expect a machine with no GPU")


@pytest.fixture
def model(cli):
    proto, expected = dense_model()
    onnx.save(proto, "m.onnx")
    return expected


@pytest.fixture
def key(cli):
    """Of a kernel that is built for the whole fleet."""
    submitted = cli("submit", write_kernel(Path("k.json")), *OPTIONS, "--verify", "--json")
    return submitted.json["results"][0]["kernels"][0]


def test_three_targets_share_kernels_and_one_bundle(cli, model, monkeypatch):
    generated, generate = [], farm.workers.generate.generate
    monkeypatch.setattr(farm.workers.generate, "generate", lambda x: generated.append(x) or generate(x))
    summary = cli("submit", "m.onnx", *OPTIONS, "-o", "all", "--json").json
    assert len(generated) == len(set(generated)) == summary["scopes"]
    results = [(x["target"], x["status"], x["bundle"]) for x in summary["results"]]
    assert results == [(target, "ok", "all/m.farm") for target in FLEET]

    bundle, data = Bundle.read("all/m.farm"), Path("all/m.farm").read_bytes()
    assert {name: bool(x.runner) for name, x in bundle.code.items()} == {HOST: True, OTHER: True, GPU: False}
    assert {frozenset(x.kernels) for x in bundle.code.values()} == {
        frozenset(summary["results"][2]["kernels"])
    }
    assert [data.count(weight.tobytes()) for weight in bundle.weights] == [1, 1]
    np.testing.assert_allclose(farm.load("all/m.farm").run({"x": X})["y"], model(X), atol=1e-5)

    # With no CPU target, the weights are still prepared here, and to the same values.
    assert cli("submit", "m.onnx", "--target", GPU, "-o", "gpu", "--json").json["built"] == 0
    alone = Bundle.read("gpu/m.farm")
    assert list(alone.code) == [GPU]
    assert [x.tobytes() for x in alone.weights] == [x.tobytes() for x in bundle.weights]


def test_lookup_tells_the_targets_apart(cli, either_farm, key):
    for target in FLEET:
        found = cli("lookup", key, "--target", target, "-o", target, "--json")
        assert (found.code, found.json["verified"]) == (0, target == HOST)
    machines = {struct.unpack("<4s14xH", Path(target).read_bytes()[:20]) for target in (HOST, OTHER)}
    assert machines == {(b"\x7fELF", 62), (b"\x7fELF", 183)}  # EM_X86_64 and EM_AARCH64
    assert "\n.target sm_90" in Path(GPU).read_text()
    assert [cli("lookup", x, "--target", "cuda-sm80").code for x in (key, "k.json")] == [1, 1]
    assert cli("lookup", "k.json", "--target", GPU).code == 0


def test_what_has_never_run_is_shown_as_unverified(cli, key):
    summary = cli("submit", "k.json", *OPTIONS, "--verify")
    assert summary.code == 0
    assert (
        f"1 passed verification\nunverified: 1 for {OTHER}, 1 for {GPU}; no worker runs them" in summary.out
    )
    for target in FLEET:
        commands = [("submit", "k.json"), ("lookup", key), ("lookup", "k.json"), ("explain", "k.json")]
        shown = {"unverified" in cli(*command, "--target", target).out for command in commands}
        assert shown == {target != HOST}
    assert len(re.findall("verdict +unverified", cli("explain", key).out)) == 2
    groups = {x["target"]: x for x in cli("cache", "stats", "--json").json["groups"]}
    assert (groups[GPU]["verified"], groups[GPU]["unverified"]) == (0, 1)


def test_a_kernel_that_fails_for_one_target_fails_only_that_entry(cli, model, monkeypatch):
    def refuse_tanh_on_gpus(kernel, target, schedule, build=farm.compiler.build):
        if target.is_gpu and b"Tanh" in kernel:
            raise farm.FarmError("Tanh has no GPU lowering")
        return build(kernel, target, schedule)

    monkeypatch.setattr(farm.compiler, "build", refuse_tanh_on_gpus)
    done = cli("submit", "m.onnx", *OPTIONS, "-o", "out", "--json")
    assert (done.code, done.json["failed"]) == (1, 1)
    assert [(x["status"], x["bundle"]) for x in done.json["results"]] == [("ok", None)] * 2 + [
        ("failed", None)
    ]
    assert all(word in done.json["results"][2]["error"] for word in ("Tanh", '"squash"', GPU))
    assert f"failed, only for {GPU}" in cli("submit", "m.onnx", *OPTIONS).out
    assert cli("submit", "m.onnx", *OPTIONS[:2], "-o", "out", "--json").json["built"] == 0


def test_tuning_says_which_targets_it_left(cli, key):
    summary = cli("submit", "k.json", *OPTIONS, "--tune-seconds", "0.1", "--json")
    assert (summary.code, summary.json["tuned"]) == (0, 1)
    other, gpu = summary.json["tuning"]["untuned"]
    assert other.endswith(f"runs {OTHER}; --cpu-model names another") and gpu.startswith(
        f"{GPU} has no search"
    )


@pytest.mark.parametrize(
    ("target", "view", "text"),
    [
        ("aarch64", "schedule", "4 lanes"),
        ("aarch64", "assembly", r"fsub\s+v\d+\.4s"),
        (GPU, "schedule", "threads"),
        (GPU, "ir", "ptx_kernel"),
        (GPU, "assembly", r"sub(\.rn)?\.f32"),
    ],
)
def test_explain_shows_each_step(cli, key, target, view, text):
    assert re.search(text, cli("explain", key, "--target", target, "--show", view).out)


def test_explain_misses_no_runner_for_a_gpu(cli, model):
    cli("submit", "m.onnx", "--target", GPU)
    assert "miss " not in cli("explain", "m.onnx", "--target", GPU).out


def test_cache_maintenance_covers_every_target(cli, key, monkeypatch):
    def hits():
        return [cli("lookup", key, "--target", target).code == 0 for target in FLEET]

    audit = cli("cache", "verify", "--rebuild", "--json")
    assert (audit.code, audit.json["rebuilt"]) == (0, 5)  # with the two runners
    cli("cache", "export", "fleet.cache")
    cli("cache", "purge", key)
    assert not any(hits())
    assert cli("cache", "warm").code == 0
    assert all(hits())
    monkeypatch.setenv("FARM_HOME", "elsewhere")
    cli("cache", "import", "fleet.cache")
    assert cli("submit", "k.json", *OPTIONS, "--json").json["built"] == 0
    cli("cache", "gc", "--max-size", "0")
    assert not any(hits())


@pytest.mark.parametrize("command", ["lookup", "explain"])
def test_a_second_target_is_refused_where_one_is_taken(cli, command):
    result = cli(command, "m.onnx", "--target", "aarch64", "--target", "cuda-sm90")
    assert (result.code, "one --target" in result.err) == (2, True)
