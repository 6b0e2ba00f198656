"""Reading a whole model: its opset, its inputs and their dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx import ModelProto, ValueInfoProto, defs

from farm.errors import FarmError, located
from farm.formats.builder import Builder, build_source
from farm.formats.input_dims import bind_dims
from farm.formats.lists import as_tensor
from farm.formats.onnx.call import Attempt
from farm.formats.onnx.converters import CONVERTERS
from farm.formats.onnx.functions import LocalFunctions
from farm.formats.onnx.importer import GraphImporter
from farm.formats.onnx.narrow import refuse_narrow
from farm.formats.onnx.nodes import given_inputs, needed_nodes, opset_of
from farm.formats.onnx.support import check_supported
from farm.formats.onnx.tensors import Storage, dtype_of
from farm.formats.onnx.wire import parse_model
from farm.formats.selection import wanted_outputs
from farm.formats.source import Dims, Options, Source
from farm.ir import Node, Shape, TensorType, parameter
from farm.ir.types import MAX_RANK

OLDEST_OPSET = 1


def read_model(input: Path | ModelProto, dims: Dims, options: Options) -> Source:
    model, spans = parse_model(input) if isinstance(input, Path) else (input, {})
    storage = Storage(input if isinstance(input, Path) else None)
    if not model.graph.output:
        raise FarmError("the ONNX model has no graph, or its graph has no outputs")
    opset = _opset_of(model)
    inputs = given_inputs(model)
    output_names = wanted_outputs([x.name for x in inputs], [x.name for x in model.graph.output], options)
    # What the chosen outputs do not need is not read, so it may even be unsupported.
    nodes = model.graph.node if options.outputs is None else needed_nodes(model.graph.node, output_names)
    check_supported(model, nodes, output_names, opset, CONVERTERS)

    def convert(builder: Builder, shapes: Mapping[str, Shape]) -> tuple[list[Node], list[Node]]:
        attempt = Attempt(builder, storage, options.exact)
        importer = GraphImporter(LocalFunctions(model), attempt, opset)
        given, outputs = [], []
        for x in inputs:
            with located(place=f'input "{x.name}"'):
                type = TensorType(dtype_of(x.type.tensor_type.elem_type), shapes[x.name])
                given.append(parameter(type, x.name))
                importer.define(x.name, given[-1])
        results = importer.convert_nodes(model.graph, nodes, output_names, spans)
        for name, result in zip(output_names, results, strict=True):
            with located(place=f'output "{name}"'):
                outputs.append(as_tensor(result))
                refuse_narrow(outputs[-1])
        return given, outputs

    bound = bind_dims({x.name: _declared_shape(x, dims) for x in inputs}, dims)
    source = build_source(convert, bound, output_names, has_state=bool(options.state), size=len(nodes))
    return replace(source, data_files=storage.opened)


def _opset_of(model: ModelProto) -> int:
    if not model.opset_import:
        raise FarmError("the ONNX model is truncated, or does not say which opset it uses")
    # A model that only calls its own functions need not import the standard ops.
    opset = opset_of(model.opset_import) or defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        raise FarmError(f"it uses opset {opset}; the oldest supported is {OLDEST_OPSET}")
    return opset


def _declared_shape(input: ValueInfoProto, dims: Dims) -> list[int | str | None]:
    if not input.type.tensor_type.HasField("shape"):
        axes = [n for n in range(MAX_RANK) if f"{input.name}.{n}" in dims]
        if not axes:
            raise FarmError(
                "it is not a tensor with a known number of axes",
                place=f'input "{input.name}"',
                hint=f"give its last axis a size or a range, as in --dim {input.name}.1=0:4096 for two axes",
            )
        return [None] * (axes[-1] + 1)
    # Exporters also write -1 and "?" for a dimension that is unknown and unrelated to any other.
    return [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (None if dim.dim_param in ("", "?") else str(dim.dim_param))
        for dim in input.type.tensor_type.shape.dim
    ]
