"""How much two threads slow down without a core each, beside ONNX Runtime's two."""

import os
import signal
import tempfile
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from benchmarks import bundles, networks, runtimes
from benchmarks.harness import check_answers, interleave, own_process, ratios, side, spread, table

MODELS = ("MiniLM 1x128", "MiniLM 1x16", "ResNet-50")
CONDITIONS = {"idle": (2, False), "on one core": (1, False), "beside a busy process": (2, True)}
TURN_SECONDS = 0.15  # many of the scheduler's time slices


class Slowdown(NamedTuple):
    ours: list
    theirs: list
    time_ratios: list

    @property
    def over_theirs(self):
        return ratios(self.ours, self.theirs)


def spin():
    while True:
        pass


def confine(pid, cores):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), sorted(os.sched_getaffinity(0))[:cores])


def turn(runtime, rival, cores, is_busy):
    """The mean, as a median would hide the calls that lost a time slice."""
    confine(runtime.pid, cores)
    os.kill(rival.pid, signal.SIGCONT if is_busy else signal.SIGSTOP)
    return mean(runtime.times(TURN_SECONDS))


def slowdowns(case, bundle, pairs):
    with (
        own_process(spin) as rival,
        side(case.inputs, runtimes.bundle, bundle, 2) as ours,
        side(case.inputs, runtimes.onnx_runtime, case.path, case.dims, 2) as theirs,
    ):
        check_answers("Kernel Farm", ours.answer, theirs.answer)
        confine(rival.pid, 2)
        sides = {
            (condition, runtime): partial(turn, runtime, rival, *settings)
            for condition, settings in CONDITIONS.items()
            for runtime in (ours, theirs)
        }
        times = interleave(sides, pairs)
    return {
        condition: Slowdown(
            *(ratios(times[condition, runtime], times["idle", runtime]) for runtime in (ours, theirs)),
            ratios(times[condition, ours], times[condition, theirs]),
        )
        for condition in CONDITIONS
        if condition != "idle"
    }


def section(options):
    with tempfile.TemporaryDirectory() as folder:
        results = {
            f"{model} {condition}": slowdown
            for model, case in networks.chosen(MODELS, options.only).items()
            for condition, slowdown in slowdowns(
                case, bundles.untuned(case, Path(folder)), options.pairs
            ).items()
        }
    if results:
        yield table(
            ["2 threads", "Our slow-down", "ONNX Runtime's", "Ratio", "Our time over its time"],
            (
                (what, *map(spread, (x.ours, x.theirs, x.over_theirs, x.time_ratios)))
                for what, x in results.items()
            ),
        )
