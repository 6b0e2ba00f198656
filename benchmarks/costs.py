"""What a job, a cached fetch and a small batch cost, beside another commit of the project."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import psycopg

from benchmarks import networks
from benchmarks.farms import Kernels, client_environment, query, warm_farm
from benchmarks.harness import interleave, print_table
from benchmarks.release import checkout
from benchmarks.varied_kernels import varied_kernels, write_kernels
from scripts.servers import Postgres

PARTS = ("jobs", "fetches", "latency")
SHARED = ("Service", "Scheduler", "PostgreSQL")
SAMPLE_SECONDS = 0.003
CLIENTS_AT_ONCE = 10

# A transaction that has written to `batches` holds a row that every scheduler of that batch needs.
IS_SERIAL = """
SELECT count(*) > 0 FROM pg_locks WHERE granted AND (
    locktype = 'advisory' AND mode = 'ExclusiveLock'
    OR relation = 'batches'::regclass AND mode = 'RowExclusiveLock')
"""

# The clients are forked from one process that has read the model, or they would take minutes.
CLIENTS = """
import multiprocessing, os, sys, tempfile
from pathlib import Path
import farm
from farm.cli import main
from farm.client import api, inputs, remote, submission

how, count, model, dims = {arguments!r}
variant = inputs.Variant.read(Path(model), dims)
inputs.Variant.read = lambda *_: variant
submission.initialise = lambda *_: []  # packing weights asks nothing of the farm
submission.Bundle.write = lambda *_: None

def fetch(home):
    os.environ["FARM_HOME"] = home
    if how == "farm.compile":
        return farm.compile(model, dims=dims) and 0
    sys.argv[1:] = "submit", model, *(f"--dim={{k}}={{x}}" for k, x in dims.items()), "-o", home
    try:
        main()
    except SystemExit as ended:
        return ended.code or 0

def fetch_into_empty_home(_):
    with tempfile.TemporaryDirectory() as home:
        assert fetch(home) == 0 and os.listdir(f"{{home}}/artifacts")

with multiprocessing.get_context("fork").Pool({at_once}, maxtasksperchild=1) as pool:
    pool.map(fetch_into_empty_home, range(count), chunksize=1)
"""

ONE_BY_ONE = """
import json, pathlib, statistics, sys, time
import farm

def seconds(path):
    start = time.perf_counter()
    farm.compile(json.loads(path.read_text()))
    return time.perf_counter() - start

paths = sorted(pathlib.Path(sys.argv[1]).iterdir())
print(*(statistics.median(map(seconds, paths)) for _ in ("new", "cached")))
"""


def seconds_in_series(farm, kernels):
    """For how long a lock was held that others must wait for, and the mean seconds of a build."""
    url, samples = farm.cluster.database_url, []
    with ThreadPoolExecutor() as threads, psycopg.connect(url, autocommit=True) as db:
        batch = threads.submit(farm.run, kernels)
        while not batch.done():
            samples.append(db.execute(IS_SERIAL).fetchone()[0])
            time.sleep(SAMPLE_SECONDS)
    run = batch.result()
    build = query(url, "SELECT avg(build_seconds) FROM artifacts")
    return run.seconds * sum(samples) / len(samples) / run.jobs, build


def job_costs(postgres, codes, draw, options):
    warm_up, kernels, sampled = draw(8), draw(options.kernels), draw(options.kernels // 2)

    def run(code):
        with warm_farm(postgres, warm_up, code) as farm:
            return farm.run(kernels)

    def sample(code):  # in a run of its own, as sampling costs PostgreSQL time
        with warm_farm(postgres, warm_up, code) as farm:
            return seconds_in_series(farm, sampled)

    sides = interleave({n: partial(run, code) for n, code in enumerate(codes)}, options.rounds).values()

    def row(title, *names):
        ours, theirs = (median(sum(x.cpu[k] for k in names) / x.jobs for x in runs) for runs in sides)
        return title, f"{1000 * ours:.2f}", f"{1000 * theirs:.2f}", f"{ours / theirs:.2f}"

    rows = [row(name, name) for name in next(iter(sides))[0].cpu]
    rows.append(row("Service, scheduler and PostgreSQL", *SHARED))
    (ours, build), (theirs, _) = map(sample, codes)
    rows.append(
        ("Holding an exclusive lock", f"{1000 * ours:.2f}", f"{1000 * theirs:.2f}", f"{ours / theirs:.2f}")
    )
    print_table(["ms for each job", "Now", options.commit, "Ratio"], rows)
    print(
        f"A build takes {1000 * build:.1f} ms, so an exclusive lock is held for {ours / build:.2%} of that.\n"
    )


def fetch_costs(postgres, codes, draw, options):
    warm_up, case, costs = draw(8), networks.minilm(1, 128), {"farm.compile": [], "farm submit -o": []}

    def fetch(cluster, how, count):
        script = CLIENTS.format(arguments=(how, count, str(case.path), case.dims), at_once=CLIENTS_AT_ONCE)
        environment = client_environment(cluster.env, "unused")
        subprocess.run(
            [sys.executable, "-c", script],
            env=environment,
            cwd=cluster.code,
            stdout=subprocess.DEVNULL,
            check=True,
        )

    for code in codes:
        with warm_farm(postgres, warm_up, code) as farm:
            for how in costs:
                fetch(farm.cluster, how, 1)
            for process in farm.cluster.running("worker") + farm.cluster.running("scheduler") * (not code):
                process.stop()  # the other commit may need its scheduler
            for how, seconds in costs.items():
                run = farm.measure(partial(fetch, farm.cluster, how, options.clients))
                seconds.append(sum(run.cpu[name] for name in SHARED) / options.clients)
    print_table(
        [f"The farm's CPU ms for each of {options.clients} empty clients", "Now", options.commit, "Ratio"],
        ((f"`{how}`", f"{1000 * a:.1f}", f"{1000 * b:.1f}", f"{a / b:.2f}") for how, (a, b) in costs.items()),
    )


def latencies(postgres, codes, draw, options):
    warm_up, kernels, times = draw(8), draw(50), []
    for code in codes:
        with warm_farm(postgres, warm_up, code) as farm:
            times.append([])
            for settings in ({}, farm.cluster.env):
                with tempfile.TemporaryDirectory() as home:
                    command = [sys.executable, "-c", ONE_BY_ONE, kernels.folder]
                    printed = subprocess.check_output(
                        command, env=client_environment(settings, home), cwd=code
                    )
                times[-1] += map(float, printed.split())
    names = (f"{what}, {where}" for where in ("embedded", "with a farm") for what in ("New", "Cached"))
    print_table(
        ["ms for `farm.compile` of one kernel", "Now", options.commit, "Ratio"],
        (
            (x, f"{1000 * a:.1f}", f"{1000 * b:.1f}", f"{a / b:.2f}")
            for x, a, b in zip(names, *times, strict=True)
        ),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("commit")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="what to measure")
    parser.add_argument("--kernels", type=int, default=2000, help="in the batch")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each side on those kernels")
    parser.add_argument("--clients", type=int, default=300, help="that fetch MiniLM")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with tempfile.TemporaryDirectory() as folder, Postgres.temporary() as postgres:
        codes, source = (None, checkout(options.commit, Path(folder, "code"))), varied_kernels()

        def draw(count):
            place = Path(tempfile.mkdtemp(dir=folder), "kernels")
            return Kernels(write_kernels(place, islice(source, count)), count)

        for part, measure in zip(PARTS, (job_costs, fetch_costs, latencies), strict=True):
            if part in options.parts:
                measure(postgres, codes, draw, options)


if __name__ == "__main__":
    main()
