"""Reading a tensor's bits as another type."""

from __future__ import annotations

from farm import ops
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.tensors import dtype_of
from farm.ir import Node

CONVERTERS: Table = Converters()


@CONVERTERS.add("BitCast")
def bit_cast(call: Call, x: Node) -> Node:
    dtype = dtype_of(call.integer("to"))
    if dtype.size == x.dtype.size and not (dtype.is_float or x.dtype.is_float):
        return ops.cast(x, dtype)  # which keeps an integer's bits, and lets sizes fold
    return x if dtype is x.dtype else ops.BitCast(x.dtype, dtype)(x)
