"""farm.c as users compile it, and the example."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import farm
from farm.runtime.targets import TARGETS, variants_of
from tests.c.client import INCLUDE, WARNINGS, build
from tests.c.conftest import require
from tests.formats.evaluation import model

EXAMPLE = Path(__file__).parents[2] / "examples/c/run.c"


@pytest.mark.parametrize("compiler", ["gcc -std=c11", "clang -std=c11", "g++ -xc++ -std=c++20"])
def test_it_compiles_without_a_warning_to_little_code_that_never_prints_or_exits(compiler, tmp_path):
    require(compiler.split()[0])
    built = tmp_path / "farm.o"
    subprocess.run([*compiler.split(), "-O2", *WARNINGS, "-c", INCLUDE / "farm.c", "-o", built], check=True)
    assert built.stat().st_size <= 100_000
    needed, exported = (
        set(subprocess.check_output(["nm", "-j", *flags, built], text=True).split())
        for flags in (["-u"], ["-g", "--defined-only"])
    )
    assert "mmap" in needed and not needed & {"abort", "exit", "_exit", "stderr", "stdout", "printf", "puts"}
    assert "farm_run" in exported and all(name.startswith("farm_") for name in exported)


def test_the_example_writes_the_outputs_in_order_and_explains_bad_files(builds, tmp_path):
    require("gcc")
    program = build(builds / "run", EXAMPLE, "gcc", "-std=c11")
    text = "(float[n] x, int64[1] k) => (float[] y, int64[] j) { y = Neg(x) j = Neg(k) }"
    farm.compile(model(text), dims={"n": 3}).save(tmp_path / "fixed")
    farm.compile(model(text)).save(tmp_path / "dynamic")
    (x := np.float32([1, 2, 3])).tofile(tmp_path / "x")
    (k := np.int64([7])).tofile(tmp_path / "k")

    def run(*arguments):
        ran = subprocess.run([program, *arguments], cwd=tmp_path, capture_output=True)
        return ran.returncode, ran.stdout, ran.stderr.decode()

    assert run("fixed", "x", "k") == (0, (-x).tobytes() + (-k).tobytes(), "")
    for arguments, status, message in (
        ("fixed k k", 1, 'k: input "x" takes 12 bytes of float32, but the file has fewer'),
        ("fixed x x", 1, "the file has more"),
        ("fixed x lost", 1, "lost: No such file"),
        ("fixed x", 2, 'in this order: "x" "k"'),
        ("dynamic x k", 1, "n has no fixed size"),
        ("x", 1, "x: not a bundle"),
    ):
        code, output, errors = run(*arguments.split())
        assert (code, output) == (status, b"") and message in errors


def test_it_knows_the_cpu_targets_and_their_needs(tmp_path):
    require("gcc")
    (source := tmp_path / "list.c").write_text("""#include "farm.c"
        int main(void) {
            for (const target *x = TARGETS; x < TARGETS + COUNT(TARGETS); x++, puts("")) {
                printf("%s %s %s", x->name, x->baseline, x->architecture);
                for (size_t n = 0; n < COUNT(FEATURES); n++)
                    if (x->needs >> n & 1) printf(" %s", FEATURES[n]);
            }
        }""")
    subprocess.run(["gcc", "-I", INCLUDE, source, "-lm", "-o", tmp_path / "list"], check=True)
    assert [line.split() for line in subprocess.check_output(tmp_path / "list", text=True).splitlines()] == [
        [x.name, baseline.name, x.architecture, *x.needs]
        for baseline in TARGETS.values()
        if not baseline.is_gpu
        for x in (baseline, *reversed(variants_of(baseline.name)))
    ]
