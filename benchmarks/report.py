"""Summary figures, and the marked sections of the page that holds the results."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import table
from farm.runtime.targets import target_named
from farm.runtime.threads import usable_cpus


def figures(measured):
    """A table of the numbers in a dict, each beside its description."""
    return table(["Figure", "Measured"], ((what, f"{value:.3g}") for what, value in measured.items()))


def on_threads(count):
    return f"{count} thread{'s' * (count > 1)}"


def machine():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    packages = ", ".join(f"{x} {version(x)}" for x in ("llvmlite", "onnxruntime", "openvino"))
    cores = f"{usable_cpus()} cores of {name} ({target_named('host').name})"
    return f"Measured on {cores}, with Python {platform.python_version()}, {packages}."


def write_section(page, name, text):
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start)
    _, after = rest.split(end)
    page.write_text(f"{before}{start}\n{text}\n{end}{after}")
