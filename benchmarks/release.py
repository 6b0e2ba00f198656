"""This checkout beside another commit of the project, for regressions: `python -m benchmarks.release COMMIT`.

Each side imports its own copy of `farm`, so this module must not import it.
"""

import argparse
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks import networks, runtimes
from benchmarks.harness import PAIRS, check_answers, interleave, print_table, ratios, side, spread

TURN_SECONDS = 0.1
BUILD_ROUNDS = 3


def checkout(commit, folder):
    subprocess.run(["git", "clone", "-q", "--no-checkout", Path(__file__).parents[1], folder], check=True)
    subprocess.run(["git", "checkout", "-q", commit], cwd=folder, check=True)
    return folder


def client(code, *arguments):
    sys.path.insert(0, str(code))
    return runtimes.client(*arguments)


def build_seconds(code, home, case):
    """How long each kernel takes to build with an empty cache, as the farm records it."""
    shutil.rmtree(home, ignore_errors=True)
    dims = (f"--dim={name}={size}" for name, size in case.dims.items())
    command = [sys.executable, "-m", "farm", "submit", case.path.absolute(), *dims]
    subprocess.run(
        command, cwd=code, env=os.environ | {"FARM_HOME": str(home)}, check=True, capture_output=True
    )
    with closing(sqlite3.connect(home / "farm.db")) as db:
        return [seconds for (seconds,) in db.execute("select build_seconds from artifacts")]


def latency_ratios(codes, homes, case, threads, pairs):
    with ExitStack() as stack:
        ours, theirs = sides = [
            stack.enter_context(side(case.inputs, client, code, home, case.path, case.dims, threads))
            for code, home in zip(codes, homes, strict=True)
        ]
        check_answers("this checkout", ours.answer, theirs.answer)
        turns = {n: partial(lambda x: median(x.times(TURN_SECONDS)), x) for n, x in enumerate(sides)}
        return ratios(*interleave(turns, pairs).values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--pairs", type=int, default=PAIRS)
    parser.add_argument("--only", default="", help="the models whose names have this text")
    options = parser.parse_args()
    os.environ.pop("FARM_URL", None)
    rows, builds, latencies = [], ([], []), {threads: [] for threads in options.threads}
    with tempfile.TemporaryDirectory() as folder:
        codes = Path(__file__).parents[1], checkout(options.commit, Path(folder, "code"))
        homes = Path(folder, "ours"), Path(folder, "theirs")
        for name, case in networks.chosen(networks.CASES, options.only).items():
            builders = {n: partial(build_seconds, codes[n], homes[n], case) for n in range(2)}
            for n, rounds in interleave(builders, BUILD_ROUNDS).items():
                builds[n].extend(seconds for each in rounds for seconds in each)
            found = [latency_ratios(codes, homes, case, n, options.pairs) for n in options.threads]
            for threads, each in zip(options.threads, found, strict=True):
                latencies[threads].append(median(each))
            rows.append((name, *map(spread, found)))
    rows.append(("Geometric mean", *(f"{geometric_mean(x):.3f}" for x in latencies.values())))
    print_table([f"Time over {options.commit}'s", *(f"Threads: {n}" for n in options.threads)], rows)
    ours, theirs = map(median, builds)
    print(
        f"The median kernel builds in {ours * 1e3:.1f} ms, and in {theirs * 1e3:.1f} ms at {options.commit}."
    )


if __name__ == "__main__":
    main()
