"""Where a program's time goes, measured around each launch of whole runs."""

from __future__ import annotations

import statistics
import time
from array import array
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farm.errors import FarmError
from farm.runtime.assembler import assemble
from farm.runtime.bytecode import Register, Tally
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
        super().__init__(bundle := program._bundle, program._threads)
        self._target = program._target
        if self._target.is_gpu:
            raise FarmError(
                f"only a run on a CPU can be profiled, and this one is on {self._target.name}",
                hint="NVIDIA's Nsight Systems times kernels on a GPU",
            )
        self._bytecode = assemble(bundle.plan, bundle.signature, bundle.abi, clock=clock)

    def profile(self, inputs: Mapping[str, Any], runs: int = RUNS) -> list[KernelProfile]:
        """The kernels that ran, slowest first. Each time is the median of the runs after one to warm up."""
        return self._profiles([self._tallies(inputs) for _ in range(1 + runs)][1:])

    def so_far(self) -> list[KernelProfile]:
        """The same, summed over the latest machine's runs."""
        return self._profiles([self._take_tallies()]) if self._idle else []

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
        self.session().run({name: x.copy() for name, x in inputs.items()})  # it may assign to them
        return self._take_tallies()

    def _take_tallies(self) -> dict[str, Tally]:
        """What the code has added up for each kernel since the last call."""
        (machine, _), tallies, width = self._idle[-1], {}, len(Tally._fields)
        for n, kernel in enumerate(self._bundle.plan.main.kernels):
            part = slice(first := len(Register) + n * width, first + width)
            tallies[kernel] = Tally(*machine.registers[part])
            machine.registers[part] = array("q", [0] * width)
        return tallies
