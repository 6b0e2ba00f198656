"""Converting the nodes of a graph, a subgraph or a function's body."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from onnx import FunctionProto, GraphProto, NodeProto

from farm.errors import FarmError, located
from farm.formats.control_flow import by_rank
from farm.formats.lists import TensorList, Value, as_tensor, tensors_in
from farm.formats.onnx.call import Attempt, Call
from farm.formats.onnx.converters import CONVERTERS, TAKES_LISTS
from farm.formats.onnx.functions import LocalFunctions, bound_nodes, defining_schema, standard_body
from farm.formats.onnx.legacy import modernised
from farm.formats.onnx.nodes import name_of, op_of, opset_of, reads
from farm.formats.onnx.support import MAX_DEPTH
from farm.formats.ordering import in_order
from farm.ir import Node, Pattern

MAX_FORKS = 8


def _named(result: Node, name: str) -> Node:
    """Name a result. The planner may remove a view, so the node behind a view gets the name too."""
    if result.name:
        return result
    if result.op.pattern is Pattern.VIEW and result.inputs[0].inputs:
        return Node(result.op, (_named(result.inputs[0], name),), result.type, name)
    return result.named(name)


@dataclass(frozen=True)
class GraphImporter:
    """Converts the nodes of one graph or function body, and keeps the value of each tensor name.

    An optional operand that a function's caller left out has the value None.
    """

    functions: LocalFunctions
    attempt: Attempt
    opset: int
    values: ChainMap[str, Value | None] = field(default_factory=ChainMap)
    depth: int = 0
    forks: int = 0  # how often the remaining nodes are being converted for one rank of a tensor
    caller: str = ""  # the user's node, while we inline the onnx package's definition of its op

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values.maps[0]:
            raise FarmError(f'the tensor "{name}" is defined twice')
        if not name or not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            raise FarmError(f"{name!r} is not a name for a tensor")
        self.values[name] = value

    def look_up(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise FarmError(f'the tensor "{name}" is never defined')
        return value

    def convert_nodes(
        self,
        graph: GraphProto,
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        spans: Mapping[int, range],
    ) -> list[Value]:
        """Convert these nodes of a graph whose inputs are already defined, and return these outputs.

        `spans` has the byte ranges of the initialisers whose data `parse_model` left in the file.
        """
        for position, tensor in enumerate(graph.initializer):
            with located(place=f'initialiser "{tensor.name}"'):
                self.define(tensor.name, self.attempt.constant(tensor, tensor.name, spans.get(position)))
        return self._convert_all(nodes, outputs)

    def inline_graph(self, graph: GraphProto, operands: Sequence[Value | None]) -> list[Value]:
        initialised = {tensor.name for tensor in graph.initializer}
        names = [x.name for x in graph.input if x.name not in initialised]
        if len(names) != len(operands):
            raise FarmError(f"its subgraph has {len(names)} inputs, and must have {len(operands)}")
        inner = self._nested(self.values.new_child())
        for name, operand in zip(names, operands, strict=True):
            inner.define(name, operand)
        return inner.convert_nodes(graph, graph.node, [x.name for x in graph.output], {})

    def inline_function(
        self, function: FunctionProto, node: NodeProto, operands: Sequence[Value | None]
    ) -> list[Value | None]:
        if len(operands) > len(function.input):
            raise FarmError(f"it has {len(operands)} operands, and takes at most {len(function.input)}")
        inner = replace(self._nested(ChainMap()), opset=opset_of(function.opset_import) or self.opset)
        for position, name in enumerate(function.input):
            inner.define(name, operands[position] if position < len(operands) else None)
        wanted = list(zip(function.output, node.output, strict=False))
        results = iter(
            inner._convert_all(bound_nodes(function, node), [name for name, used in wanted if used])
        )
        return [next(results) if used else None for _, used in wanted]

    def _nested(self, values: ChainMap[str, Value | None]) -> GraphImporter:
        if self.depth > MAX_DEPTH:
            raise FarmError(f"functions and subgraphs nest over {MAX_DEPTH} deep")
        return replace(self, values=values, depth=self.depth + 1)

    def _convert_all(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        return self._convert_in_order(
            list(in_order(list(nodes), reads, lambda x: x.output, name_of)), outputs
        )

    def _convert_in_order(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        builder = self.attempt.builder
        for position, node in enumerate(nodes):
            if builder.ranks and (
                name := next((x for x in reads(node) if self.values.get(x) in builder.ranks), None)
            ):
                return self._for_each_rank(name, nodes[position:], outputs)
            with located(place=None if self.caller else f'node "{name_of(node)}" ({node.op_type})'):
                self._convert(node)
            builder.progress()
        with located(place=None if self.depth else "the graph's outputs"):
            return [self.look_up(name) for name in outputs]

    def _for_each_rank(self, name: str, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        """Convert the remaining nodes, the first of which reads a tensor whose rank varies."""
        if self.forks >= MAX_FORKS:
            raise FarmError(
                f'the rank of "{name}" varies from run to run, as do those of {MAX_FORKS} tensors before it',
                hint="give the inputs' dimensions fixed sizes",
            )

        def rest(x: Node) -> list[Value]:
            inner = replace(self, values=self.values.new_child({name: x}), forks=self.forks + 1)
            return inner._convert_in_order(nodes, outputs)

        used = {*outputs, *(x for node in nodes for x in reads(node))}
        outer = [x for key, value in self.values.items() if value and key in used for x in tensors_in(value)]
        return by_rank(self.attempt.builder, name_of(nodes[0]), as_tensor(self.look_up(name)), rest, outer)

    def _convert(self, node: NodeProto) -> None:
        if not node.output:
            raise FarmError("it has no outputs")
        operands = [self.values.get(x) if not x or x in self.values else self.look_up(x) for x in node.input]
        builder, label = self.attempt.builder, self.caller or name_of(node)
        try:
            results = builder.sizes.checked(label, operands, partial(self._results, node))
        except FarmError as error:
            if not error.place:
                error.details = [
                    f'"{name}" {x.type if isinstance(x, Node) else x}'
                    for name, x in zip(node.input, operands, strict=True)
                    if x
                ]
            raise
        if any(node.output[len(results) :]):
            raise FarmError(f"it names {len(node.output)} outputs, but gives {len(results)}")
        for name, result in zip(node.output, results, strict=False):
            if name and result:
                if isinstance(result, Node) and result not in builder.ranks:
                    result = _named(builder.sizes.shortened(builder.folder.simplify(result), label), label)
                self.define(name, result)

    def _results(self, node: NodeProto, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        if function := self.functions.called_by(node):
            return self.inline_function(function, node, operands)
        op, name = op_of(node), self.caller or name_of(node)
        tensors: Sequence[Node | None] = ()
        if op not in TAKES_LISTS:
            node, tensors = modernised(node, [as_tensor(x) if x else None for x in operands], self.opset)
            op, operands = op_of(node), tensors

        def as_defined() -> Sequence[Value | None]:
            if not defining_schema(op, self.opset):
                raise FarmError(f"its definition needs the unsupported op {op}")
            body = standard_body(node, self.opset, tensors)
            return replace(self, caller=name).inline_function(body, node, operands)

        if op not in CONVERTERS:
            return as_defined()
        call = Call(
            node, name, operands, self.opset, self.attempt, self.values, self.inline_graph, as_defined
        )
        converted = CONVERTERS.convert(op, call, operands)
        return [converted] if isinstance(converted, Node | TensorList) else converted
