"""A plan made ready to run on the GPU: its kernels loaded, its weights uploaded, its launches grouped."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate, groupby
from typing import TypeAlias

from farm.ir import Array, Dim, Symbol
from farm.ir.dim_text import parse_dim
from farm.ir.dims import symbols_of
from farm.runtime.cuda.kernel import LoadedKernel
from farm.runtime.cuda.memory import ALIGNMENT, Block, Stream
from farm.runtime.memory import address, aligned, dense
from farm.runtime.plan import (
    LOADED,
    Buffer,
    DimText,
    Instruction,
    Label,
    Launch,
    Load,
    Plan,
    Reserve,
    Space,
    Tensor,
)


@dataclass(frozen=True, eq=False)
class Stretch:
    """Launches in a row, and what their arguments depend on."""

    launches: Sequence[Launch]
    first: int  # how many of the routine's launches are written before them
    symbols: Sequence[Symbol]
    movable: Sequence[Buffer]  # the cells, inputs and outputs, whose addresses may change


@dataclass(frozen=True)
class Append:
    """A copy from a cell to a buffer at an offset, which may be too misaligned for a kernel to write."""

    buffer: Buffer
    size: DimText


Step: TypeAlias = Instruction | Stretch | Append


def end_to_end(sizes: Iterable[int]) -> list[int]:
    """The offset of each piece, and then the size of the whole."""
    return list(accumulate((aligned(max(size, 0), ALIGNMENT) for size in sizes), initial=0))


class GpuExecutable:
    """What all the runs of a plan share. It never changes."""

    def __init__(self, plan: Plan, artifacts: Mapping[str, bytes], weights: Sequence[Array]) -> None:
        self.symbols = symbols = plan.named_symbols()
        self.dim = cache(partial(parse_dim, symbols={**symbols, Load.SYMBOL: LOADED}))
        self.launches = plan.main.launches
        self.steps = list(self._grouped(_with_appends(plan.main.instructions)))
        self.labels = {x.number: n for n, x in enumerate(self.steps) if isinstance(x, Label)}
        self.inputs = [Buffer(Space.INPUT, n) for n in range(len(plan.inputs))]
        self.outputs = [result.buffer for result in plan.outputs]
        # The size in bytes of everything in the arena, which holds copies of the host's arguments too.
        self.arena: dict[Buffer, Dim] = {
            **{buffer: self._bytes(x) for buffer, x in zip(self.inputs, plan.inputs, strict=True)},
            **{x.buffer: self._bytes(x.tensor) for x in plan.outputs if x.buffer.space is Space.OUTPUT},
            **{Buffer(Space.ARENA, n): self.dim(size) for n, size in enumerate(plan.main.arena)},
        }
        self.weights = self._upload([dense(weight) for weight in weights])
        dims = {launch.kernel: len(launch.dims) for launch in self.launches}
        self.kernels = {key: LoadedKernel(artifacts[key], count) for key, count in dims.items()}

    def _bytes(self, tensor: Tensor) -> Dim:
        return math.prod(map(self.dim, tensor.shape), start=tensor.dtype.size)

    def _upload(self, weights: Sequence[Array]) -> list[int]:
        *offsets, size = end_to_end(weight.nbytes for weight in weights)
        self._block, stream = Block(size), Stream()
        with stream.finishing():
            for weight, offset in zip(weights, offsets, strict=True):
                stream.copy(self._block.address + offset, address(weight), weight.nbytes)
        return [self._block.address + offset for offset in offsets]

    def _grouped(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Launches with movable buffers stand apart, so that a move leaves the others' CUDA graphs valid."""
        first = 0
        for kind, group in groupby(steps, lambda x: bool(_movable([x])) if isinstance(x, Launch) else None):
            if kind is None:
                yield from group
                continue
            launches = [x for x in group if isinstance(x, Launch)]
            symbols = symbols_of(self.dim(text) for x in launches for text in x.dims)
            yield Stretch(launches, first, list(symbols), _movable(launches))
            first += len(launches)


def _movable(launches: Iterable[Launch]) -> list[Buffer]:
    buffers = dict.fromkeys(buffer for x in launches for buffer in (*x.inputs, *x.outputs))
    return [x for x in buffers if x.space not in (Space.WEIGHT, Space.ARENA)]


def _with_appends(instructions: Iterable[Instruction]) -> Iterator[Step]:
    reserved: dict[Buffer, DimText] = {}
    for instruction in instructions:
        yield instruction
        match instruction:
            case Reserve(buffer=buffer, size=size):
                reserved[buffer] = size
            case Launch(outputs=outputs):
                yield from (Append(buffer, reserved[buffer]) for buffer in outputs if buffer.offset)
