"""How busy two schedulers keep hundreds of workers, on one batch.

The workers are real Celery processes behind PgBouncer. Only their jobs are stand-ins, which sleep.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.farms import Kernels, cpu_seconds, edited_copy, new_farm, query, submit
from benchmarks.harness import print_table
from scripts.servers import PgBouncer, Postgres
from tests.farm.cluster import eventually, write_kernels

POOLS = 4
STAND_IN = """
def _produce(job, *arguments, produce=_produce):
    time.sleep(1)
    return produce(job, *arguments) if job.kind is Kind.GENERATE else cache.Built(bytes(3000), 1)
"""
CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=200, help=f"processes, in {POOLS} pools")
    parser.add_argument("--kernels", type=int, default=10_000, help="each makes two jobs")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    workers = options.workers // POOLS * POOLS
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres.temporary() as postgres,
        PgBouncer.temporary(postgres=postgres) as bouncer,
        new_farm(postgres, edited_copy(Path(folder), {"workers/jobs.py": STAND_IN})) as farm,
        ThreadPoolExecutor() as threads,
    ):
        cluster, url = farm.cluster, farm.cluster.database_url
        cluster.pooled_url = bouncer.url_for(url)
        kernels = Kernels(write_kernels(Path(folder, "kernels"), options.kernels), options.kernels)
        cluster.up(POOLS, workers // POOLS).start("scheduler")
        eventually(lambda: query(url, "SELECT count(*) FROM workers") == workers + 2, seconds=300)
        warm_up = write_kernels(Path(folder, "warm"), workers, first=options.kernels + 1)
        submit(Kernels(warm_up, workers), cluster.env)  # a process's first jobs cost it most
        schedulers = [x.pid for x in cluster.running("scheduler")]
        before = list(map(cpu_seconds, schedulers))
        batch, connections = threads.submit(farm.measure, lambda: submit(kernels, cluster.env)), 0
        while not batch.done():
            connections = max(connections, query(url, CONNECTIONS))
            time.sleep(1)
        run, used = batch.result(), [cpu_seconds(x) - y for x, y in zip(schedulers, before, strict=True)]
        seconds = query(url, "SELECT finished_at - created_at FROM batches ORDER BY created_at DESC")
        print_table(
            ["Figure", "Measured"],
            [
                ("Jobs of a second, and the batch's time", f"{run.jobs:,}, {seconds:.1f} s"),
                (
                    f"Share of that time for which the {workers} workers were busy",
                    f"{run.jobs / workers / seconds:.1%}",
                ),
                ("Each scheduler's share of their CPU time", ", ".join(f"{x / sum(used):.0%}" for x in used)),
                ("Most connections, and the limit", f"{connections}, {query(url, 'SHOW max_connections')}"),
                ("Jobs that ran twice", query(url, "SELECT count(*) FROM jobs WHERE attempts > 1")),
                *(
                    (f"{name}: CPU ms for each job", f"{1000 * x / run.jobs:.2f}")
                    for name, x in run.cpu.items()
                ),
            ],
        )


if __name__ == "__main__":
    main()
