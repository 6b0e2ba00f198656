"""Ordering a graph's outputs and symbols by structure alone, by colour refinement.

Outputs, nodes and the parts of dimensions are all vertices. A vertex's colour is a digest of its own
label and of its neighbours' colours, so two vertices keep one colour only while they look alike.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Iterable

from farm.ir.dims import Atom, Binary, Dim, FloorDiv, Symbol
from farm.ir.graph import Graph
from farm.ir.node import Node

# Refinement is quadratic in thousands of outputs that look alike. Past this many visits to a vertex,
# ties keep the order they came in, which can cost a cache hit but never a right answer.
MAX_VISITS = 500_000

Edge = tuple[int, int]  # a slot, and the vertex in it. Edges that have no order share a slot.


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class _Colouring:
    def __init__(self) -> None:
        self.colours: list[int] = []
        self.below: list[list[Edge]] = []
        self.above: list[list[Edge]] = []
        self.dims: dict[Dim, int] = {}
        self.visits = 0

    def add(self, label: object, edges: Iterable[Edge] = ()) -> int:
        vertex = len(self.colours)
        self.colours.append(_digest(label))
        self.below.append(list(edges))
        self.above.append([])
        for slot, other in self.below[vertex]:
            self.above[other].append((slot, vertex))
        return vertex

    def dim(self, dim: Dim) -> int:
        if dim not in self.dims:
            self.dims[dim] = self._add_dim(dim)
        return self.dims[dim]

    def _add_dim(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return self.add(dim)
        if isinstance(dim, Symbol):
            return self.add(dim.bounds)
        if isinstance(dim, Binary):
            ordered = int(isinstance(dim, FloorDiv))
            return self.add(type(dim).__name__, [(0, self.dim(dim.left)), (ordered, self.dim(dim.right))])
        return self.add("+", [(factor, self._add_product(atoms)) for atoms, factor in dim.terms.items()])

    def _add_product(self, atoms: Iterable[Atom]) -> int:
        return self.add("*", [(0, self.dim(atom)) for atom in atoms])

    def refine(self) -> None:
        """Sweep up and down the wiring until no class of vertices splits."""
        colours, vertices, classes = self.colours, range(len(self.colours)), 0
        while classes < (classes := len(set(colours))) and self.visits < MAX_VISITS:
            for edges, order in ((self.below, vertices), (self.above, vertices[::-1])):
                for v in order:
                    colours[v] = _digest(colours[v], sorted([(slot, colours[w]) for slot, w in edges[v]]))
            self.visits += 2 * len(vertices)

    def separate(self, vertices: list[int]) -> None:
        """Give each of these vertices a distinct colour. Tied ones are symmetric, so any may be picked."""
        while self.visits < MAX_VISITS:
            self.refine()
            counts = Counter(self.colours[v] for v in vertices)
            tied = [v for v in vertices if counts[self.colours[v]] > 1]
            if not tied:
                return
            chosen = min(tied, key=self.colours.__getitem__)
            self.colours[chosen] = _digest(self.colours[chosen])


def structural_order(graph: Graph) -> tuple[list[int], list[Symbol]]:
    """The positions of the outputs, and the symbols, in an order that no name or given order changes."""
    if len(graph.outputs) < 2 and len(graph.symbols) < 2:
        return list(range(len(graph.outputs))), list(graph.symbols)
    colouring = _Colouring()
    vertex: dict[Node, int] = {}
    for node in (*graph.parameters, *graph.nodes):
        neighbours = [*(vertex[x] for x in node.inputs), *map(colouring.dim, node.op.dims())]
        vertex[node] = colouring.add(repr(node.op.map_dims(lambda _: -1)), enumerate(neighbours))
    targets = {output: [vertex[graph.inputs[target]]] for output, target in graph.aliases}
    outputs = [
        colouring.add("output", enumerate([vertex[node], *targets.get(n, [])]))
        for n, node in enumerate(graph.outputs)
    ]
    colouring.separate([*outputs, *map(colouring.dim, graph.symbols)])
    return (
        sorted(range(len(outputs)), key=lambda n: colouring.colours[outputs[n]]),
        sorted(graph.symbols, key=lambda symbol: colouring.colours[colouring.dim(symbol)]),
    )
