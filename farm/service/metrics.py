"""Prometheus metrics. All are read from the database, so every replica of the service gives the same."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from farm.models.queue import batches, workers
from farm.models.queue.jobs import Kind
from farm.models.reports import counters, outcomes, statistics
from farm.models.storage.database import Database
from farm.service.access import Db, may_read
from farm.service.slots import in_overview_slot
from farm.service.wire import documented
from farm.workers import fingerprints

router = APIRouter(tags=["metrics"], dependencies=[may_read, in_overview_slot])


@router.get(
    "/metrics",
    response_class=Response,
    responses=documented(str)["responses"] | {200: {"content": {"text/plain": {}}}},
)
def get_metrics(database: Db) -> Response:
    """The whole farm's metrics, in Prometheus's text format."""
    return Response(generate_latest(_Farm(database)), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Farm(Collector):
    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        ours = fingerprints.current()
        # These are listed even if empty, so that a pool can be scaled up from nothing.
        essential = [ours.scheduler_queue, *ours.queues([Kind.GENERATE, Kind.BUILD])]
        with self._database.reading() as db:
            pools, pending = statistics.pools(db, essential), batches.count_pending(db)
            usage, totals = statistics.usage(db), counters.read(db)
            hindered = len(workers.troubles(db))
        yield GaugeMetricFamily(
            "farm_schedulers_without_broker", "Schedulers that cannot send jobs.", hindered
        )
        yield GaugeMetricFamily("farm_pending_entries", "Unfinished entries of live batches.", pending)
        yield from _pools(pools)
        yield from _jobs(totals)
        yield from _usage(usage)
        yield GaugeMetricFamily("farm_cache_artifacts", "Artifacts in the cache.", totals[counters.ARTIFACTS])
        yield GaugeMetricFamily("farm_cache_bytes", "Their code's size.", totals[counters.ARTIFACT_BYTES])


def _pools(pools: Sequence[statistics.QueueLoad]) -> Iterator[Metric]:
    for field, meaning in (
        ("workers", "Living processes that serve a queue."),
        ("queued", "Jobs that wait for a worker, or batches for a scheduler."),
        ("running", "Jobs that workers hold, or batches that schedulers do."),
        ("oldest_seconds", "How long the oldest of the queued has waited."),
    ):
        gauge = GaugeMetricFamily(f"farm_pool_{field}", meaning, labels=["kind", "queue"])
        for pool in pools:
            gauge.add_metric([pool.kind, pool.queue], getattr(pool, field))
        yield gauge


def _jobs(totals: defaultdict[counters.Key, float]) -> Iterator[Metric]:
    times = HistogramMetricFamily("farm_job_seconds", "How long each job that is done ran.", labels=["kind"])
    retries = CounterMetricFamily("farm_job_retries", "Jobs that lost their worker.", labels=["kind"])
    failures = CounterMetricFamily("farm_job_failures", "Jobs that failed for good.", labels=["kind"])
    for kind in Kind:
        found = outcomes.of_kind(totals, kind)
        buckets = [(floatToGoString(bound), count) for bound, count in found.done_within.items()]  # type: ignore[no-untyped-call]
        times.add_metric([kind], buckets, found.seconds)
        retries.add_metric([kind], found.retried)
        failures.add_metric([kind], found.failed)
    yield from (times, retries, failures)


def _usage(usage: statistics.Usage) -> Iterator[Metric]:
    for name, meaning, submits, lookups in (
        ("hits", "Kernels that the cache had.", usage.hits, usage.lookup_hits),
        ("misses", "Kernels that the cache lacked.", usage.misses, usage.lookup_misses),
    ):
        counter = CounterMetricFamily(f"farm_cache_{name}", meaning, labels=["request"])
        counter.add_metric(["submit"], submits)
        counter.add_metric(["lookup"], lookups)
        yield counter
    yield CounterMetricFamily("farm_saved_seconds", "What submits' hits took to build.", usage.seconds_saved)
