"""Turning a model into a graph."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from onnx import ModelProto, ValueInfoProto, defs

from farm.errors import FarmError, located
from farm.formats.constraints import settled
from farm.formats.input_dims import bind_dims
from farm.formats.onnx.call import Constants
from farm.formats.onnx.converters import CONVERTERS
from farm.formats.onnx.functions import opset_of
from farm.formats.onnx.importer import GraphImporter
from farm.formats.onnx.support import Library
from farm.formats.onnx.tensors import Storage, dtype_of
from farm.formats.onnx.wire import parse_model
from farm.formats.run_time_sizes import RunTime, with_run_time
from farm.formats.source import Dims, Source
from farm.ir import Graph, Shape, TensorType, parameter, topological_order
from farm.ir.types import Unequal

OLDEST_OPSET = 7  # before it, broadcasting followed other rules


def read_model(input: Path | ModelProto, dims: Dims) -> Source:
    if isinstance(input, Path):
        return _Reader(*parse_model(input), Storage(input)).read(dims)
    if not isinstance(input, ModelProto):
        raise FarmError(f"an input must be a path, an onnx.ModelProto or a dict, not {type(input).__name__}")
    return _Reader(input, {}, Storage(None)).read(dims)


class _Reader:
    def __init__(self, model: ModelProto, spans: Mapping[int, range], storage: Storage) -> None:
        self.graph, self.spans, self.storage = model.graph, spans, storage
        if not self.graph.output:
            raise FarmError("the ONNX model has no graph, or its graph has no outputs")
        self.opset = _opset_of(model)
        self.library = Library(CONVERTERS, model, self.opset)
        initialised = {tensor.name for tensor in self.graph.initializer}
        self.inputs = [x for x in self.graph.input if x.name not in initialised]

    def read(self, dims: Dims) -> Source:
        bound = bind_dims({x.name: _declared_shape(x) for x in self.inputs}, dims)
        try:
            graph, constants = settled(self._build, bound)
        except Unequal:
            # `table[past : past + seq]` is `seq` long only under a limit on a sum, which no range expresses.
            graph, constants = settled(partial(self._build, slices_fit=True), bound)
        loaders = [constants.weights[weight] for weight in graph.weights]
        return Source(
            graph, tuple(x.name for x in self.graph.output), lambda n: loaders[n](), False, bound.names
        )

    def _build(self, shapes: Mapping[str, Shape], slices_fit: bool = False) -> tuple[Graph, Constants]:
        return with_run_time(partial(self._convert, shapes, slices_fit))

    def _convert(
        self, shapes: Mapping[str, Shape], slices_fit: bool, run_time: RunTime
    ) -> tuple[Graph, Constants]:
        constants = Constants(self.storage, run_time)
        scope = GraphImporter(self.library, constants, self.opset, slices_fit=slices_fit)
        for x in self.inputs:
            with located(place=f'input "{x.name}"'):
                type = TensorType(dtype_of(x.type.tensor_type.elem_type), shapes[x.name])
                scope.define(x.name, parameter(type, x.name))
        inputs = tuple(scope.look_up(x.name) for x in self.inputs)
        outputs = tuple(scope.convert_graph(self.graph, self.spans))
        effects = tuple(run_time.effects)
        weights = tuple(x for x in topological_order(effects + outputs) if x in constants.weights)
        return Graph(inputs, outputs, weights, effects=effects), constants


def _opset_of(model: ModelProto) -> int:
    if not model.opset_import:
        raise FarmError("the ONNX model is truncated, or does not say which opset it uses")
    # A model that only calls its own functions need not import the standard ops.
    opset = opset_of(model.opset_import) or defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        raise FarmError(f"it uses opset {opset}; the oldest supported is {OLDEST_OPSET}")
    return opset


def _declared_shape(input: ValueInfoProto) -> list[int | str | None]:
    if not input.type.tensor_type.HasField("shape"):
        raise FarmError("it is not a tensor with a known number of axes", place=f'input "{input.name}"')
    # Exporters also write -1 and "?" for a dimension that is unknown and unrelated to any other.
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (None if dim.dim_param in ("", "?") else str(dim.dim_param))
        for dim in input.type.tensor_type.shape.dim
    ]
