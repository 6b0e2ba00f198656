"""Fingerprints: hashes of the code that decides each result, so that no version is raised by hand."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import llvmlite  # only its version: LLVM itself is in `llvmlite.binding`

from farm.models.queue.jobs import Kind, queue_name, scheduler_queue
from farm.runtime.targets import cpu_model

PACKAGE = Path(__file__).parents[1]

# Parsing the files, let alone importing them, would take longer than the rest of a cached submit.
_IMPORT = re.compile(rb"^ *(?:from (farm[\w.]*) import (\([^)]*\)|.*)|import (farm\.[\w.]+))", re.MULTILINE)


class Fingerprints(NamedTuple):
    planner: str
    expander: str
    compiler: str

    def queues(self, kinds: Iterable[Kind], targets: Collection[str] = ()) -> list[str]:
        """Of a worker on this machine that takes these kinds of job, and can run these targets."""
        served = {
            Kind.GENERATE: [queue_name(Kind.GENERATE, self.expander)],
            Kind.BUILD: [queue_name(Kind.BUILD, self.compiler)],
            Kind.VERIFY: [queue_name(Kind.VERIFY, self.compiler, target) for target in targets],
            Kind.TUNE: [queue_name(Kind.TUNE, self.compiler, target, cpu_model()) for target in targets],
        }
        return [queue for kind in kinds for queue in served[kind]]

    @property
    def scheduler_queue(self) -> str:
        """What a scheduler registers for. No message is ever sent to it."""
        return scheduler_queue(*self)


@cache
def current() -> Fingerprints:
    return of_package(PACKAGE)


def of_package(root: Path) -> Fingerprints:
    def fingerprint(*modules: str, salt: str = "") -> str:
        hasher = hashlib.sha256(salt.encode())
        for name, text in sorted(sources(root, *modules).items()):
            hasher.update(name.encode() + hashlib.sha256(text).digest())
        return hasher.hexdigest()[:16]

    return Fingerprints(
        planner=fingerprint("planner.planning"),
        expander=fingerprint("workers.generate"),
        # The verifier is here because an artifact's verdict is stored with it.
        compiler=fingerprint(
            "compiler.gpu", "compiler.cpu.runner", "workers.verify.verifier", salt=llvmlite.__version__
        ),
    )


def sources(root: Path, *modules: str) -> dict[str, bytes]:
    """By path: these modules, all that they import from `root`, and the LLVM IR files beside them."""
    found: dict[str, bytes] = {}
    seen = {""}
    stack = list(modules)
    while stack:
        module = stack.pop()
        if module in seen:
            continue
        seen.add(module)
        stack.append(module.rpartition(".")[0])
        stem = module.replace(".", "/")
        if (root / stem).is_dir():
            found |= {f"{stem}/{path.name}": path.read_bytes() for path in (root / stem).glob("*.ll")}
            stem += "/__init__"
        if not (path := root / f"{stem}.py").is_file():
            continue  # an imported name that is not a module
        found[f"{stem}.py"] = text = path.read_bytes()
        for package, names, plain in _IMPORT.findall(text):
            parent = (package or plain).decode().partition(".")[2]
            stack.append(parent)
            if (root / parent.replace(".", "/")).is_dir():
                stack.extend(f"{parent}.{name}".lstrip(".") for name in re.findall(r"\w+", names.decode()))
    return found
