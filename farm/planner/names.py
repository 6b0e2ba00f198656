"""Keeping the user's node names through rewrites, for messages, profiles and `farm explain`."""

from __future__ import annotations

from collections.abc import Iterable

from farm import ops
from farm.ir import Graph, Node, Pattern


class Merged(str):
    """The name of a node that stands for several. As text, it is the first of their names."""

    parts: tuple[str, ...]

    @classmethod
    def of(cls, nodes: Iterable[Node]) -> Merged:
        parts = tuple(node.name for node in nodes if node.name)
        name = cls(parts[0] if parts else "")
        name.parts = parts
        return name


def names_in(scope: Graph) -> tuple[str, ...]:
    named = [node for node in scope.nodes if node.name]
    # Views and leaves do no work, and are repeated in every scope that reads them.
    nodes = [node for node in named if node.op.pattern not in (Pattern.VIEW, Pattern.LEAF)] or named
    # A run's errors come from indices, so the nodes that take them are named first.
    nodes.sort(key=lambda node: not isinstance(node.op, ops.Gather | ops.Scatter | ops.UpdateSlice))
    parts = (node.name.parts if isinstance(node.name, Merged) else [node.name] for node in nodes)
    return tuple(dict.fromkeys(name for names in parts for name in names))
