"""Loaded kernels, and launches of them that are ready to repeat."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from farm.ir import Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import evaluate
from farm.runtime.abi import Status, status_error, too_large
from farm.runtime.cuda.abi import Header
from farm.runtime.cuda.device import device
from farm.runtime.cuda.memory import Stream

_MAX_BLOCKS = 2**31 - 1
_USES_FOR_A_GRAPH, _CALLS_IN_A_GRAPH = 3, 3


class Grid(NamedTuple):
    function: object
    blocks: int
    threads: int


class Configuration(NamedTuple):
    """What a kernel needs at one set of sizes."""

    dims: Sequence[int]
    grids: Sequence[Grid]
    scratch: int


class LoadedKernel:
    """An artifact, which the driver compiles for its GPU."""

    def __init__(self, artifact: bytes, dims: int) -> None:
        gpu, header = device(), Header.of(artifact)
        module = gpu.load_module(artifact)
        gpu.release_with(self, "cuModuleUnload", module)
        symbols = {f"s{n}": Symbol(f"s{n}", -(2**63)) for n in range(dims)}
        self._symbols = list(symbols.values())
        self._scratch = parse_dim(header.scratch, symbols)
        self._sizes = [parse_dim(size, symbols) for size in header.sizes]
        self._entries = [
            (
                gpu.call("cuModuleGetFunction", module, x.name.encode()),
                parse_dim(x.blocks, symbols),
                x.threads,
            )
            for x in header.entries
        ]

    def configure(self, dims: Sequence[int]) -> Configuration:
        values = dict(zip(self._symbols, dims, strict=True))
        if any(evaluate(size, values) < 0 for size in self._sizes):
            raise status_error(Status.NEGATIVE_SIZE)
        grids = [Grid(function, evaluate(x, values), threads) for function, x, threads in self._entries]
        if any(grid.blocks > _MAX_BLOCKS for grid in grids) or any(dim.bit_length() > 63 for dim in dims):
            raise too_large()
        return Configuration(dims, [x for x in grids if x.blocks > 0], evaluate(self._scratch, values))


class Launches:
    """Every argument of some calls to the driver, so that making them takes little Python."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream.handle
        self._calls: list[tuple[object, ...]] = []
        self._parameters: list[array[int]] = []  # the calls point into these
        self._uses = 0
        self._graph: object = None

    def add(self, configuration: Configuration, buffers: Sequence[int], scratch: int, status: int) -> None:
        values = array("q", [*buffers, *configuration.dims, scratch, status])
        start, count = values.buffer_info()
        pointers = array("q", range(start, start + count * values.itemsize, values.itemsize))
        self._parameters += values, pointers
        self._calls += [
            (function, blocks, 1, 1, threads, 1, 1, 0, self._stream, pointers.buffer_info()[0], 0)
            for function, blocks, threads in configuration.grids
        ]

    def enqueue(self) -> None:
        """Launches that come again become a CUDA graph, which takes one call and leaves smaller gaps."""
        self._uses += 1
        if self._uses == _USES_FOR_A_GRAPH and len(self._calls) >= _CALLS_IN_A_GRAPH:
            self._graph = self._captured()
        if self._graph is None:
            self._launch_each()
        else:
            device().call("cuGraphLaunch", self._graph, self._stream)

    def _captured(self) -> object:
        gpu = device()
        # The other modes would forbid a finaliser or another thread to free memory meanwhile.
        mode = gpu.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        gpu.call("cuStreamBeginCapture", self._stream, mode)
        try:
            self._launch_each()
        finally:
            recorded = gpu.call("cuStreamEndCapture", self._stream)
        try:
            graph = gpu.call("cuGraphInstantiate", recorded, 0)
        finally:
            gpu.call("cuGraphDestroy", recorded)
        gpu.release_with(self, "cuGraphExecDestroy", graph)
        return graph

    def _launch_each(self) -> None:
        launch = device().api.cuLaunchKernel
        for arguments in self._calls:
            if status := launch(*arguments)[0]:
                raise device().failure("cuLaunchKernel", status)
