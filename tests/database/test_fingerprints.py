import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import farm
from farm.ir import Graph
from farm.ir.document import encode
from farm.models import compilers
from farm.runtime import targets
from farm.workers import fingerprints
from farm.workers.sources import Memo
from tests.batch_inputs import FARM, write_kernel
from tests.compiler.kernels import tensor

ROOT = Path(farm.__file__).parent
MEMO = Memo()
TARGETS = ["x86-64-v3", "aarch64", "cuda-sm80"]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "code" / "farm")


def change(path):
    with path.open("a") as text:
        text.write("@changed = global i8 0\n" if path.suffix == ".ll" else "CHANGED = True\n")


def by_name(root):
    planner, expander, compiler = fingerprints.of_package(root, MEMO)
    backends = zip(compilers.BACKENDS, compilers.fingerprints(compiler), strict=True)
    return {"planner": planner, "expander": expander, **dict(backends)}


def test_an_edit_changes_only_what_it_decides(copy):
    expected = {
        "cli/submit.py": set(),
        "errors.py": set(),
        "runtime/targets.py": set(),
        "models/queue/jobs.py": set(),
        "runtime/loader.py": set(),
        "runtime/cuda/device.py": set(),
        "workers/verify/gpu.py": set(),
        "planner/split.py": {"planner"},
        "workers/generate.py": {"expander"},
        "compiler/cpu/tiles.py": {"cpu"},
        "compiler/cpu/runner.ll": {"cpu"},
        "compiler/gpu/tiles.py": {"gpu"},
        "runtime/cuda/abi.py": {"gpu"},
        "runtime/cuda/call.py": {"gpu"},
        "compiler/codegen/maths.py": {"cpu", "gpu"},
        "compiler/loops/lower.py": {"cpu", "gpu"},
        "workers/verify/tolerance.py": {"cpu", "gpu"},
        "ir/dims.py": {"planner", "expander", "cpu", "gpu"},
    }
    found = {}
    for file in expected:
        before = by_name(copy)
        change(copy / file)
        found[file] = {name for name, _ in before.items() - by_name(copy).items()}
    assert found == expected


@pytest.mark.parametrize(
    ("target", "backend"), [("aarch64", "cpu"), ("aarch64-dotprod", "cpu"), ("cuda-sm90", "gpu")]
)
def test_a_target_s_row_changes_only_its_back_end(monkeypatch, target, backend):
    before = by_name(ROOT)
    table = targets.TARGETS if target in targets.TARGETS else targets.VARIANTS
    monkeypatch.setitem(table, target, dataclasses.replace(table[target], registers=7))
    assert {name for name, _ in before.items() - by_name(ROOT).items()} == {backend}


def test_only_an_edit_to_what_verifies_keeps_verdicts_from_being_shared(copy):
    expected = {
        "compiler/cpu/tiles.py": set(),
        "compiler/gpu/tiles.py": set(),
        "compiler/loops/lower.py": set(),
        "runtime/cuda/call.py": {"gpu"},
        "workers/verify/tolerance.py": {"cpu", "gpu"},
        "ops/elementwise.py": {"cpu", "gpu"},
    }
    found = {}
    for file in expected:
        before = by_name(copy)
        change(copy / file)
        after = by_name(copy)
        found[file] = {x for x in compilers.BACKENDS if not compilers.share_verifier(before[x], after[x])}
    assert found == expected


def test_every_form_of_import_is_followed(tmp_path):
    (tmp_path / "p").mkdir()
    for name in ("__init__", "a", "b", "c", "d", "unused"):
        (tmp_path / "p" / f"{name}.py").touch()
    (tmp_path / "p/a.py").write_text("from . import b\nimport os, farm.p.c\ndef f(): from .d import *")
    covered = fingerprints.Package(tmp_path, MEMO).covered(["farm.p.a"])
    assert covered.keys() == {f"p/{name}.py" for name in ("__init__", "a", "b", "c", "d")}


