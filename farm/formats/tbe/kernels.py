"""Translating between a TBE fusion and an AKG graph kernel. The two formats have the same op names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import replace

from farm.errors import FarmError
from farm.formats.akg.document import GraphKernel, Operation, Tensor, flattened
from farm.formats.tbe.document import CAST_CODES, Attribute, Compute, Descriptor, Fusion
from farm.formats.tbe.ports import Port, ports_of

# AKG's name for each attribute that TBE spells differently.
_ATTRIBUTES = {"axes": "axis", "concat_dim": "axis"}
_OPTIONAL_UP_TO = {"Conv2D": 4, "MatMul": 4, "BatchMatMul": 3}  # operand counts, with bias and offset
_DTYPES = {bool: "bool", int: "int32", float: "float32", str: "str"}
_TO_NHWC, _TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")


def to_kernel(fusion: Fusion, ports: Mapping[str, Port]) -> GraphKernel:
    """A graph kernel with the same ops, on the logical tensors: device formats are left out."""
    inputs = [_tensor(x) for x in fusion.inputs]
    for tensor, x in zip(inputs, fusion.inputs, strict=True):
        if x.range:
            dynamic_axes = ports[x.name].dynamic_axes
            tensor.range = [
                x.range[dynamic_axes[axis]] if axis in dynamic_axes else (1 if dim == -1 else dim, dim)
                for axis, dim in enumerate(x.ori_shape)
            ]
    return GraphKernel([*map(_tensor, fusion.outputs)], [inputs], [*map(_operation, fusion.nodes)])


def _tensor(x: Descriptor) -> Tensor:
    format = "NHWC" if x.ori_format == "NHWC" else "DefaultFormat"
    return Tensor(
        x.name, x.data_type, x.ori_shape, format, value=x.const_value, symbolic_shape=x.symbolic_shape
    )


def _operation(node: Compute) -> Operation:
    given = [x for x in node.operands if x]
    if None in node.operands[: len(given)]:
        message = f"operand {node.operands.index(None)} is left out, but a later one is given"
        raise FarmError(message, place=f'op "{node.name}" ({node.type})')
    attributes = {_ATTRIBUTES.get(x.name, x.name): x.value for x in node.attrs if x.value is not None}
    return Operation(node.type, [*map(_tensor, node.results)], [[*map(_tensor, given)]], attributes)


def to_stored_kernel(fusion: Fusion) -> GraphKernel:
    """A graph kernel on the tensors as they are stored, with a TransData for each change of format."""
    ports = ports_of(fusion)
    kernel = to_kernel(fusion, ports)
    inputs, outputs = flattened(kernel.input_desc), kernel.output_desc
    stored = {
        x.tensor_name: Tensor(x.tensor_name, x.data_type, list(port.shape), port.format, x.shape)
        for x in (*inputs, *outputs)
        if (port := ports[x.tensor_name]).format != "ND"
    }

    def logical(x: Tensor) -> Tensor:
        return replace(x, tensor_name=f"{x.tensor_name}.logical") if x.tensor_name in stored else x

    steps = [_change(stored[x.tensor_name], logical(x)) for x in inputs if x.tensor_name in stored]
    for op in kernel.op_desc:
        operands, results = [*map(logical, flattened(op.input_desc))], [*map(logical, op.output_desc)]
        if op.name == "Conv2D" and op.arguments()[1].get("format") != "NHWC":
            name = results[0].tensor_name
            *turned, result = (_as_nhwc(x, f"{name}.{n}") for n, x in enumerate((*operands, results[0])))
            steps += map(partial(_transpose, _TO_NHWC), operands, turned)
            steps += [
                Operation(op.name, [result], [turned], op.attr),
                _transpose(_TO_NCHW, result, results[0]),
            ]
        else:
            steps.append(Operation(op.name, results, [operands], op.attr))
    steps += [_change(logical(x), stored[x.tensor_name]) for x in outputs if x.tensor_name in stored]
    inputs, outputs = ([stored.get(x.tensor_name, x) for x in side] for side in (inputs, outputs))
    return GraphKernel(outputs, [inputs], steps)


def _change(source: Tensor, target: Tensor) -> Operation:
    return Operation(
        "TransData", [target], [[source]], {"src_format": source.format, "dst_format": target.format}
    )


def _as_nhwc(x: Tensor, name: str) -> Tensor:
    return Tensor(name, x.data_type, [*x.shape[:1], *x.shape[2:], *x.shape[1:2]])


def _transpose(permutation: list[int], source: Tensor, target: Tensor) -> Operation:
    return Operation("Transpose", [target], [[source]], {"perm": permutation})


def from_kernel(kernel: GraphKernel) -> Fusion:
    """A fusion with the same ops. AKG computes on stored tensors, so only a TransData's get a format."""
    laid_out = {
        x.tensor_name: x
        for op in kernel.op_desc
        if op.name == "TransData"
        for x in (*flattened(op.input_desc), *op.output_desc)
        if x.ori_shape and x.format not in (None, "DefaultFormat")
    }

    def describe(x: Tensor) -> Descriptor:
        shape = x.shape or [1]
        logical, format = shape, "NCHW" if len(shape) == 4 else "ND"
        if stored := laid_out.get(x.tensor_name):
            logical, format = stored.ori_shape or logical, stored.format or format
        values = x.value if isinstance(x.value, list) or x.value is None else [x.value]
        return Descriptor(
            x.tensor_name, x.data_type, shape, logical, format, "NCHW", values, x.range, x.symbolic_shape
        )

    nodes = [_compute(op, describe) for op in kernel.op_desc]
    made = {x.name for node in nodes for x in node.results}
    outputs = [describe(x) for x in kernel.output_desc if x.tensor_name in made]
    return Fusion([*map(describe, flattened(kernel.input_desc))], nodes, outputs)


def _compute(op: Operation, describe: Callable[[Tensor], Descriptor]) -> Compute:
    tensors, attributes = op.arguments()
    results = [*map(describe, op.output_desc)]
    if op.name == "Cast":
        attributes = {"dst_type": CAST_CODES.get(results[0].data_type, results[0].data_type)}
    elif op.name == "Conv2D":
        attributes |= {"format": "NHWC", "groups": 1}  # AKG's Conv2D is always so, whatever it says
    absent = [None] * (_OPTIONAL_UP_TO.get(op.name, 0) - len(tensors))
    attrs = [Attribute(name, _dtype(value), value) for name, value in attributes.items()]
    function = _WORD_START.sub("_", op.name).lower()
    return Compute(op.name, results[0].name, function, [*map(describe, tensors), *absent], results, attrs)


def _dtype(value: Any) -> str:
    if isinstance(value, list):
        return f"list_{_dtype(value[0] if value else 0)}"
    return _DTYPES.get(type(value), "str")
