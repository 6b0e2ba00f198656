import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import farm
from farm.workers import fingerprints

ROOT = Path(farm.__file__).parent


@pytest.mark.parametrize(
    ("file", "changed"),
    [
        ("cli/submit.py", set()),
        ("models/queue/jobs.py", set()),
        ("planner/split.py", {"planner"}),
        ("workers/generate.py", {"expander"}),
        ("compiler/codegen/maths.py", {"compiler"}),
        ("compiler/cpu/runner.ll", {"compiler"}),
        ("ir/dims.py", {"planner", "expander", "compiler"}),
    ],
)
def test_an_edit_changes_only_what_it_decides(tmp_path, file, changed):
    copy = shutil.copytree(ROOT, tmp_path / "farm", ignore=shutil.ignore_patterns("__pycache__"))
    before = fingerprints.of_package(copy)._asdict()
    with (copy / file).open("a") as text:
        text.write("\n")
    after = fingerprints.of_package(copy)._asdict()
    assert {name for name in before if before[name] != after[name]} == changed


@pytest.mark.parametrize(
    "module", ["planner.planning", "workers.generate", "compiler", "workers.verify.verifier"]
)
def test_every_module_that_python_imports_is_hashed(module):
    listing = "print(*(m.__file__ for name, m in sys.modules.items() if name.startswith('farm.')), sep='\\n')"
    files = subprocess.check_output(
        [sys.executable, "-c", f"import sys, farm.{module}; {listing}"], text=True
    )
    imported = {str(Path(file).relative_to(ROOT)) for file in files.splitlines()}
    assert imported <= fingerprints.sources(ROOT, module).keys()
