"""Real schedulers and workers: sharing, fairness, fingerprints, and jobs that kill."""

import signal
import time
from collections import Counter

import onnx
import pytest
from redis import Redis
from sqlalchemy import select, text

from farm import FarmError
from farm.client.inputs import read_variants
from farm.ir.document import digest
from farm.models import compilers
from farm.models.queue.batches import SLICE
from farm.models.queue.jobs import MAX_ATTEMPTS, Kind
from farm.models.tables import workers
from farm.runtime.keys import RUNNER
from farm.scheduler import batches
from farm.scheduler.daemon import is_stranded
from farm.scheduler.dispatch import MESSAGES_PER_WORKER
from farm.workers.broker import KEY_PREFIX, Publisher
from farm.workers.fingerprints import Fingerprints
from farm.workers.jobs import CHUNK
from tests.batch_inputs import dense_model
from tests.farm.cluster import eventually
from tests.farm.rig import HOST, QUICK, Rig


@pytest.fixture
def rig(tmp_path, postgres, redis, request):
    with Rig(tmp_path, postgres, redis, getattr(request, "param", QUICK)) as rig:
        yield rig
        rig.assert_logs_are_clean()


# With the real lease: on a loaded machine a short one may lapse, and a job is then rightly run twice.
@pytest.mark.parametrize("rig", [{}], indirect=True)
def test_eight_clients_and_two_schedulers_build_each_kernel_once(rig):
    rig.staff(worker=2, scheduler=2, serve=1)
    eventually(lambda: rig.staffing()[rig.fingerprints.scheduler_queue] == 2)
    kernels = rig.kernels(20)
    rig.hold_builds()
    clients = [rig.client(kernels) for _ in range(8)]
    eventually(lambda: sum(x.jobs_left > 0 for x in batches.status(rig.database, None)) == 8)
    rig.release_builds()
    assert [client.wait() for client in clients] == [0] * 8
    assert Counter(rig.builds()) == {kernel: 1 for kernel, _ in rig.clean_run(kernels)}
    assert sum(x.output().count('"taken, with') for x in rig.cluster.running("scheduler")) == 8
    rig.assert_built_cleanly(kernels)


