"""Model latency, untuned and tuned, beside the faster of ONNX Runtime and OpenVINO."""

import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import farm
from benchmarks import bundles, chart, networks, runtimes
from benchmarks.harness import check_answers, interleave, ratios, side, spread, table, table_row
from benchmarks.limits import Limits
from benchmarks.report import on_threads
from farm.runtime.profile import TimedProgram

OURS, PEERS = ("Untuned", "Tuned"), ("ONNX Runtime", "OpenVINO")
TURN_SECONDS = 0.1


@dataclass
class Result:
    model: str
    threads: int
    turns: dict  # seconds of each runtime, and the rates of "FMA" and "memory"
    work: dict  # operations for "FMA", and bytes for "memory"

    def over_peer(self, name):
        return ratios(self.turns[name], min((self.turns[x] for x in PEERS), key=median))

    def tuning_gain(self):
        return ratios(self.turns["Tuned"], self.turns["Untuned"])

    def share(self):
        """Of whichever limit the tuned model comes closer to."""
        shares = {
            limit: median(amount / seconds for seconds in self.turns["Tuned"]) / max(self.turns[limit])
            for limit, amount in self.work.items()
        }
        limit = max(shares, key=shares.get)
        return f"{shares[limit]:.0%} of {limit}"

    def row(self):
        times = (f"{median(self.turns[name]) * 1e3:.1f}" for name in (*PEERS, *OURS))
        return self.model, *times, *(spread(self.over_peer(name)) for name in OURS), self.share()


def turn(runtime):
    return median(runtime.times(TURN_SECONDS))


def take_turns(case, folder, limits, threads, pairs):
    makers = {
        "Untuned": (runtimes.client, folder / "untuned", case.path, case.dims),
        "ONNX Runtime": (runtimes.onnx_runtime, case.path, case.dims),
        "Tuned": (runtimes.client, folder / "tuned", case.path, case.dims),
        "OpenVINO": (runtimes.openvino, case.path, {name: x.shape for name, x in case.inputs.items()}),
    }
    with ExitStack() as stack:
        sides = {name: stack.enter_context(side(case.inputs, *x, threads)) for name, x in makers.items()}
        for name, runtime in sides.items():
            check_answers(name, runtime.answer, sides["ONNX Runtime"].answer)
        turns = {name: partial(turn, runtime) for name, runtime in sides.items()}
        turns["FMA"] = partial(limits.flops_per_second, threads)
        turns["memory"] = partial(limits.bytes_per_second, threads)
        return interleave(turns, pairs)


def work_of(bundle, inputs):
    kernels = TimedProgram(farm.load(bundle, threads=1)).profile(inputs, runs=1)
    return {"FMA": sum(x.flops for x in kernels), "memory": sum(x.traffic for x in kernels)}


def mean_ratio(results, name):
    return geometric_mean(median(x.over_peer(name)) for x in results)


def report(by_threads, tunings, options):
    picture = options.page.with_name("latency.svg")
    bars = {
        on_threads(threads): {x.model: {name: x.over_peer(name) for name in OURS} for x in results}
        for threads, results in by_threads.items()
    }
    chart.draw(bars, picture)
    yield f"![Latency over that of the faster peer, untuned and tuned]({picture.name})"
    header = [*(f"{name}, ms" for name in (*PEERS, *OURS)), *(f"{name} ratio" for name in OURS), "Reaches"]
    for threads, results in by_threads.items():
        means = ("Geometric mean", *[""] * 4, *(f"{mean_ratio(results, name):.2f}" for name in OURS), "")
        yield table([on_threads(threads), *header], [*map(Result.row, results), means])
        flops, rate = (max(max(x.turns[limit]) for x in results) / 1e9 for limit in ("FMA", "memory"))
        yield f"The limits on {on_threads(threads)}: {flops:.0f} GFLOP/s of FMA, {rate:.0f} GB/s from memory."
    gains = {(x.model, n): spread(x.tuning_gain()) for n, results in by_threads.items() for x in results}
    yield table(
        [
            *(f"Tuned for {options.tune_seconds} s", "Tune jobs", "Kernels changed"),
            *(f"Tuned over untuned, {on_threads(n)}" for n in by_threads),
        ],
        (
            (model, tuning.jobs, f"{changed} of {count}", *(gains[model, n] for n in by_threads))
            for model, (tuning, (changed, count)) in tunings.items()
        ),
    )
    yield f"The second client ran {sum(x.second_jobs for x, _ in tunings.values())} tune jobs."


def section(options):
    if not (cases := networks.chosen(networks.CASES, options.only)):
        return ()
    by_threads, tunings, limits = {threads: [] for threads in options.threads}, {}, Limits()
    with tempfile.TemporaryDirectory() as folder:
        for model, case in cases.items():
            untuned = bundles.untuned(case, Path(folder))
            tuning = bundles.tuned(case, Path(folder), options.tune_seconds)
            tunings[model] = tuning, bundles.changed_kernels(untuned, tuning.bundle)
            work = work_of(untuned, case.inputs)
            for threads, results in by_threads.items():
                turns = take_turns(case, Path(folder), limits, threads, options.pairs)
                results.append(Result(model, threads, turns, work))
                print(on_threads(threads), table_row(results[-1].row()), file=sys.stderr)
    return report(by_threads, tunings, options)
