import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest

import farm
import farm.compiler
from tests.batch_inputs import dense_model, kernel, write_kernel

X = np.linspace(-1, 1, 24, dtype="f").reshape(4, 6)


def counts(result):
    return [result.json[name] for name in ("kernels", "built", "cached", "failed")]


def test_submitting_again_builds_nothing_and_gives_the_same_bundle(cli, monkeypatch):
    onnx.save(dense_model()[0], "m.onnx")
    cold = cli("submit", "m.onnx", "--dim", "rows=4", "-o", "cold", "--json")
    warm = cli("submit", "m.onnx", "--dim", "rows=4", "-o", "warm", "--json")
    monkeypatch.setenv("FARM_HOME", "elsewhere")
    cli("submit", "m.onnx", "--dim", "rows=4", "-o", "other")
    kernels = len(cold.json["results"][0]["kernels"])
    assert kernels >= 2
    assert (counts(cold), counts(warm)) == ([kernels, kernels, 0, 0], [kernels, 0, kernels, 0])
    assert len({Path(folder, "m.farm").read_bytes() for folder in ("cold", "warm", "other")}) == 1


def test_other_weights_and_names_build_nothing_and_keep_their_own_outputs(cli):
    models = {f"tuned/{seed}/model": dense_model(seed, prefix=f"v{seed}/") for seed in range(3)}
    for name, (model, _) in models.items():
        Path(name).parent.mkdir(parents=True)
        onnx.save(model, f"{name}.onnx")
    cli("submit", "tuned/0")
    assert cli("submit", "tuned", "-o", "out", "--json").json["built"] == 0
    for name, (_, expected) in models.items():
        program = farm.load(f"{name.replace('tuned', 'out')}.farm")
        np.testing.assert_allclose(program.run({"x": X})["y"], expected(X), atol=1e-5)


def test_one_result_for_each_input_target_and_size(cli):
    onnx.save(dense_model()[0], "m.onnx")
    write_kernel(Path("k.json"))
    targets = ["--target", "x86-64-v2", "--target", "x86-64-v3", "--target", "x86-64-v2"]
    result = cli("submit", "m.onnx", "k.json", "./k.json", "--dim", "rows=1,4", *targets, "-o", "o", "--json")
    results = result.json["results"]
    assert [(x["bundle"], x["target"]) for x in results] == [
        (bundle, target)
        for bundle in ("o/m.rows=1.farm", "o/m.rows=4.farm", "o/k.farm")
        for target in ("x86-64-v2", "x86-64-v3")
    ]
    assert result.json["kernels"] == len({(k, x["target"]) for x in results for k in x["kernels"]})
    assert farm.load("o/m.rows=4.farm").inputs["x"].shape == (4, 6)


def test_bundles_neither_collide_nor_leave_their_folder(cli, monkeypatch):
    names = ["a/k.json", "a/k.info", "a/k.json.json", "b/k.json"]
    for size, name in enumerate(names, 1):
        write_kernel(Path(name), size)
    monkeypatch.chdir("a")
    results = cli("submit", *(f"../{name}" for name in names), "-o", "out", "--json").json["results"]
    for size, result in enumerate(results, 1):
        assert Path(result["bundle"]).resolve().is_relative_to(Path("out").resolve())
        assert farm.load(result["bundle"]).inputs["a"].shape == (size,)


def test_bad_inputs_fail_alone_and_their_names_stay_text(cli):
    write_kernel(Path("in/good.json"))
    write_kernel(Path("in/unknown.json"), op="Frobnicate")
    Path("in/[red]\x1b[2J.onnx").touch()
    Path("in/config.json").write_text("{}")
    Path("nothing").mkdir()
    result = cli("submit", "in", "absent.onnx", "nothing", "-o", "out", "--json")
    assert result.code == 1
    assert [x["status"] for x in result.json["results"]] == ["failed", "ok", "failed", "failed", "failed"]
    assert Path("out/in/good.farm").exists()
    for words in (
        r"in/[red]\x1b[2J.onnx: the file is empty",
        "Frobnicate",
        "absent.onnx",
        "nothing: it holds no",
    ):
        assert words in result.err


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--dim", "rose=4"], "did you mean rows?"),
        (["--dim", "rows"], "expected NAME=N"),
        (["--dim", "rows=-1"], "expected NAME=N"),
        (["--dim", "rows=9:2"], "the range is empty"),
        (["--dim", "rows=1", "--dim", "rows=2"], "given twice"),
        (["--target", "cuda"], "cuda-sm80 runs on every GPU"),
        (["--target", "x86-64-v3,aarch64"], "repeating --target"),
        (["--target", "x86_64-v3"], "did you mean x86-64-v3?"),
        (["--tagret", "host"], "--target"),
    ],
)
def test_wrong_usage(cli, options, words):
    onnx.save(dense_model()[0], "m.onnx")
    result = cli("submit", "m.onnx", *options)
    assert (result.code, result.out) == (2, "")
    assert words in result.err


