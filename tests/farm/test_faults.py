"""Each fault strikes while both workers hold jobs and more wait in Redis."""

import time

import pytest
from redis import Redis

from farm.models.queue.jobs import Kind
from farm.workers.broker import KEY_PREFIX
from tests.farm.cluster import eventually
from tests.farm.rig import FAULTS, LEASE_SECONDS, Rig

KERNELS = 40  # more than a chunk for each worker


@pytest.fixture(scope="module")
def rig(tmp_path_factory, postgres, redis):
    with Rig(tmp_path_factory.mktemp("faults"), postgres, redis) as rig:
        rig.pool_connections()  # as in Compose
        yield rig


def lose_both_servers_for_longer_than_a_lease(rig):
    for server in (rig.redis, rig.postgres):
        server.kill()
    rig.release_builds()  # so that the workers have products, and nowhere to put them
    time.sleep(LEASE_SECONDS + 0.5)
    for server in (rig.postgres, rig.redis):
        server.start()


@pytest.mark.parametrize("fault", [lose_both_servers_for_longer_than_a_lease, *FAULTS])
def test_a_batch_finishes_unaided_with_the_bytes_of_a_clean_run(rig, fault):
    rig.staff(worker=2, scheduler=1, serve=1)
    queue, _ = rig.fingerprints.queues([Kind.BUILD])
    kernels = rig.kernels(KERNELS)
    earlier = len(rig.builds())
    rig.hold_builds(KERNELS)
    client = rig.client(kernels)
    try:
        eventually(lambda: len({job.worker for job in rig.jobs("running")}) == 2 or not client.running)
        with Redis.from_url(rig.redis.url) as redis:
            eventually(lambda: redis.llen(KEY_PREFIX + queue) or not client.running)
        assert client.running, client.output()
        fault(rig)
    finally:
        rig.release_builds()
    assert client.wait() == 0, client.output()
    assert f"{KERNELS} kernels: {KERNELS} built, 0 cached, 0 failed" in client.output()
    rig.heal()
    if fault is Rig.stop_worker:
        # It wakes, with jobs that another has done since.
        assert any(job.attempts > 1 for job in rig.jobs("done")[-KERNELS:])
        eventually(lambda: rig.staffing()[queue] == 2)
    if fault in (Rig.deliver_twice, Rig.flush_redis):
        assert len(set(rig.builds()[earlier:])) == len(rig.builds()) - earlier
    rig.assert_built_cleanly(kernels)
    rig.assert_logs_are_clean()
