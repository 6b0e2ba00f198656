"""Calling a compiled part on PyTorch's tensors, by their addresses. It is built by its first call."""

from __future__ import annotations

import ctypes
import weakref
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import torch

from farm.client.compilation import compile_source
from farm.formats.torch.graphs import Part, View
from farm.formats.torch.layouts import Layout
from farm.formats.torch.tracer import array_of
from farm.ir import Array, Dim
from farm.ir.dims import evaluate
from farm.runtime.abi import OPENMP_FUNCTIONS
from farm.runtime.libc import function_addresses
from farm.runtime.program import Program

_KEPT_SHAPES = 256


@cache
def _team() -> tuple[int | None, ...]:
    """PyTorch's OpenMP, whose threads run our loops too. Two pools would spin on each other's cores."""
    library = ctypes.CDLL(torch._C.__file__)
    is_there = all(hasattr(library, name) for name in OPENMP_FUNCTIONS)
    return tuple(function_addresses(library, OPENMP_FUNCTIONS)) if is_there else ()


class CompiledPart:
    def __init__(self, part: Part, *, verify: bool, profile: bool) -> None:
        self._part, self._verify, self._profile = part, verify, profile
        graph = part.source.graph
        self._symbols = [part.symbols[symbol] for symbol in graph.symbols]
        self._numbers = [n for n, x in zip(part.inputs, graph.inputs, strict=False) if not x.rank]
        self._programs: dict[tuple[int, ...], tuple[list[int], Program]] = {}
        self._shaped = lru_cache(_KEPT_SHAPES)(self._shape)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        part, tensors = self._part, arguments.copy()
        arguments.clear()
        sizes = tuple(
            tensors[n] if way is None else getattr(tensors[n], way)(axis) for n, way, axis in self._symbols
        )
        outputs, results = self._shaped(sizes)
        for n in self._numbers:
            if isinstance(tensors[n], float):
                tensors[n] = torch.tensor(tensors[n], dtype=torch.float64, device="cpu")
        if outputs:
            program, first = self._program(tensors), len(tensors)
            tensors += [
                tensors[x] if isinstance(x, int) else torch.empty_strided(*x[:2], dtype=x[2], device="cpu")
                for x in outputs
            ]
            inputs = [*(tensors[n].data_ptr() for n in part.inputs), 0]
            if part.is_random:
                key = torch.empty(2, dtype=torch.int64, device="cpu").random_()
                inputs.append(key.data_ptr())
            addresses = [*sizes, *inputs, *(x.data_ptr() for x in tensors[first:])]
            program._run_at(addresses, torch.get_num_threads(), _team())
        for target, source in part.copies:
            tensors[target].detach().copy_(tensors[source])
        return [
            x if isinstance(x, int) else tensors[x[0]] if x[1] is None else _view(tensors[x[0]], *x[1:])
            for x in results
        ]

    def _shape(self, sizes: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
        """The part's outputs and results at these sizes, in plain numbers."""
        values = dict(zip(self._part.source.graph.symbols, sizes, strict=True))

        def number(dim: Dim) -> int:
            return evaluate(dim, values)

        def numbers(layout: Layout) -> tuple[list[int], list[int]]:
            return list(map(number, layout.shape)), list(map(number, layout.strides))

        outputs = [x if isinstance(x, int) else (*numbers(x[1]), x[0]) for x in self._part.outputs]
        results = [
            (x.base, x.layout and numbers(x.layout), number(x.offset), x.dtype)
            if isinstance(x, View)
            else number(x)
            for x in self._part.results
        ]
        return outputs, results

    def _program(self, arguments: list[Any]) -> Program:
        """Modules of one class share a graph, so each set of frozen weights has a program of its own."""
        weights = [arguments[n] for n in self._part.frozen]
        key = tuple(map(id, weights))
        state = [number for x in weights for number in (x.data_ptr(), 0 if x.is_inference() else x._version)]
        if (found := self._programs.get(key)) is None or found[0] != state:
            if found is None and weights:
                weakref.finalize(weights[0], self._programs.pop, key, None)
            found = self._programs[key] = state, self._build(weights)
        return found[1]

    def _build(self, weights: list[Any]) -> Program:
        source = self._part.source

        def weight(n: int) -> Array:
            if n >= len(weights):
                return source.weight(n)
            return array_of(weights[n].as_strided((weights[n].numel(),), (1,))).reshape(
                source.graph.weights[n].shape
            )

        program = Program(compile_source(replace(source, weight=weight), verify=self._verify))
        if self._profile:
            from farm.client.torch.profiles import profiled

            return profiled(program, source.title)
        return program


def _view(base: Any, layout: tuple[list[int], list[int]], offset: int, dtype: torch.dtype) -> Any:
    view = base.as_strided(*layout, base.storage_offset() + offset)
    return view if dtype == base.dtype else view.view(dtype)