def test_lookup_never_builds_and_finds_a_renamed_kernel(cli):
    write_kernel(Path("k.json"))
    write_kernel(Path("renamed.json"), names=("p", "q", "r"))
    assert [cli("lookup", "k.json").code for _ in range(2)] == [1, 1]
    submitted = cli("submit", "k.json", "--json")
    assert counts(submitted) == [1, 1, 0, 0]
    [key] = submitted.json["results"][0]["kernels"]
    found = cli("lookup", "renamed.json", "-o", "r.farm", "--json")
    assert (found.code, found.json["results"][0]["kernels"]) == (0, [key])
    assert list(farm.load("r.farm").outputs) == ["r"]
    assert cli("lookup", key, "-o", "k.o").code == 0
    assert Path("k.o").read_bytes().startswith(b"\x7fELF")
    assert cli("lookup", "0" * 64).code == 1
    assert cli("lookup", write_kernel(Path("add.json"), op="Add")).code == 1


def test_a_failed_verdict_is_never_served(cli, monkeypatch):
    build = farm.compiler.build
    with monkeypatch.context() as patch:
        patch.setattr(farm.compiler, "build", lambda k, *x: build(k.replace(b"Sub", b"Add"), *x))
        write_kernel(Path("k.json"))
        write_kernel(Path("good.json"), op="Mul")
        [key] = cli("submit", "k.json", "--json").json["results"][0]["kernels"]
    verified = cli("submit", "k.json", "good.json", "--verify", "--json")
    assert (verified.code, counts(verified), verified.json["unverified"]) == (1, [2, 1, 0, 1], 0)
    assert "failed verification" in verified.err
    assert cli("submit", "k.json", "-o", "out").code == 1
    assert not Path("out/k.farm").exists()
    assert [cli("lookup", subject).code for subject in (key, "k.json", "good.json")] == [1, 1, 0]
    with pytest.raises(farm.FarmError, match="failed verification"):
        farm.compile(kernel())


def test_a_bug_fails_only_the_inputs_that_need_it_and_is_tried_again_later(cli, monkeypatch):
    onnx.save(dense_model()[0], "m.onnx")
    write_kernel(Path("k.json"))
    build = farm.compiler.build
    with monkeypatch.context() as patch:
        patch.setattr(farm.compiler, "build", lambda k, *x: 1 / 0 if b"Tanh" in k else build(k, *x))
        result = cli("submit", "m.onnx", "k.json", "--json")
    model, other = result.json["results"]
    assert (model["status"], other["status"], result.json["failed"]) == ("failed", "ok", 1)
    assert "squash" in model["error"]
    assert any(key in model["error"] for key in model["kernels"])
    assert "ZeroDivisionError" in cli("status", result.json["batch"]).out
    again = cli("submit", "m.onnx", "--json")
    assert (again.code, again.json["built"]) == (0, 1)
    assert [batch["state"] for batch in cli("status", "--json").json] == ["done", "failed"]


@pytest.mark.parametrize("harm", ["UPDATE artifacts SET code = substr(code, 2)", "DELETE FROM artifacts"])
def test_a_damaged_or_lost_artifact_is_built_again(cli, home, harm):
    write_kernel(Path("k.json"))
    cli("submit", "k.json", "-o", "before")
    with closing(sqlite3.connect(home / "farm.db")) as db, db:
        db.execute(harm)
    assert cli("lookup", "k.json").code == 1
    assert counts(cli("submit", "k.json", "-o", "after", "--json")) == [1, 1, 0, 0]
    assert Path("before/k.farm").read_bytes() == Path("after/k.farm").read_bytes()


@pytest.mark.parametrize("subject", ["k.json", "out/k.farm"])
def test_run(cli, subject):
    cli("submit", write_kernel(Path("k.json"), 3, names=("a", "b", "file")), "-o", "out")
    np.save("a.npy", np.float32([5, 6, 7]))
    np.save("b.npy", np.float32([1, 1, 2]))
    assert cli("run", subject, "--input", "a=a.npy", "--input", "b=b.npy", "-o", "r.npz").code == 0
    with np.load("r.npz") as outputs:
        assert outputs["file"].tolist() == [4, 5, 5]
    for inputs, words in [
        ("a=a.npy", '"b"'),
        ("a=k.json", "k.json: it is not"),
        ("a=z.npy", "z.npy: cannot"),
    ]:
        result = cli("run", subject, "--input", inputs)
        assert result.code == 1
        assert words in result.err


def test_status_of_an_unknown_batch_and_version(cli):
    assert 'no batch "abc"' in cli("status", "abc").err
    assert cli("--version").out == f"farm {farm.__version__}\n"
