"""How time and memory grow: in compiling long or wide graphs, and in reading and splitting large ones."""

import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise, starmap
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from benchmarks.harness import empty_home, interleave, print_table, ratios

SIZES = (10_000, 100_000)
COUNTS = (10, 100, 1000)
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


def chain(step, count):
    steps = " ".join(step.format(x=f"s{n}", y=f"s{n + 1}") for n in range(count))
    constants = "int64[1] zero = {0}, int64[1] one = {1}, int64[1] far = {2147483647}"
    return f"(float[n] s0) => (float[] s{count}) <{constants}> {{ {steps} }}"


def concat(shape, count):
    inputs = ", ".join(f"float[{shape.format(n)}] x{n}" for n in range(count))
    return f"({inputs}) => (float[] y) {{ y = Concat<axis=0>({', '.join(f'x{n}' for n in range(count))}) }}"


ROLL = "a{y} = Slice({x}, one, far) b{y} = Slice({x}, zero, one) {y} = Concat<axis=0>(a{y}, b{y})"
COMPILED = {
    "Slices of a dynamic axis": partial(chain, "{y} = Slice({x}, one, far)"),
    "Rolls of a dynamic axis": partial(chain, ROLL),
    "Concat inputs of one fixed shape": partial(concat, "2,4"),
    "Concat inputs, each with a length of its own": partial(concat, "n{},4"),
    "Concat inputs of one dynamic width": partial(concat, "2,n"),
}


def compile_seconds(text):
    import farm

    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {text}')
    with empty_home():
        start = time.perf_counter()
        farm.compile(proto)
        return time.perf_counter() - start


def measure_compiling(name, make):
    sides = {count: partial(compile_seconds, make(count)) for count in COUNTS}
    times = list(interleave(sides, ROUNDS).values())
    growth = (statistics.median(ratios(many, few)) for few, many in pairwise(times))
    return (
        name,
        ", ".join(f"{statistics.median(x):.2f}" for x in times),
        ", ".join(f"{x:.1f}" for x in growth),
    )


def main():
    print_table(["With 10, 100 and 1,000", "Seconds", "Ratios"], starmap(measure_compiling, COMPILED.items()))
    shapes = {
        "One deep chain": lambda nodes: 1,
        "Chains of 20 nodes, side by side": lambda nodes: nodes // 20,
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = (measure(name, chains, Path(folder)) for name, chains in shapes.items())
        print_table(["Graph", "Seconds", "Ratio", "MB", "Ratio"], rows)


if __name__ == "__main__":
    main()
