"""Real processes: at once, killed, and on a terminal."""

import json
import os
import pty
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.batch_inputs import FARM, farm_process, write_kernel


def write_kernels(count):
    for size in range(1, count + 1):
        write_kernel(Path(f"in/{size}.json"), size)


def wait_for_a_build(home, process):
    query = "SELECT 1 FROM jobs WHERE kind = 'build' AND state = 'running'"
    while process.poll() is None:
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"file:{home}/farm.db?mode=ro", uri=True)) as db,
        ):
            if db.execute(query).fetchone():
                return
        time.sleep(0.005)
    pytest.fail(f"it ended first: {process.communicate()}")


def test_eight_processes_on_one_empty_home_build_each_kernel_once(cli):
    write_kernels(20)
    processes = [farm_process("submit", "in", "--json") for _ in range(8)]
    outputs = [process.communicate() for process in processes]
    assert [(p.returncode, err) for p, (_, err) in zip(processes, outputs, strict=True)] == [(0, "")] * 8
    assert sum(json.loads(out)["built"] for out, _ in outputs) == 20


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_submit_leaves_a_usable_cache(cli, home, stop):
    write_kernels(60)
    # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
    process = farm_process("submit", "in", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    wait_for_a_build(home, process)
    process.send_signal(stop)
    assert "Traceback" not in process.communicate()[1]
    assert [batch["state"] for batch in cli("status", "--json").json] == ["interrupted"]
    again = cli("submit", "in", "--json")
    assert (again.code, again.json["kernels"], again.json["failed"]) == (0, 60, 0)


def test_an_interrupt_that_lands_in_a_finaliser_is_not_lost():
    script = """
import signal, time, farm.cli
class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
farm.cli.app.command("slow")(lambda: (Doomed() and None, time.sleep(30)))
farm.cli.main()
"""
    ended = subprocess.run([sys.executable, "-c", script, "slow"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, "")


def test_a_job_that_kills_its_process_fails_alone(cli, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import os, farm.compiler as compiler\n"
        "build = compiler.build\n"
        "compiler.build = lambda k, *x: os.kill(os.getpid(), 9) if b'Mul' in k else build(k, *x)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=":")
    write_kernels(3)
    write_kernel(Path("in/deadly.json"), op="Mul")
    first = farm_process("submit", "in")
    first.communicate()
    assert first.returncode == -9
    Path("farm.py").write_text("raise SystemExit('the current folder shadows the package')")
    result = cli("submit", "in", "--json")
    assert [x["status"] for x in result.json["results"]] == ["ok", "ok", "ok", "failed"]
    assert "its worker died" in result.err


def test_the_progress_bar_shows_on_a_terminal(cli):
    write_kernels(2)
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        [*FARM, "submit", "in", "--json"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # how a terminal ends
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"/2 graphs" in shown
    assert json.loads(process.communicate()[0])["built"] == 2


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["-m", "farm", "--help"], {"llvmlite", "sqlalchemy", "onnx", "numpy", "rich"}),
        (["-c", "import farm; farm.load('out/1.farm')"], {"llvmlite", "sqlalchemy", "sqlite3", "onnx"}),
        (["-m", "farm", "submit", "in"], {"llvmlite.binding", "alembic", "sqlalchemy.orm", "onnx", "rich"}),
    ],
)
def test_imports_stay_light(cli, arguments, absent):
    write_kernels(1)
    cli("submit", "in", "-o", "out")
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "farm.errors" in imported
    assert not imported & absent
