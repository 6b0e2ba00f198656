"""Check the corpus's GPU kernels and some models on this machine's GPU, and time them beside PyTorch."""

import argparse
import math
import os
import statistics
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import get_context

import farm
from benchmarks.harness import empty_home, load_golden, print_table
from benchmarks.report import figures
from farm import formats, ops
from farm.ops import cost
from farm.ops.simplify import simplify
from farm.runtime.cuda.device import device
from farm.runtime.targets import TARGETS
from farm.workers.expanders import expand

LARGE_BYTES = 16 << 20
PEERS = {"eager": "PyTorch eager", "compiled": "torch.compile", "graphed": "torch.compile with CUDA graphs"}

_race = None  # in a helper process: what times the task that it has prepared


def prepare_kernel(target, kernel, record, *, timed, with_peers):
    """Raises unless its values are right. A copy is timed too, if that is a fair limit."""
    golden = load_golden()
    program, inputs = farm.compile(kernel, target=target), golden.make_inputs(kernel, record)
    if problems := golden.mismatches(record, program.run({name: x.copy() for name, x in inputs.items()})):
        raise farm.FarmError("its values are wrong", details=problems)
    source = formats.read(kernel, {})
    graph = simplify(expand(source.graph))
    traffic = cost.traffic(graph)
    is_streaming = traffic >= LARGE_BYTES and not any(isinstance(x.op, ops.MatMul) for x in graph.nodes)
    if not timed or not (is_streaming or with_peers):
        return dict
    from benchmarks import gpu_timing

    peers = gpu_timing.copying(traffic) if is_streaming else {}
    if with_peers:
        peers |= gpu_timing.kernel_peers(source, graph, inputs, partial(golden.mismatches, record))
    return partial(gpu_timing.race_kernel, program, peers)


def _prepare(task):
    global _race
    _race = None  # which frees the last task's memory first
    _race = task()


def _time():
    return _race()


def run_in_rounds(tasks, jobs):
    """Each side's seconds, by the name of each task that succeeds.

    In a round, `jobs` processes prepare a task each, and then take turns to time it on an idle GPU.
    A fault spoils its process, so that one is replaced.
    """
    start = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    results, names, processes = {}, list(tasks), [start() for _ in range(jobs)]
    for first in range(0, len(names), jobs):
        batch = names[first : first + jobs]
        prepared = [processes[n].submit(_prepare, tasks[name]) for n, name in enumerate(batch)]
        wait(prepared)
        for n, name in enumerate(batch):
            try:
                prepared[n].result()
                results[name] = times = processes[n].submit(_time).result()
            except Exception as error:
                print(f"FAILED {name}: {error}", flush=True)
                processes[n].shutdown()
                processes[n] = start()
            else:
                print(f"ok {name}", *(f" {side} {1e6 * x:,.1f} us" for side, x in times.items()), flush=True)
    for process in processes:
        process.shutdown()
    return results


def report(kernels, models):
    def over(side):
        return [times["ours"] / times[side] for times in kernels if side in times]

    rows = [
        (name, f"{1e3 * times['ours']:.2f}", *(f"{times['ours'] / times[side]:.2f}" for side in PEERS))
        for name, times in models.items()
        if times
    ]
    if rows:
        print_table(["Model", "Our time, ms", *(f"Over {peer}" for peer in PEERS.values())], rows)
    summary = {}
    if copies := over("copy"):
        what = f"Share of a copy's speed, median of {len(copies):,} memory-bound kernels of 16 MiB or more"
        summary[what] = statistics.median(1 / x for x in copies)
    for side, peer in PEERS.items():
        if ratios := over(side):
            summary[f"Time over {peer}, geometric mean of {len(ratios):,} kernels"] = (
                statistics.geometric_mean(ratios)
            )
    if summary:
        print(figures(summary), end="\n\n")


def _elements(kernel):
    tensors = [*(x for group in kernel["input_desc"] or () for x in group), *kernel["output_desc"]]
    return sum(math.prod(x["shape"]) for x in tensors)


def kernel_tasks(target, options):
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
    # A round lasts as long as its slowest task, so like goes with like.
    names.sort(key=lambda name: (name in sample, _elements(cases[name][0])))
    return {
        name: partial(
            prepare_kernel, target, *cases[name], timed=not options.check, with_peers=name in sample
        )
        for name in names
    }


def model_tasks(target, options):
    from benchmarks.gpu_models import MODELS, prepare_model

    return {name: partial(prepare_model, target, name) for name in MODELS if options.only in name}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", default="", help="the kernels and models whose names hold this text")
    parser.add_argument("--peers", type=int, default=200, help="kernels to time PyTorch on (default: 200)")
    parser.add_argument("--check", action="store_true", help="only check the kernels, which needs no PyTorch")
    options = parser.parse_args()
    try:
        target = device().best_target([x for x in TARGETS.values() if x.is_gpu]).name
        peer = "" if options.check else f", beside torch {version('torch')}"
    except farm.FarmError as error:
        raise SystemExit(f"There is no GPU to use, so nothing was measured: {error.message}") from None
    except PackageNotFoundError:
        raise SystemExit("Timing needs torch and transformers: install them, or pass --check.") from None

    kernels, models = kernel_tasks(target, options), {} if options.check else model_tasks(target, options)
    if not (tasks := models | kernels):
        parser.error("--only matches nothing")
    # The processes fill the CPUs, so none needs threads or helpers of its own.
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")
    with empty_home():
        results = run_in_rounds(tasks, len(os.sched_getaffinity(0)))
    print(f"\n{len(results):,} of {len(tasks):,} passed as {target} on {device().name}{peer}.\n")
    report([results.get(name, {}) for name in kernels], {name: results.get(name) for name in models})
    raise SystemExit(int(len(results) < len(tasks)))


if __name__ == "__main__":
    main()
