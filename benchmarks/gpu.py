"""Check the corpus's GPU kernels and MiniLM on this machine's GPU, and time them beside PyTorch."""

import argparse
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import get_context

import farm
from benchmarks import networks, runtimes
from benchmarks.harness import check_answers, empty_home, load_golden, print_table
from benchmarks.report import figures
from farm import formats, ops
from farm.ops import cost
from farm.ops.simplify import simplify
from farm.runtime.cuda.device import device
from farm.runtime.targets import TARGETS
from farm.workers.expanders import expand

LARGE_BYTES = 16 << 20
MODEL, REPOSITORY = "MiniLM 1x128", "sentence-transformers/all-MiniLM-L6-v2"
PEERS = {"eager": "PyTorch eager", "compiled": "torch.compile"}


def measure_kernel(target, kernel, record, *, timed, with_peers):
    """Raises unless its values are right. Gives each side's seconds; a copy's only if it is a fair limit."""
    golden = load_golden()
    program = farm.compile(kernel, target=target)
    if problems := golden.mismatches(record, program.run(golden.make_inputs(kernel, record))):
        raise farm.FarmError("its values are wrong", details=problems)
    source = formats.read(kernel, {})
    graph = simplify(expand(source.graph))
    traffic = cost.traffic(graph)
    is_streaming = traffic >= LARGE_BYTES and not any(isinstance(x.op, ops.MatMul) for x in graph.nodes)
    if not timed or not (is_streaming or with_peers):
        return {}
    from benchmarks.gpu_timing import time_kernel

    mismatches = partial(golden.mismatches, record) if with_peers else None
    times = time_kernel(program, source, graph, golden.make_inputs(kernel, record), traffic, mismatches)
    return {side: seconds for side, seconds in times.items() if is_streaming or side != "copy"}


def measure_model(target, *, timed):
    path, dims, inputs, _ = networks.CASES[MODEL]()
    program, expected = (
        farm.compile(path, dims=dims, target=target),
        runtimes.onnx_runtime(path, dims, 1)(inputs),
    )
    check_answers("against ONNX Runtime", program.run(inputs).values(), expected)
    if not timed:
        return {}
    from benchmarks.gpu_timing import time_model

    return time_model(program, REPOSITORY, inputs, expected)


def run_apart(tasks):
    """The results of those that succeed, by name. A fault spoils its process, so the next gets a new one."""
    results, rest = {}, dict(reversed(tasks.items()))
    while rest:
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            while rest:
                name, task = rest.popitem()
                try:
                    results[name] = times = process.submit(task).result()
                except Exception as error:
                    print(f"FAILED {name}: {error}", flush=True)
                    break
                print(f"ok {name}", *(f" {side} {1e6 * x:,.1f} us" for side, x in times.items()), flush=True)
    return results


def report(kernels, model):
    def over(side, group):
        return [times["ours"] / times[side] for times in group if side in times]

    rows = [
        (what, peer, len(ratios), f"{statistics.geometric_mean(ratios):.2f}")
        for what, group in (("kernels", kernels), (MODEL, [model]))
        for side, peer in PEERS.items()
        if (ratios := over(side, group))
    ]
    summary = {}
    if copies := over("copy", kernels):
        what = f"Share of a copy's speed, median of {len(copies):,} memory-bound kernels of 16 MiB or more"
        summary[what] = statistics.median(1 / x for x in copies)
    for what, group in (("Kernels' geometric mean", kernels), (f"Latency of {MODEL}", [model])):
        if ratios := over("compiled", group):
            summary[f"{what} over torch.compile's"] = statistics.geometric_mean(ratios)
    if rows:
        print_table(["What", "Peer", "Compared", "Our time over the peer's"], rows)
    if summary:
        print(figures(summary), end="\n\n")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="the kernels, or the model, whose names hold this text")
    parser.add_argument("--peers", type=int, default=200, help="kernels to time PyTorch on (default: 200)")
    parser.add_argument("--check", action="store_true", help="time nothing, and so need no PyTorch")
    options = parser.parse_args()
    try:
        target = device().best_target([x for x in TARGETS.values() if x.is_gpu]).name
        peer = "" if options.check else f", beside torch {version('torch')}"
    except farm.FarmError as error:
        raise SystemExit(f"There is no GPU to use, so nothing was measured: {error.message}") from None
    except PackageNotFoundError:
        raise SystemExit("Timing needs torch and transformers: install them, or pass --check.") from None

    cases = {
        record["name"]: (kernel, record)
        for kernel, record in load_golden().load()
        if record["name"].startswith("cuda/")
        and record["status"] == "values"
        and options.only in record["name"]
    }
    # torch.compile takes seconds for each, so it gets an even sample.
    names, count = list(cases), min(options.peers, len(cases))
    sample = {names[n * len(names) // count] for n in range(count)}
    tasks = {
        name: partial(measure_kernel, target, *case, timed=not options.check, with_peers=name in sample)
        for name, case in cases.items()
    }
    if options.only in MODEL:
        tasks[MODEL] = partial(measure_model, target, timed=not options.check)
    if not tasks:
        parser.error("--only matches nothing")
    with empty_home():
        results = run_apart(tasks)
    print(f"\n{len(results):,} of {len(tasks):,} passed as {target} on {device().name}{peer}.\n")
    report([times for name, times in results.items() if name != MODEL], results.get(MODEL, {}))
    raise SystemExit(int(len(results) < len(tasks)))


if __name__ == "__main__":
    main()
