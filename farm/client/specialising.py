"""ONNX models that can be compiled only once their inputs are seen."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
from onnx import ModelProto, numpy_helper

from farm.formats.folding import DependsOnInput
from farm.formats.onnx.nodes import given_inputs
from farm.ir import Array
from farm.runtime.program import Program

Compiled = TypeVar("Compiled")
_KEPT_PROGRAMS = 4  # each has its own copy of the weights


def unranked_inputs(model: ModelProto) -> list[str]:
    """The tensors among its inputs whose number of axes it does not declare."""
    tensors = (x for x in given_inputs(model) if x.type.HasField("tensor_type"))
    return [x.name for x in tensors if not x.type.tensor_type.HasField("shape")]


def specialise(
    model: ModelProto, given: Mapping[str, Array], compile: Callable[[ModelProto], Compiled]
) -> tuple[Compiled, dict[str, Array]]:
    """Compile it for the inputs' ranks, with as few as possible of them made constant, and say which."""
    copy, unranked = ModelProto(), unranked_inputs(model)
    copy.CopyFrom(model)
    for x in copy.graph.input:
        if x.name in unranked and x.name in given:
            x.type.tensor_type.shape.SetInParent()
            for _ in range(np.ndim(given[x.name])):
                x.type.tensor_type.shape.dim.add()
    constants: dict[str, Array] = {}
    while True:
        try:
            return compile(copy), constants
        except DependsOnInput as error:
            if (name := error.input) not in given or name in constants:
                raise
            constants[name] = np.array(given[name])
            copy.graph.initializer.append(numpy_helper.from_array(constants[name], name))


class Specialiser:
    """An input that a shape or an axis depends on is compiled in, and again whenever its value changes.

    So is the rank of an input that declares none.
    """

    def __init__(self, model: ModelProto, compile: Callable[[ModelProto], Program]) -> None:
        self._model, self._compile, self._unranked = model, compile, unranked_inputs(model)
        self._programs: list[tuple[list[int], Program, dict[str, Array]]] = []

    def program_for(self, given: Mapping[str, Array]) -> tuple[Program, dict[str, Array]]:
        """The program, and the inputs that it still takes."""
        ranks = [np.ndim(given.get(name, 0)) for name in self._unranked]
        fitting = (
            kept
            for kept in self._programs
            if kept[0] == ranks and all(_is_same(given[name], x) for name, x in kept[2].items())
        )
        if not (found := next(fitting, None)):
            found = ranks, *specialise(self._model, given, self._compile)
            self._programs = [found, *self._programs][:_KEPT_PROGRAMS]
        _, program, constants = found
        return program, {name: x for name, x in given.items() if name not in constants}


def _is_same(given: Array, constant: Array) -> bool:
    return np.asarray(given).dtype == constant.dtype and np.array_equal(given, constant)
