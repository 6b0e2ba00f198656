"""What the commands do after an upgrade that changes only the GPU's back end."""

from pathlib import Path

import onnx
import pytest

from farm.models import compilers
from farm.workers import fingerprints
from tests.batch_inputs import dense_model, write_kernel

CPU, GPU = "x86-64-v3", "cuda-sm80"
BOTH = "--target", CPU, "--target", GPU


@pytest.fixture
def upgrade(monkeypatch):
    old = fingerprints.current()
    name = compilers.name({"cpu": compilers.fingerprint(old.compiler, CPU), "gpu": "upgraded"})
    return lambda: monkeypatch.setattr(fingerprints, "current", lambda: old._replace(compiler=name))


def test_a_batch_spans_back_ends_and_only_the_changed_one_misses(cli, either_farm, upgrade):
    onnx.save(dense_model()[0], "m.onnx")
    assert cli("submit", "m.onnx", *BOTH, "-o", "before").code == 0
    upgrade()
    assert cli("lookup", "m.onnx", "--target", CPU, "-o", "after.farm").code == 0
    assert cli("lookup", "m.onnx", "--target", GPU, "--json").json["cached"] == 0


def test_reports_tell_current_artifacts_by_their_own_back_end(cli, upgrade):
    path = write_kernel(Path("k.json"))
    cli("submit", path, *BOTH)
    cli("cache", "export", "file")
    assert "will not use" not in cli("cache", "import", "file").err
    [key] = cli("lookup", path, "--json").json["results"][0]["kernels"]
    upgrade()

    stats = cli("cache", "stats", "--json").json
    assert {x["target"]: x["compiler"] == stats["compiler"] for x in stats["groups"]} == {
        CPU: True,
        GPU: False,
    }
    assert cli("cache", "stats").out.count("(ours)") == 1
    assert cli("explain", key, "--target", CPU).out.count("not the farm's present one") == 1
    assert "will not use 1 artifact " in cli("cache", "import", "file").err
    again = cli("submit", path, *BOTH, "--json").json
    assert (again["built"], again["cached"]) == (1, 1)
