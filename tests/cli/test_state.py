"""`--state`, `--outputs` and `--cache-dtype`, from each command to the bundle."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
from tests.stateful import MEANS, Oracle

FLAGS = "--state", "past*=present*", "--outputs", "y", "--cache-dtype", "float16"


@pytest.fixture(autouse=True)
def model_file(tmp_path):
    model = MEANS.model
    model.graph.output.append(onnx.ValueInfoProto(name="mean"))
    onnx.save(model, tmp_path / "m.onnx")


@pytest.mark.usefixtures("either_farm")
def test_submit_lookup_explain_and_fetch(cli):
    def states():
        return {x["state"] for x in cli("explain", "m.onnx", *FLAGS, "--json").json["findings"]}

    assert cli("lookup", "m.onnx", *FLAGS).code == 1 and states() == {"absent"}
    submitted = cli("submit", "m.onnx", *FLAGS, "--verify", "-o", "submitted", "--json")
    assert submitted.code == 0 and "absent" not in states()
    assert cli("explain", "m.onnx", *FLAGS, "--svg", "m.svg").code == 0
    Oracle(MEANS).check(farm.load("submitted/m.farm").session(), 3, 1, 1, tolerance=2e-3)

    batch = submitted.json["batch"]
    cli("lookup", "m.onnx", *FLAGS, "-o", "found/m.farm")
    cli("fetch", batch, "-o", "saved")
    cli("fetch", batch, *FLAGS[:2], "-o", "repeated")
    cli("fetch", batch, "m.onnx", *FLAGS, "-o", "supplied")
    folders = "submitted", "found", "saved", "repeated", "supplied"
    assert len({Path(folder, "m.farm").read_bytes() for folder in folders}) == 1
    assert cli("lookup", "m.onnx", *FLAGS[:4]).code == 1
    refused = cli("fetch", batch, "m.onnx", "-o", "none")
    assert refused.code == 1 and "--state" in refused.err


def test_run_takes_a_first_step(cli):
    oracle = Oracle(MEANS)
    feed = oracle.feed(3)
    expected, inputs = oracle.run(feed), [f"--input={name}={name}.npy" for name in feed]
    for name, array in feed.items():
        np.save(name, array)
    cli("submit", "m.onnx", *FLAGS, "-o", ".")
    for words in (("m.onnx", *FLAGS), ("m.farm", "--profile")):
        assert cli("run", *words, *inputs, "-o", "y.npz").code == 0
        with np.load("y.npz") as outputs:
            assert list(outputs) == ["y"]
            np.testing.assert_allclose(outputs["y"], expected, 0, 2e-3)
        Path("y.npz").unlink()


@pytest.mark.parametrize("flag", [0, 2, 4])
def test_the_flags_do_not_apply_to_a_bundle_or_a_key(cli, flag):
    Path("m.farm").write_bytes(next(Path(__file__).parents[1].glob("compat/**/*.farm")).read_bytes())
    for words in (("run", "m.farm"), ("lookup", "a" * 64), ("explain", "a" * 64)):
        refused = cli(*words, *FLAGS[flag : flag + 2])
        assert refused.code == 2 and FLAGS[flag] in refused.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--state", "past"], "expected IN=OUT"),
        (["--state", "past=present", "--state", "past=y"], "given twice"),
        (["--state", "cache=present"], '"cache" matches no input'),
        (["--outputs", "z"], 'there is no output "z"'),
        (["--cache-dtype", "float16"], "no state is a cache"),
    ],
)
def test_bad_flags_name_their_cause(cli, flags, message):
    for command in ("submit", "lookup", "explain", "run"):
        refused = cli(command, "m.onnx", *flags)
        assert refused.code in (1, 2) and message in refused.err
