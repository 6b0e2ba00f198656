"""Documents that jobs would read, but that are damaged or gone. The step that made each must run again."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from farm.models import cache
from farm.models.queue.jobs import Kind
from farm.runtime.keys import RUNNER
from farm.scheduler.resolve import Resolution


class MissingDocuments(NamedTuple):
    entries: set[int]  # the positions of the entries that lack a document
    plans: set[int]  # the positions of those that lack a scope's graph, and must be planned again
    kernels: set[str]


def find_missing_documents(
    db: Connection, found: Mapping[int, Resolution], stored: Collection[str], *, tuning: bool
) -> MissingDocuments:
    """`stored` has the scopes whose documents are known to be there."""

    def kernels_read(x: Resolution) -> set[str]:
        built = {job.subject for job in x.missing if job.kind is not Kind.GENERATE}
        return built.union(kernel for kernel, _ in x.kernels if tuning) - {RUNNER}

    scopes = {n: {job.subject for job in x.missing if job.kind is Kind.GENERATE} for n, x in found.items()}
    kernels = {n: kernels_read(x) for n, x in found.items()}
    all_scopes = set[str]().union(*scopes.values()).difference(stored)
    all_kernels = set[str]().union(*kernels.values())
    lost_scopes = all_scopes - cache.read_graphs(db, all_scopes).keys()
    lost_kernels = all_kernels - cache.read_kernels(db, all_kernels).keys()
    plans = {n for n in found if scopes[n] & lost_scopes}
    return MissingDocuments(plans | {n for n in found if kernels[n] & lost_kernels}, plans, lost_kernels)
