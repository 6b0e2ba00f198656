"""The proof without a GPU, in full: `FARM_SHARED=... FARM_MODELS=... python -m tests.gpu.corpus`.

One `farm submit` builds the corpus's `cuda/` kernels for both GPU targets, and one more builds each network.
`ptxas` assembles every artifact, and a spread of the kernels, and MiniLM, run in the emulator.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.networks import CASES, minilm
from farm.errors import FarmError
from farm.runtime.bundle import Bundle
from tests.corpus import load_golden, must_be_refused, submit
from tests.gpu.emulator import Fault
from tests.gpu.graphs import GPUS, KINDS, EmulatedSource
from tests.gpu.ptxas import assemble
from tests.spread import op_names, spread, typed_ops

NETWORKS = ("MiniLM 1x128", "ResNet-50")
EMULATED = 600
# No kernel of the corpus has a scan or a scatter. test_schedules.py has cases of every kind.
CORPUS_KINDS = [kind for kind in KINDS if kind != "ordered"]


def cuda_cases(corpus):
    return [case for case in corpus if case[1]["name"].startswith("cuda/") and not must_be_refused(case[0])]


def traits(kernel):
    """Each op on each type, and in each kind of schedule."""
    names = [op["name"] for op in kernel["op_desc"]]
    return *typed_ops(kernel), *itertools.product(names, sorted(EmulatedSource(kernel).kinds))


def emulate(golden, cases):
    chosen, kinds, wrong = spread(cases, EMULATED, traits), Counter(), 0
    for n, (kernel, record) in enumerate(chosen):
        emulated = EmulatedSource(kernel, GPUS[n % len(GPUS)])
        kinds.update(emulated.kinds)
        try:
            problems = golden.mismatches(record, emulated.run(golden.make_inputs(kernel, record)))
        except (Fault, FarmError) as error:
            problems = [error]
        wrong += bool(problems)
        yield from (f"{record['name']}: {problem}" for problem in problems)
    print(f"emulated: {len(chosen) - wrong} of {len(chosen)} right, with {len(op_names(chosen))} ops")
    print("  " + ", ".join(f"{kinds[kind]} {kind}" for kind in CORPUS_KINDS))
    yield from (f"no emulated kernel has the op {name}" for name in op_names(cases) - op_names(chosen))
    yield from (f'no emulated kernel has the schedule "{kind}"' for kind in CORPUS_KINDS if not kinds[kind])


def emulate_minilm():
    path, dims, inputs = minilm(1, 8)
    (got,) = EmulatedSource(path, dims=dims).run(inputs).values()
    error = np.abs(got - onnxruntime.InferenceSession(path).run(None, inputs)[0]).max()
    print(f"emulated MiniLM 1x8: within {error:.1e} of ONNX Runtime")
    if not error <= 1e-4:
        yield "MiniLM has the wrong values"


def summary(usages):
    registers = [usage.registers for usage in usages]
    spills = [usage.spilled for usage in usages if usage.spilled]
    return (
        f"{len(usages)} entries; "
        f"registers: median {statistics.median_low(registers)}, at most {max(registers)}; "
        f"{len(spills)} spill, at most {max(spills, default=0)} bytes; "
        f"stack at most {max(usage.stack for usage in usages)} bytes; "
        f"shared memory at most {max(usage.shared for usage in usages)} bytes"
    )


def build_and_assemble(title, path, work, *options):
    targets = (f"--target={target.name}" for target in GPUS)
    _, report = submit(path, "-o", work / "bundles", *targets, *options)
    yield from (f"{x['input']}: {x['error']}" for x in report["results"] if x["status"] != "ok")
    bundles = {x["input"]: x["bundle"] for x in report["results"]}
    codes = {name: Bundle.read(bundle).code for name, bundle in bundles.items() if bundle}
    print(f"{title}: {len(codes)} of {len(bundles)} built for both targets")
    for target in GPUS:
        users = {ptx: name for name, code in codes.items() for ptx in code[target.name].kernels.values()}
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            futures = {pool.submit(assemble, ptx, target): name for ptx, name in users.items()}
        yield from (f"{name}: {x.exception()}" for x, name in futures.items() if x.exception())
        if passed := [future.result() for future in futures if not future.exception()]:
            usages = [usage for each in passed for usage in each]
            print(f"  {target.name}: {len(passed)} of {len(futures)} artifacts pass ptxas; {summary(usages)}")


def prove(golden, work):
    cases = cuda_cases(golden.load())
    for kernel, record in cases:
        (path := work / record["name"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(kernel))
    for name in NETWORKS:
        path, dims, _ = CASES[name]()
        yield from build_and_assemble(
            name, path, work, *(f"--dim={dim}={size}" for dim, size in dims.items())
        )
    yield from build_and_assemble("corpus", work / "cuda", work)
    yield from emulate(golden, cases)
    yield from emulate_minilm()


def main(shared, work):
    os.environ["FARM_HOME"] = str(work / "home")
    faults = 0
    for problem in prove(load_golden(shared), work):
        print(problem)
        faults += 1
    return int(faults > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(os.environ["FARM_SHARED"]), Path(folder)))
