"""The arithmetic and the memory traffic that a kernel stands for, whatever its schedule."""

from __future__ import annotations

from farm import ops
from farm.ir import Dim, Graph, Node, Pattern
from farm.ir.dims import total


def flops(graph: Graph) -> Dim:
    """Two for each product of a contraction, and one for each element that any other arithmetic takes."""
    return total(map(_flops, graph.nodes))


def traffic(graph: Graph) -> Dim:
    """The bytes of the outputs, and of as much of each parameter as is read."""
    written = (x.inputs[1] if isinstance(x.op, ops.UpdateSlice) else x for x in graph.outputs)
    return total([*(x.type.bytes for x in written), *(_read(graph, x) for x in graph.parameters)])


def _flops(node: Node) -> Dim:
    if isinstance(node.op, ops.Contraction):
        return 2 * node.op.products([x.type for x in node.inputs])
    match node.op.pattern:
        case Pattern.REDUCE:
            return node.inputs[0].type.size
        case Pattern.ELEMENTWISE | Pattern.OPAQUE if not isinstance(node.op, ops.UpdateSlice):
            return node.type.size
    return 0


def _read(graph: Graph, x: Node) -> Dim:
    match graph.readers[x]:
        case [Node(op=ops.Gather() | ops.Slice()) as part] if part.inputs[0] is x:
            return part.type.bytes
        case [Node(op=ops.UpdateSlice()) as update] if update.inputs[0] is x:
            return 0
    return x.type.bytes
