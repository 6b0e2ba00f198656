"""Submit batches to a real farm with default settings, under a seeded random mix of faults.

    python -m tests.farm.chaos --seed 1 --minutes 30

After each strike, the batch that it hit and a new one must both finish within the limit, with the
artifacts of embedded mode.
"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

from sqlalchemy import select

from farm.models.queue.jobs import is_active
from farm.models.tables import jobs
from scripts.servers import Postgres, Redis
from tests.farm.cluster import eventually
from tests.farm.rig import FAULTS, Rig

LIMIT_SECONDS = 30


def strikes(rng):
    """Every fault alone, in some order, and then any two together."""
    yield from ([fault] for fault in rng.sample(FAULTS, len(FAULTS)))
    while True:
        yield rng.sample(FAULTS, 2)


def survive(rig, faults, rng):
    """Gives the seconds from the strike until its batch, and one submitted after it, had both finished."""
    rig.heal()
    rig.staff(worker=3, scheduler=1, serve=1)
    kernels = rig.kernels(rng.randint(100, 200))
    client = rig.client(kernels)
    eventually(
        lambda: rig.rows(select(jobs.c.id).where(is_active, jobs.c.attempts > 0)) or not client.running
    )
    time.sleep(rng.uniform(0, 1))
    start = time.monotonic()
    for fault in faults:
        fault(rig)
    latecomer = rig.client(rig.kernels(1))
    for process in (client, latecomer):
        assert process.wait() == 0, process.output()
    seconds = time.monotonic() - start
    rig.assert_built_cleanly(kernels)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    rng, deadline = random.Random(options.seed), time.monotonic() + 60 * options.minutes
    folder = Path(tempfile.mkdtemp(prefix="farm-chaos-"))
    print(f"if it fails, the logs stay in {folder}")
    with (
        Postgres.temporary() as postgres,
        Redis.temporary() as redis,
        Rig(folder, postgres, redis, {}) as rig,
    ):
        for faults in strikes(rng):
            seconds = survive(rig, faults, rng)
            print(f"{seconds:5.1f} s  {' + '.join(fault.__name__ for fault in faults)}", flush=True)
            assert seconds < LIMIT_SECONDS
            if time.monotonic() > deadline:
                break
        rig.assert_logs_are_clean()
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
