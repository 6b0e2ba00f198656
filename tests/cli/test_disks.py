"""Real read-only and full disks, mounted where only one child process sees them."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import onnx
import pytest

import farm
from tests.tuning_inputs import assert_multiplies, matmul

# One process runs all the steps, since starting it is most of the cost.
_STEPS = """
import contextlib, io, json, os, sys
import farm, farm.cli

def run(step):
    verb, _, rest = step.partition(" ")
    if verb == "sh":
        return os.system(rest)
    if verb == "imported":
        return int(rest in sys.modules)
    if verb == "compile":
        try:
            return farm.compile(rest).save("compiled.farm")
        except farm.FarmError as error:
            print(error)
            return 1
    sys.argv = ["farm", *step.split()]
    try:
        farm.cli.main()
    except SystemExit as stop:
        return stop.code

for step in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.redirect_stderr(text):
        code = run(step)
    print(json.dumps([code or 0, text.getvalue()]))
"""


def private_mounts():
    """The words that run a command in a mount namespace of its own."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "mount", "-t", "tmpfs", "x", "."]).returncode:
        pytest.skip("this machine does not allow a private mount namespace")
    return unshare


@pytest.fixture
def privately(cli, monkeypatch):
    """Gives each step's exit code and output."""
    unshare = private_mounts()
    monkeypatch.setenv("PYTHONPATH", str(Path(farm.__file__).parents[1]))
    onnx.save(matmul(), "m.onnx")
    onnx.save(matmul(7), "new.onnx")

    def run(*steps):
        output = subprocess.check_output([*unshare, sys.executable, "-c", _STEPS, *steps], text=True)
        return [json.loads(line) for line in output.splitlines()]

    return run


@pytest.mark.parametrize("left", [[], ["farm.db-wal"], ["farm.db-wal", "farm.db-shm"]], ids=str)
def test_a_read_only_cache_serves_what_it_has(cli, privately, home, left):
    cli("status")
    with closing(sqlite3.connect(home / "farm.db")) as holder:
        if left:  # while it is open, all that is built stays in the log
            holder.execute("SELECT * FROM artifacts")
        [key] = cli("submit", "m.onnx", "--json").json["results"][0]["kernels"]
        Path("copy").mkdir()
        subprocess.run(["cp", *(home / x for x in ["farm.db", *left]), "copy"], check=True)
    reads = ["lookup m.onnx -o found.farm", "compile m.onnx", "status", "cache verify", "cache export file"]
    reads += [
        "cache stats",
        "explain m.onnx",
        f"lookup {key}",
        f"explain {key}",
        "submit m.onnx -o submitted",
    ]
    writes = [
        "cache gc",
        "submit new.onnx",
        "compile new.onnx",
        "cache import file",
        "submit m.onnx --verify",
    ]
    results = privately("sh mount --bind -o ro copy home", *reads, *writes)
    assert [code for code, _ in results] == [0] * (1 + len(reads)) + [1] * len(writes), results
    assert all("set FARM_HOME to a folder that you can write" in text for _, text in results[-len(writes) :])
    assert_multiplies(farm.load("found.farm"))
    assert_multiplies(farm.load("compiled.farm"))
    assert_multiplies(farm.load("submitted/m.farm"))


def test_a_read_only_home_gives_a_warm_start(privately):
    farm.compile("m.onnx")
    results = privately("sh mount --bind -o ro home home", "compile m.onnx", "imported sqlalchemy")
    assert [code for code, _ in results] == [0, 0, 0], results
    assert_multiplies(farm.load("compiled.farm"))


@pytest.mark.parametrize("spare_kib", [0, 48])
def test_a_full_disk_loses_nothing(cli, privately, home, spare_kib):
    cli("submit", "m.onnx")
    (home / "farm.db").rename("farm.db")
    fill = f"cat /dev/zero > home/filler; truncate -s -{spare_kib}K home/filler"
    results = privately(
        f"sh mount -t tmpfs -o size=4m x home && cp farm.db home && echo old > home/out && {fill}",
        "submit new.onnx",
        "lookup m.onnx -o found.farm",
        "compile m.onnx",
        "sh cat /dev/zero >> home/filler; true",
        "cache export home/out",
        "lookup m.onnx -o home/out",
        "sh grep -q old home/out && ! ls home/.*.tmp && rm home/filler",
        "submit new.onnx",
        "cache verify",
    )
    assert [code for code, _ in results] == [0, 1, 0, 0, 0, 1, 1, 0, 0, 0], results
    assert all("free some space" in text for code, text in results if code)
    assert_multiplies(farm.load("found.farm"))
