"""What the shared cache is worth: a team's month, replayed on a real farm, through two upgrades.

Every build, verification and step of a search is entered in a ledger, under a key that says what it made.
Work is done twice if its key is there already.
"""

import argparse
import json
import os
import random
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from itertools import product
from pathlib import Path
from typing import NamedTuple

from benchmarks.farms import edited_copy, new_farm, query
from benchmarks.harness import print_table
from examples.make_encoders import encoder
from farm.client import submission
from farm.client.inputs import Variant
from farm.client.remote import RemoteFarm
from farm.models import compilers
from farm.runtime.targets import target_named
from scripts.servers import Postgres
from tests.farm.cluster import eventually

MODELS = list(product((128, 192, 256, 384, 512), (16, 64, 128, None)))  # widths and lengths
TARGETS = [target_named("host").name, "x86-64-v2", "cuda-sm80"]
CLIENTS, MODELS_EACH, DAYS = 10, 6, 21
CI_RUNNERS = 3  # of the clients; these verify
TUNED, TUNE_SECONDS = MODELS[2::5], 6  # the models that are deployed, each by whoever has it
KINDS = {"build": "Building", "verify": "Verifying", "tune": "Tuning"}

LEDGER = """
def _enter(kind, start, kernel, target, *made, **more):
    entry = {"kind": kind, "key": [kernel, target, *made], "seconds": time.perf_counter() - start} | more
    with open(os.environ["LEDGER"], "a") as ledger:
        ledger.write(msgspec.json.encode(entry).decode() + "\\n")

def timed_build(job, kernel, schedule, build=timed_build):
    start, built = time.perf_counter(), build(job, kernel, schedule)
    _enter("build", start, *job.artifact, digest(built.code), compiler=job.fingerprint, schedule=schedule)
    return built

from farm.workers.verify import verifier

def _verify(kernel, code, target, verify=verifier.verify):
    start, fault = time.perf_counter(), verify(kernel, code, target)
    _enter("verify", start, digest(kernel), target.name, digest(code))
    return fault

verifier.verify = _verify
"""
# A step that tries nothing new, as when a search resumes only to find that it is exhausted, repeats a key.
SEARCH_LEDGER = """
def _search(kernel, target, *rest, search=tuner.search):
    from farm.compiler import build

    default, start = jobs.digest(build(kernel, target)), time.perf_counter()
    for progress in search(kernel, target, *rest):
        step = progress.tried[-1], progress.exhausted
        jobs._enter("tune", start, jobs.digest(kernel), target.name, default, *step)
        yield progress
        start = time.perf_counter()

tuner.search = _search
"""
GPU_CHANGE = """
def build(*arguments, build=build):
    return build(*arguments) + b"// another release\\n"
"""
CPU_CHANGE = """
def _build(self, schedule, build=Lowered.build):
    return build(self, schedule) + bytes(8 * any(node.op.name == "Erf" for node in self.graph.nodes))

Lowered.build = _build
"""
FIRST = {"workers/jobs.py": LEDGER, "workers/tuner/tuning.py": SEARCH_LEDGER}
SECOND = FIRST | {"compiler/gpu/__init__.py": GPU_CHANGE}
RELEASES = {0: FIRST, 7: SECOND, 14: SECOND | {"compiler/cpu/__init__.py": CPU_CHANGE}}  # by day


class Use(NamedTuple):
    client: int
    listing: object
    verified: bool
    tuned: bool


def release(cluster, code):
    cluster.stop()
    cluster.code = code
    cluster.up(workers=2).start("worker", "--tune")
    eventually(lambda: query(cluster.database_url, "SELECT count(*) FROM workers") == 4)


def replay(cluster, folder, rng):
    """Each day, each client submits a new fine-tune of one of its models."""
    models = [rng.sample(MODELS, MODELS_EACH) for _ in range(CLIENTS)]
    for n, model in enumerate(MODELS):
        models[n % CLIENTS][n // CLIENTS] = model
    for day in range(DAYS):
        if day in RELEASES:
            release(cluster, edited_copy(folder / f"release-{day}", RELEASES[day]))
        for client in range(CLIENTS):
            width, length = model = models[client][day % MODELS_EACH]
            variant = Variant.read(encoder(rng.getrandbits(32), width), {"length": length} if length else {})
            verify, tune = client < CI_RUNNERS, model in TUNED
            with closing(RemoteFarm(cluster.url, cluster.token, folder / f"home-{client}")) as farm:
                batch = submission.submit(
                    farm, [variant], TARGETS, verify=verify, tune_seconds=TUNE_SECONDS * tune
                )
                report = submission.final_report(farm, submission.wait(farm, batch))
            assert report.is_complete, [x.error for x in report.outcomes]
            yield Use(client, report.listing, verify, tune)


def seconds_twice(ledger):
    seen, twice = set(), Counter()
    for entry in ledger:
        key = entry["kind"], *entry["key"]
        twice[entry["kind"]] += entry["seconds"] * (key in seen)
        seen.add(key)
    return twice


def seconds_apart(ledger, uses):
    """What each client would have spent on its own, at the ledger's prices and under the same rules."""
    prices, defaults = defaultdict(float), {}
    for entry in ledger:
        kernel, target, code, *_ = entry["key"]
        if entry["kind"] == "build":
            prices["build", kernel, target, entry["compiler"], entry["schedule"]] = entry["seconds"]
            if not entry["schedule"]:
                defaults[kernel, target, entry["compiler"]] = code
        else:
            prices[entry["kind"], kernel, target, code] += entry["seconds"]
    needs = set()
    for use in uses:
        for x in use.listing.artifacts:
            compiler = compilers.fingerprint(use.listing.compiler, x.target)
            default = defaults[*x.key, compiler]
            needs.add((use.client, "build", *x.key, compiler, ""))
            if use.verified:
                needs.add((use.client, "verify", *x.key, default))
            if use.tuned:
                needs |= {
                    (use.client, "tune", *x.key, default),
                    (use.client, "build", *x.key, compiler, x.schedule),
                }
    return {kind: sum(prices[need[1:]] for need in needs if need[1] == kind) for kind in KINDS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres.temporary() as postgres,
        new_farm(postgres) as farm,
    ):
        os.environ["LEDGER"] = f"{folder}/ledger"
        uses = list(replay(farm.cluster, Path(folder), random.Random(options.seed)))
        ledger = list(map(json.loads, Path(folder, "ledger").read_text().splitlines()))
    builds = {tuple(x["key"]) for x in ledger if x["kind"] == "build" and not x["schedule"]}
    changed = Counter(target for (_, target), n in Counter(x[:2] for x in builds).items() if n > 1)
    assert changed.keys() == set(TARGETS), "a release changed no code"
    spent = {kind: sum(x["seconds"] for x in ledger if x["kind"] == kind) for kind in KINDS}
    apart, twice = seconds_apart(ledger, uses), seconds_twice(ledger)

    def row(title, *kinds):
        ours, theirs, again = (sum(seconds[kind] for kind in kinds) for seconds in (spent, apart, twice))
        return title, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}", f"{again / ours:.1%}"

    rows = [row(title, kind) for kind, title in KINDS.items()]
    print_table(
        [f"{len(uses)} submissions", "Seconds", "With separate caches", "Ratio", "Spent twice"],
        [*rows, row("Verifying and tuning", "verify", "tune"), row("In all", *KINDS)],
    )
    kernels = Counter(target for _, target in {x[:2] for x in builds})
    print(
        "The releases changed", ", ".join(f"{changed[x]} of {kernels[x]} artifacts for {x}" for x in TARGETS)
    )


if __name__ == "__main__":
    main()
