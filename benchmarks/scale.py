"""A farm on this machine: throughput beside embedded mode's, growth, fairness, lookups, and CPU per job."""

import argparse
import hashlib
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

import httpx
import psycopg

from benchmarks.farms import Kernels, Run, clients_cpu_seconds, new_farm, query, submit, warm_farm
from benchmarks.harness import interleave, print_table, ratios
from benchmarks.varied_kernels import varied_kernels, write_kernels
from farm.ir.document import digest
from farm.models import compilers
from farm.models.tables import artifacts, row_checksum
from farm.runtime.threads import usable_cpus
from farm.workers import fingerprints
from scripts.servers import Postgres

PARTS = ("throughput", "growth", "lookup")
TARGET = "x86-64-v3"


def fill(url, count):
    """The code is 256 bytes of filler: real sizes would measure the disk."""
    row = dict.fromkeys(("build_seconds", "built_at", "used_at"), 0) | {
        "builder": "",
        "schedule": "",
        "size": 256,
    }
    row |= {"target": TARGET, "compiler": compilers.fingerprint(fingerprints.current().compiler, TARGET)}
    row |= dict.fromkeys(("kernel", "code", "digest", "seal"))
    with (
        psycopg.connect(url) as db,
        db.cursor().copy(f"COPY artifacts ({', '.join(row)}) FROM STDIN") as copy,
    ):
        for number in range(count):
            key = hashlib.sha256(number.to_bytes(8))
            row.update(kernel=key.hexdigest(), code=(code := key.digest() * 8), digest=digest(code))
            copy.write_row([*(row | {"seal": row_checksum(artifacts, row)}).values()])


def run_embedded(kernels):
    before = clients_cpu_seconds()
    return Run(submit(kernels, {}), {"Embedded mode, in all": clients_cpu_seconds() - before}, jobs=0)


def run_farm(postgres, warm_up, kernels, behind=None):
    """Also gives the seconds of the batch `behind`."""
    with warm_farm(postgres, warm_up) as farm, ThreadPoolExecutor() as threads:
        jobs_before, batch = farm.jobs(), threads.submit(farm.run, kernels)
        while behind and farm.jobs() == jobs_before and not batch.done():
            time.sleep(0.5)
        behind_seconds = behind and submit(behind, farm.cluster.env)
        return batch.result(), behind_seconds


def print_costs(kernels, farm, *others):
    print(f"CPU time for {kernels.count:,} kernels, which took {farm.jobs:,} jobs:\n")
    total = sum(farm.cpu.values())
    costs = farm.cpu | {"The farm, in all": total} | {k: x for run in others for k, x in run.cpu.items()}
    print_table(
        ["Component", "ms per job", "Share"],
        ((name, f"{1000 * cpu / farm.jobs:.2f}", f"{cpu / total:.1%}") for name, cpu in costs.items()),
    )


def batches(postgres, options):
    """Rows of the summary."""
    with tempfile.TemporaryDirectory() as folder:
        source = varied_kernels()

        def draw(name, count):
            return Kernels(write_kernels(Path(folder, name), islice(source, count)), count)

        warm_up, one, small = draw("warm", 8), draw("one", 1), draw("small", options.kernels)
        sides = {"farm": lambda: run_farm(postgres, warm_up, small)[0]}
        if "throughput" in options.parts:
            sides["embedded"] = lambda: run_embedded(small)
        runs = interleave(sides, options.rounds)
        print_costs(
            small, *(sorted(each, key=lambda run: run.seconds)[len(each) // 2] for each in runs.values())
        )
        seconds = {name: [run.seconds for run in each] for name, each in runs.items()}
        farm = statistics.median(seconds["farm"])
        if "throughput" in options.parts:
            yield (
                f"Throughput on {small.count:,} kernels: the farm's over embedded mode's",
                f"{farm:.1f} s, {statistics.median(seconds['embedded']):.1f} s",
                f"{statistics.median(ratios(seconds['embedded'], seconds['farm'])):.0%}",
            )
        if "growth" in options.parts:
            large = draw("large", 10 * small.count)
            run, behind = run_farm(postgres, warm_up, large, behind=one)
            print_costs(large, run)
            yield (
                f"Time for {large.count:,} kernels over that for {small.count:,}",
                f"{run.seconds:.1f} s, {farm:.1f} s",
                f"{run.seconds / farm:.1f}",
            )
            yield (
                f"Time for one kernel behind those {large.count:,}, over theirs",
                f"{behind:.1f} s, {run.seconds:.1f} s",
                f"{behind / run.seconds:.1%}",
            )


@contextmanager
def looking_up(postgres, count):
    """Yields a function that times a GET of one of `count` artifacts, chosen at random."""
    with new_farm(postgres) as farm:
        cluster = farm.cluster
        cluster.run("db", "upgrade")
        fill(cluster.database_url, count)
        query(cluster.database_url, "VACUUM ANALYZE")
        query(cluster.database_url, "CHECKPOINT")
        cluster.serve()
        rng, headers = random.Random(0), {"Authorization": f"Bearer {cluster.token}"}
        with httpx.Client(base_url=cluster.url, headers=headers, trust_env=False) as http:

            def look_up():
                key = hashlib.sha256(rng.randrange(count).to_bytes(8))
                start = time.perf_counter()
                response = http.get(f"/v1/artifacts/{key.hexdigest()}/{TARGET}")
                seconds = time.perf_counter() - start
                assert response.content == key.digest() * 8, response.text
                return seconds

            yield look_up


def lookups(postgres, options):
    """Rows of the summary."""
    with ExitStack() as stack:
        sides = {n: stack.enter_context(looking_up(postgres, n)) for n in (options.artifacts, 1000)}
        interleave(sides, 100)
        many, few = (statistics.quantiles(x, n=100) for x in interleave(sides, options.lookups).values())
    for percentile in (50, 99):
        ours, theirs = 1000 * many[percentile - 1], 1000 * few[percentile - 1]
        yield (
            f"Lookup p{percentile} with {options.artifacts:,} artifacts over that with 1,000",
            f"{ours:.1f} ms, {theirs:.1f} ms",
            f"{ours / theirs:.2f}",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    parser.add_argument("--kernels", type=int, default=2000, help="growth takes ten times as many")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side on those kernels")
    parser.add_argument("--artifacts", type=int, default=1_000_000, help="in the larger database")
    parser.add_argument("--lookups", type=int, default=3000, help="in each database")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    rows = []
    try:
        with Postgres.temporary() as postgres:
            if {"throughput", "growth"} & {*options.parts}:
                rows.extend(batches(postgres, options))
            if "lookup" in options.parts:
                rows.extend(lookups(postgres, options))
    finally:  # a late failure should not cost the earlier figures
        print_table([f"On {usable_cpus()} cores", "Measured", "Ratio"], rows)


if __name__ == "__main__":
    main()
