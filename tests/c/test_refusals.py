"""Bad bundles and bad inputs get the same message in C as in Python."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import farm
from farm.runtime import bundle as bundles
from farm.runtime.targets import TARGETS
from tests.c.client import CError, serving
from tests.c.conftest import require
from tests.c.fuzz import fuzz
from tests.c.twins import Twins, server
from tests.compat.test_bundles import on_x86, path_of
from tests.formats.evaluation import model
from tests.runtime import test_lifetime
from tests.runtime.programs import HOST, bundle, code, launch, weighted_sum


@pytest.fixture
def path(tmp_path):
    weighted_sum((1, 8)).write(tmp_path / "m.farm")
    return tmp_path / "m.farm"


def refused(use, *arguments):
    with pytest.raises(CError) as caught:
        use(*arguments)
    return caught.value


def test_flipped_bytes_and_truncations(runtime, path):
    data, statuses = path.read_bytes(), set()
    flipped = [data[:n] + bytes([data[n] ^ 1 << n % 8]) + data[n + 1 :] for n in range(-len(data), -1)]
    cut = [data[:n] for n in (*range(70), *range(70, len(data), 997), len(data) - 1)]
    # The checksum ends differently for each length modulo 32.
    longer = [data + bytes(n) for n in range(1, 33)]
    for spoilt in (*flipped[:70], *flipped[70::211], *cut, *longer, b'{"op_desc": []}'):
        path.write_bytes(spoilt)
        statuses.add(refused(Twins.load, runtime, path).status)
    assert statuses == {"bad_bundle", "unsupported"}


def test_a_whole_bundle_of_any_length_matches_its_checksum(twins):
    for length in range(1, 34):
        assert twins(bundle([], {}, {"z" * length: [0]})).run({})["z" * length].size == 0


def test_paths_that_cannot_be_read(runtime, path):
    for bad in (path.parent, path.parent / "missing", path / "below"):
        assert refused(Twins.load, runtime, bad).status == "unreadable"


def test_a_feature_of_a_later_release(runtime, path, monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(bundles.FORMAT.features, "later", 2)
        replace(weighted_sum(), requires=("later",)).write(path)
    assert 'requires the feature "later"' in str(refused(Twins.load, runtime, path))


def test_a_bundle_of_release_0_1_must_be_built_again_or_saved_again(runtime, twins):
    assert "build it again" in str(refused(runtime.load, path_of("fixed")))
    if HOST.architecture == "x86_64":
        twins(farm.load(path_of("dynamic"))).run({"ids": np.array([[3, 4]])})


def test_code_for_other_machines(runtime, twins):
    others = {
        x.name: code(x) for x in TARGETS.values() if not x.is_gpu and x.architecture != HOST.architecture
    }
    for codes in (others, others | {"riscv64": code()}):
        assert refused(twins, replace(weighted_sum(), code=codes)).status == "unsupported"


def test_code_for_a_gpu_alone(runtime, path):
    replace(weighted_sum(), code={"cuda-sm80": code()}).write(path)
    assert "runs only CPU targets\n  hint: build it with --target" in str(refused(runtime.load, path))


@on_x86
@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"])
def test_older_cpus_choose_and_refuse_as_python_does(builds, tmp_path, cpu):
    require("clang++", "qemu-x86_64")
    codes = {name: code(x) for name, x in TARGETS.items() if x.architecture == "x86_64" and not x.is_gpu}
    replace(weighted_sum(), code=codes).write(every := tmp_path / "every.farm")
    replace(weighted_sum(), code={"x86-64-v4": codes["x86-64-v4"]}).write(newest := tmp_path / "newest.farm")
    script = (
        "import sys, farm\ntry: farm.load(sys.argv[1])\nexcept farm.FarmError as error: print(error, end='')"
    )
    emulator = ["qemu-x86_64", "-cpu", cpu]
    with serving(*emulator, server(builds, ("clang++", "-xc++", "-std=c++11"))) as runtime:
        program = runtime.load(every)
        assert program.target == {"Nehalem": "x86-64-v2", "Haswell": "x86-64-v3"}[cpu]
        assert program.run({"x": np.arange(3), "y": np.arange(3)})["z"].tolist() == [0, 5, 10]
        message = str(refused(runtime.load, newest))
    assert message == subprocess.check_output([*emulator, sys.executable, "-c", script, newest], text=True)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.ones(1), [1], "expected dtype int64, but got float64"),
        ([[1]], [1], "expected shape [n], but got [1, 1]"),
        (1, [1], "expected shape [n], but got []"),
        ([1] * 9, [1] * 9, "n was compiled for 1 to 8"),
        ([1, 2], [1], 'from axis 0 of input "x"'),
    ],
)
def test_wrong_inputs(runtime, path, x, y, message):
    program = Twins.load(runtime, path)
    error = refused(program.run, {"x": np.asarray(x), "y": np.asarray(y)})
    assert error.status == "bad_input" and message in str(error)
    assert program.run({"x": np.arange(2), "y": np.arange(2)})["z"].tolist() == [0, 5]


def test_a_wrong_size_names_the_node_that_cannot_take_it(twins):
    program = twins(
        farm.compile(model("(float[m, k] a, float[j, 2] b) => (float[] y) { [mix] y = MatMul(a, b) }"))
    )
    ones = {shape: np.ones(shape, np.float32) for shape in [(2, 3), (4, 2), (3, 3)]}
    assert '\n  node "mix": ' in str(refused(program.run, {"a": ones[2, 3], "b": ones[4, 2]}))
    assert "but got [3, 3]" in str(refused(program.run, {"a": ones[2, 3], "b": ones[3, 3]}))


def test_a_bad_index_names_its_nodes_whatever_they_are_called(twins):
    gather = launch("gather", "w0 i0 o0", 2, 3, nodes=("%s%n {0}", "größe\x1b[2J\n"))
    program = twins(bundle([gather], {"ids": [2]}, {"z": [2]}, weights=[np.array([5, 6, 7])]))
    error = refused(program.run, {"ids": np.array([0, 3])})
    assert error.status == "run_failed" and str(error).startswith(
        r'nodes "%s%n {0}", "größe\x1b[2J\n": an index'
    )


@pytest.mark.parametrize(
    ("shape", "arena"), [(["s0", "s0 // 64"], 0), (["5 - s0"], 0), ([1], "s0*s0"), ([1], "s0*s0*s0*s0")]
)
def test_impossible_sizes(twins, shape, arena):
    program = twins(bundle([], {"x": [0, "s0"]}, {"z": shape}, symbols={"n": (0, None)}, arena=[arena]))
    assert refused(program.run, {"x": np.empty((0, 2**30), np.int64)})


def test_a_bad_number_of_threads(runtime, path):
    assert refused(Twins.load, runtime, path, -1).status == "bad_argument"


def test_a_file_that_is_overwritten_while_it_is_loaded(runtime, tmp_path):
    path, other = (test_lifetime.saved(tmp_path / name, weight) for name, weight in (("a", 2), ("b", 3)))
    program = Twins.load(runtime, path)
    os.utime(path)
    assert program.run(test_lifetime.X)["y"][0] == 2
    shutil.copyfile(other, path)
    os.utime(path, (2, 2))
    assert "overwritten" in str(refused(program.run, test_lifetime.X))


def test_a_short_run_of_the_fuzzer_finds_nothing(tmp_path):
    require("clang")
    assert "Done 30000 runs" in fuzz(tmp_path, "-runs=30000", "-seed=1")
