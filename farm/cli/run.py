"""`farm run`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

import farm
from farm.cli.arrays import read_inputs, write_arrays
from farm.cli.options import refuse_for_bundle, single_dims
from farm.cli.output import show, show_table, spare_inputs
from farm.errors import UsageError, located
from farm.formats import Options
from farm.runtime.bundle import is_bundle
from farm.runtime.profile import KernelProfile, TimedProgram

_NODES_SHOWN = 3
_FIGURES = attrgetter("calls", "seconds", "flops", "traffic")


def run(
    subject: Path,
    inputs: Sequence[str],
    dims: Sequence[str],
    output: Path | None,
    profile: bool,
    *,
    options: Options,
    seed: int | None = None,
) -> None:
    spare_inputs(output, subject, *(option.partition("=")[2] for option in inputs))
    arrays = read_inputs(inputs)
    program = program_of(subject, dims, options, seed)
    if output and output.suffix == ".npy" and len(program.outputs) != 1:
        problem = f"a .npy file holds one array, and there are {len(program.outputs)} outputs"
        raise UsageError(problem, source=str(output), hint="name a .npz file")
    with located(source=str(subject)):
        kernels = TimedProgram(program).profile(arrays) if profile else []
        results = program.session().run(arrays)
    if output:
        write_arrays(output, results)
    show_table([(name, f"{array.dtype}{list(array.shape)}") for name, array in results.items()])
    if kernels:
        _show_profile(kernels)


def _show_profile(kernels: Sequence[KernelProfile]) -> None:
    calls, seconds, flops, traffic = map(sum, zip(*map(_FIGURES, kernels), strict=True))
    whole = KernelProfile("total", (), calls, seconds, flops, traffic)

    def row(x: KernelProfile) -> list[object]:
        rates = (f"{amount / (x.seconds or math.inf) / 1e9:.1f}" for amount in (x.flops, x.traffic))
        share = f"{x.seconds / (whole.seconds or math.inf):.1%}"
        rest = f" and {len(x.nodes) - _NODES_SHOWN} more" * (len(x.nodes) > _NODES_SHOWN)
        nodes = ", ".join(x.nodes[:_NODES_SHOWN]) + rest
        return [x.kernel[:12], x.calls, f"{x.seconds * 1e3:.3f}", share, *rates, nodes]

    show("")
    show_table([["kernel", "calls", "ms", "share", "GFLOP/s", "GB/s", "nodes"], *map(row, [*kernels, whole])])


def program_of(
    path: Path, dims: Sequence[str], options: Options, seed: int | None, target: str | None = None
) -> farm.Program:
    if is_bundle(path):
        refuse_for_bundle(dims, options)
        return farm.load(path, target=target, seed=seed)
    return farm.compile(
        path,
        dims=single_dims(dims),
        target=target or "host",
        outputs=options.outputs,
        state=dict(options.state),
        cache_dtype=options.cache_dtype,
        exact=options.exact,
        seed=seed,
    )
