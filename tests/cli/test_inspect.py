"""`farm inspect`."""

from pathlib import Path

import onnx
import pytest

from tests.compat.test_bundles import path_of
from tests.runtime.programs import HOST
from tests.stateful import MEANS

READING = "--state", "past*=present*", "--dim", "s=1:64"


@pytest.fixture(autouse=True)
def model(cli):
    onnx.save(MEANS.model, "m.onnx")


def test_a_model_and_its_bundle_are_described_alike_and_nothing_is_built(cli, either_farm):
    before = cli("inspect", "m.onnx", *READING, "--json").json
    [target] = before["targets"]
    assert target["name"] == HOST.name and target["kernels"] > 0 == target["cached"] == target["verified"]
    assert cli("submit", "m.onnx", *READING, "--verify", "-o", ".", "--json").json["cached"] == 0
    model, bundle = cli("inspect", "m.onnx", *READING, "--json").json, cli("inspect", "m.farm", "--json").json

    assert (model["kind"], bundle["kind"], bundle["version"]) == ("model", "bundle", 2)
    assert bundle["bytes"] == Path("m.farm").stat().st_size > bundle["weight_bytes"] > 0
    for field in ("inputs", "outputs", "state", "dims", "weight_bytes"):
        assert before[field] == model[field] == bundle[field]
    assert bundle["inputs"][0] == {"name": "ids", "dtype": "int64", "shape": ["b", "s"]}
    past = {"name": "past", "dtype": "float32", "shape": ["b", "p", 32], "kept": "grows"}
    assert bundle["state"] == [past] and {"name": "s", "low": 1, "high": 64} in bundle["dims"]
    for [target] in (model["targets"], bundle["targets"]):
        assert target["kernels"] == target["verified"] > 0 == target["tuned"]
    text = cli("inspect", "m.farm").out
    assert "past  float32[b, p, 32]  grows" in text and "s  1 to 64" in text


def test_code_that_could_not_be_run_is_unverified(cli):
    cli("submit", "m.onnx", "--verify", "--target", "host", "--target", "cuda-sm80", "-o", ".")
    verified = {x["name"]: x["verified"] for x in cli("inspect", "m.farm", "--json").json["targets"]}
    assert verified[HOST.name] > 0 == verified["cuda-sm80"]


def test_a_bundle_of_release_0_1_does_not_say_what_was_verified(cli):
    summary = cli("inspect", path_of("arm-dynamic"), "--json").json
    assert summary["version"] == 1 and [(x["name"], x["verified"]) for x in summary["targets"]] == [
        ("aarch64", None)
    ]
    assert "only Python runs" in cli("inspect", path_of("arm-dynamic")).out


def test_bad_uses_are_explained(cli):
    Path("cut.farm").write_bytes(path_of("fixed").read_bytes()[:200])
    for arguments, code, message in (
        (["cut.farm"], 1, "truncated"),
        (["lost.onnx"], 1, "No such file"),
        (["."], 1, "directory"),
        (["m.onnx", "--dim", "q=1"], 2, 'no input has a dimension "q"'),
        (["m.onnx", "--dim", "s=1,2"], 2, "one size or range"),
        ([path_of("fixed"), "--target", "host"], 2, "leave out --target"),
    ):
        ended = cli("inspect", *arguments)
        assert (ended.code, ended.out) == (code, "") and message in ended.err
