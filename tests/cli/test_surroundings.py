"""Ordinary surroundings: cluttered folders, paths and files as people give them, and a shared home."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest

from farm.cache.limits import parse_size
from farm.protocol.messages import Digest, KernelHash, Word
from tests.batch_inputs import write_kernel
from tests.formats.evaluation import model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
NEGATE = "(float[3] x) => (float[] y) { y = Neg(x) }"
X = np.float32([1, 2, 3])


def write(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def test_what_is_plainly_no_input_is_passed_over(cli):
    write("in/._m.onnx", b"\0\5\26\7Mac OS X")
    write("in/.vscode/settings.json", b'{\n// a comment\n"a": 1,\n}')
    write("in/log.json", b'{"loss": 1}\n{"loss": 2}\n')
    write("in/.no_exist/x.json", b"")
    text = write_kernel(Path("in/k.json")).read_bytes()
    result = cli("submit", "in", "--json")
    assert (result.code, result.json["graphs"]) == (0, 1)
    for name, broken in (("cut.json", text[:9]), ("short.json", text[:-1]), (".h/k.json", text[:-1])):
        write(f"in/{name}", broken)
        result = cli("submit", "in")
        assert (result.code, name in result.err) == (1, True)
    assert cli("submit", "in/log.json").code == 1


def test_a_git_lfs_pointer_is_named(cli):
    proto = model("(float[99] x) => (float[] y) { y = Add(x, w) }")
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(99, np.float32), "w"))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    for name in ("m.data", "m.onnx"):
        Path(name).write_text(POINTER)
        result = cli("submit", "m.onnx")
        assert (result.code, "Git LFS pointer" in result.err, name in result.err) == (1, True, True)


def test_a_quoted_tilde_is_the_home_folder(cli, monkeypatch, tmp_path):
    (user := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(user))
    onnx.save(model(NEGATE), user / "m.onnx")
    np.save(user / "x.npy", X)
    assert cli("submit", "~/m.onnx", "--output=~/out").code == 0
    assert cli("run", "~/out/m.farm", "--input", "x=~/x.npy", "-o", "~/y.npy").code == 0
    np.testing.assert_array_equal(np.load(user / "y.npy"), -X, strict=True)
    assert not Path("~").exists()


def test_inputs_may_be_archives_and_one_output_a_plain_array(cli):
    onnx.save(model("(float[3] x) => (float[] y, float[] z) { y = Neg(x) z = Abs(x) }"), "m.onnx")
    np.savez("lone.npz", X)
    np.savez_compressed("named.npz", other=X * 0, x=X)
    np.savez("wrong.npz", a=X, b=X)
    for name in ("lone", "named"):
        assert cli("run", "m.onnx", "--input", f"x={name}.npz", "-o", "out.npz").code == 0
        np.testing.assert_array_equal(np.load("out.npz")["y"], -X)
    assert 'no array "x"' in cli("run", "m.onnx", "--input", "x=wrong.npz").err
    assert "there are 2 outputs" in cli("run", "m.onnx", "--input", "x=lone.npz", "-o", "out.npy").err


def test_a_size_may_be_binary_and_a_bad_one_is_refused_before_any_request(cli, remote, monkeypatch):
    assert [parse_size(text, "it") for text in ("5GiB", "5 GB", "1.5Ki")] == [5 << 30, 5 * 10**9, 1536]
    monkeypatch.setenv("FARM_CACHE_SIZE", "lots")
    result = cli("submit", write_kernel(Path("k.json")))
    assert (result.code, "FARM_CACHE_SIZE" in result.err, remote.recorder.requests) == (2, True, [])


def test_a_newline_in_a_name_forges_no_line(cli):
    proto = model("(float[3] x, float[4] w) => (float[] y) { y = Add(x, w) }")
    proto.graph.node[0].name = "a\nerror: forged"
    onnx.save(proto, "m\nhint: forged.onnx")
    lines = cli("submit", "m\nhint: forged.onnx").err.splitlines()
    assert [line for line in lines if "forged" in line] == lines[:1]


@pytest.mark.parametrize("kind", [Word, Digest, KernelHash])
def test_a_word_does_not_end_in_a_newline(kind):
    assert msgspec.json.decode(json.dumps("a" * 64), type=kind)
    with pytest.raises(msgspec.ValidationError):
        msgspec.json.decode(json.dumps("a" * 64 + "\n"), type=kind)


def test_an_old_sqlite_is_named_and_the_home_is_left_alone(cli, monkeypatch, home):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    result = cli("submit", write_kernel(Path("k.json")))
    assert (result.code, "needs SQLite 3.35" in result.err, "delete" in result.err) == (1, True, False)
    assert not (home / "farm.db").exists()


@pytest.mark.skipif(os.geteuid() or not shutil.which("setpriv"), reason="only root can become other users")
def test_two_users_share_a_home():
    def submit(user, op):
        onnx.save(model(NEGATE.replace("Neg", op)), path := folder / f"{op}.onnx")
        # They may read anything, as Python may lie in root's folder, but write only what is theirs to write.
        become = f"setpriv --reuid={user} --regid=4000 --clear-groups --inh-caps=+dac_read_search"
        command = [*become.split(), "--ambient-caps=+dac_read_search", sys.executable, "-m", "farm", "submit"]
        options = {"env": os.environ | {"FARM_HOME": str(folder)}, "umask": 0o002}
        return subprocess.run([*command, path], capture_output=True, text=True, **options)

    with tempfile.TemporaryDirectory() as name:
        os.chown(folder := Path(name), 0, 4000)
        folder.chmod(0o2775)
        for user, op in ((4001, "Neg"), (4002, "Abs")):
            assert (done := submit(user, op)).returncode == 0, done.stderr
        (folder / "farm.db").chmod(0o644)  # as earlier releases made it
        assert "chmod -R g+w" in submit(4002, "Exp").stderr
        assert (done := submit(4001, "Exp")).returncode == 0, done.stderr
