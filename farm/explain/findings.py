"""Why a kernel is a hit or a miss."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from farm.models import compilers
from farm.models.cache import evictions, provenance
from farm.models.queue.jobs import State as JobState
from farm.protocol.explanations import Build, Finding
from farm.scheduler.listings import choose


def read_builds(db: Connection, compiler: str, kernel: str) -> list[Build]:
    builds = msgspec.convert(provenance.read_builds(db, kernel), list[Build], from_attributes=True)
    return [replace(x, compiler=compilers.reported(compiler, x.compiler, x.target)) for x in builds]


def find(db: Connection, compiler: str, cpu: str, kernel: str, target: str) -> Finding:
    """A kernel's state in the cache, without a comparison to other kernels."""
    verdict = choose(db, compiler, cpu, {(kernel, target)}).verdicts.get((kernel, target))
    for build in read_builds(db, compiler, kernel):
        if verdict and (build.target, build.compiler, build.schedule) == (target, compiler, verdict.schedule):
            if build.passed is False:
                return Finding(kernel, target, "failed verification", build.fault)
            return Finding(kernel, target, "cached", served=build)
    job = provenance.read_build_job(db, compiler, kernel, target)
    match job and job.state:
        case JobState.DONE:
            return Finding(kernel, target, "evicted")
        case JobState.QUEUED | JobState.RUNNING:
            return Finding(kernel, target, "queued")
        case JobState.FAILED if job:
            return Finding(kernel, target, "failed to build", job.error["message"])
    return Finding(
        kernel, target, "evicted" if evictions.is_noted(db, kernel, target, compiler) else "absent"
    )
