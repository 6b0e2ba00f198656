"""Calling a compiled part on PyTorch's tensors, by their addresses. It is built by its first call."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from farm.client.compilation import compile_source
from farm.client.torch.settings import Settings
from farm.errors import FarmError
from farm.formats.torch.graphs import Part, View
from farm.formats.torch.layouts import Layout
from farm.formats.torch.tracer import array_of
from farm.ir import Array
from farm.ir.dims import evaluate
from farm.runtime.abi import OPENMP_FUNCTIONS, Opcode
from farm.runtime.libc import function_addresses
from farm.runtime.machine import CpuMachine
from farm.runtime.memory import KEPT_BYTES, spare_page_faults, trim_heap
from farm.runtime.plan import Jump, Space
from farm.runtime.program import Program

_KEPT_SHAPES = 256
_TRIMMING_BYTES = 192 << 20
_CPU = torch.device("cpu")
_Uses = list[tuple[int, int]]


@cache
def _openmp() -> tuple[int | None, ...]:
    """PyTorch's OpenMP, whose threads run our loops too. Two pools would spin on each other's cores."""
    library = ctypes.CDLL(torch._C.__file__)
    is_there = all(hasattr(library, name) for name in OPENMP_FUNCTIONS)
    return tuple(function_addresses(library, OPENMP_FUNCTIONS)) if is_there else ()


class _Strided(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Shaped(NamedTuple):
    """A part's layouts at one set of sizes, in plain numbers."""

    expected: list[tuple[int, str, torch.dtype, _Strided]]
    outputs: list[int | tuple[torch.dtype, _Strided]]
    results: list[int | tuple[int, _Strided | None, int, torch.dtype]]


class CompiledPart:
    def __init__(self, part: Part, settings: Settings, is_training: bool) -> None:
        self._part, self._settings, self._is_training = part, settings, is_training
        graph = part.source.graph
        self._symbols = [part.symbols[symbol] for symbol in graph.symbols]
        self._scalars = [n for n, x in zip(part.inputs, graph.inputs, strict=False) if not x.rank]
        kept = {x.base for x in part.results if isinstance(x, View)} | {n for n, _ in part.copies}
        self._droppable = {index: n for index, n in enumerate(part.inputs) if n not in kept}
        self._programs: dict[tuple[int, ...], tuple[list[int], Program, _Uses]] = {}
        self._shaped = lru_cache(_KEPT_SHAPES)(self._shape)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return CompiledPart, (self._part, self._settings, self._is_training)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        part, tensors = self._part, arguments.copy()
        arguments.clear()
        sizes = tuple(
            tensors[n] if way is None else getattr(tensors[n], way)(axis) for n, way, axis in self._symbols
        )
        shaped = self._shaped(sizes)
        for n in self._scalars:
            if isinstance(tensors[n], float):
                tensors[n] = torch.tensor(tensors[n], dtype=torch.float64, device=_CPU)
        for n, name, dtype, layout in shaped.expected:
            tensors[n] = _conforming(tensors[n], name, dtype, layout)
        if shaped.outputs:
            first = len(tensors)
            tensors += [tensors[x] if isinstance(x, int) else _empty(*x) for x in shaped.outputs]
            self._run(sizes, tensors, first)
        for target, source in part.copies:
            tensors[target].detach().copy_(tensors[source])
        return [x if isinstance(x, int) else _view(tensors[x[0]], *x[1:]) for x in shaped.results]

    def _run(self, sizes: Sequence[int], tensors: list[Any], first_output: int) -> None:
        part, (program, last_uses) = self._part, self._program([tensors[n] for n in self._part.frozen])
        inputs = [*(tensors[n].data_ptr() for n in part.inputs), 0]
        if part.is_random:
            key = torch.empty(2, dtype=torch.int64, device=_CPU).random_()
            inputs.append(key.data_ptr())
        machine, _ = taken = program._take_machine()
        assert isinstance(machine, CpuMachine)
        uses, dropped = last_uses.copy(), 0

        def drop_finished(instruction: int) -> None:
            """A backward frees each activation as soon as it is done with it."""
            nonlocal dropped
            while uses and uses[-1][0] < instruction:
                if (n := self._droppable.get(uses.pop()[1])) is not None:
                    dropped += tensors[n].nbytes
                    tensors[n] = None
            # The arena cannot use the holes that this leaves in the heap, so a large one needs them returned.
            if self._is_training and dropped >= machine.held > _TRIMMING_BYTES:
                dropped = 0
                trim_heap()

        machine.threads, machine.openmp, machine.paused = torch.get_num_threads(), _openmp(), drop_finished
        machine.run_main([*sizes, *inputs, *(x.data_ptr() for x in tensors[first_output:])])
        machine.paused = None  # which holds the tensors
        # Were they kept, the arenas of a forward and of its backward would add to the step's peak.
        if self._settings.profile or not (self._is_training and machine.held > KEPT_BYTES):
            program._idle.append(taken)

    def _shape(self, sizes: tuple[int, ...]) -> _Shaped:
        part = self._part
        values = dict(zip(part.source.graph.symbols, sizes, strict=True))

        def numbers(layout: Layout) -> _Strided:
            return _Strided(
                *(tuple(evaluate(x, values) for x in dims) for dims in (layout.shape, layout.strides))
            )

        return _Shaped(
            [(n, name, dtype, numbers(layout)) for n, name, dtype, layout in part.expected],
            [x if isinstance(x, int) else (x[0], numbers(x[1])) for x in part.outputs],
            [
                (x.base, numbers(x.layout) if x.layout else None, evaluate(x.offset, values), x.dtype)
                if isinstance(x, View)
                else evaluate(x, values)
                for x in part.results
            ],
        )

    def _program(self, weights: list[Any]) -> tuple[Program, _Uses]:
        """Modules of one class share a graph, so each set of frozen weights has a program of its own."""
        key = tuple(map(id, weights))
        state = [number for x in weights for number in (x.data_ptr(), 0 if x.is_inference() else x._version)]
        if (found := self._programs.get(key)) is None or found[0] != state:
            for weight in weights if found is None else ():
                weakref.finalize(weight, self._programs.pop, key, None).atexit = False
            program = self._build(weights)
            found = self._programs[key] = state, program, _last_uses(program)
        return found[1:]

    def _build(self, weights: list[Any]) -> Program:
        source = self._part.source

        def weight(n: int) -> Array:
            if n >= len(weights):
                return source.weight(n)
            memory = weights[n].as_strided((weights[n].numel(),), (1,))
            return array_of(memory).reshape(source.graph.weights[n].shape)

        settings = self._settings
        program = Program(
            compile_source(
                replace(source, weight=weight), verify=settings.verify, local_fallback=settings.local_fallback
            )
        )
        if not settings.profile:
            return program
        from farm.client.torch.profiles import profiled

        return profiled(program, source.title)


