"""What a runtime adds to its kernels: starting from C, and one call from Python."""

import os
import subprocess
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import onnx.parser
import onnxruntime

import farm
import farm.onnxruntime
from benchmarks import bundles, networks, runtimes
from benchmarks.harness import check_answers, empty_home, interleave, ratios, spread, table
from benchmarks.report import on_threads
from benchmarks.startup import first_result

MODEL = "MiniLM 1x128"
EXAMPLE = Path(__file__).parents[1] / "examples/c/run.c"
CALLS = 5000


def from_c(program, bundle, files, expected, threads):
    """Seconds until the process has ended, which is a little after its result."""
    start = time.monotonic()
    printed = subprocess.check_output(
        [program, bundle, *files], env=os.environ | {"FARM_THREADS": str(threads)}
    )
    seconds = time.monotonic() - start
    check_answers("C", [np.frombuffer(printed, np.float32).reshape(expected[0].shape)], expected)
    return seconds


def start_rows(case, folder, options):
    include, program, bundle = Path(farm.get_include()), folder / "run", bundles.untuned(case, folder)
    sources = [EXAMPLE, include / "farm.c"]
    subprocess.run(["cc", "-O2", "-I", include, *sources, "-lm", "-pthread", "-o", program], check=True)
    np.savez(inputs := str(folder / "inputs.npz"), **case.inputs)
    files = {name: folder / f"{name}.raw" for name in farm.load(bundle).inputs}
    for name, file in files.items():
        case.inputs[name].tofile(file)
    expected = runtimes.onnx_runtime(str(case.path), {}, 1)(case.inputs)
    for threads in options.threads:
        peer = partial(first_result, inputs, expected, threads, runtimes.onnx_runtime, str(case.path), {})
        ours = partial(from_c, program, bundle, files.values(), expected, threads)
        times = interleave({"ours": ours, "theirs": lambda: peer()[0]}, options.pairs).values()  # noqa: B023
        what = f"{MODEL} from C, {on_threads(threads)}: process start to first result, ms"
        yield what, *(f"{median(x) * 1e3:.0f}" for x in times), spread(ratios(*times))


def call_rows(folder, options):
    feed = {"x": np.float32([-1, 2, -3, 4])}
    for shape, size in (("a fixed", 4), ("a dynamic", "n")):
        text = f"g (float[{size}] x) => (float[{size}] y) {{ y = Relu(x) }}"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
        farm.compile(model).save(folder / "one.farm")
        peer = partial(onnxruntime.InferenceSession(model.SerializeToString()).run, ["y"], feed)
        stand_in = farm.onnxruntime.InferenceSession(model.SerializeToString())
        for name, call in (
            ("`Program.run`", partial(farm.load(folder / "one.farm").run, feed)),
            ("`farm.onnxruntime`", partial(stand_in.run, ["y"], feed)),
        ):
            result = call()
            check_answers(name, result.values() if isinstance(result, dict) else result, peer())
            sides = {side: partial(timeit.timeit, side, number=CALLS) for side in (call, peer)}
            times = interleave(sides, options.pairs).values()
            what = f"One Relu of {shape} shape, through {name}, µs"
            yield what, *(f"{median(x) / CALLS * 1e6:.1f}" for x in times), spread(ratios(*times))


def section(options):
    for case in networks.chosen([MODEL], options.only).values():
        with tempfile.TemporaryDirectory() as folder:
            rows = list(start_rows(case, Path(folder), options))
            with empty_home():
                rows += call_rows(Path(folder), options)
        yield table(["Measure", "Ours", "ONNX Runtime in Python", "Ratio"], rows)
