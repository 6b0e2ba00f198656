"""Run the demo on the lowest dependency versions that we allow, and on the newest Python."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def lowest() -> list[str]:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [text.replace(">=", "==") for text in dependencies]


def demo(prefix: Path, *pins: str) -> None:
    python = prefix / "bin/python"
    install = ["install", "--quiet", "--no-compile", "--only-binary=:all:", *pins, "--editable", str(ROOT)]
    subprocess.run([python, "-m", "pip", *install], check=True)
    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", ROOT / "examples/demo.sh"], env=environment, check=True, stdout=subprocess.DEVNULL)
    version = subprocess.check_output([python, "--version"], text=True).strip()
    print(f"the demo ran on {version}, with the {'lowest' if pins else 'newest'} dependencies")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", old := Path(folder, "old")], check=True)
        demo(old, *lowest())
        if not shutil.which("micromamba"):
            sys.exit("error: micromamba is needed, to get the newest Python")
        new = Path(folder, "new")
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", new, "-c", "conda-forge", "python", "pip"], check=True
        )
        demo(new)


if __name__ == "__main__":
    main()
