"""Fingerprints: hashes of the code that decides each result, so that no version is raised by hand."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

import llvmlite  # only its version: LLVM itself is in `llvmlite.binding`
import msgspec

from farm.home import home
from farm.models import compilers
from farm.models.queue.jobs import Kind, queue_name, scheduler_queue
from farm.runtime.targets import BUILDABLE, cpu_model
from farm.workers.sources import Memo, Summary

PACKAGE = Path(__file__).parents[1]
MEMO = "fingerprints.memo"

# A fingerprint covers these modules and all that they import. Each back end's ends with its verifier's,
# because an artifact's verdict is stored with it.
ROOTS = {
    "planner": ("farm.planner.planning",),
    "expander": ("farm.workers.generate",),
    "cpu": ("farm.compiler.cpu", "farm.compiler.cpu.runner"),
    "gpu": ("farm.compiler.gpu",),
    "cpu verifier": ("farm.workers.verify.verifier",),
    "gpu verifier": ("farm.workers.verify.verifier", "farm.runtime.cuda.call"),
}
# These only report errors, so importing them changes no result.
_IGNORED = ("farm.errors.", "farm.versions.", "farm.runtime.loader.undefined_symbols.")
# These are covered, but what they import is not: it only finds devices, and loads and launches finished code.
_LEAVES = ("farm.runtime.call", "farm.runtime.cuda", "farm.runtime.cuda.call")


class Fingerprints(NamedTuple):
    planner: str
    expander: str
    compiler: str  # a name that holds the fingerprint of each back end: see `compilers`

    def queues(self, kinds: Iterable[Kind], targets: Collection[str] = ()) -> list[str]:
        """The queues of a worker on this machine that takes these kinds of job, and runs these targets."""
        runnable = [(compilers.fingerprint(self.compiler, target), target) for target in targets]
        served = {
            Kind.GENERATE: [queue_name(Kind.GENERATE, self.expander)],
            Kind.BUILD: [queue_name(Kind.BUILD, x) for x in compilers.fingerprints(self.compiler)],
            Kind.VERIFY: [queue_name(Kind.VERIFY, *x) for x in runnable],
            Kind.TUNE: [queue_name(Kind.TUNE, *x, cpu_model()) for x in runnable],
        }
        return [queue for kind in kinds for queue in served[kind]]

    @property
    def scheduler_queue(self) -> str:
        """The queue name under which a scheduler registers. No message is ever sent to it."""
        return scheduler_queue(*self)


@cache
def current() -> Fingerprints:
    # The package's memo serves a new home, and the home's serves a new or read-only install.
    memo = Memo([PACKAGE / "__pycache__" / MEMO, home() / MEMO])
    found = of_package(PACKAGE, memo)
    memo.save()
    return found


def of_package(root: Path, memo: Memo | None = None) -> Fingerprints:
    """The fingerprints of the files under `root`, with this process's LLVM and targets."""
    package = Package(root, memo or Memo())

    def fingerprint(name: str, *data: object) -> str:
        parts = msgspec.json.encode([package.covered(ROOTS[name]), *data], order="deterministic")
        return hashlib.sha256(parts).hexdigest()[:16]

    def of_backend(name: str) -> str:
        # The table of targets counts as data, so that one back end's rows stay out of another's fingerprint.
        targets = [x for x in BUILDABLE.values() if x.backend == name]
        verifier = fingerprint(f"{name} verifier")[: compilers.VERIFIER_DIGITS]
        return fingerprint(name, llvmlite.__version__, targets, verifier)[: -len(verifier)] + verifier

    backends = {name: of_backend(name) for name in compilers.BACKENDS}
    return Fingerprints(fingerprint("planner"), fingerprint("expander"), compilers.name(backends))


class Package:
    """The files of a copy of `farm`. Nothing is imported, and each file is read once."""

    def __init__(self, root: Path, memo: Memo) -> None:
        self._root, self._memo = root, memo
        self._listing = cache(self._list)
        self._module = cache(self._read_module)

    def covered(self, modules: Iterable[str]) -> dict[str, str]:
        """Digests by path: of these modules, all that they import, and the LLVM IR files beside them."""
        found: dict[str, str] = {}
        seen = {"farm"}  # whose own file holds only the version and the public names
        stack = list(modules)
        while stack:
            if (module := stack.pop()) not in seen:
                seen.add(module)
                digests, imports = self._module(module)
                found |= digests
                stack += [module.rpartition(".")[0], *(() if module in _LEAVES else imports)]
        return found

    def _read_module(self, module: str) -> tuple[dict[str, str], list[str]]:
        package, _, name = module.rpartition(".")
        if "__init__.py" in self._listing(module):
            package, files = module, ["__init__.py", *(x for x in self._listing(module) if x.endswith(".ll"))]
        elif f"{name}.py" in self._listing(package):
            files = [f"{name}.py"]
        else:
            return {}, []  # an imported name that is not a module
        paths = ["/".join([*package.split(".")[1:], file]) for file in files]
        summaries = {path: self._summary(path) for path in paths}
        names = (resolve_name(name, package) for x in summaries.values() for name in x.imports)
        imports = [x for x in names if x.startswith("farm.") and not f"{x}.".startswith(_IGNORED)]
        return {path: x.digest for path, x in summaries.items()}, imports

    def _list(self, module: str) -> Collection[str]:
        """The files of a package, or none if the name is not a package's."""
        parent, _, name = module.rpartition(".")
        if parent and name not in self._listing(parent):
            return ()
        folder = self._root.joinpath(*module.split(".")[1:])
        return {x.name for x in folder.iterdir() if not x.name.startswith(".")}

    def _summary(self, path: str) -> Summary:
        file = self._root / path
        return self._memo.summary(file.read_bytes(), file.suffix)
