"""Restating a node of an opset before 7 as the converters expect it.

`onnx.version_converter` does not serve: it refuses symbolic sizes and several ops, and it aligns a broadcast
operand with axis 0, whichever axis the node names. Here the operands' ranks are known.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, TensorProto, helper

from farm import ops
from farm.errors import FarmError
from farm.formats.onnx.nodes import op_of
from farm.ir import DType, Node

MODERN_OPSET = 7  # from which operands broadcast as in NumPy

_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")


def modernised(
    node: NodeProto, operands: Sequence[Node | None], opset: int
) -> tuple[NodeProto, Sequence[Node | None]]:
    if opset >= MODERN_OPSET:
        return node, operands
    old = {x.name: helper.get_attribute_value(x) for x in node.attribute}
    new: dict[str, Any] = {}
    match op_of(node), operands, old:
        case op, [Node() as a, Node() as b], {"broadcast": 1, "axis": int(axis)} if op in _BINARY:
            operands = [a, _aligned(b, a, axis)]
        case "PRelu", [Node() as x, Node(rank=1) as slope], _ if x.rank > 1:
            operands = [x, _aligned(slope, x, 1)]
        case "Dropout", [Node() as x], _ if not old.get("is_test"):
            operands = [x, ops.constant(old.get("ratio", 0.5), DType.FLOAT32), ops.constant(1, DType.BOOL)]
        case "Reshape", [Node() as x], {"shape": list(shape)}:
            operands = [x, _vector([ops.constant(size, DType.INT64) for size in shape])]
        case "Tile", [Node() as x, Node() as tiles, Node() as axis], _:
            tiles, axis = (ops.cast(ops.reshape(y, ()), DType.INT64) for y in (tiles, axis))
            numbers = _vector([ops.constant(n, DType.INT64) for n in range(x.rank)])
            operands = [x, ops.where(ops.Equal(numbers, axis), tiles, 1)]
        case "Split", [Node() as x, Node() as lengths], _:
            operands = [x, ops.cast(lengths, DType.INT64)]
        case "Cast", _, {"to": bytes(name)} if name.decode(errors="replace") in TensorProto.DataType.keys():  # noqa: SIM118
            new = {"to": TensorProto.DataType.Value(name.decode())}
        case "Concat", _, _ if opset < 4 and "axis" not in old:
            new = {"axis": 1}
        case "Pad", _, {"paddings": [int(), *_] as pads}:
            new = {"pads": pads}
        case "LpPool" | "GlobalLpPool", _, {"p": float(power)} if power.is_integer():
            new = {"p": int(power)}
        case "Selu", _, _ if opset < 6:
            new = {name: x for name, x in (("alpha", 1.6732), ("gamma", 1.0507)) if name not in old}
        case "Upsample", _, {"height_scale": float(height), "width_scale": float(width)}:
            new = {"scales": [1.0, 1.0, height, width]}
            new |= {"mode": "linear"} if old.get("mode") == b"bilinear" else {}
    attributes = [x for x in node.attribute if x.name not in new]
    attributes += (helper.make_attribute(name, value) for name, value in new.items())
    copy = NodeProto()
    copy.CopyFrom(node)
    del copy.attribute[:]
    copy.attribute.extend(attributes)
    return copy, operands


def _aligned(x: Node, other: Node, axis: int) -> Node:
    """`x` with its first axis against this axis of `other`."""
    if x.type.size == 1:
        return ops.reshape(x, ())
    if (trailing := other.rank - ops.axis_of(axis, other.rank) - x.rank) < 0:
        raise FarmError(f"a {x.type} does not broadcast to a {other.type} from axis {axis}")
    return ops.reshape(x, (*x.shape, *[1] * trailing))


def _vector(scalars: Sequence[Node]) -> Node:
    return ops.concatenate(0, *(ops.reshape(x, (1,)) for x in scalars)) if scalars else ops.Iota(0)()
