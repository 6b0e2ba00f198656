"""The option "profile": each graph's slowest kernels, printed when the process ends."""

from __future__ import annotations

import atexit
import sys

from farm.runtime.profile import TimedProgram
from farm.runtime.program import Program

_KERNELS, _NAMES = 25, 3


def profiled(program: Program, title: str) -> Program:
    timed = TimedProgram(program)
    atexit.register(_print, timed, title)
    return timed


def _print(program: TimedProgram, title: str) -> None:
    if not (kernels := program.so_far()):
        return
    total = sum(x.seconds for x in kernels)
    lines = [
        f"{title}: {1e3 * total:,.1f} ms in {len(kernels)} kernels",
        "  share   calls  GFLOP/s    GB/s  kernel        nodes",
    ]
    for x in kernels[:_KERNELS]:
        names = ", ".join(x.nodes[:_NAMES]) + (
            f" and {len(x.nodes) - _NAMES} more" if x.nodes[_NAMES:] else ""
        )
        rates = (f"{count / x.seconds / 1e9:7.1f}" for count in (x.flops, x.traffic))
        lines.append(f"{x.seconds / total:7.1%} {x.calls:7,}  {' '.join(rates)}  {x.kernel[:12]}  {names}")
    print(*lines, sep="\n", file=sys.stderr)
