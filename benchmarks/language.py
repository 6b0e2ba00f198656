"""4-bit SmolLM2 beside ONNX Runtime and llama.cpp: tokens a second, and memory at long prompts."""

import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

import farm
from benchmarks import decoders, networks
from benchmarks.harness import interleave, ratios, side, spread, table, table_row
from benchmarks.latency import turn
from benchmarks.limits import Limits
from benchmarks.report import on_threads

NAME = "SmolLM2"
CACHE_VALUES = 30 * 2 * 3 * 64  # for each token: layers, keys and values, heads, and a head's size
PROMPT_PAIRS = 5  # at most, as a turn takes seconds
LONG_PROMPTS = 2000, 8000
LIKENESS = 0.9  # the least correlation with ONNX Runtime's logits; llama.cpp rounds the weights its own way


class Task(NamedTuple):
    context: int
    tokens: int
    cache_dtype: str = "float32"


TASKS = {
    "A step at 64": Task(64, 1),
    "A step at 2,000": Task(2000, 1),
    "A step at 64, float16 cache": Task(64, 1, "float16"),
    "A step at 2,000, float16 cache": Task(2000, 1, "float16"),
    "A prompt of 512": Task(0, 512),
}
HEADER = ["ONNX Runtime", "llama.cpp", "Ours", "Over ONNX Runtime", "Over llama.cpp", "Reaches"]


def token_ids(count):
    """A phrase of seeded tokens, repeated, so that the model has something to predict."""
    return np.resize(np.random.default_rng(0).integers(1000, 30000, 23), count)


def model_path(name):
    return networks.in_models(f"language/{name}", "language")


def take_turns(task, bundle, limits, threads, pairs):
    llama = decoders.llama_cpp, model_path("q4_0.gguf")
    # The float32 cache is ours by default, and float16 is llama.cpp's: a prompt is timed with each default.
    theirs = task.cache_dtype if task.context else "float16"
    makers = {
        "ONNX Runtime": (decoders.onnx_runtime, str(model_path("4-bit-last/model.onnx"))),
        "Ours": (decoders.kernel_farm, bundle),
        "flash": (*llama, theirs, True),
        "plain": (*llama, theirs, False),
    }
    context, tokens = np.split(token_ids(task.context + task.tokens), [task.context])
    with ExitStack() as stack:
        sides = {}
        for name, maker in makers.items():
            sides[name] = stack.enter_context(side(tokens, decoders.after, context, *maker, threads))
            likeness = np.corrcoef(sides[name].answer, sides["ONNX Runtime"].answer)[0, 1]
            assert likeness > LIKENESS, f"the logits of {name} correlate by only {likeness}"
        turns = {name: partial(turn, runtime) for name, runtime in sides.items()}
        turns["memory"] = partial(limits.bytes_per_second, threads)
        return interleave(turns, pairs if task.context else min(pairs, PROMPT_PAIRS))


def row(name, task, turns):
    peers = turns["ONNX Runtime"], min(turns["flash"], turns["plain"], key=median)
    rates = (f"{task.tokens / median(seconds):.0f}" for seconds in (*peers, turns["Ours"]))
    weights = model_path("4-bit-last/model.onnx.data").stat().st_size
    read = weights + task.context * CACHE_VALUES * np.dtype(task.cache_dtype).itemsize
    share = f"{read / median(turns['Ours']) / max(turns['memory']):.0%} of memory" if task.context else ""
    return name, *rates, *(spread(ratios(seconds, turns["Ours"])) for seconds in peers), share


def working_memory(bundle, count):
    """The MB by which one prompt raises the peak of a process that has loaded the bundle."""

    def status(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

    feed = decoders.kernel_farm(bundle, None)
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak of loading
    before = status("VmRSS")
    feed(token_ids(count), 0)
    return status("VmHWM") - before


def section(options):
    if options.only not in NAME:
        return
    limits = Limits()
    with tempfile.TemporaryDirectory() as folder:
        bundles = {dtype: Path(folder, f"{dtype}.farm") for dtype in ("float32", "float16")}
        for dtype, path in bundles.items():
            narrow = {"cache_dtype": dtype} if dtype == "float16" else {}
            farm.compile(model_path("4-bit-last/model.onnx"), **decoders.SETTINGS, **narrow).save(path)
        for threads in options.threads:
            rows, rate = [], 0
            for name, task in TASKS.items():
                turns = take_turns(task, bundles[task.cache_dtype], limits, threads, options.pairs)
                rows.append(row(name, task, turns))
                rate = max(rate, *turns["memory"])
                print(on_threads(threads), table_row(rows[-1]), file=sys.stderr)
            yield table([f"Tokens a second on {on_threads(threads)}", *HEADER], rows)
            yield f"The limit on {on_threads(threads)}: {rate / 1e9:.0f} GB/s from memory."
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            short, long = pool.map(partial(working_memory, bundles["float32"]), LONG_PROMPTS)
    yield (
        f"A prompt of {LONG_PROMPTS[0]:,} tokens takes {short:.0f} MB of working memory, its cache included, "
        f"and one of {LONG_PROMPTS[1]:,} takes {long:.0f} MB: {long / short:.1f} times as much."
    )
    yield f"llama.cpp is that of llama-cpp-python {version('llama-cpp-python')}."
    yield f"The best dot product of this CPU is {limits.dot_product}."
