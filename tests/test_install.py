"""The package as users get it: outside the checkout, and with no C compiler."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import farm
from tests.compat.test_bundles import path_of
from tests.stateful import MEANS

ROOT = Path(__file__).parents[1]
INCLUDE = "import {0}; print({0}.get_include())"
IS_ARM = os.uname().machine == "aarch64"


def run(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree as a repository of its own."""
    folder = tmp_path / "clone"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", "-q", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-qm", "Test", cwd=folder)
    return folder


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_does_the_job(route, clone, tmp_path):
    if route == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    else:
        requirement = f"git+{clone.as_uri()}"
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", requirement)
    # Borrow the dependencies. A folder added this way does not bring its editable installs along.
    (site,) = venv.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"farm"}

    work = tmp_path / "project"
    (work / "models").mkdir(parents=True)
    (work / "models/__init__.py").write_text("raise ImportError('the project has its own models')")
    options = {"cwd": work, "env": {"PATH": str(venv / "bin"), "FARM_HOME": os.environ["FARM_HOME"]}}
    run("python", ROOT / "examples/make_encoders.py", "encoders", **options)
    submit = ["python", "-m", "farm", "submit", "encoders/base.onnx", "--dim", "length=64", "--json"]
    summary = json.loads(run(*submit, "--verify", "-o", "bundles", **options))
    assert summary["built"] == summary["kernels"] > 0
    bundle = summary["results"][0]["bundle"]
    assert "states" in run("farm", "run", bundle, "--input", "ids=encoders/ids.npy", **options)

    # The checkout has the same fingerprints, so it finds the same artifacts.
    assert json.loads(run(sys.executable, *submit[1:], cwd=work))["built"] == 0
    include = Path(run("python", "-c", INCLUDE.format("farm"), **options).strip())
    assert (include / "farm.h").exists() and (include / "farm.c").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_the_runtime_installs_by_itself_and_stands_beside_the_whole(clone, tmp_path):
    site = tmp_path / "site"
    requirement = f"git+{clone.as_uri()}#subdirectory=runtime"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert {path.name for path in site.iterdir() if "." not in path.name} == {"farm_runtime"}
    MEANS.compile().save(tmp_path / "state.farm")

    # With only the packages that it asks for.
    [installed] = distributions(path=[str(site)])
    for needed in (Requirement(x) for x in installed.requires if "extra" not in x):
        files = distribution(needed.name).files
        for top in {x.parts[0] for x in files} - {".."}:
            (site / top).symlink_to(distribution(needed.name).locate_file(top))
    script = f"""
import importlib, pkgutil, sys, numpy, farm_runtime
session = farm_runtime.load("state.farm").session()
session.run(dict.fromkeys(["ids", "mask"], numpy.ones((1, 3), "int64")))
print(session.length, list(farm_runtime.load({str(path_of("arm-loop" if IS_ARM else "loop"))!r}).outputs))
for module in pkgutil.walk_packages(farm_runtime.__path__, "farm_runtime."):
    importlib.import_module(module.name)
print(farm_runtime.__version__, "farm" in sys.modules)
{INCLUDE.format("farm_runtime")}"""
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    length, version, include = run(sys.executable, "-S", "-c", script, **options).splitlines()
    assert length.startswith("3 [") and version == f"{farm.__version__} False"
    assert Path(include, "farm.c").read_bytes() == Path(farm.get_include(), "farm.c").read_bytes()
    beside = run(sys.executable, "-c", f"import farm; farm.load('state.farm').session(){script}", **options)
    assert beside.startswith(length)


def test_the_runtime_asks_for_the_versions_that_the_whole_does():
    whole, part = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in (ROOT, ROOT / "runtime")
    )
    assert set(part["dependencies"]) < set(whole["dependencies"])
    assert part["optional-dependencies"].items() < whole["optional-dependencies"].items()
