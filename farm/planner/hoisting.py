"""Moving the work that depends only on weights out of every run, and into one that happens once.

In `x + Exp(w)`, the plan's `init` routine computes `Exp(w)`, and each run reads that as a weight.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from farm import ops
from farm.ir import Graph, Node, Pattern, parameter, topological_order
from farm.ir.dims import typical
from farm.planner.encodings import is_decoding

SMALL_TENSOR = 1 << 20  # elements


def constant_nodes(graph: Graph) -> set[Node]:
    """The nodes that can be computed before any run."""
    constants = set(graph.weights)
    for node in graph.nodes:
        # An Unpack tells a kernel how its weights lie, so computing it beforehand would undo the packing.
        stays = node.op.pattern is Pattern.CONTROL or isinstance(node.op, ops.Unpack) or any(node.op.dims())
        if not stays and constants.issuperset(node.inputs):
            constants.add(node)
    return constants


def decoded_nodes(graph: Graph, constants: Container[Node]) -> set[Node]:
    """The constants that are wider than their weights. Kernels decode these, so that weights stay narrow.

    Vectors, such as biases, are too small to matter.
    """
    decoded: set[Node] = set()
    for node in graph.nodes:
        if node in constants and sum(dim != 1 for dim in node.shape) > 1:
            is_moved = node.op.pattern is Pattern.VIEW or isinstance(node.op, ops.Pad)
            if (
                is_decoding(node)
                or isinstance(node.op, ops.Fields)
                or (is_moved and node.inputs[0] in decoded)
            ):
                decoded.add(node)
    return decoded


def wide_constants(graph: Graph) -> set[Node]:
    """The constants that can be stored as they are."""
    constants = constant_nodes(graph)
    return constants - decoded_nodes(graph, constants)


def hoist_constants(graph: Graph) -> tuple[Graph, list[Node]]:
    """The graph that is left for each run, and for each of its weights the node that gives the value."""
    constants = constant_nodes(graph)
    # For each node, the size of the largest weight that it comes from. A broadcast of one is not stored.
    largest = {node: typical(node.type.size) for node in graph.weights}
    for node in graph.nodes:
        if node in constants:
            is_costly = node.op.pattern not in (Pattern.LEAF, Pattern.ELEMENTWISE, Pattern.VIEW)
            behind = max((largest[x] for x in node.inputs), default=0)
            largest[node] = typical(node.type.size) if is_costly else behind

    def is_free(node: Node) -> bool:
        """Whether storing it would take memory and save no time."""
        if node in graph.weight_set:
            return False
        inflated = typical(node.type.size) > max(largest[node], SMALL_TENSOR)
        return inflated or not node.inputs or isinstance(node.op, ops.Broadcast | ops.Reshape)

    storable = {node for node in constants - decoded_nodes(graph, constants) if not is_free(node)}
    needed = [
        *(x for node in topological_order(graph.roots, storable) for x in node.inputs),
        *graph.outputs,
    ]
    stored = [node for node in dict.fromkeys(needed) if node in storable]
    main = replace(graph, weights=tuple(stored))
    return main.replace_tensors({node: parameter(node.type, node.name) for node in stored}), stored
