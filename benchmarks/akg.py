"""Kernels that MindSpore wrote, built by the farm and by AKG, and called from a native loop."""

import ctypes
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.harness import empty_home, interleave, ratios, shared_folder, table
from benchmarks.report import figures, on_threads
from farm import compiler, formats, ops
from farm.client.connection import connect
from farm.client.mindspore import kernels, linker
from farm.errors import FarmError
from farm.ir.document import encode
from farm.runtime.memory import allocate
from farm.runtime.targets import target_named
from farm.workers.expanders import expand
from farm.workers.generate import generate
from farm.workers.verify.samples import sample_inputs
from farm.workers.verify.tolerance import compare

HERE = Path(__file__).parent
WARM_UP = HERE.parent / "examples/kernels/bias_tanh.json"  # neither side's start-up is timed
AKG_TOLERANCE = 1e-3  # of the largest value; its exp and tanh are rough. Ours are held to `--verify`'s.
TURN_SECONDS = 0.003
WORST_SHOWN = 5


class Run(NamedTuple):
    """Seconds for each call."""

    akg: float
    ours: float
    ratio: float


@dataclass
class Result:
    name: str
    size: int  # bytes of inputs and outputs
    akg_build: float
    compile: float
    build: float
    link: float
    runs: dict  # by the number of threads


class Arguments:
    """One set of buffers for both sides, in MindSpore's order, and the NumPy reference's results."""

    def __init__(self, document):
        def buffer(tensor):
            dtype, shape = np.dtype(tensor["data_type"]), tensor["shape"] or [1]
            return np.ndarray(shape, dtype, allocate(dtype.itemsize * np.prod(shape)))

        source = formats.read(document, {})
        self.graph = expand(source.graph)
        self.values = sample_inputs(self.graph)
        tensors = [x for group in document["input_desc"] or () for x in group] + document["output_desc"]
        self.arrays = [buffer(tensor) for tensor in tensors]
        named = {tensor["tensor_name"]: array for tensor, array in zip(tensors, self.arrays, strict=True)}
        self.results = [named[name] for name in source.output_names]
        self.pointers = (ctypes.c_void_p * (1 + len(tensors)))(None, *(x.ctypes.data for x in self.arrays))

    def reset(self):
        for array in self.results:
            array.view(np.uint8).fill(0xFF)
        self.restore()

    def restore(self):
        """Kernels that update their inputs would otherwise drift into slow subnormal numbers."""
        for array, value in zip(self.arrays, self.values, strict=False):
            array[...] = value

    def are_roughly_right(self):
        for result, expected in zip(self.results, ops.evaluate(self.graph, self.values), strict=True):
            room = AKG_TOLERANCE * float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
            if not np.allclose(result, expected, rtol=0, atol=room, equal_nan=True):
                return False
        return True


