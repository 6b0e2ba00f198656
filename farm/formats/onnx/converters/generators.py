"""Ops that make a tensor without reading another's elements."""

from __future__ import annotations

import math

import numpy as np
from onnx import numpy_helper

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, as_node
from farm.ir import DType, Node
from farm.ir.dims import ceil_divide, maximum

CONVERTERS: Table = Converters()


@CONVERTERS.add("Constant")
def constant(call: Call) -> Node:
    name = call.node.output[0]
    if call.has("value"):
        return call.attempt.constant(call.tensor("value"), name)
    for attribute, get, dtype in (
        ("value_int", call.integer, np.int64),
        ("value_ints", call.ints, np.int64),
        ("value_float", call.real, np.float32),
        ("value_floats", call.reals, np.float32),
    ):
        if call.has(attribute):
            return call.attempt.constant(numpy_helper.from_array(np.array(get(attribute), dtype)), name)
    raise FarmError("only dense tensors of numbers are supported")


@CONVERTERS.add("ConstantOfShape")
def constant_of_shape(call: Call, shape: Node) -> Node:
    fill = ops.constant(0, DType.FLOAT32)
    if call.has("value"):
        value = call.attempt.constant(call.tensor("value"), "value")
        fill = ops.constant(call.scalar("value", value), value.dtype)
    return ops.broadcast(fill, call.dims("shape", shape))


@CONVERTERS.add("Shape")
def shape(call: Call, x: Node) -> Node:
    dims = x.shape[call.integer("start", 0) : call.integer("end", x.rank)]
    if not dims:
        return ops.Iota(0)()
    return ops.Concat(0)(*(ops.reshape(ops.dim_value(dim, DType.INT64), (1,)) for dim in dims))


@CONVERTERS.add("Size")
def size(call: Call, x: Node) -> Node:
    return ops.dim_value(x.type.size, DType.INT64)


@CONVERTERS.add("Range")
def arange(call: Call, start: Node, limit: Node, delta: Node) -> Node:
    dtype = ops.common_dtype((start.type, limit.type, delta.type), ops.NUMBERS)
    start, limit, delta = (ops.reshape(x, ()) for x in (start, limit, delta))
    first, last, step = (
        call.value(x).item() if call.builder.can_fold(x) else None for x in (start, limit, delta)
    )
    if isinstance(step, int | float) and not (step and math.isfinite(step)):
        raise FarmError(f"cannot count in steps of {step}")
    # In float64 the product is exact, so a value does not depend on whether it is fused into the sum.
    start, limit, delta = (
        ops.cast(x, DType.FLOAT64 if dtype.is_float else DType.INT64) for x in (start, limit, delta)
    )
    if isinstance(step, int) and first is not None and last is not None:
        count = maximum(ceil_divide((last - first) * step, step * step), 0)
    else:
        count = call.builder.as_dim(range_length(start, limit, delta), call.name)
    values = ops.cast(ops.Iota(count)(), start.dtype)
    scaled = values if step == 1 else values * (step if isinstance(step, int | float) else delta)
    return ops.cast(scaled if first == 0 else scaled + start, dtype)


def range_length(first: Node, last: Node, step: Node) -> Node:
    """The length of `range(first, last, step)`."""
    if step.dtype.is_float:
        count = ops.cast(ops.Ceil((last - first) / step), DType.INT64)
    else:
        count = (last - first + ops.where(step < 0, step + 1, step - 1)) / step
    return ops.Maximum(count, as_node(0))
