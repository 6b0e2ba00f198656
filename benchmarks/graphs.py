"""Reading and splitting graphs of 10,000 and 100,000 nodes, in time and memory."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from benchmarks.harness import interleave, print_table, ratios

SIZES = (10_000, 100_000)
ROUNDS = 3
STEP = ("Tanh", "Mul", "Softmax", "Add")


def model(nodes, chains):
    """So many chains side by side. Binary ops read the input again."""
    steps, ends = [], []
    for chain in range(chains):
        last = f"x{chain}"
        for n in range(nodes // chains):
            op, name = STEP[n % len(STEP)], f"t{chain}.{n}"
            steps.append(helper.make_node(op, [last, f"x{chain}"][: 1 + (op in ("Mul", "Add"))], [name]))
            last = name
        ends.append(last)
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [8, 16]) for name in names]
        for names in ([f"x{chain}" for chain in range(chains)], ends)
    )
    return helper.make_model(helper.make_graph(steps, "graph", inputs, outputs))


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def read_and_split(path):
    """CPU seconds, and the growth of peak memory, of what a client and a scheduler do."""
    import farm.formats.onnx.reader  # noqa: F401 (imports are not measured)
    from farm import formats
    from farm.ir import document
    from farm.planner.planning import plan_graph

    before, start = peak_megabytes(), time.process_time()
    submitted = document.encode(formats.read(path, {}).graph, labels=True)
    plan_graph(*document.decode(submitted), one_scope=False)
    return time.process_time() - start, peak_megabytes() - before


def in_new_process(path):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(read_and_split, path).result()


def measure(name, chains, folder):
    sides = {}
    for nodes in SIZES:
        onnx.save(model(nodes, chains(nodes)), path := folder / f"{nodes}.onnx")
        sides[nodes] = partial(in_new_process, path)
    small, large = (list(zip(*runs, strict=True)) for runs in interleave(sides, ROUNDS).values())
    cells = [name]
    for few, many in zip(small, large, strict=True):
        cells += [
            f"{statistics.median(few):.1f}, {statistics.median(many):.1f}",
            f"{statistics.median(ratios(many, few)):.1f}",
        ]
    return cells


def main():
    shapes = {
        "One deep chain": lambda nodes: 1,
        "Chains of 20 nodes, side by side": lambda nodes: nodes // 20,
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = (measure(name, chains, Path(folder)) for name, chains in shapes.items())
        print_table(["Graph", "Seconds", "Ratio", "MB", "Ratio"], rows)


if __name__ == "__main__":
    main()