@pytest.mark.parametrize("rig", [{}], indirect=True)
def test_two_schedulers_share_one_batch_and_many_workers_share_few_connections(rig):
    rig.pool_connections()
    rig.staff(scheduler=2)
    rig.cluster.start("worker", "--concurrency", 40, code=rig.code)
    [build, _] = rig.fingerprints.queues([Kind.BUILD])
    eventually(lambda: (x := rig.staffing())[rig.fingerprints.scheduler_queue] == 2 and x[build] == 40)
    rig.hold_builds(3 * SLICE)
    batch = rig.submit(kernels := rig.kernels(3 * SLICE))
    eventually(lambda: len({job.worker for job in rig.jobs("running")}) == 40)
    [(connections,)] = rig.rows(
        text("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
    )
    assert connections <= 20 + 2 * 7 + 1  # PgBouncer's, the schedulers' and ours
    rig.release_builds()
    assert rig.finish(batch).counts.built == 3 * SLICE
    assert len(set((rig.controls / "schedulers").read_text().split())) == 2
    rig.assert_built_cleanly(kernels)


def test_a_small_batch_overtakes_a_large_one_and_one_that_is_slow_to_plan(rig):
    rig.staff(worker=1, scheduler=1)
    slow = rig.kernels(1)
    [variant] = read_variants([slow], {})
    rig.hold_builds()
    large = rig.submit(rig.kernels(600))
    eventually(lambda: rig.jobs("running"))
    (rig.controls / f"slow-{digest(variant.document)}").touch()
    stuck, small = rig.submit(slow), rig.submit(rig.kernels(1))
    eventually(lambda: rig.progress(small).jobs)
    rig.release_builds()
    assert rig.finish(small).counts.built == 1
    assert len(rig.builds()) < 200
    assert [rig.progress(batch).state for batch in (large, stuck)] == ["running"] * 2


def test_waiting_is_explained_and_floods_nothing_and_cancelling_ends_it(rig):
    generate, build, _ = rig.fingerprints.queues([Kind.GENERATE, Kind.BUILD])
    batch = rig.submit(rig.kernels(60))
    assert rig.progress(batch).waiting == ["no scheduler is running"]
    scheduler = rig.start("scheduler")
    eventually(
        lambda: rig.progress(batch).waiting == [f"no worker for this queue: {x}" for x in (build, generate)]
    )
    rig.start("worker", "--kind", "generate")
    eventually(lambda: rig.progress(batch).waiting == [f"no worker for this queue: {build}"])
    with Redis.from_url(rig.redis.url) as redis:
        assert redis.llen(KEY_PREFIX + build) == 0
        rig.hold_builds(60)
        builder = rig.start("worker", "--kind", "build")
        running = eventually(lambda: rig.jobs("running"))
        time.sleep(2.5)  # two chances to send everything again
        assert redis.llen(KEY_PREFIX + build) == MESSAGES_PER_WORKER
        assert rig.progress(batch).waiting == []

        batches.cancel(rig.database, batch)
        rig.release_builds()
        eventually(lambda: not redis.llen(KEY_PREFIX + build) and not rig.jobs("queued", "running"))
    assert rig.progress(batch).state == "cancelled"
    # The worker builds what it holds until it next looks for a cancellation, which may be at any moment.
    assert Counter(rig.builds()) <= Counter(job.subject for job in running)
    assert len(running) <= CHUNK

    # With no worker to verify it, an artifact is unverified; with one, it is checked.
    kernels = rig.kernels(2)
    assert rig.finish(rig.submit(kernels, verify=True)).counts.unverified == 2
    rig.start("worker", "--kind", "verify")
    eventually(lambda: set(rig.fingerprints.queues([Kind.VERIFY], [HOST])) <= rig.staffing().keys())
    assert rig.finish(rig.submit(kernels, verify=True)).counts.unverified == 0
    assert f'"batch": "{batch}"' in scheduler.output()
    assert f'"running jobs", "batch": "{batch}"' in builder.output()


@pytest.mark.parametrize("rig", [{}], indirect=True)
def test_verification_waits_for_a_worker_that_restarts(rig):
    rig.staff(scheduler=1)
    rig.start("worker", "--kind", "generate", "--kind", "build")
    [queue] = rig.fingerprints.queues([Kind.VERIFY], [HOST])
    verifier = rig.start("worker", "--kind", "verify")
    eventually(lambda: rig.staffing()[queue])
    verifier.stop()
    batch = rig.submit(rig.kernels(1), verify=True)
    eventually(lambda: rig.jobs("queued", kind="verify"))
    rig.start("worker", "--kind", "verify")
    assert rig.finish(batch).counts.unverified == 0


def test_a_worker_that_ends_a_job_while_the_broker_is_away_takes_more(rig):
    rig.staff(worker=1, scheduler=1)
    rig.hold_builds(2)  # the kernel's and the runner's
    batch = rig.submit(rig.kernels(1))
    eventually(lambda: rig.jobs("running"))
    rig.redis.kill()
    rig.release_builds()
    eventually(lambda: rig.jobs("done"))
    time.sleep(0.5)  # for its acknowledgement
    rig.redis.start()
    assert rig.finish(batch).counts.built == 1


def test_a_worker_drains_on_sigterm(rig):
    rig.staff(worker=1, scheduler=1)
    rig.hold_builds()
    rig.submit(rig.kernels(20))
    held = {job.id for job in eventually(lambda: rig.jobs("running"))}
    [registered] = rig.rows(select(workers).where(workers.c.cpu != ""))
    assert HOST in registered.targets
    [worker], [scheduler] = rig.cluster.running("worker"), rig.cluster.running("scheduler")
    worker.signal(signal.SIGTERM)
    time.sleep(0.5)
    assert worker.running
    rig.release_builds()
    assert (worker.wait(), scheduler.stop()) == (0, 0)
    assert held <= {job.id for job in rig.jobs("done")}
    assert not rig.jobs("running")
    assert not rig.rows(select(workers))


@pytest.mark.parametrize("rig", [QUICK | {"workers/jobs.py": "JOB_SECONDS = 2"}], indirect=True)
@pytest.mark.parametrize("harm", ["abort", "hang"])
def test_a_job_that_kills_or_hangs_its_process_fails_alone(rig, harm):
    rig.staff(worker=1, scheduler=1)
    model = rig.folder / "model.onnx"
    onnx.save(dense_model()[0], model)
    guilty = max(kernel for kernel, _ in rig.clean_run(model) if kernel != RUNNER)
    (rig.controls / f"{harm}-{guilty}").touch()
    inputs = rig.kernels(8)
    model.rename(inputs / "model.onnx")
    report = rig.finish(rig.submit(inputs))
    [error] = [outcome.error for outcome in report.outcomes if not outcome.plan]
    assert error["message"] == f"its worker died or hung, {MAX_ATTEMPTS} times"
    assert '"first"' in error["place"] or '"second"' in error["place"]
    assert [job.subject for job in rig.jobs("failed")] == [guilty]
    assert rig.builds().count(guilty) == MAX_ATTEMPTS


def test_old_and_new_overlap_until_the_old_workers_leave(rig):
    rig.staff(worker=1, scheduler=1)
    old, [old_worker] = rig.fingerprints, rig.cluster.running("worker")
    old_code = rig.code
    rig.new_version()
    rig.start("worker")
    rig.start("scheduler")
    new, new_code = rig.fingerprints, rig.code
    needed = {queue for x in (old, new) for queue in (x.scheduler_queue, *x.queues([Kind.BUILD]))}
    eventually(lambda: needed <= rig.staffing().keys())
    kernels = rig.kernels(3)
    for rig.code in (new_code, old_code):
        assert rig.finish(rig.submit(kernels)).counts.built == 3
    builders = {(job.fingerprint, job.worker) for job in rig.jobs("done")}
    assert len(builders) == len({worker for _, worker in builders}) == 2

    old_worker.stop()
    assert rig.finish(rig.submit(rig.kernels(2))).counts.built == 2
    before, after = (compilers.fingerprint(x.compiler, HOST) for x in (old, new))
    assert Counter(job.fingerprint for job in rig.jobs("done")) == {before: 4, after: 6}


@pytest.mark.parametrize("staffed", range(16))
def test_two_schedulers_never_take_a_batch_back_and_forth(staffed):
    old, new = Fingerprints("a", "b", "c"), Fingerprints("d", "e", "f")
    queues = [queue for x in (old, new) for queue in x.queues([Kind.GENERATE, Kind.BUILD])]
    served = {
        old.scheduler_queue,
        new.scheduler_queue,
        *(x for n, x in enumerate(queues) if staffed >> n & 1),
    }
    assert not (is_stranded(old, new, served) and is_stranded(new, old, served))
    assert is_stranded(old, new, served - {old.scheduler_queue})


@pytest.mark.parametrize(
    "url", ["secret", "amqp://:secret@localhost", "redis://:secret/x@localhost", "redis://:secret#@localhost"]
)
def test_a_bad_broker_url_is_not_shown(url):
    with pytest.raises(FarmError, match="not a Redis URL") as raised:
        Publisher(url)
    assert "secret" not in str(raised.value)
