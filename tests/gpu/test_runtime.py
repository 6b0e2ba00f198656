import ctypes.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.runtime.cuda import usable_targets
from tests.formats.akg_documents import kernel, op, tensor

NEGATE = kernel(op("Neg", [tensor("x")], tensor("y")))
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_programs_on_the_stand_in_driver(stand_in_driver):
    """In a process of their own, since a driver cannot be unloaded."""
    python("-m", "pytest", "-q", Path(__file__).with_name("on_driver.py"))


@pytest.mark.parametrize(("capability", "names"), [("86", "cuda-sm80"), ("120", "cuda-sm90 cuda-sm80")])
def test_asking_for_targets_does_not_start_cuda(stand_in_driver, monkeypatch, capability, names):
    monkeypatch.setenv("STAND_IN_CAPABILITY", capability)
    script = """import sys; from farm.runtime.cuda import usable_targets
print(*(x.name for x in usable_targets())); assert "cuda.bindings" not in sys.modules"""
    assert python("-c", script).strip() == names


@pytest.mark.parametrize(("seconds", "reason"), [(60, "CUDA_ERROR_NO_DEVICE"), (0, "did not answer in 0 s")])
def test_why_the_gpu_cannot_be_used_is_logged_once(stand_in_driver, monkeypatch, seconds, reason):
    monkeypatch.setenv("STAND_IN_CAPABILITY", "0")
    script = f"""import logging, sys; from farm.runtime import cuda
logging.basicConfig(stream=sys.stdout); cuda._PROBE_SECONDS = {seconds}
assert cuda.usable_targets() == cuda.usable_targets() == ()"""
    [line] = python("-c", script).splitlines()
    assert line.endswith(reason)


def test_a_bundle_for_cpus_leaves_the_driver_alone(stand_in_driver, tmp_path):
    farm.compile(NEGATE).save(tmp_path / "a.farm")
    script = """import sys, farm, numpy
farm.load(sys.argv[1]).run({"x": numpy.ones((2, 3), "f")})
print([x for x in sys.modules if "cuda" in x], "libcuda" in open("/proc/self/maps").read())"""
    assert python("-c", script, tmp_path / "a.farm") == "[] False\n"


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_with_no_driver_a_program_is_saved_and_runs_only_on_the_cpu(tmp_path):
    assert usable_targets() == ()
    farm.compile(NEGATE, target="cuda-sm90").save(tmp_path / "gpu.farm")
    with pytest.raises(farm.FarmError, match=r"gpu.farm: an NVIDIA driver .* none(?s:.*)built for cuda-sm90"):
        farm.load(tmp_path / "gpu.farm")
    farm.compile(NEGATE, target=["cuda-sm90", "host"]).save(tmp_path / "both.farm")
    np.testing.assert_array_equal(farm.load(tmp_path / "both.farm").run({"x": X})["y"], -X)


def test_a_gpu_in_exclusive_use_leaves_the_run_to_the_cpu(stand_in_driver, monkeypatch, tmp_path):
    farm.compile(NEGATE, target=["cuda-sm80", "host"]).save(tmp_path / "both.farm")
    monkeypatch.setenv("STAND_IN_BUSY", "1")
    script = """import sys, farm, numpy
program = farm.load(sys.argv[1])
print(program.run({"x": numpy.ones((2, 3), "f")})["y"].sum(), "cuda" in program.target)"""
    assert python("-c", script, tmp_path / "both.farm") == "-6.0 False\n"
