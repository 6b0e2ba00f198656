"""Where kernels and artifacts came from, for explaining them."""

from __future__ import annotations

from typing import Any

from sqlalchemy import Connection, Row, select

from farm.models import compilers
from farm.models.queue.jobs import Kind
from farm.models.storage.sql import among
from farm.models.tables import artifacts, batches, jobs, kernels

_BUILDS = select(
    *artifacts.c["kernel", "target", "compiler", "schedule", "digest", "passed", "fault"],
    *artifacts.c["builder", "build_seconds", "built_at", "used_at", "size"],
).order_by(artifacts.c.built_at.desc(), *artifacts.primary_key)
_USES = select(*artifacts.c["kernel", "target", "compiler", "passed", "built_at", "used_at"])


def read_builds(db: Connection, kernel: str) -> list[Row[*tuple[Any, ...]]]:
    """A kernel's artifacts without their code, newest first."""
    return list(db.execute(_BUILDS.where(artifacts.c.kernel == kernel)))


def read_build_job(db: Connection, compiler: str, kernel: str, target: str) -> Row[*tuple[Any, ...]] | None:
    """A build job's state and error, and when the batch that caused it was submitted."""
    fingerprint = compilers.fingerprint(compiler, target)
    this = jobs.c.subject == kernel, jobs.c.fingerprint == fingerprint, jobs.c.target == target
    query = select(jobs.c.state, jobs.c.error, batches.c.created_at)
    query = query.outerjoin_from(jobs, batches, jobs.c.batch == batches.c.id)
    return db.execute(query.where(jobs.c.kind == Kind.BUILD, *this)).first()


def read_last_used(db: Connection, limit: int) -> list[Row[*tuple[Any, ...]]]:
    """The `limit` most recently used artifacts, with their kernels' families."""
    family = select(kernels.c.family).where(kernels.c.hash == artifacts.c.kernel).scalar_subquery()
    query = _USES.add_columns(family.label("family"))
    return list(
        db.execute(query.order_by(artifacts.c.used_at.desc(), artifacts.c.kernel.desc()).limit(limit))
    )


def read_family(db: Connection, family: str, limit: int) -> list[Row[*tuple[Any, ...]]]:
    """The artifacts of a family's first `limit` kernels by hash. Ordering by use would read them all."""
    members = select(kernels.c.hash).where(kernels.c.family == family).order_by(kernels.c.hash)
    return list(
        db.execute(_USES.where(among(db, artifacts.c.kernel, db.scalars(members.limit(limit)).all())))
    )