@contextmanager
def akg_builder(python, folder):
    """Gives a function that builds a kernel, unless it is there from an earlier run, and says how long."""
    peer = None

    def ask(text):
        print(text, file=peer.stdin, flush=True)
        return float(peer.stdout.readline() or sys.exit("AKG stopped"))

    def build(name, text):
        nonlocal peer
        if not (seconds := folder / f"{name}.seconds").exists():
            if not python:
                sys.exit(f"AKG has not built {name}: give --mindspore-python")
            if not peer:
                peer = subprocess.Popen(
                    [Path(shutil.which(python) or python).absolute(), HERE.absolute() / "akg_peer.py"],
                    env=os.environ | {"MS_COMPILER_CACHE_PATH": str(folder)},
                    cwd=folder,  # where AKG leaves its log
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                ask(one_line(fresh_kernels()[0], op="warm_up"))
            seconds.write_text(str(ask(text)))
        return float(seconds.read_text())

    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield build
    finally:
        if peer:
            peer.communicate()


def fresh_kernels():
    return sorted((shared_folder() / "mindspore/fresh").glob("*.info"))


def one_line(path, **changes):
    return json.dumps(json.loads(path.read_text()) | changes)


def seconds_to_compile(text):
    """The work of the reader and the two jobs, which is all that our own runtime needs."""
    start = time.perf_counter()
    kernel, _ = generate(encode(formats.read(json.loads(text), {}).graph))
    compiler.build(kernel, target_named("host"))
    return time.perf_counter() - start


def build_ours(farm, texts, folder):
    """The artifacts, the seconds in all, and those of the links."""
    start = time.perf_counter()
    built = kernels.build(farm, texts)
    linking = time.perf_counter()
    for kernel in built:
        if isinstance(kernel, FarmError):
            raise kernel
        linker.install(kernel, folder)
    end = time.perf_counter()
    return {kernel.artifact for kernel in built}, end - start, end - linking


@contextmanager
def empty_farm(folder):
    with empty_home(), connect() as farm:
        build_ours(farm, [one_line(WARM_UP, op="warm_up")], folder)
        yield farm


@contextmanager
def our_builder(folder):
    """Gives a function that builds a kernel as a batch of its own, and never from the cache."""

    def build(text):
        nonlocal farm
        artifacts, *seconds = build_ours(farm, [text], folder)
        if artifacts <= cached:  # two of MindSpore's kernels may be one of ours
            cached.clear()
            farm = farms.enter_context(empty_farm(folder))
            return build(text)
        cached.update(artifacts)
        return seconds

    with ExitStack() as farms:
        farm, cached = farms.enter_context(empty_farm(folder)), set()
        yield build


def seconds_as_one_batch(texts, folder):
    with empty_farm(folder) as farm:
        return build_ours(farm, texts, folder)[1]


def native_loop(folder):
    subprocess.run(
        ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", HERE / "akg_loop.c", "-o", folder / "loop.so"],
        check=True,
    )
    loop = ctypes.CDLL(folder / "loop.so").seconds_per_call
    loop.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_long
    loop.restype = ctypes.c_double
    return loop


def run_both(loop, name, arguments, our_folder, akg_folder, pairs):
    """None if AKG's answer is wrong."""
    ours, theirs = (ctypes.CDLL(x / f"{name}.so")[f"{name}_kernel"] for x in (our_folder, akg_folder))
    arguments.reset()
    loop(ours, arguments.pointers, 0)
    assert (fault := compare(arguments.graph, arguments.values, arguments.results)) is None, (name, fault)
    arguments.reset()
    loop(theirs, arguments.pointers, 0)
    if not arguments.are_roughly_right():
        return None

    def turn(kernel, calls):
        if arguments.graph.aliases:
            arguments.restore()
        return loop(kernel, arguments.pointers, calls)

    calls = max(int(TURN_SECONDS / turn(theirs, 10)), 3)
    times = interleave({"ours": partial(turn, ours, calls), "akg": partial(turn, theirs, calls)}, pairs)
    return Run(*map(statistics.median, (times["akg"], times["ours"], ratios(*times.values()))))


def report(results, batch, wrong):
    median, akg = statistics.median, [x.akg_build for x in results]
    compiling = median(x.compile for x in results)
    yield figures(
        {
            f"Run time over AKG's, mean of {len(results)} kernels, {on_threads(n)}": mean
            for n, mean in mean_ratios(results).items()
        }
    )
    builds = {
        "median kernel, from JSON to machine code": (compiling, median(akg)),
        "the same, linked for MindSpore": (median(x.compile + x.link for x in results), median(akg)),
        "the same, as a batch of its own in the database": (median(x.build for x in results), median(akg)),
        "all: ours as one batch, AKG's in turn": (batch, sum(akg)),
    }
    yield table(
        ["Build", "Ours, ms", "AKG's, ms", "Times faster"],
        ((what, f"{a * 1e3:.1f}", f"{b * 1e3:.0f}", f"{b / a:.1f}") for what, (a, b) in builds.items()),
    )
    if large := [x for x in results if x.size >= 2**20]:
        means = " and ".join(f"{mean:.2f} on {on_threads(n)}" for n, mean in mean_ratios(large).items())
        yield f"On the {len(large)} kernels that touch 1 MiB or more, the mean is {means}."
    runs = [(x, threads, run) for x in results for threads, run in x.runs.items()]
    yield table(
        ["Our worst kernels", "KiB", "Threads", "Ours, µs", "AKG's, µs", "Ratio"],
        (
            (f"`{x.name}`", x.size >> 10, n, f"{ours * 1e6:.3f}", f"{akg * 1e6:.3f}", f"{ratio:.2f}")
            for x, n, (akg, ours, ratio) in sorted(runs, key=lambda row: -row[2].ratio)[:WORST_SHOWN]
        ),
    )
    for name in wrong:
        yield f"Left out, as AKG's answer is wrong: `{name}`."


def mean_ratios(results):
    return {n: statistics.geometric_mean(x.runs[n].ratio for x in results) for n in results[0].runs}


def section(options):
    results, wrong, paths = [], [], fresh_kernels()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        ours, theirs = folder / "ours", (options.akg_builds or folder / "akg").absolute()
        with akg_builder(options.mindspore_python, theirs) as build_theirs, our_builder(ours) as build:
            builds = {
                x: (build_theirs(x.stem, one_line(x)), seconds_to_compile(one_line(x)), *build(one_line(x)))
                for x in paths
            }
        loop = native_loop(folder)
        for path, seconds in builds.items():
            arguments = Arguments(json.loads(path.read_text()))
            libraries = ours, theirs / "akg_kernel_meta"
            runs = {
                n: run_both(partial(loop, n), path.stem, arguments, *libraries, options.pairs)
                for n in options.threads
            }
            if all(runs.values()):
                results.append(Result(path.stem, sum(x.nbytes for x in arguments.arrays), *seconds, runs))
            else:
                wrong.append(path.stem)
        # In a new process, which remembers nothing of these kernels.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            texts = [one_line(path) for path in paths if path.stem not in wrong]
            batch = process.submit(seconds_as_one_batch, texts, folder / "batch").result()
    return report(results, batch, wrong)
