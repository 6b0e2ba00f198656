"""Submit batches to a real farm with default settings, under a seeded random mix of faults.

    python -m tests.farm.chaos --seed 1 --minutes 30

Each strike hits a batch of kernels, a dynamic model being verified, and a batch that is then cancelled.
The first two and a new batch must finish within the limit, and be right. No batch may be left unfinished.
"""

import argparse
import random
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from sqlalchemy import select

import farm
from farm.models.queue.jobs import is_active
from farm.models.tables import batches, jobs
from scripts.servers import Postgres, Redis
from tests.farm.cluster import eventually
from tests.farm.rig import FAULTS, Rig
from tests.formats.evaluation import model

LIMIT_SECONDS = 30


def strikes(rng):
    """Every fault alone, in some order, and then any two together."""
    yield from ([fault] for fault in rng.sample(FAULTS, len(FAULTS)))
    while True:
        yield rng.sample(FAULTS, 2)


def sliced_model(rig, rng):
    """A model that trims a dynamic axis many times, and how often."""
    rounds = rng.randint(10, 100)
    steps = (f"t{n} = Slice(s{n}, one, back) s{n + 1} = Add(t{n}, f)" for n in range(rounds))
    constants = "int64[1] one = {1}, int64[1] back = {-1}, float f = {1}"
    text = f"(float[n] s0) => (float[] s{rounds}) <{constants}> {{ {' '.join(steps)} }}"
    onnx.save(model(text), path := rig.folder / "sliced.onnx")
    return path, rounds


def survive(rig, faults, rng):
    """Gives the seconds from the strike until its batches, and one submitted after it, had all ended."""
    rig.heal()
    rig.staff(worker=3, scheduler=1, serve=1)
    kernels, earlier = rig.kernels(rng.randint(100, 200)), len(rig.rows(select(batches.c.id)))
    client, (dynamic, rounds) = rig.client(kernels), sliced_model(rig, rng)
    verifying = rig.client(dynamic, "--verify", "-o", rig.folder / "bundles")
    doomed = rig.client(rig.kernels(50), "--verify", "--no-wait")
    assert doomed.wait() == 0, doomed.output()
    # A client that has never reached the farm rightly gives up within a second.
    eventually(lambda: len(rig.rows(select(batches.c.id))) == earlier + 3)
    eventually(
        lambda: rig.rows(select(jobs.c.id).where(is_active, jobs.c.attempts > 0)) or not client.running
    )
    time.sleep(rng.uniform(0.3, 1))
    start = time.monotonic()
    for fault in faults:
        fault(rig)
    cancelling = rig.client(doomed.output().split()[-1], command="cancel")
    latecomer = rig.client(rig.kernels(1))
    for process in (client, verifying, cancelling, latecomer):
        assert process.wait() == 0, process.output()
    seconds = time.monotonic() - start
    rig.assert_built_cleanly(kernels)
    x = np.arange(2 * rounds + 5, dtype=np.float32)
    [found] = farm.load(rig.folder / "bundles/sliced.farm").run({"s0": x}).values()
    np.testing.assert_array_equal(found, x[rounds:-rounds] + rounds)
    assert not rig.rows(select(batches.c.id).where(batches.c.finished_at.is_(None)))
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
        count = longest = 0
        for faults in strikes(rng):
            seconds = survive(rig, faults, rng)
            count, longest = count + len(faults), max(longest, seconds)
            print(f"{seconds:5.1f} s  {' + '.join(fault.__name__ for fault in faults)}", flush=True)
            if time.monotonic() > deadline:
                break
        rig.assert_logs_are_clean()
    print(f"{count} faults, no batch lost; the longest recovery took {longest:.1f} s")
    assert longest < LIMIT_SECONDS
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
