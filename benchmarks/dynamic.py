"""MiniLM built once for every length, beside a build for each fixed length."""

import statistics
from functools import partial

import numpy as np

import farm
from benchmarks import networks
from benchmarks.harness import empty_home, interleave, print_table, ratios, seconds_per_call, spread

LENGTHS = (16, 100, 512)


def measure(dynamic, length):
    path, dims, inputs, _ = networks.minilm(1, length)
    programs = {"dynamic": dynamic, "fixed": farm.compile(path, dims=dims, threads=1)}
    np.testing.assert_allclose(*(x.run(inputs)["last_hidden_state"] for x in programs.values()), atol=1e-4)
    times = interleave(
        {name: partial(seconds_per_call, partial(x.run, inputs), 0.02) for name, x in programs.items()}
    )
    medians = (f"{statistics.median(seconds) * 1e3:.2f}" for seconds in times.values())
    return length, *medians, spread(ratios(*times.values()))


def main():
    with empty_home():
        dynamic = farm.compile(networks.minilm(1, 1)[0], threads=1)
        print_table(["Length", "Dynamic, ms", "Fixed, ms", "Ratio"], (measure(dynamic, n) for n in LENGTHS))


if __name__ == "__main__":
    main()
