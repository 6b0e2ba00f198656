"""Quantised and optimised models beside ONNX Runtime: latency, accuracy, size and memory."""

import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import bundles, networks, runtimes, startup
from benchmarks.harness import interleave, ratios, side, spread, table, table_row
from benchmarks.latency import turn, work_of
from benchmarks.limits import Limits
from benchmarks.report import on_threads

INPUTS = 20
PEER = "ONNX Runtime"
TIMES = [f"{PEER}, ms", "Ours, ms", "Ratio", "Of the integer peak", "Of the FMA peak"]
QUALITIES = ["Distance", f"Over {PEER}'s", "File, MB", "Bundle over file", "Peak MB", f"Over {PEER}'s"]


def other_inputs(inputs, seed):
    rng = np.random.default_rng(seed)
    if "input_ids" in inputs:
        return inputs | {"input_ids": rng.integers(1000, 30000, inputs["input_ids"].shape)}
    return {name: rng.standard_normal(x.shape, np.float32) for name, x in inputs.items()}


def distances(case, bundle):
    """From the float32 original, in relative L2: ours, ONNX Runtime's, and its own if it may not saturate."""
    feeds = [other_inputs(case.inputs, 1 + n) for n in range(INPUTS)]

    def results(run):
        return np.array([run(feed)[0] for feed in feeds], np.float64)

    original = results(runtimes.onnx_runtime(case.original, case.dims, 1))
    peer = partial(runtimes.onnx_runtime, case.path, case.dims, 1)
    runs = runtimes.bundle(bundle, 1), peer(), peer(may_saturate=False)
    return [np.linalg.norm(results(run) - original) / np.linalg.norm(original) for run in runs]


def makers(case, bundle):
    return {PEER: (runtimes.onnx_runtime, str(case.path), case.dims), "Ours": (runtimes.bundle, str(bundle))}


def peaks(case, bundle, rounds):
    """Each side's peak memory in MB, up to its first result on one thread."""
    np.savez(inputs := str(bundle.with_name("inputs.npz")), **case.inputs)
    sides = {
        name: partial(startup.first_result, inputs, make(*arguments, 1)(case.inputs), 1, make, *arguments)
        for name, (make, *arguments) in makers(case, bundle).items()
    }
    _, found = startup.rounds(sides, rounds)
    return median(found["Ours"]), median(found[PEER])


def qualities(model, case, bundle, rounds):
    """A row, and a note if ONNX Runtime saturates."""
    (ours, usual, theirs), (peak, their_peak) = distances(case, bundle), peaks(case, bundle, rounds)
    size = case.path.stat().st_size
    sizes = f"{size / 1e6:.1f}", f"{bundle.stat().st_size / size:.2f}"
    row = model, f"{ours:.2g}", f"{ours / theirs:.2f}", *sizes, f"{peak:.0f}", f"{peak / their_peak:.2f}"
    return row, f"{model}, {usual / theirs:.2f} times" if usual != theirs else None


def take_turns(case, bundle, limits, threads, pairs):
    with ExitStack() as stack:
        turns = {}
        for name, maker in makers(case, bundle).items():
            runtime = stack.enter_context(side(case.inputs, *maker, threads))
            assert np.isfinite(runtime.answer[0]).all(), name
            turns[name] = partial(turn, runtime)
        turns["integer"] = partial(limits.integer_ops_per_second, threads)
        turns["FMA"] = partial(limits.flops_per_second, threads)
        return interleave(turns, pairs)


def times(model, turns, work):
    milliseconds = (f"{median(turns[name]) * 1e3:.1f}" for name in (PEER, "Ours"))
    shares = (f"{work / median(turns['Ours']) / max(turns[limit]):.0%}" for limit in ("integer", "FMA"))
    return model, *milliseconds, spread(ratios(turns["Ours"], turns[PEER])), *shares


def section(options):
    if not (cases := networks.chosen(networks.LOW_PRECISION, options.only)):
        return
    by_threads, found, limits = {threads: [] for threads in options.threads}, [], Limits()
    for model, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            bundle = bundles.untuned(case, Path(folder))
            found.append(qualities(model, case, bundle, options.rounds))
            work = work_of(bundle, case.inputs)["FMA"]
            for threads, results in by_threads.items():
                turns = take_turns(case, bundle, limits, threads, options.pairs)
                results.append((times(model, turns, work), turns))
                print(on_threads(threads), table_row(results[-1][0]), file=sys.stderr)
    for threads, results in by_threads.items():
        yield table([on_threads(threads), *TIMES], (row for row, _ in results))
        ops, flops = (max(max(turns[x]) for _, turns in results) / 1e9 for x in ("integer", "FMA"))
        yield f"The peaks on {on_threads(threads)}: {ops:.0f} Gop/s in integers, {flops:.0f} GFLOP/s of FMA."
    yield f"The best dot product of this CPU is {limits.dot_product}."
    yield table(["Model", *QUALITIES], (row for row, _ in found))
    if notes := [note for _, note in found if note]:
        yield f"{PEER} saturates on this CPU, which multiplies its distance: {'; '.join(notes)}."
