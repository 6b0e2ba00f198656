"""Bundles of release 0.1 give the bits that they gave."""

import gzip
import hashlib
import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import farm
from farm.runtime.bundle import Bundle
from farm.runtime.targets import TARGETS
from tests.arm.machine import HOW_TO_GET, IS_PRESENT, arm_machine
from tests.compat.frozen import FROZEN, recorded_runs
from tests.corpus import run_bundle
from tests.gpu.ptxas import assemble

on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the bundle is for x86-64")


def path_of(bundle):
    return FROZEN / f"bundles/{bundle}.farm"


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def replay(bundle, run, check=assert_same_bits):
    for inputs, expected in recorded_runs(bundle):
        found = run(inputs)
        assert list(found) == list(expected)
        for name in expected:
            check(found[name], expected[name])


@on_x86
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "bundle", ["fixed", "dynamic", "loop", "branch", "in-place", "quantised", "x86-64-v2"]
)
def test_a_cpu_bundle_gives_its_bits(bundle, threads):
    replay(bundle, farm.load(path_of(bundle), threads).run)


@on_x86
def test_a_bundle_finds_the_functions_of_the_c_library():
    """Their last bits depend on the library's version."""
    replay("libm", farm.load(path_of("libm")).run, partial(np.testing.assert_allclose, rtol=1e-13))


@on_x86
def test_an_assignment_reaches_the_callers_array():
    [(inputs, expected)] = recorded_runs("in-place")
    farm.load(path_of("in-place")).run(inputs)
    assert_same_bits(inputs["weight"], expected["weight"])


@on_x86
def test_a_bundle_that_is_saved_again_gives_its_bits(tmp_path):
    farm.load(path_of("loop")).save(tmp_path / "again.farm")
    replay("loop", farm.load(tmp_path / "again.farm").run)


@on_x86
def test_a_bundle_describes_its_tensors_and_names_its_nodes(cli):
    program = farm.load(path_of("dynamic"))
    assert program.target == "x86-64-v3"
    assert (program.inputs["ids"].dtype, program.inputs["ids"].shape) == (np.int64, ("batch", "length"))
    with pytest.raises(farm.FarmError, match=r'"embed".*an index is out of range'):
        program.run({"ids": np.array([[30]])})
    np.save("ids.npy", np.zeros((2, 3), np.int64))
    profiled = cli("run", path_of("dynamic"), "--input", "ids=ids.npy", "--profile")
    assert profiled.code == 0 and "embed" in profiled.out


@pytest.mark.skipif(not IS_PRESENT and not os.environ.get("CI"), reason=HOW_TO_GET)
def test_the_arm_bundles_give_their_bits():
    with arm_machine() as arm:
        for bundle in ("arm-dynamic", "arm-loop"):
            replay(bundle, partial(arm, run_bundle, path_of(bundle)))


def test_the_ptx_assembles():
    for name, code in Bundle.read(path_of("ptx-dynamic")).code.items():
        assert all(assemble(ptx, TARGETS[name]) for ptx in code.kernels.values())


def test_the_gpu_bundles_run_on_the_stand_in_driver(stand_in_driver):
    """In a process of their own, since a driver cannot be unloaded."""
    script = "from tests.compat.test_bundles import replay_on_the_gpu; replay_on_the_gpu()"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=FROZEN.parents[2])


def replay_on_the_gpu():
    sources = json.loads(gzip.decompress((FROZEN / "bundles/ptx-sources.json.gz").read_bytes()))
    for bundle in ("ptx-dynamic", "ptx-loop"):
        program = farm.load(path_of(bundle), target="cuda-sm80")
        from tests.gpu import driver  # only once the driver's library is loaded

        for ptx in Bundle.read(path_of(bundle)).code["cuda-sm80"].kernels.values():
            driver.SOURCES[ptx] = sources[hashlib.sha256(ptx).hexdigest()]
        # The emulator compiles these kernels for this CPU, so the last bits are not the bundle's own.
        replay(bundle, program.run, partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, strict=True))
    assert driver.calls["cuLaunchKernel"] and not driver.broken
