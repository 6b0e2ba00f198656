"""Functions: ops that the model itself, or the onnx package, defines in terms of other ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    defs,
    helper,
)
from onnx.shape_inference import InferenceError

from farm.errors import FarmError
from farm.formats.onnx.legacy import MODERN_OPSET
from farm.formats.onnx.nodes import op_of, subgraphs
from farm.formats.onnx.tensors import code_of
from farm.ir import Node


class LocalFunctions:
    """The functions that a model defines itself."""

    def __init__(self, model: ModelProto) -> None:
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}

    def called_by(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))


@lru_cache(maxsize=1024)
def defining_schema(op: str, opset: int) -> Any:
    """The schema of a standard op that the onnx package has a body for, and otherwise None."""
    try:
        domain, _, name = op.rpartition(".")
        schema: Any = defs.get_schema(name, opset if domain else max(opset, MODERN_OPSET), domain)
    except (defs.SchemaError, TypeError):  # protobuf gives bytes for what is not UTF-8
        return None
    return schema if schema.has_function or schema.has_context_dependent_function else None


def standard_body(node: NodeProto, opset: int, operands: Sequence[Node | None]) -> FunctionProto:
    """The onnx package's definition of a node's op, which may depend on its attributes and operand types."""
    schema = defining_schema(op_of(node), opset)
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions))
    if not schema.min_input <= len(operands) <= schema.max_input:
        raise FarmError(
            f"the number of operands is {len(operands)}, and must be {schema.min_input} to {schema.max_input}"
        )
    for position, operand in enumerate(operands[: schema.min_input]):
        if operand is None:
            raise FarmError(f"operand {position} is left out, but is not optional")
    if schema.has_context_dependent_function:
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), [_type_message(x) for x in operands]
            )
        except (InferenceError, RuntimeError, ValueError) as error:
            raise FarmError(str(error)) from None
    else:
        data = schema.get_function_with_opset_version(version)
    body = FunctionProto.FromString(data)
    if not body.node:
        raise FarmError("ONNX does not define it for these attributes and operands")
    body.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    return body


def bound_nodes(function: FunctionProto, call: NodeProto) -> Sequence[NodeProto]:
    """The function's nodes, with the call's attributes in place of the references to them."""
    copy = GraphProto(node=function.node)
    _bind(copy, {x.name: x for x in (*function.attribute_proto, *call.attribute)})
    return copy.node


def _bind(graph: GraphProto, given: Mapping[str, AttributeProto]) -> None:
    for node in graph.node:
        for subgraph in subgraphs(node):
            _bind(subgraph, given)
        for position, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[position]


def _type_message(x: Node | None) -> bytes:
    if x is None:
        return b""
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return helper.make_tensor_type_proto(code_of(x.dtype), shape).SerializeToString()
