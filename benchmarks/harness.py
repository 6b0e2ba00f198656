"""Measuring fairly on a noisy machine: sides take turns, and each ratio is of neighbouring turns."""

import importlib.util
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from farm.ir.lazy import cached_property

PAIRS = 15
TOLERANCE = 1e-4  # of an output's largest value


def time_calls(call, budget):
    """The first call wakes threads and fills caches, so it counts only if it takes the whole budget."""
    times, deadline = [], time.perf_counter() + budget
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return times[1:] or times


def seconds_per_call(call, budget):
    call()
    return statistics.median(time_calls(call, budget))


def interleave(sides, pairs=PAIRS):
    """Each side's results, by name, from `pairs` rounds of calling every side once."""
    results = {name: [] for name in sides}
    for n in range(pairs):
        for name in list(sides)[:: -1 if n % 2 else 1]:
            results[name].append(sides[name]())
    return results


def ratios(ours, theirs):
    return [a / b for a, b in zip(ours, theirs, strict=True)]


def spread(values):
    """The median, with the quartiles."""
    low, middle, high = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{middle:.2f} ({low:.2f} to {high:.2f})" if len(values) > 1 else f"{middle:.2f}"


def table_row(cells):
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header, rows):
    return "\n".join([table_row(header), "|---" * len(header) + "|", *map(table_row, rows)])


def print_table(header, rows):
    print(table(header, rows), end="\n\n", flush=True)


def check_answers(what, got, expected):
    for mine, theirs in zip(got, expected, strict=True):
        room = TOLERANCE * np.abs(theirs).max()
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=room, err_msg=what, strict=True)


def _serve(pipe, inputs, make, arguments):
    call = partial(make(*arguments), inputs)
    pipe.send(call())
    while True:
        pipe.send(time_calls(call, pipe.recv()))


class Side:
    """A runtime in a process of its own, which is stopped between turns so that its threads cannot spin."""

    def __init__(self, process, pipe):
        self.pid, self._pipe = process.pid, pipe

    @cached_property
    def answer(self):
        """To be checked before the first turn."""
        return self._receive()

    def times(self, budget):
        os.kill(self.pid, signal.SIGCONT)
        self._pipe.send(budget)
        return self._receive()

    def _receive(self):
        message = self._pipe.recv()
        os.kill(self.pid, signal.SIGSTOP)
        return message


@contextmanager
def own_process(function, *arguments):
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextmanager
def side(inputs, make, *arguments):
    """`make` is one of `benchmarks.runtimes`."""
    ours, theirs = multiprocessing.Pipe()
    with own_process(_serve, theirs, inputs, make, arguments) as process:
        theirs.close()
        yield Side(process, ours)


@contextmanager
def empty_home():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FARM_HOME"] = folder
        os.environ.pop("FARM_URL", None)
        yield Path(folder)


def shared_folder():
    if not os.environ.get("FARM_SHARED"):
        raise SystemExit("set FARM_SHARED to the folder that holds akg/corpus.tar.xz")
    return Path(os.environ["FARM_SHARED"])


def load_golden():
    spec = importlib.util.spec_from_file_location("golden", shared_folder() / "akg" / "golden.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
