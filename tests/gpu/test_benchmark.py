"""`python -m benchmarks.gpu`, as far as it goes with no GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import report
from farm import formats
from farm.ir import DType
from farm.ops.simplify import simplify
from farm.workers.expanders import expand
from tests.spread import spread

pytestmark = pytest.mark.usefixtures("stand_in_driver")


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_with_no_gpu_it_says_so(monkeypatch):
    monkeypatch.setenv("STAND_IN_CAPABILITY", "0")
    done = python("-m", "benchmarks.gpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("There is no GPU to use")


def test_it_checks_a_kernel(shared):
    done = python("-m", "benchmarks.gpu", "--check", "--only", "alexnet.r1.9/Fused_AssignAdd_1151")
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 of 1 passed as cuda-sm90" in done.stdout


def test_a_replay_launches_the_kernels_again_and_copies_nothing():
    script = """import farm, numpy
from benchmarks.gpu_replay import replaying
from tests.batch_inputs import dense_model
program = farm.compile(dense_model()[0], target="cuda-sm90")
program.run({"x": numpy.ones((2, 6), "f")})
from tests.gpu import driver
before = driver.calls.copy()
with replaying(program) as (stream, replay):
    replay()
    assert len(driver.streams[stream]) == before["cuLaunchKernel"] >= 2
assert not driver.broken and "cuMemcpyAsync" not in driver.calls - before"""
    assert python("-c", script).stderr == ""


def test_the_figures_are_of_what_was_timed(capsys):
    kernels = [{"ours": 4, "copy": 3}, {"ours": 1, "compiled": 2}, {"ours": 8, "compiled": 1}, {}]
    report(kernels, {})
    *_, share, mean = capsys.readouterr().out.strip().splitlines()
    assert share.endswith("| 0.75 |")
    assert mean.endswith("| 2 |")


def test_pytorch_computes_the_same_kernels(golden, corpus):
    pytest.importorskip("torch")
    from benchmarks.torch_graphs import arrays, tensors, translate

    for kernel, record in spread([case for case in corpus if case[1]["name"].startswith("cuda/")]):
        source = formats.read(kernel, {})
        graph = simplify(expand(source.graph))
        if any(node.dtype is DType.UINT32 for node in graph.nodes):
            continue  # PyTorch has next to no arithmetic on it
        inputs = tensors(graph, golden.make_inputs(kernel, record), "cpu")
        outputs = arrays(source, translate(graph, inputs, "cpu")(*inputs))
        assert golden.mismatches(record, outputs) == [], record["name"]
