"""From an exported program to a bundle."""

import io
import pickle
import subprocess
import sys
import zipfile
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import farm
from farm import formats


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.head.weight = self.embedding.weight
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.register_buffer("shift", torch.randn(32)[::2], persistent=False)

    def forward(self, ids, scale):
        with torch.no_grad():
            shift = self.shift.cos()
        hidden = self.layer(self.embedding(ids).add_(shift)) * scale
        return {"logits": self.head(hidden), "last": hidden[:, -1]}


@cache
def exported():
    torch.manual_seed(0)
    model, sizes = Model().eval(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=64)}
    program = torch.export.export(model, (torch.randint(20, (2, 5)), 0.5), dynamic_shapes=(sizes, None))
    torch.export.save(program, file := io.BytesIO())
    return model, program, file.getvalue()


def edited(folder, suffix, change):
    with zipfile.ZipFile(io.BytesIO(exported()[2])) as old, zipfile.ZipFile(folder / "a.pt2", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)) if name.endswith(suffix) else old.read(name))
    return folder / "a.pt2"


def test_a_program_in_memory_runs_at_any_size():
    model, exported_program, _ = exported()
    program = farm.compile(exported_program, verify=True)
    assert program.inputs["ids"].shape == ("ids.0", "ids.1")
    for shape in ((1, 1), (3, 17)):
        ids = torch.randint(20, shape)
        for name, expected in model(ids, 0.5).items():
            np.testing.assert_allclose(program.run({"ids": ids.numpy()})[name], expected.detach(), atol=2e-5)
    with pytest.raises(farm.FarmError, match="compiled for 1 to 64"):
        program.run({"ids": np.zeros((1, 65), np.int64)})
    with pytest.raises(farm.FarmError, match=r"exported for ids\.1 of 1 to 64"):
        formats.read(exported_program, {"ids.1": 65})


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_a_file_becomes_a_bundle_that_needs_no_torch_and_nothing_is_unpickled(tmp_path):
    path = edited(tmp_path, "model.pt", lambda _: pickle.dumps(Trap(tmp_path / "trap")))
    farm.compile(path, dims={"ids.0": 2, "ids.1": 5}).save(tmp_path / "a.farm")
    script = """import sys; sys.modules["torch"] = None
import farm, numpy
print(farm.load("a.farm").run({"ids": numpy.ones((2, 5), int)})["last"].sum(axis=0)[3])
farm.compile("a.pt2")"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    expected = exported()[0](torch.ones(2, 5, dtype=int), 0.5)["last"].sum(0)[3]
    assert float(done.stdout) == pytest.approx(expected.item(), abs=1e-5)
    assert "reading those needs torch" in done.stderr and not (tmp_path / "trap").exists()


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "is stored as a pickle"),
        (
            "model.json",
            b"torch.ops.aten.cos.default",
            b"torch.os.getcwd",
            r"\(torch.os.getcwd\): it is not supp",
        ),
        ("model.json", b"torch.ops.aten.cos.default", b"torch.ops.aten.save.default", "it is not supported"),
        (
            "model.json",
            b"aten.cos.default",
            b"aten.lgamma.default",
            r"\(aten.lgamma\): it needs prims.lgamma",
        ),
        ("model.json", b"Symbol('", b"print('", "which is not linear"),
        ("model.json", b'"major": 8', b'"major": 9', "its schema has version 9"),
        ("model.json", b'"nodes"', b'"knots"', "damaged or truncated"),
    ],
)
def test_a_file_is_only_data(tmp_path, suffix, old, new, message):
    with pytest.raises(farm.FarmError, match=message):
        formats.read(edited(tmp_path, suffix, lambda data: data.replace(old, new)), {})


def test_other_files_and_programs_are_named(tmp_path):
    (tmp_path / "cut.pt2").write_bytes(exported()[2][:3000])
    torch.save({}, tmp_path / "checkpoint.pt2")
    training = torch.export.export(nn.BatchNorm1d(2), (torch.randn(3, 2),))
    for input, message in (
        (tmp_path / "cut.pt2", "damaged or truncated"),
        (tmp_path / "checkpoint.pt2", "may be a checkpoint"),
        (training, "writes to an input or a buffer"),
    ):
        with pytest.raises(farm.FarmError, match=message):
            formats.read(input, {})


@torch.library.custom_op("tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(100)


def export_of(function):
    module = type("Module", (nn.Module,), {"forward": lambda _, x: function(x)})()
    return torch.export.export(module, (torch.ones(3),))


def test_nothing_that_a_program_does_or_returns_is_dropped():
    assert formats.read(export_of(lambda x: {"é": x + 1, 'a"b': -x}), {}).output_names == ("é", 'a"b')
    with pytest.raises(farm.FarmError, match=r"tests.bump.*it is not supported"):
        formats.read(export_of(lambda x: (bump(y := x * 2), y)), {})
    with pytest.raises(farm.FarmError, match='"output_0" is not a tensor'):
        formats.read(export_of(lambda x: (x.shape[0], x + 1)), {})
