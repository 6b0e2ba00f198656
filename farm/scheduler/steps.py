"""One step of a batch: resolving some of its entries, and recording what came of that.

Several schedulers may take steps of one batch at once. Each locks only the entries that it resolved, until
the last statements of its transaction, which add to the batch's totals.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from sqlalchemy import Connection

from farm.errors import FarmError
from farm.models import cache
from farm.models.cache import PlanKey
from farm.models.queue import batches, jobs
from farm.models.queue.batches import Share
from farm.models.queue.jobs import Job
from farm.models.storage.database import Database
from farm.models.storage.sql import NEWS, PROGRESS, notify
from farm.protocol.messages import Report
from farm.runtime.plan import Plan
from farm.scheduler import accounts, tuning
from farm.scheduler.missing_documents import find_missing_documents
from farm.scheduler.resolve import Resolution, Resolver, blame, stamp, wanted_by

MAX_ENTRIES = 256
PLANNING_SECONDS = 0.5  # after which the workers are given the jobs of the graphs that are planned so far


class Step:
    """Making one reads the ready entries and, unless some must be planned first, resolves them."""

    def __init__(
        self, db: Connection, batch: batches.Record, verifiable: Collection[str], window: int, share: Share
    ) -> None:
        self._batch = batch
        self.entries = batches.ready_entries(db, batch.id, window, share, MAX_ENTRIES)
        self._wanted = wanted_by(self.entries)
        self._resolver = Resolver(
            stamp(batch), batch.host, batches.cpu_of(batch), verifiable, verify=batch.verify
        )
        self._unplanned = self._resolver.read_plans(db, self._wanted)
        self._graphs = cache.read_graphs(db, (graph for graph, _ in self._unplanned))
        self._resolutions = [] if self._unplanned else self._resolver.resolve(db, self._wanted)
        self._plans: dict[PlanKey, Plan] = {}
        self._scopes: dict[str, bytes] = {}

    def plan(self, database: Database) -> None:
        """Split the graphs that have no plan. Those that there is no time for stay ready."""
        if self._unplanned:
            self._plans, self._scopes = self._resolver.plan(self._unplanned, self._graphs, PLANNING_SECONDS)
            with database.reading() as db:
                self._resolutions = self._resolver.resolve(db, self._wanted)

    def record(self, database: Database, on_report: Callable[[Report], object] | None) -> bool:
        """Queue the entries' missing jobs, finish those with none, and return whether the batch is done."""
        batch = self._batch
        # If a crash undoes the queueing of jobs, their entries are only resolved again.
        with database.writing(durable=not any(x.missing for x in self._resolutions)) as db:
            cache.exclude_eviction(db)
            held = batches.hold_entries(db, batch, [entry.position for entry in self.entries])
            if held is None:
                return False
            cache.add_graphs(db, self._scopes)
            cache.add_plans(db, batch.planner, self._plans)
            found = self._usable(db, held)
            complete = {key for x in found.values() if x.is_complete for key in x.artifacts}
            cache.mark_used(db, batch.compiler, complete, self._resolver.choice.schedules)
            tuning.keep_timings(db, batch, self._resolver.choice, complete)
            failed, new_jobs = jobs.require(db, batch.id, {n: x.missing for n, x in found.items()})
            # An entry that cannot succeed still waits for its other jobs, so that its counts are settled.
            left = {n: len(x.missing.keys() - failed.keys()) for n, x in found.items()}
            batches.await_jobs(
                db, batch.id, [(x, left[x.position]) for x in self.entries if left.get(x.position)]
            )
            ended = {n: _error(x, failed) for n, x in found.items() if not left[n]}
            has_finished = batches.finish_entries(db, batch.id, ended, new_jobs)
            if not has_finished:
                notify(db, NEWS, PROGRESS)
            elif len(ended) == batch.entries:  # otherwise the account must resolve the others again
                account = accounts.draw_up(db, batch, self._resolver, self._resolutions)
                if on_report and all(x.is_complete for x in self._resolutions):
                    on_report(self._resolver.report(self._resolutions, account.built))
                return True
        if has_finished:
            accounts.settle(database, batch)
        return has_finished

    def _usable(self, db: Connection, held: Collection[int]) -> dict[int, Resolution]:
        """By position, the resolutions that still hold. The others' entries stay ready.

        Whatever is found to be damaged is removed, so that it is made again.
        """
        batch, pairs = self._batch, zip(self.entries, self._resolutions, strict=True)
        found = {entry.position: x for entry, x in pairs if entry.position in held and (x.plan or x.error)}
        lost = find_missing_documents(db, found, self._scopes, tuning=bool(batch.tune_seconds))
        if lost.entries:
            unplanned = [entry.graph for entry in self.entries if entry.position in lost.plans]
            cache.forget_sources(db, batch.planner, unplanned, lost.kernels)
        used = {key for x in found.values() if x.is_complete for key in x.artifacts}
        gone = cache.lacking_code(db, batch.compiler, used, self._resolver.choice.schedules)
        return {n: x for n, x in found.items() if gone.isdisjoint(x.artifacts) and n not in lost.entries}


def _error(resolution: Resolution, failed: Mapping[Job, FarmError]) -> FarmError | None:
    # A tuned schedule that cannot be checked only leaves the default in use.
    errors = (blame(failed[job], job, nodes) for job, nodes in resolution.missing.items() if not job.schedule)
    return resolution.error or next(errors, None)
