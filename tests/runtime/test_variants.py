"""The loader takes a variant only on a CPU that has its extension."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial

import llvmlite.binding
import numpy as np
import pytest

import farm
from farm.runtime import cpuid
from farm.runtime.targets import VARIANTS, missing_features
from tests.arm import machine
from tests.integer_model import X, integer_model

# It saves the result of each way to load the bundle, and then runs the variant whatever the CPU has.
SCRIPT = """
import os, resource, sys, numpy, farm
from farm.runtime import targets
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
folder, baseline, variant = sys.argv[1:]

def run(name, target):
    program = farm.load(f"{folder}/m.farm", target=target)
    numpy.save(f"{folder}/{name}.npy", program.run({"x": numpy.load(f"{folder}/x.npy")})["y"])
    mapped, linked = program._executable._kernels._memory[:], program._bundle.ready.code
    [chosen] = (x for x in linked if linked[x].kernels.image == mapped)
    print(name, program.target, chosen == variant, flush=True)

run("best", None)
run("named", baseline)
try:
    farm.load(f"{folder}/m.farm", target=variant)
except farm.FarmError as error:
    print(error.details[0], flush=True)
    targets._has_feature = lambda flag: True
    run("forced", variant)
"""

on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="this Python is not for x86")
on_arm = pytest.mark.skipif(not machine.IS_PRESENT and not os.environ.get("CI"), reason=machine.HOW_TO_GET)


def run_script(start, folder, variant):
    """Gives the exit status and the lines printed. Both results must be exact."""
    baseline, expected = VARIANTS[variant].baseline, integer_model(folder / "m.onnx")
    farm.compile(folder / "m.onnx", target=baseline).save(folder / "m.farm")
    np.save(folder / "x.npy", X)
    with start("-c", SCRIPT, folder, baseline, variant, stdout=subprocess.PIPE, text=True) as process:
        lines = process.stdout.read().splitlines()
    for name in ("best", "named"):
        np.testing.assert_array_equal(np.load(folder / f"{name}.npy"), expected)
    return process.returncode, lines


@on_arm
def test_an_arm_cpu_with_dot_products_runs_the_variant_unless_the_baseline_is_named(tmp_path):
    ran = run_script(partial(machine.python, cpu="neoverse-n1"), tmp_path, "aarch64-dotprod")
    assert ran == (0, ["best aarch64 True", "named aarch64 False"])


@on_arm
def test_an_arm_cpu_without_them_never_runs_the_variant_that_would_kill_it(tmp_path):
    refusal = "aarch64-dotprod needs ASIMDDP, which this aarch64 machine lacks"
    ran = run_script(machine.python, tmp_path, "aarch64-dotprod")
    assert ran == (-signal.SIGILL, ["best aarch64 False", "named aarch64 False", refusal])


@on_x86
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-user is not installed")
def test_an_x86_cpu_without_vnni_never_runs_the_variant_that_would_kill_it(tmp_path):
    def start(*arguments, **options):
        return subprocess.Popen(["qemu-x86_64", "-cpu", "Haswell", sys.executable, *arguments], **options)

    refusal = "x86-64-v3-vnni needs AVXVNNI, which this x86_64 machine lacks"
    ran = run_script(start, tmp_path, "x86-64-v3-vnni")
    assert ran == (-signal.SIGILL, ["best x86-64-v3 False", "named x86-64-v3 False", refusal])


@on_x86
def test_the_cpu_says_what_llvm_finds():
    found = llvmlite.binding.get_host_cpu_features()
    for variant in VARIANTS.values():
        assert (not missing_features(variant)) == found.get(variant.features[-1], False), variant.name
    # Nearly every CPU has these, so they show that the leaf and the subleaf both reach the instruction.
    saving = cpuid.eax(0xD, 1)
    for bit, name in ((0, "xsaveopt"), (1, "xsavec"), (3, "xsaves")):
        assert bool(saving >> bit & 1) == found[name], name
