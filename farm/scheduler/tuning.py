"""Which kernels a batch's tuning budget goes to."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Set
from itertools import accumulate

from sqlalchemy import Connection

from farm.ir import document
from farm.ir.dims import typical
from farm.models import cache, compilers
from farm.models.cache import schedules
from farm.models.queue import batches, jobs, workers
from farm.models.queue.jobs import Job, Kind
from farm.models.storage.database import Database
from farm.ops import cost
from farm.runtime.keys import ArtifactKey
from farm.runtime.targets import target_named
from farm.scheduler.listings import Choice
from farm.scheduler.resolve import Resolver, count_calls, wanted_by

LEAST_SECONDS = 1.0  # a shorter search would hardly get past timing the default
_FLOPS_PER_BYTE = 8  # about where a core's arithmetic and its memory take equally long


def advance(database: Database, row: batches.Record, resolver: Resolver, served: Collection[str]) -> bool:
    """Queue the searches that the budget allows. Those that end early leave seconds for another round."""
    with database.reading() as db:
        if batches.waits_for_searches(db, row.id):
            return False
        resolutions = resolver.resolve(db, wanted_by(batches.read_entries(db, row.id)))
        # A CPU model has an extension if its tune workers serve that variant.
        calls = count_calls(resolutions, runs=lambda key: _search(row, key).queue in served)
        allowances, untuned = _plan_searches(db, row, calls, resolver.choice, served)
    with database.writing() as db:
        if not batches.hold(db, row):
            return False
        failed = jobs.require_searches(db, row.id, allowances)
        if len(failed) < len(allowances):
            return False
        untuned += [f"kernel {job.subject}: {error.message}" for job, error in sorted(failed.items())]
        batches.finish_tuning(db, row.id, untuned)
        return True


def _plan_searches(
    db: Connection,
    batch: batches.Record,
    calls: Mapping[ArtifactKey, int],
    choice: Choice,
    served: Collection[str],
) -> tuple[dict[Job, float], list[str]]:
    """The tune jobs still to run, each with its kernel's allowance; and why there can be no others."""
    tunable = {key for key in calls if _search(batch, key).queue in served}
    host = target_named(batch.host)
    untuned = [
        f"{target} has no search: a GPU's schedules are chosen by rule"
        if target_named(target).is_gpu
        else f"no tune worker has the CPU model {batches.cpu_of(batch).model} and runs {target}"
        + "; --cpu-model names another" * (target_named(target).architecture != host.architecture)
        for target in sorted({target for _, target in calls.keys() - tunable})
    ]
    kernels = cache.read_kernels(db, (kernel for kernel, _ in tunable))
    # Estimates, since measured times would shift the shares, and a repeated submission would search again.
    costs = {key: calls[key] * _estimate(kernels[key[0]]) for key in tunable}
    known = {key: x for key, x in choice.standings.items() if x.compiler == _search(batch, key).fingerprint}
    allowances = share(batch.tune_seconds, costs, {key: x.spent for key, x in known.items() if x.exhausted})
    due = {
        _search(batch, key): seconds
        for key, seconds in allowances.items()
        if key not in known or seconds - known[key].spent >= LEAST_SECONDS / 2
    }
    return dict.fromkeys(_retimings(batch, _outdated(batch, choice), choice, served), 0.0) | due, untuned


def keep_timings(db: Connection, batch: batches.Record, choice: Choice, built: Set[ArtifactKey]) -> None:
    """Take over another compiler's timings where the bytes are the same, and have the rest timed again."""
    if outdated := _outdated(batch, choice) & built:
        outdated -= schedules.inherit(db, batch.compiler, batches.cpu_of(batch).model, outdated)
        if not batch.driver:
            jobs.suggest_timing(db, batch.id, _retimings(batch, outdated, choice, workers.staffing(db)))


def _outdated(batch: batches.Record, choice: Choice) -> set[ArtifactKey]:
    """The kernels that were timed with another compiler."""
    return {key for key, x in choice.standings.items() if x.compiler != _search(batch, key).fingerprint}


def _retimings(
    batch: batches.Record, keys: Collection[ArtifactKey], choice: Choice, served: Collection[str]
) -> list[Job]:
    """Tune jobs for those of these kernels that have a winner, if there is a pool to run them."""
    searches = (_search(batch, key) for key in keys if choice.standings[key].schedule)
    return [job for job in searches if job.queue in served]


def share(
    budget: float, costs: Mapping[ArtifactKey, float], exhausted: Mapping[ArtifactKey, float]
) -> dict[ArtifactKey, float]:
    """Divide the budget in proportion to cost, among as many of the costliest kernels as get a useful share.

    `exhausted` has the seconds spent by searches that ran out of candidates. The rest of their shares goes to
    the others.
    """
    ranked = sorted(costs, key=lambda key: (-costs[key], key))
    while ranked:
        totals = list(accumulate(costs[key] for key in ranked))
        count = max(
            1,
            sum(
                budget * costs[key] / total >= LEAST_SECONDS
                for key, total in zip(ranked, totals, strict=True)
            ),
        )
        shares = {key: budget * costs[key] / totals[count - 1] for key in ranked[:count]}
        ended = {key: min(x, exhausted[key]) for key, x in shares.items() if key in exhausted}
        if not ended:
            return shares
        budget -= sum(ended.values())
        ranked = [key for key in ranked if key not in ended] if budget >= LEAST_SECONDS / 2 else []
    return {}


def _search(batch: batches.Record, key: ArtifactKey) -> Job:
    return Job(
        Kind.TUNE, compilers.fingerprint(batch.compiler, key[1]), *key, cpu=batches.cpu_of(batch).model
    )


def _estimate(kernel: bytes) -> float:
    """A positive estimate of a kernel's run time, in arbitrary units."""
    graph, _ = document.decode(kernel)
    return max(typical(cost.flops(graph)) / _FLOPS_PER_BYTE, typical(cost.traffic(graph)), 1)
