"""`--exact`, from each command to the bundle."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from farm.workers import fingerprints
from tests.test_arithmetic import folded_scale, log_sum_exp

MODEL, X, _ = folded_scale()
EXACT = [[1, -np.inf]]


@pytest.fixture(autouse=True)
def model_file(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")


def is_exact(bundle):
    return farm.load(bundle).run({"x": X})["y"].tolist() == EXACT


@pytest.mark.usefixtures("either_farm")
def test_submit_lookup_explain_and_fetch(cli):
    assert cli("submit", "m.onnx", "-o", "default").code == 0
    assert not is_exact("default/m.farm")
    assert cli("lookup", "m.onnx", "--exact").code == 1
    states = {x["state"] for x in cli("explain", "m.onnx", "--exact", "--json").json["findings"]}
    assert "absent" in states

    batch = cli("submit", "m.onnx", "--exact", "-o", "submitted", "--json").json["batch"]
    cli("lookup", "m.onnx", "--exact", "-o", "found/m.farm")
    cli("fetch", batch, "-o", "saved")
    cli("fetch", batch, "m.onnx", "--exact", "-o", "supplied")
    assert all(is_exact(f"{folder}/m.farm") for folder in ("submitted", "found", "saved", "supplied"))
    refused = cli("fetch", batch, "m.onnx", "-o", "none")
    assert refused.code == 1 and "--exact" in refused.err


def test_run_is_exact_for_an_input_and_refuses_to_promise_it_of_a_bundle(cli):
    np.save("x.npy", X)
    cli("run", "m.onnx", "--exact", "--input", "x=x.npy", "-o", "y.npz")
    with np.load("y.npz") as outputs:
        assert outputs["y"].tolist() == EXACT
    batch = cli("submit", "m.onnx", "-o", ".", "--json").json["batch"]
    assert cli("fetch", batch, "--exact", "-o", "out").code == 1
    for words in (("run", "m.farm"), ("lookup", "a" * 64), ("explain", "a" * 64)):
        refused = cli(*words, "--exact")
        assert refused.code == 2 and "--exact" in refused.err


def test_warm_builds_the_exact_kernels(cli, monkeypatch):
    cli("submit", "m.onnx", "--exact")
    monkeypatch.setattr(fingerprints, "current", lambda: fingerprints.Fingerprints("p", "e", "c"))
    assert cli("lookup", "m.onnx", "--exact").code == 1
    cli("cache", "warm")
    assert (cli("lookup", "m.onnx", "--exact").code, cli("lookup", "m.onnx").code) == (0, 1)


def test_convert_writes_the_exact_reading(cli):
    onnx.save(log_sum_exp()[0], "m.onnx")
    for folder, flags in (("default", []), ("exact", ["--exact"])):
        cli("convert", "m.onnx", "--to", "akg", "-o", folder, *flags)
        text = "".join(path.read_text() for path in Path(folder).glob("m_*.json"))
        assert ('"Log"' in text) == bool(flags)
