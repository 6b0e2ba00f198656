import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from farm.client.connection import connect
from farm.models.storage.database import Database
from tests.mindspore.imitation import Library, build, kernel, op, tensor, under_farm
from tests.service.running import Service


def binary(name, operator="Sub"):
    a, b, c = (tensor(each, 3, 5) for each in "abc")
    return kernel(name, [a, b], [op(operator, c, b, a)], [c])


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(params=["embedded", "remote"])
def either_farm(request, tmp_path, monkeypatch):
    if request.param == "embedded":
        yield
        return
    with Service(Database.in_folder(tmp_path / "farm"), tmp_path / "farm") as service:
        monkeypatch.setenv("FARM_URL", service.url)
        monkeypatch.setenv("FARM_TOKEN", service.token("ann", "submit"))
        service.keep_building()
        yield


def test_each_graph_is_one_batch(either_farm):
    documents = [binary("first"), binary("second", "Mul"), binary("third", "Maximum")]
    built = build(documents[:2], documents[2:])
    assert (built.answers, built.errors) == ([True, True], "")
    with connect() as farm:
        assert sorted(batch.entries for batch in farm.status(None)) == [1, 2]
    a, b = np.random.default_rng(0).standard_normal((2, 3, 5), np.float32)
    for document, expected in zip(documents, [b - a, b * a, np.maximum(a, b)], strict=True):
        np.testing.assert_array_equal(Library(built.folder, document)(a, b)[2], expected)


def test_bad_kernels_are_named_and_the_server_goes_on():
    bad = [binary("odd", "Frob\x1bnicate"), binary("../up"), binary("a=b"), "{oops", "[]"]
    built = build([*bad, binary("good")], [binary("later")])
    assert built.answers == [False, True]
    assert names(built.folder) == ["good.json", "good.so", "later.json", "later.so"]
    assert built.errors.count("error: ") == len(bad)
    for part in ("odd: ", r"Frob\x1bnicate", "'../up'", "'a=b'", "not JSON"):
        assert part in built.errors
    assert "Traceback" not in built.errors


def test_a_farm_that_refuses_fails_the_graph(tmp_path, monkeypatch):
    with Service(Database.in_folder(tmp_path / "farm"), tmp_path / "farm") as service:
        monkeypatch.setenv("FARM_URL", service.url)
        monkeypatch.setenv("FARM_TOKEN", service.token("ann", "read"))
        built = build([binary("first")])
    assert built.answers == [False]
    assert "needs the role submit" in built.errors and "Traceback" not in built.errors


def test_no_run_sees_the_libraries_of_another(tmp_path, monkeypatch):
    theirs = tmp_path / "cache/akg_kernel_meta"
    theirs.mkdir(parents=True)
    (theirs / "old.so").touch()
    monkeypatch.setenv("MS_COMPILER_CACHE_PATH", str(theirs.parent))
    first, second = build([binary("first")]), build([binary("second")])
    assert names(second.folder) == ["second.json", "second.so"]
    assert not first.folder.exists()
    assert names(theirs) == ["old.so"]


def test_a_folder_of_the_scripts_choosing_keeps_nothing_usable(tmp_path):
    built = build([binary("first")], folder=str(tmp_path / "chosen"))
    assert built.answers == [True]
    assert "warning" in built.errors and str(tmp_path / "chosen") in built.errors
    assert names(built.folder) == ["first.so"]


def test_a_running_command_keeps_its_folder_and_gets_its_signals():
    script = 'echo "$MS_COMPILER_CACHE_PATH"; exec cat'
    command = [sys.executable, "-m", "farm", "mindspore", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as running:
        folder = Path(running.stdout.readline().strip())
        assert under_farm("sh", "-c", "exit 7").returncode == 7
        assert folder.is_dir()
        running.send_signal(signal.SIGPIPE)  # which Python ignores, and its children would too
        assert running.wait(10) == -signal.SIGPIPE


def test_a_missing_command_is_a_usage_error():
    ended = under_farm("no-such-command")
    assert ended.returncode == 2
    assert ended.stderr == 'error: cannot run "no-such-command": No such file or directory\n'


@pytest.mark.parametrize(
    ("given", "seen"),
    [
        ("", "--opt_level=2"),
        ("--dump_as_text", "--opt_level=2 --dump_as_text"),
        ("--opt_level=1", "--opt_level=1"),
    ],
)
def test_the_users_settings_keep_working(tmp_path, given, seen):
    (tmp_path / "sitecustomize.py").write_text("OWNER = 'user'")
    script = (
        "import json, os, sitecustomize, sys\n"
        "print(json.dumps([sitecustomize.OWNER, os.environ['MS_DEV_GRAPH_KERNEL_FLAGS'], sys.argv[1:]]))\n"
        "assert not {'farm', 'numpy'} & set(sys.modules)"
    )
    search = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search, "MS_DEV_GRAPH_KERNEL_FLAGS": given}
    ended = under_farm(sys.executable, "-c", script, "--help", env=environment)
    assert (ended.returncode, json.loads(ended.stdout)) == (0, ["user", seen, ["--help"]])