# Errors, and the code that loads and launches kernels, decide no result. Targets are hashed as data.
_LAUNCHING = r"runtime/(loader|relocations|libc|memory|targets|plan|cuda/(device|kernel|memory))"
IRRELEVANT = re.compile(rf"(__init__|errors|release|versions|{_LAUNCHING})\.py")
_WORK = """
import sys
opened = set()
sys.addaudithook(lambda event, args: event == "open" and opened.add(str(args[0])))
from importlib import import_module
for module in sys.argv[2:]:
    import_module(module)
if sys.argv[1] in ("cpu", "gpu"):
    from farm.compiler import build
    from farm.runtime.targets import target_named
    target = target_named("host" if sys.argv[1] == "cpu" else "cuda-sm80")
    kernel = sys.stdin.buffer.read()
    artifact = build(kernel, target)
if sys.argv[1] == "cpu":
    sys.modules["farm.compiler.cpu.runner"].build_runner(target)
    assert sys.modules["farm.workers.verify.verifier"].verify(kernel, artifact, target) is None
print(*opened, *(m.__file__ for name, m in sys.modules.items() if name.startswith("farm.")), sep="\\n")
"""


@pytest.mark.parametrize("name", ["planner", "expander", *compilers.BACKENDS])
def test_every_file_that_the_work_reads_is_covered_or_irrelevant(name):
    x = tensor(8)
    kernel = encode(Graph((x,), (x + x,)))
    roots = *fingerprints.ROOTS[name], *fingerprints.ROOTS.get(f"{name} verifier", ())
    command = [sys.executable, "-c", _WORK, name, *roots]
    files = map(Path, subprocess.check_output(command, input=kernel).decode().splitlines())
    read = {
        str(x.relative_to(ROOT)) for x in files if x.is_relative_to(ROOT) and "__pycache__" not in x.parts
    }
    covered = fingerprints.Package(ROOT, MEMO).covered(roots).keys()
    assert read & covered
    assert not [file for file in read - covered if not IRRELEVANT.fullmatch(file)]
    assert not [file for file in covered if "__doc__" in (ROOT / file).read_text()]


_LOOKUPS = """
import contextlib, sys
from farm.cli import main
path, *targets = sys.argv[1:]
for target in targets:
    sys.argv[1:] = ["lookup", path, "--target", target]
    with contextlib.suppress(SystemExit):
        main()
"""


def test_lookups_hit_until_their_own_back_end_changes(copy, tmp_path):
    path = write_kernel(tmp_path / "kernel.json")

    def hits():
        command = [sys.executable, "-c", _LOOKUPS, path, *TARGETS]
        lines = subprocess.check_output(command, cwd=copy.parent, text=True).splitlines()
        return {line.split()[-1] for line in lines if line.startswith("hit")}

    subprocess.run([*FARM, "submit", path, *(f"--target={x}" for x in TARGETS)], check=True)
    for file in copy.rglob("*.py"):
        file.write_text("# A comment.\n" + re.sub(r'\A"""', '"""Reworded. ', file.read_text()))
    for file in copy.rglob("*.ll"):
        file.write_text("; A comment.\n" + file.read_text())
    assert hits() == set(TARGETS)

    original = (copy / "compiler/gpu/tiles.py").read_text()
    change(copy / "compiler/gpu/tiles.py")
    assert hits() == {"x86-64-v3", "aarch64"}

    (copy / "compiler/gpu/tiles.py").write_text(original)
    change(copy / "compiler/cpu/tiles.py")
    assert hits() == {"cuda-sm80"}


def test_a_home_that_an_import_made_needs_no_parsing(tmp_path, monkeypatch):
    subprocess.run([*FARM, "cache", "export", tmp_path / "file"], check=True)
    monkeypatch.setenv("FARM_HOME", str(tmp_path / "new"))
    subprocess.run([*FARM, "cache", "import", tmp_path / "file"], check=True)
    expected = fingerprints.current()
    monkeypatch.delattr("farm.workers.sources.summarise")
    memo = Memo([tmp_path / "new" / fingerprints.MEMO])
    assert fingerprints.of_package(ROOT, memo) == expected
