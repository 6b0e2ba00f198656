"""Accessors for a `NodeProto`: its op, its name, its subgraphs and the tensors that it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto

STANDARD_DOMAINS = ("", "ai.onnx")


def op_of(node: NodeProto) -> str:
    return str(node.op_type) if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def name_of(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def opset_of(imports: Iterable[OperatorSetIdProto]) -> int | None:
    return max((x.version for x in imports if x.domain in STANDARD_DOMAINS), default=None)


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH)


def reads(node: NodeProto) -> Iterator[str]:
    """The names of a node's operands, and of the outer tensors that its subgraphs use.

    The recursion is bounded, because protobuf limits how deep messages nest.
    """
    yield from node.input
    for graph in subgraphs(node):
        own = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [*(name for inner in graph.node for name in reads(inner)), *(x.name for x in graph.output)]
        yield from (name for name in used if name not in own)


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that these tensors depend on, in their given order."""
    writers = {name: n for n, node in enumerate(nodes) for name in node.output if name}
    needed, names = set(), list(outputs)
    for name in names:
        if (n := writers.get(name)) is not None and n not in needed:
            needed.add(n)
            names += reads(nodes[n])
    return [nodes[n] for n in sorted(needed)]


def given_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """The inputs that a caller passes. An initialiser is a weight, even if it is listed among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [x for x in model.graph.input if x.name not in weights]
