"""What a model says of itself, in ONNX Runtime's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from farm.formats.onnx.nodes import given_inputs
from farm.runtime.interface import TensorInfo


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def copy_of(other: NodeArg) -> NodeArg:
        """Programs edit the shape that they are given."""
        return NodeArg(other.name, other.type, list(other.shape))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Declarations(NamedTuple):
    inputs: list[NodeArg]
    outputs: list[NodeArg]
    metadata: ModelMetadata


def declared_dtype(value: ValueInfoProto) -> np.dtype[Any] | None:
    code = value.type.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def declarations(
    model: ModelProto, dims: Mapping[str, int], compiled: Mapping[str, TensorInfo]
) -> Declarations:
    """`compiled` has the program's outputs, which complete what the model leaves out."""
    inputs = [_argument(x, dims) for x in given_inputs(model)]
    names = {dim for x in inputs for dim in x.shape}
    outputs = []
    for value in model.graph.output:
        output = _argument(value, dims)
        if found := compiled.get(value.name):
            known = [x if isinstance(x, int) or x in names else None for x in found.shape]
            declared = output.shape if len(output.shape) == len(known) else known
            shape = [
                a if isinstance(a, int) or b is None else b for a, b in zip(known, declared, strict=True)
            ]
            output = NodeArg(value.name, _type(helper.np_dtype_to_tensor_dtype(found.dtype)), shape)
        outputs.append(output)
    graph, properties = model.graph, {x.key: x.value for x in model.metadata_props}
    texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
    return Declarations(inputs, outputs, ModelMetadata(*texts, model.model_version, properties))


def _argument(value: ValueInfoProto, dims: Mapping[str, int]) -> NodeArg:
    tensor = value.type.tensor_type
    shape: list[int | str | None] = [
        x.dim_value
        if x.HasField("dim_value") and x.dim_value >= 0
        else dims.get(x.dim_param, x.dim_param or None)
        for x in tensor.shape.dim
    ]
    return NodeArg(value.name, _type(tensor.elem_type), shape)


def _type(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code).lower()})"
