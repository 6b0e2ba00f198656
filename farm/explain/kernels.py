"""All that a farm knows of one kernel."""

from __future__ import annotations

from sqlalchemy import Connection

from farm.errors import FarmError
from farm.explain.findings import find, read_builds
from farm.explain.formula import formula
from farm.explain.nearest import Candidate, Comparer
from farm.ir.document import decode
from farm.models import cache
from farm.models.reports import browsing
from farm.models.storage.database import Database
from farm.protocol.explanations import Finding, KernelDetails, Unexplainable, View
from farm.protocol.messages import ANY_CPU
from farm.runtime.targets import BUILDABLE
from farm.workers.confinement import confined

_MATCHES_SHOWN = 5


def explain_kernel(
    database: Database,
    compiler: str,
    prefix: str,
    target: str,
    cpu: str = ANY_CPU,
    view: View | None = None,
    against: str | None = None,
) -> KernelDetails:
    """Explain the kernel whose hash starts with `prefix`. A view shows the schedule served to `cpu`."""
    if target not in BUILDABLE:
        raise Unexplainable(f'unknown target "{target}"; this farm builds for {", ".join(BUILDABLE)}')
    with database.reading() as db:
        kernel, document = _only_match(db, prefix)
        finding = find(db, compiler, cpu, kernel, target)
        if against:
            other, theirs = _only_match(db, against)
            finding = Comparer(db, compiler).among(
                [Candidate(other, target, compiler, theirs)], finding, document
            )
        else:
            finding = Comparer(db, compiler).in_cache(finding, document)
        builds = read_builds(db, compiler, kernel)
    text = view and _text(document, view, finding)
    return KernelDetails(finding, formula(decode(document)[0]), builds, compiler, text)


def _only_match(db: Connection, prefix: str) -> tuple[str, bytes]:
    found = [x.hash for x in browsing.kernels_by_prefix(db, prefix).rows[:_MATCHES_SHOWN]]
    if not found:
        hint = "`farm explain INPUT` covers kernels that were never submitted"
        raise Unexplainable(f"the farm has no kernel {prefix}", hint=hint)
    if len(found) > 1:
        raise Unexplainable(f"several keys start with {prefix}", details=found, hint="give more digits")
    if not (whole := cache.read_kernels(db, found)):
        raise Unexplainable(f"the farm's copy of the kernel {found[0]} is damaged", hint="submit its input")
    return whole.popitem()


def _text(document: bytes, view: View, finding: Finding) -> str:
    from farm.explain.views import render

    # LLVM can abort its process, so it only gets code that a worker has already built.
    if view != "json" and finding.state not in ("cached", "failed verification"):
        problem = f"the farm's compiler has no artifact of {finding.kernel} for {finding.target}"
        hint = "submit its input, or name another target"
        if baseline := BUILDABLE[finding.target].baseline:
            hint = f"only integer products have variants; any other kernel runs its code for {baseline}"
        raise Unexplainable(problem, hint=hint)
    schedule = finding.served.schedule if finding.served else ""
    try:
        return confined("compiling it", render, document, view, BUILDABLE[finding.target], schedule)
    except FarmError as error:
        raise Unexplainable(**error.fields()) from None