def _last_uses(program: Program) -> _Uses:
    """Each input's last instruction, and its position. The latest is first. A loop leaves none known."""
    routine, opcodes = program._bundle.plan.main, program._executable.code[::4]
    if any(isinstance(x, Jump) for x in routine.instructions):
        return []
    launches = zip((n for n, x in enumerate(opcodes) if x == Opcode.LAUNCH), routine.launches, strict=True)
    last = {b.index: n for n, x in launches for b in (*x.inputs, *x.outputs) if b.space is Space.INPUT}
    return sorted(((n, index) for index, n in last.items()), reverse=True)


def _empty(dtype: torch.dtype, layout: _Strided) -> Any:
    tensor = torch.empty_strided(*layout, dtype=dtype, device=_CPU)
    # Faulting in small pages takes longer than most kernels take to fill them.
    spare_page_faults(tensor.data_ptr(), tensor.nbytes)
    return tensor


def _conforming(tensor: Any, name: str, dtype: torch.dtype, layout: _Strided) -> Any:
    """The tensor, or else a copy whose memory is as the kernels were told."""
    if tensor.dtype is not dtype or tensor.shape != layout.shape or not tensor.is_cpu:
        raise FarmError(
            f'"{name}" is {tensor.dtype}{list(tensor.shape)} on {tensor.device}, '
            f"but was traced as {dtype}{list(layout.shape)} on cpu",
            hint="check any custom op's fake function, and any hooks on saved tensors",
        )
    strides = tensor.stride()
    is_alike = strides == layout.strides or all(
        size < 2 or step == other for size, step, other in zip(*layout, strides, strict=True)
    )
    if is_alike and not (
        tensor._is_zerotensor() or tensor.is_neg()
    ):  # whose memory does not hold their values
        return tensor
    # Along an expanded axis, one element stands for all.
    first = tuple(slice(None if step else 1) for step in layout.strides)
    (copy := _empty(dtype, layout))[first] = tensor[first]
    return copy


def _view(base: Any, layout: _Strided | None, offset: int, dtype: torch.dtype) -> Any:
    if layout is None:
        return base
    view = base.as_strided(*layout, base.storage_offset() + offset)
    return view if dtype == base.dtype else view.view(dtype)
