"""What a program does when its file changes, when its runs shrink, and when threads compile at once."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import farm
from tests.formats.evaluation import model
from tests.formats.single_ops import floats, given, model_of

LARGE = 300_000  # a smaller file is read, and not mapped
X = {"x": np.ones(LARGE, np.float32)}


def saved(path, weight, size=LARGE):
    operands = {"x": given(floats, size), "w": np.full(size, weight, np.float32)}
    farm.compile(model_of([helper.make_node("Mul", ["x", "w"], ["y"])], operands, ["y"])[0]).save(path)
    os.utime(path, (1, 1))  # a clock's tick is longer than this test
    return path


@pytest.mark.parametrize("change", [shutil.copyfile, lambda _, path: os.truncate(path, 0)])
def test_a_bundle_that_is_overwritten_is_an_error(tmp_path, change):
    path, other = saved(tmp_path / "a.farm", 2), saved(tmp_path / "b.farm", 3)
    program = farm.load(path)
    assert program.run(X)["y"][0] == 2
    change(other, path)
    for use in (lambda: program.run(X), lambda: program.save(tmp_path / "c.farm")):
        with pytest.raises(farm.FarmError, match=r"a.farm: the file was overwritten"):
            use()


@pytest.mark.parametrize(
    "change", [Path.replace, lambda _, path: path.touch(), lambda _, path: path.unlink()]
)
def test_a_bundle_that_is_renamed_over_touched_or_deleted_still_runs(tmp_path, change):
    program = farm.load(path := saved(tmp_path / "a.farm", 2))
    change(saved(tmp_path / "b.farm", 3), path)
    assert program.run(X)["y"][0] == 2


def test_a_small_bundle_does_not_depend_on_its_file(tmp_path):
    program = farm.load(path := saved(tmp_path / "a.farm", 2, size=4))
    os.truncate(path, 0)
    assert program.run({"x": np.ones(4, np.float32)})["y"][0] == 2


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20


@pytest.mark.parametrize("size", ["s = Shape(x)", "s = Identity(count)"])
def test_memory_is_given_back_after_small_runs(size):
    program = farm.compile(
        model(f"""(float[n,0] x, int64[2] count) => (float[] y) <int64[2] k = {{0, 1000}}, int64 a = {{0}}>
        {{ {size} t = Add(s, k) c = ConstantOfShape<value=float[1] {{1}}>(t)
           d = CumSum(c, a) e = Softmax(d) y = CumSum(e, a) }}""")
    )

    def run(rows):
        return program.run({"x": np.ones((rows, 0), np.float32), "count": np.array([rows, 0])})["y"][-1, 0]

    run(1)
    before = resident_megabytes()
    run(25_000)
    assert resident_megabytes() > before + 150
    assert [run(10) for _ in range(3)] == pytest.approx([0.01] * 3)
    assert resident_megabytes() < before + 40


def test_eight_threads_compile_dynamic_models_at_once():
    def sliced(count):
        steps = " ".join(f"s{n + 1} = Slice(s{n}, one, back)" for n in range(count))
        constants = "int64[1] one = {1}, int64[1] back = {-1}"
        program = farm.compile(model(f"(float[n] s0) => (float[] s{count}) <{constants}> {{ {steps} }}"))
        return program.run({"s0": np.arange(99, dtype=np.float32)})[f"s{count}"].tolist()

    interval, counts = sys.getswitchinterval(), range(20, 36)
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(sliced, counts)) == [list(range(n, 99 - n)) for n in counts]
    finally:
        sys.setswitchinterval(interval)
