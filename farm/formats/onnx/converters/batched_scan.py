"""The Scan of opset 8, whose operands all begin with a batch axis: a loop over the later Scan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto

from farm import ops
from farm.errors import FarmError
from farm.formats.control_flow import Iteration
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters import control
from farm.ir import DType, Node

CONVERTERS: Table = Converters()


@CONVERTERS.add("Scan")
def scan(call: Call, first: Node | None = None, *operands: Node) -> Sequence[Node]:
    if call.opset > 8:
        if not first:
            raise FarmError("operand 0 is left out, but is not optional")
        return control.scan(call, first, *operands)
    if first:
        raise FarmError('the input "sequence_lens" is not supported', hint="export with a later opset")
    if not operands or not all(x.rank for x in operands):
        raise FarmError("it needs operands that begin with a batch axis")
    node = NodeProto()
    node.CopyFrom(call.node)
    for attribute in node.attribute:
        if attribute.name == "directions":
            attribute.name = "scan_input_directions"
    true = ops.constant(True, DType.BOOL)

    def step(item: Node, _: Sequence[Node]) -> Iteration:
        items = [ops.Gather(0, ops.OutOfRange.ERROR)(x, item) for x in operands]
        return Iteration(true, [], control.scan(replace(call, node=node, opset=9), *items))

    return control.repeat(call, step, ops.dim_value(operands[0].shape[0], DType.INT64), true, [])
