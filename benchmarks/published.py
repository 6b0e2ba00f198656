"""Published models at dynamic sizes, on one thread, beside ONNX Runtime.

python -m benchmarks.published [NAME...]
"""

import statistics
import sys
from functools import partial

from benchmarks import runtimes
from benchmarks.harness import empty_home, interleave, print_table, ratios, seconds_per_call, spread
from tests.models.published import MODELS, TOLERANCE, largest_error

PAIRS = 9


def measure(name):
    published = MODELS[name]
    path, inputs = published.path(), published.inputs(published.sizes[0])
    calls = [partial(make(path, {}, 1), inputs) for make in (runtimes.kernel_farm, runtimes.onnx_runtime)]
    error = (published.error or largest_error)(*(call() for call in calls))
    assert error <= TOLERANCE, f"{name} differs by {error}"
    times = interleave({call: partial(seconds_per_call, call, 0.05) for call in calls}, PAIRS).values()
    shape = "x".join(map(str, next(iter(inputs.values())).shape))
    return name, shape, *(f"{statistics.median(x) * 1e3:.2f}" for x in times), spread(ratios(*times))


def main(patterns):
    names = [name for name in MODELS if not patterns or any(x in name for x in patterns)]
    with empty_home():
        print_table(["Model", "Input", "Ours, ms", "ONNX Runtime, ms", "Ratio"], map(measure, names))


if __name__ == "__main__":
    main(sys.argv[1:])
