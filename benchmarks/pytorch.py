"""torch.compile with our back end, against Inductor: steps, first calls and peak memory."""

import argparse
import os
import re
import statistics
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import empty_home, interleave, print_table, ratios, side, spread
from benchmarks.report import figures
from benchmarks.torch_models import MODELS, Broken, case

PAIRS = 5
TOLERANCE = 1e-4


def _compiled(function, backend, *, freeze):
    if backend == "eager":
        return function
    options = {"strict": True, "freeze": freeze} if backend == "farm" else {"freezing": freeze}
    return torch.compile(function, backend=backend, options=options)


def _timing_itself(step):
    """The harness keeps the first call's answer, so that has its time too."""

    def call(_):
        start = time.perf_counter()
        return step(), time.perf_counter() - start

    return call


def model_side(name, is_training, threads, backend):
    compiled = partial(_compiled, backend=backend, freeze=not is_training)
    torch.set_num_threads(threads)
    model, inputs, loss = case(name)
    if not is_training:
        forward = torch.no_grad()(compiled(model.eval()))
        return _timing_itself(lambda: forward(*inputs)[0].abs().mean().item())
    forward, optimiser = (
        compiled(lambda: loss(model(*inputs))),
        torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
    )

    def step():
        optimiser.zero_grad()
        (value := forward()).backward()
        optimiser.step()
        return value.item()

    return _timing_itself(step)


def broken_side(rows, threads, backend):
    compiled = partial(_compiled, backend=backend, freeze=False)
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    model, x = Broken(), torch.randn(rows, 256)
    forward = compiled(model)

    def step():
        model.zero_grad()
        (value := forward(x).square().mean()).backward()
        return value.item()

    return _timing_itself(step)


def _peak_bytes(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def race(make, peer, budget, *, warm):
    """Our figures and the peer's: a step's times, the first call's, cold and warm, and the peak memory."""
    with empty_home() as home:
        # Inductor keeps its precompiled header under TMPDIR, whatever its cache is.
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{home}/inductor", TMPDIR=str(home))
        with ExitStack() as running:
            sides = {}
            for backend in ("farm", peer):  # one after the other, so that each has the machine to itself
                sides[backend] = running.enter_context(side(None, make, backend))
                answer, _ = sides[backend].answer
            if abs(sides["farm"].answer[0] - answer) > TOLERANCE * abs(answer):
                raise SystemExit(f"the answers differ: {[x.answer[0] for x in sides.values()]}")
            turns = {
                name: partial(lambda x: statistics.median(x.times(budget)), x) for name, x in sides.items()
            }
            found = {"step": list(interleave(turns, PAIRS).values())}
            found["cold"] = [x.answer[1] for x in sides.values()]
            found["peak"] = [_peak_bytes(x.pid) for x in sides.values()]
        for backend in sides if warm else ():
            with side(None, make, backend) as again:
                found.setdefault("warm", []).append(again.answer[1])
    return found


def _row(name, found):
    (ours, theirs), (cold, cold_peer), (warm, warm_peer) = (found[x] for x in ("step", "cold", "warm"))
    return (
        name,
        f"{1e3 * statistics.median(ours):,.0f} / {1e3 * statistics.median(theirs):,.0f}",
        spread(ratios(ours, theirs)),
        f"{cold:.1f} / {cold_peer:.1f} = {cold / cold_peer:.2f}",
        f"{warm:.1f} / {warm_peer:.1f} = {warm / warm_peer:.2f}",
        f"{found['peak'][0] / found['peak'][1]:.2f}",
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument(
        "--only", default="", help="the cases whose names hold this text, such as `Llama, training`"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    header = [
        "Ours / Inductor's",
        "Step, ms",
        "Ratio",
        "First call cold, s",
        "First call warm, s",
        "Peak memory",
    ]
    for threads in options.threads:
        print(f"On {threads} thread{'s' * (threads > 1)}:\n", flush=True)
        summary = {}
        for task in ("training", "inference"):
            results = {
                f"{name}, {task}": race(
                    partial(model_side, name, task == "training", threads), "inductor", 1e-3, warm=True
                )
                for name in MODELS
                if options.only in f"{name}, {task}"
            }
            if results:
                print_table(header, [_row(*pair) for pair in results.items()])
                steps = (statistics.median(ratios(*found["step"])) for found in results.values())
                summary[f"Time over Inductor's in {task}, geometric mean"] = statistics.geometric_mean(steps)
        for rows in (64, 1024) if options.only in "graph breaks" else ():
            found = race(partial(broken_side, rows, threads), "eager", 0.5, warm=False)
            what = f"A step of {rows:,} rows with a graph break in every layer, over eager's"
            summary[what] = statistics.median(ratios(*found["step"]))
        print(figures(summary), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
