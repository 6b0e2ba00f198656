"""From process start to the first result, in time and peak memory, beside ONNX Runtime and torch.compile."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks import bundles, networks, runtimes
from benchmarks.farms import new_farm, query
from benchmarks.harness import check_answers, interleave, ratios, spread, table
from benchmarks.report import figures, on_threads
from scripts.servers import Postgres
from tests.farm.cluster import eventually

# The same models, as transformers loads them.
MODELS = {
    "MiniLM 1x128": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "ResNet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
}
# The peak is read from /proc, as `ru_maxrss` starts from the parent's.
SCRIPT = """
import time, numpy as np
from benchmarks import runtimes
[result] = runtimes.{make}(*{arguments!r})(dict(np.load({inputs!r})))
print(time.monotonic(), next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))
np.save({result!r}, result)
"""


def first_result(inputs, expected, threads, make, *arguments, python=sys.executable, home=None, farm=None):
    """Seconds, and peak memory in MB. Every cache is empty, but for a given `home` and `farm`."""
    with tempfile.TemporaryDirectory() as empty:
        result = f"{empty}/result.npy"
        script = SCRIPT.format(
            make=make.__name__, arguments=(*arguments, threads), inputs=inputs, result=result
        )
        caches = {"FARM_HOME": str(home or empty), "TORCHINDUCTOR_CACHE_DIR": empty, "TMPDIR": empty}
        caches |= farm.cluster.env if farm else {}
        start = time.monotonic()
        printed = subprocess.check_output([python, "-c", script], env=os.environ | caches)
        check_answers(make.__name__, [np.load(result)], expected)
    end, peak = map(float, printed.split()[-2:])
    return end - start, peak / 1024


@contextmanager
def idle_farm(postgres):
    """An empty farm of two workers, once its processes have finished starting."""
    with new_farm(postgres) as farm:
        assert farm.cluster.up(workers=2).token
        eventually(lambda: query(farm.cluster.database_url, "SELECT count(*) FROM workers") == 3)
        eventually(lambda: sum(farm.measure(partial(time.sleep, 0.5)).cpu.values()) < 0.1)
        yield farm


def on_idle_farm(postgres, start):
    with idle_farm(postgres) as farm:
        return start(farm=farm)


def rounds(sides, count):
    """Each side's seconds, and each side's peaks."""
    runs = interleave(sides, count)
    return ({name: [run[n] for run in each] for name, each in runs.items()} for n in range(2))


def measure(model, case, folder, farm, options):
    """For each number of threads, the summary figures and the rows."""
    path, bundle, inputs = str(case.path), str(bundles.untuned(case, folder)), str(folder / "inputs.npz")
    np.savez(inputs, **case.inputs)
    expected = runtimes.onnx_runtime(path, {}, 1)(case.inputs)
    for threads in options.threads:
        start = partial(first_result, inputs, expected, threads)
        compile = partial(start, runtimes.kernel_farm, path, case.dims)
        sides = {
            "ONNX Runtime": partial(start, runtimes.onnx_runtime, path, {}),
            "Bundle": partial(start, runtimes.bundle, bundle),
            "Warm cache": partial(compile, home=folder / "untuned"),
            "Warm cache, with a farm": partial(compile, home=folder / "client", farm=farm),
            "Empty home, warm farm": partial(compile, farm=farm),
            "Empty cache": compile,
            "Empty home, empty farm": partial(on_idle_farm, farm.postgres, compile),
        }
        for name in ("Warm cache", "Warm cache, with a farm"):
            sides[name]()  # also writes the bytecode that an installed package has
        seconds, peaks = rounds(sides, options.rounds)
        what = f"{model}, {on_threads(threads)}"
        times, memory = ({k: ratios(x[k], x["ONNX Runtime"]) for k in sides} for x in (seconds, peaks))
        cold = ratios(seconds["Empty home, empty farm"], seconds["Empty cache"])
        summary = {
            f"{what}: bundle, memory over ONNX Runtime's": median(memory["Bundle"]),
            f"{what}: an empty farm of two workers, time over embedded": median(cold),
        }
        rows = [
            (what, k, f"{median(seconds[k]):.2f}", spread(times[k]), f"{median(peaks[k]):.0f}") for k in sides
        ]
        if options.torch_python:
            repository, task = MODELS[model]
            weights = snapshot_download(repository, allow_patterns=["config.json", "model.safetensors"])
            torch = partial(start, runtimes.torch_compile, weights, task, python=options.torch_python)
            cold, peaks = rounds({"torch": torch}, options.torch_rounds)
            lead, ratio = (
                median(cold["torch"]) / median(seconds[k]) for k in ("Empty cache", "ONNX Runtime")
            )
            summary[f"{what}: empty cache, times faster than torch.compile"] = lead
            cells = f"{median(cold['torch']):.2f}", f"{ratio:.2f}", f"{median(peaks['torch']):.0f}"
            rows.append((what, "torch.compile, empty cache", *cells))
        yield summary, rows


def section(options):
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres.temporary() as postgres,
        idle_farm(postgres) as farm,
    ):
        cases = networks.chosen(MODELS, options.only)
        results = [
            x for model, case in cases.items() for x in measure(model, case, Path(folder), farm, options)
        ]
    if results:
        yield figures({what: value for summary, _ in results for what, value in summary.items()})
        yield table(
            ["Model", "Start", "Seconds", "Over ONNX Runtime's", "Peak MB"],
            (row for _, rows in results for row in rows),
        )
