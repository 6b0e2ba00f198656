import re
from pathlib import Path

import pytest
from sqlalchemy import func, select

from farm.errors import FarmError
from farm.models import cache, tables
from farm.models.queue import batches as rows
from farm.models.queue import jobs as job_rows
from farm.models.queue import workers
from farm.models.queue.workers import Worker
from farm.scheduler import batches
from farm.workers import fingerprints, jobs
from tests.service.running import HOST, request_for
from tests.service.scraping import Scrape

ROOT = Path(__file__).parents[2]
WORKER = Worker("w", fingerprints.current().queues(job_rows.BUILDING, [HOST]))
GENERATOR = WORKER._replace(queues=fingerprints.current().queues([job_rows.Kind.GENERATE]))


def scrape(service):
    service.recorder.app.state.lookups.flush()
    return Scrape(service.http.get("/metrics"))


def submit(service, batch, *sizes):
    service.http.put(f"/batches/{batch}", json=request_for(*sizes)).raise_for_status()


def hits_and_misses(found, request):
    return tuple(found(f"farm_cache_{name}_total", request=request) for name in ("hits", "misses"))


def test_totals_match_the_tables_and_outlive_them(service):
    for batch, sizes in (("a", [1, 2, 2]), ("a", [1, 2, 2]), ("b", [1, 2, 3])):
        submit(service, batch, *sizes)
        service.build()
    one, two, _ = (x["kernels"][0] for x in service.http.get("/batches/b/report").json()["outcomes"])
    artifact = tables.artifacts.c
    with service.database.reading() as db:
        seconds = dict(db.execute(select(artifact.kernel, artifact.build_seconds)).all())
        size = db.scalar(select(func.sum(func.length(artifact.code))))

    found = scrape(service)
    assert hits_and_misses(found, "submit") == (2, 3)
    assert found("farm_saved_seconds_total") == pytest.approx(seconds[one] + seconds[two], abs=1e-5)
    assert (found("farm_cache_artifacts"), found("farm_cache_bytes")) == (4, size)  # with the runner
    assert [found("farm_job_seconds_count", kind=x) for x in ("generate", "build", "tune")] == [3, 4, 0]
    assert found("farm_job_seconds_sum", kind="build") > sum(seconds.values()) - 1e-5

    with service.database.writing() as db:
        db.execute(tables.batches.delete())
        db.execute(tables.jobs.delete())
    assert scrape(service).values == found.values


def test_a_kernel_is_missed_once_however_many_steps_its_entries_end_in(service):
    submit(service, "a", 1, 1, 1, 1, 1)
    while not batches.advance(service.database, "a", [], window=2):
        jobs.run(service.database, WORKER, jobs.claim(service.database, WORKER, "a", retries=False))
    assert hits_and_misses(scrape(service), "submit") == (0, 1)


def test_a_kernel_that_failed_verification_is_a_miss(service):
    submit(service, "a", 1)
    service.build()
    [kernel] = service.http.get("/batches/a/report").json()["outcomes"][0]["kernels"]
    with service.database.writing() as db:
        cache.add_verdicts(db, fingerprints.current().compiler, {(kernel, HOST): "wrong"})
    submit(service, "b", 1)
    service.build()
    assert hits_and_misses(scrape(service), "submit") == (0, 2)


def test_a_scheduler_that_was_overtaken_counts_nothing(service):
    submit(service, "a", 1, 2)
    with service.database.writing() as db:
        stale = rows.read(db, "a")
        assert rows.hold(db, stale)
        rows.finish_entries(db, "a", {0: None})
        assert not rows.hold(db, stale)


def test_lookups_are_counted_and_downloads_are_not(service):
    submit(service, "a", 1)
    service.build()
    report = service.http.get("/batches/a/report").json()
    keys = [[x, HOST] for x in (*report["outcomes"][0]["kernels"], "0" * 64)]
    service.http.post("/resolve", json=request_for(1, 2, 3))
    service.http.post("/artifacts/lookup", json={"keys": keys})
    for kernel, target in keys:
        service.http.head(f"/artifacts/{kernel}/{target}")
    download = {"keys": keys, "compiler": fingerprints.current().compiler, "code": True}
    service.http.post("/artifacts/lookup", json=download).raise_for_status()
    assert hits_and_misses(scrape(service), "lookup") == (3, 4)


def test_a_job_is_counted_once_despite_retries_and_repeated_commits(service):
    submit(service, "a", 1, 2)
    batches.advance(service.database, "a", [])
    first, second = jobs.claim(service.database, GENERATOR, "a", retries=False)
    for _ in range(2):
        with service.database.writing() as db:
            job_rows.recover(db, WORKER.id)
    for _ in range(2):
        assert jobs.claim(service.database, GENERATOR, "a", retries=True)
    for _ in range(2):
        jobs.commit(service.database, WORKER, jobs.Results({}, {first: 0.25}, {second: FarmError("no")}))

    found = scrape(service)
    names = ("retries_total", "failures_total", "seconds_count", "seconds_sum")
    assert [found(f"farm_job_{name}", kind="generate") for name in names] == [2, 1, 1, 0.25]
    assert [found("farm_job_seconds_bucket", le=x) for x in ("0.1", "0.25", "+Inf")] == [0, 1, 1]


def test_pools_show_what_waits_and_who_serves_it(service):
    def pool(kind):
        found = scrape(service)
        return [found(f"farm_pool_{name}", kind=kind) for name in ("workers", "queued", "running")]

    assert pool("generate") == pool("schedule") == [0, 0, 0]
    submit(service, "a", 1, 2, 3)
    assert pool("schedule") == [0, 1, 0]
    batches.advance(service.database, "a", [])
    [claimed] = jobs.claim(service.database, GENERATOR, "a", retries=False, limit=1)
    with service.database.writing() as db:
        workers.register(db, WORKER._replace(id="dead"), lease_seconds=-1)
        workers.register(db, Worker("s", [fingerprints.current().scheduler_queue]), lease_seconds=60)
        rows.take(db, rows.read(db, "a"), "s")
        job = tables.jobs.c
        db.execute(tables.jobs.update().values(queued_at=job.queued_at - 1000))
        db.execute(tables.jobs.update().where(job.id == claimed).values(queued_at=0))
    assert (pool("generate"), pool("schedule")) == ([1, 2, 1], [1, 0, 1])
    assert 1000 <= scrape(service)("farm_pool_oldest_seconds", kind="generate") < 2000
    assert scrape(service)("farm_pending_entries") == 3

    service.http.post("/batches/a/cancel")
    assert pool("generate")[1] == scrape(service)("farm_pool_oldest_seconds") == 0


@pytest.mark.parametrize("service", ["sqlite"], indirect=True)
def test_the_manual_and_the_rules_name_real_metrics(service):
    def named(path):
        return set(re.findall(r"(?<![:\w])farm_[a-z_]+", (ROOT / path).read_text()))

    served = {name for name, _ in scrape(service).values}
    assert named("examples/prometheus/rules.yml") <= served
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in served}
    assert named("docs/guides/monitoring.md") == families
