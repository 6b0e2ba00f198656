"""What tests of a whole farm need, beside `scripts.cluster`."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import farm
from scripts.cluster import FARM
from tests.batch_inputs import write_kernel


def write_kernels(folder, count, first=1):
    """A folder of small AKG kernels, each with a key of its own."""
    for size in range(first, first + count):
        write_kernel(folder / f"{size:06}.json", size)
    return folder


def upgraded_code(folder):
    """A copy of the package in which every fingerprint differs, for `Cluster.start(..., code=)`."""
    copy = shutil.copytree(Path(farm.__file__).parent, folder / "farm")
    with (copy / "ir/dims.py").open("a") as source:
        source.write("UPGRADED = True\n")
    return folder


def client(cluster, *arguments, home=None, timeout=120):
    """Run `farm ARGUMENTS` against the cluster, and give the finished process."""
    environment = os.environ | cluster.env | ({"FARM_HOME": str(home)} if home else {})
    command = [*FARM, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout)


def eventually(condition, seconds=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return value
