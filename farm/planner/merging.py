"""Merging scopes that go through the same data into one with several outputs, so that it is read once.

An Adam step gives three tensors, and so starts as three scopes:

    m = b1*m + c1*g        v = b2*v + c2*g*g        w = w - rate*m / (Sqrt(v) + epsilon)

The first two are siblings, as both go through `g`, and the third goes through what they write. Two scopes
merge only if one can move to the other's place in the order, so that no cycle can form.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from farm.ir import Dim, Graph, Node, Pattern
from farm.ir.dims import typical
from farm.ir.subgraph import Subgraph
from farm.planner.scopes import MAX_NODES, Scope, room_for

MAX_SIBLINGS = 4  # of a tensor's latest readers, which keeps the search linear


@dataclass(eq=False)
class _Cluster:
    """Scopes that have merged."""

    scopes: list[Scope]
    position: int
    extent: Dim  # the elements that its loops go through
    patterns: set[Pattern]
    size: int
    producers: dict[_Cluster, None] = field(default_factory=dict)
    consumers: dict[_Cluster, None] = field(default_factory=dict)


def merge_scopes(graph: Graph, scopes: list[Scope]) -> list[Scope]:
    """Merge scopes that have one output each. Both the argument and the result are in execution order."""
    clusters: dict[Node, _Cluster] = {}  # by each output
    readers: dict[Node, list[Node]] = defaultdict(list)  # the outputs of the scopes that read each tensor
    barrier = -1  # nothing moves across a control op, as it may give a size its value

    def partners(scope: Scope) -> Iterator[tuple[Node, Node]]:
        """The outputs of the earlier scopes that write or read one of its operands, and that operand."""
        for x in scope.operands:
            yield from ((y, x) for y in (x, *readers[x][-MAX_SIBLINGS:]) if y in clusters)

    for position, scope in enumerate(scopes):
        [output] = scope.outputs
        patterns = {node.op.pattern for node in scope.body.nodes}
        cluster = clusters[output] = _Cluster(
            [scope], position, _extent(scope), patterns, sum(map(room_for, scope.body.nodes))
        )
        for producer in (clusters[x] for x in scope.operands if x in clusters):
            cluster.producers[producer] = producer.consumers[cluster] = None
        barrier = position if output.op.pattern is Pattern.CONTROL else barrier
        for partner, shared in partners(scope):
            first, second = sorted((clusters[partner], clusters[output]), key=lambda x: x.position)
            pays = (
                first is not second
                and first.position > barrier
                and _is_profitable(first, second, shared, clusters)
            )
            if pays and (place := _place_for_both(first, second)) is not None:
                _absorb(first, second, place)
                clusters.update((member.outputs[0], first) for member in second.scopes)
        for x in scope.operands:
            readers[x].append(output)

    def merged(cluster: _Cluster) -> Scope:
        ends = [scope.outputs[0] for scope in cluster.scopes]
        needed = (
            x for x in ends if x in graph.output_set or any(clusters[y] is not cluster for y in readers[x])
        )
        nodes = (node for scope in cluster.scopes for node in scope.body.nodes)
        return Scope(tuple(needed), Subgraph(graph, nodes), cluster.scopes[-1].reason)

    ordered = sorted(dict.fromkeys(clusters.values()), key=lambda cluster: cluster.position)
    return [merged(x) if len(x.scopes) > 1 else x.scopes[0] for x in ordered]


def _extent(scope: Scope) -> Dim:
    """The elements that the scope loops over: its output's, or those of the largest tensor it reduces."""
    reduced = (node.inputs[0] for node in scope.body.nodes if node.op.pattern is Pattern.REDUCE)
    return max((x.type.size for x in (*scope.outputs, *reduced)), key=typical)


def _is_profitable(first: _Cluster, second: _Cluster, shared: Node, clusters: dict[Node, _Cluster]) -> bool:
    copies = any(x.patterns <= {Pattern.VIEW, Pattern.LEAF} for x in (first, second))
    if copies or first.size + second.size > MAX_NODES or Pattern.CONTRACTION in second.patterns:
        return False
    is_passed = clusters.get(shared) is first
    in_step = shared.type.size == first.extent == second.extent
    if Pattern.CONTRACTION in first.patterns:  # only as more of its epilogue
        return is_passed and in_step and second.patterns <= {Pattern.ELEMENTWISE, Pattern.LEAF}
    # Work on one element, such as a step counter's, is not worth a launch of its own.
    return in_step or (is_passed and 1 in (first.extent, second.extent))


def _place_for_both(first: _Cluster, second: _Cluster) -> int | None:
    if all(x.position <= first.position for x in second.producers):
        return first.position
    if all(x.position >= second.position for x in first.consumers):
        return second.position
    return None


def _absorb(first: _Cluster, second: _Cluster, position: int) -> None:
    for x in second.producers:
        del x.consumers[second]
        if x is not first:
            first.producers[x] = x.consumers[first] = None
    for x in second.consumers:
        del x.producers[second]
        first.consumers[x] = x.producers[first] = None
    first.scopes += second.scopes
    first.position, first.extent = position, max(first.extent, second.extent, key=typical)
    first.patterns |= second.patterns
    first.size += second.size
