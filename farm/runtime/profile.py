"""Where a program's time goes, measured around each launch of whole runs."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from farm.errors import FarmError
from farm.runtime.assembler import Tally
from farm.runtime.executable import Workspace
from farm.runtime.program import Program

RUNS = 9


@dataclass(frozen=True)
class KernelProfile:
    """What all the launches of a kernel add up to in one run."""

    kernel: str
    nodes: tuple[str, ...]
    calls: int
    seconds: float
    flops: int
    traffic: int


class TimedProgram(Program):
    """The same program, which reads a clock before and after each launch."""

    def __init__(self, program: Program, clock: int = time.CLOCK_MONOTONIC) -> None:
        super().__init__(program._bundle, program._threads)
        self._clock, self._target = clock, program._target
        if self._target.is_gpu:
            raise FarmError(
                f"only a run on a CPU can be profiled, and this one is on {self._target.name}",
                hint="NVIDIA's Nsight Systems times kernels on a GPU",
            )

    def profile(self, inputs: Mapping[str, Any], runs: int = RUNS) -> list[KernelProfile]:
        """The kernels that ran, slowest first. Each time is the median of the runs after one to warm up."""
        return self._profiles([self._tallies(inputs) for _ in range(1 + runs)][1:])

    def so_far(self) -> list[KernelProfile]:
        """The same, summed over the latest workspace's runs."""
        return self._profiles([cast(Workspace, self._idle[-1][0]).take_tallies()]) if self._idle else []

    def _profiles(self, timed: list[dict[str, Tally]]) -> list[KernelProfile]:
        nodes: dict[str, dict[str, None]] = defaultdict(dict)
        for launch in self._bundle.plan.main.launches:
            nodes[launch.kernel] |= dict.fromkeys(launch.nodes)
        found = [
            KernelProfile(
                kernel,
                tuple(nodes[kernel]),
                tally.calls,
                statistics.median(run[kernel].nanoseconds for run in timed) / 1e9,
                tally.flops,
                tally.traffic,
            )
            for kernel, tally in timed[0].items()
            if tally.calls
        ]
        return sorted(found, key=lambda x: -x.seconds)

    def _tallies(self, inputs: Mapping[str, Any]) -> dict[str, Tally]:
        self.session().run({name: array.copy() for name, array in inputs.items()})  # it may assign to them
        workspace, _ = self._idle[-1]
        return cast(Workspace, workspace).take_tallies()
