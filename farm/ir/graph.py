"""Immutable graphs, and the walks that every pass shares. Nothing here recurses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass

from farm.errors import FarmError
from farm.ir.dims import Dim, Expr, Symbol, substitute, symbols_of
from farm.ir.lazy import cached_property
from farm.ir.node import Node, Op, Parameter, Part, Parts


def topological_order(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """What `roots` depend on, operands first, in an order that follows from the wiring alone.

    Nodes in `stop` are neither listed nor looked behind.
    """
    order: dict[Node, None] = {}
    path: list[Node] = []
    unvisited = [iter(roots)]  # the roots, and the operands of each node on the path
    while unvisited:
        for node in unvisited[-1]:
            if node not in order and node not in stop:
                path.append(node)
                unvisited.append(iter(node.inputs))
                break
        else:
            unvisited.pop()
            if path:
                order[path.pop()] = None
    return list(order)


def named_after(name: str, result: Node, operands: Iterable[Node]) -> Node:
    """`result`, with this name on every unnamed node between it and the operands that it was built from."""
    new = {x: x for x in operands}
    for node in topological_order([result], new):
        inputs = tuple(new[x] for x in node.inputs)
        new[node] = Node(node.op, inputs, node.type, node.name or name) if inputs else node
    return new[result]


@dataclass(frozen=True)
class Graph:
    """Whatever `outputs` depend on. A node holds its operands, so there are no cycles and no dead code.

    `weights` are parameters whose values the client knows before any run. Each of `aliases` is a pair
    (output position, input position): that output is written over that input. `effects` run first, in
    order: they are the control ops that check sizes, or give symbols their values.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    weights: tuple[Node, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()
    effects: tuple[Node, ...] = ()
    exact: bool = False  # the planner may change no result by more than the order of sums does

    @property
    def roots(self) -> tuple[Node, ...]:
        return self.effects + self.outputs

    @property
    def parameters(self) -> tuple[Node, ...]:
        return self.inputs + self.weights

    @cached_property
    def weight_set(self) -> frozenset[Node]:
        return frozenset(self.weights)

    @cached_property
    def output_set(self) -> frozenset[Node]:
        return frozenset(self.outputs)

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node but the parameters, operands first."""
        return topological_order(self.roots, set(self.parameters))

    @cached_property
    def readers(self) -> dict[Node, list[Node]]:
        """Who reads each node or parameter, once for each operand slot."""
        readers: dict[Node, list[Node]] = {node: [] for node in (*self.parameters, *self.nodes)}
        for node in self.nodes:
            for operand in node.inputs:
                readers[operand].append(node)
        return readers

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """The graph's symbols in first-seen order, parameters first. A kernel takes them in this order."""
        dims = dict.fromkeys(dim for node in (*self.parameters, *self.nodes) for dim in node.op.dims())
        # Within one expression s2 comes before s10, so that naming symbols by position keeps their order.
        return symbols_of(s for dim in dims for s in sorted(dim.symbols, key=lambda s: (len(s.name), s.name)))

    def is_read_once(self, node: Node) -> bool:
        """Whether the node has one use and is not an output, so that a rewrite may change it freely."""
        return len(self.readers[node]) == 1 and node not in self.output_set

    def reference_counts(self) -> Counter[Node]:
        """The operand slots that read each tensor, plus one if it is an output."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *dict.fromkeys(self.outputs)])

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Replace each node by `rule(old, new)`, where `new` is the node over its rewritten operands."""
        new = {node: node for node in self.parameters}
        for node in self.nodes:
            new[node] = rule(node, node.with_inputs(tuple(new[x] for x in node.inputs)))
        return self.through(new)

    def merge_equal_nodes(self) -> Graph:
        first: dict[tuple[Op, tuple[Node, ...]], Node] = {}
        return self.rewrite(lambda _, node: first.setdefault((node.op, node.inputs), node))

    def replace_tensors(self, replacements: Mapping[Node, Node]) -> Graph:
        """Replace every use of these tensors, parameters and outputs included."""
        new = {node: replacements.get(node, node) for node in self.parameters}
        for node in self.nodes:
            new[node] = replacements.get(node) or node.with_inputs(tuple(new[x] for x in node.inputs))
        return self.through(new)

    def substitute(self, values: Mapping[Symbol, Dim]) -> Graph:
        """The same graph with other dimensions in place of these symbols."""
        if not any(symbol in values for symbol in self.symbols):
            return self
        return self.map_dims(lambda dim: substitute(dim, values))

    def map_dims(self, change: Callable[[Expr], Dim]) -> Graph:
        new: dict[Node, Node] = {}
        for node in (*self.parameters, *self.nodes):
            op = node.op.map_dims(change)
            new[node] = op(*(new[x] for x in node.inputs), name=node.name)
        return self.through(new)

    def through(self, new: Mapping[Node, Node]) -> Graph:
        """The graph with its parameters, outputs and effects replaced by their images in `new`."""
        inputs, outputs, weights, effects = (
            tuple(new[node] for node in nodes)
            for nodes in (self.inputs, self.outputs, self.weights, self.effects)
        )
        graph = Graph(inputs, outputs, weights, self.aliases, effects, self.exact)
        return self if graph == self else graph  # which knows its nodes and their readers already

    def verify(self) -> None:
        """Raise unless the graph is closed and well typed."""
        self.check_wiring()
        for node in self.nodes:
            if (inferred := node.op.infer(*(x.type for x in node.inputs))) != node.type:
                raise FarmError(f'"{node.name}" is typed {node.type}, but {node.op.name} gives {inferred}')

    def check_wiring(self) -> None:
        """Check everything but the types, which are already right if nodes were made by calling their ops."""
        parameters = self.parameters
        if len(set(parameters)) < len(parameters) or not all(isinstance(x.op, Parameter) for x in parameters):
            raise FarmError("a graph's inputs and weights must be distinct parameters")
        for node in self.nodes:
            if isinstance(node.op, Parameter):
                raise FarmError(f'"{node.name}" is read, but is neither an input nor a weight')
        tensors = [*self.outputs, *(x for n in self.nodes if not isinstance(n.op, Part) for x in n.inputs)]
        if any(isinstance(x.type, Parts) for x in tensors):
            raise FarmError("a control op is read as if it were a tensor")
        if not all(isinstance(x.type, Parts) for x in self.effects):
            raise FarmError("a graph's effects must be control ops")
        for side in zip(*self.aliases, strict=True):
            if len(set(side)) < len(side):
                raise FarmError(f"the aliases {list(self.aliases)} use a tensor twice")
        for output, target in self.aliases:
            if not (0 <= output < len(self.outputs) and 0 <= target < len(self.inputs)):
                raise FarmError(f"the alias {(output, target)} names no output and input")
            if (value := self.outputs[output].type) != (place := self.inputs[target]).type:
                raise FarmError(f'cannot write {value} over the input "{place.name}", a {place.type}')

    def __str__(self) -> str:
        ids = {node: f"%{n}" for n, node in enumerate((*self.parameters, *self.nodes))}

        def listed(nodes: Iterable[Node]) -> str:
            return ", ".join(ids[node] for node in nodes)

        lines = [f"{ids[node]} = input: {node.type}" for node in self.inputs]
        lines += [f"{ids[node]} = weight: {node.type}" for node in self.weights]
        lines += [f"{ids[node]} = {node.op}({listed(node.inputs)}): {node.type}" for node in self.nodes]
        lines += [f"{ids[self.inputs[i]]} <- {ids[self.outputs[o]]}" for o, i in self.aliases]
        return "\n".join([*lines, f"return {listed(self.outputs)}"])
