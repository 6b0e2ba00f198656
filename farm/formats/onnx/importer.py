"""Converting the nodes of a graph, a subgraph or a function's body."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnx import FunctionProto, GraphProto, NodeProto

from farm.errors import FarmError, located
from farm.formats.folding import check_formulas
from farm.formats.onnx.call import Attempt, Call
from farm.formats.onnx.converters import CONVERTERS
from farm.formats.onnx.functions import LocalFunctions, bound_nodes, defining_schema, standard_body
from farm.formats.onnx.legacy import modernised
from farm.formats.onnx.nodes import name_of, op_of, opset_of, reads
from farm.formats.onnx.support import MAX_DEPTH
from farm.formats.ordering import in_order
from farm.ir import Node, Pattern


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
    values: ChainMap[str, Node | None] = field(default_factory=ChainMap)
    depth: int = 0
    caller: str = ""  # the user's node, while we inline the onnx package's definition of its op

    def define(self, name: str, value: Node | None) -> None:
        if name in self.values.maps[0]:
            raise FarmError(f'the tensor "{name}" is defined twice')
        if not name or not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            raise FarmError(f"{name!r} is not a name for a tensor")
        self.values[name] = value

    def look_up(self, name: str) -> Node:
        if (value := self.values.get(name)) is None:
            raise FarmError(f'the tensor "{name}" is never defined')
        return value

    def convert_nodes(
        self,
        graph: GraphProto,
        nodes: Sequence[NodeProto],
        outputs: Sequence[str],
        spans: Mapping[int, range],
    ) -> list[Node]:
        """Convert these nodes of a graph whose inputs are already defined, and return these outputs.

        `spans` has the byte ranges of the initialisers whose data `parse_model` left in the file.
        """
        for position, tensor in enumerate(graph.initializer):
            with located(place=f'initialiser "{tensor.name}"'):
                self.define(tensor.name, self.attempt.constant(tensor, tensor.name, spans.get(position)))
        self._convert_all(nodes)
        with located(place=None if self.depth else "the graph's outputs"):
            return [self.look_up(name) for name in outputs]

    def inline_graph(self, graph: GraphProto, operands: Sequence[Node | None]) -> list[Node]:
        initialised = {tensor.name for tensor in graph.initializer}
        names = [x.name for x in graph.input if x.name not in initialised]
        if len(names) != len(operands):
            raise FarmError(f"its subgraph has {len(names)} inputs, and must have {len(operands)}")
        inner = self._nested(self.values.new_child())
        for name, operand in zip(names, operands, strict=True):
            inner.define(name, operand)
        return inner.convert_nodes(graph, graph.node, [x.name for x in graph.output], {})

    def inline_function(
        self, function: FunctionProto, node: NodeProto, operands: Sequence[Node | None]
    ) -> list[Node | None]:
        if len(operands) > len(function.input):
            raise FarmError(f"it has {len(operands)} operands, and takes at most {len(function.input)}")
        inner = replace(self._nested(ChainMap()), opset=opset_of(function.opset_import) or self.opset)
        for position, name in enumerate(function.input):
            inner.define(name, operands[position] if position < len(operands) else None)
        inner._convert_all(bound_nodes(function, node))
        wanted = zip(function.output, node.output, strict=False)
        return [inner.look_up(name) if used else None for name, used in wanted]

    def _nested(self, values: ChainMap[str, Node | None]) -> GraphImporter:
        if self.depth > MAX_DEPTH:
            raise FarmError(f"functions and subgraphs nest over {MAX_DEPTH} deep")
        return replace(self, values=values, depth=self.depth + 1)

    def _convert_all(self, nodes: Sequence[NodeProto]) -> None:
        for node in in_order(list(nodes), reads, lambda node: node.output, name_of):
            with located(place=None if self.caller else f'node "{name_of(node)}" ({node.op_type})'):
                self._convert(node)

    def _convert(self, node: NodeProto) -> None:
        if not node.output:
            raise FarmError("it has no outputs")
        operands = [self.values.get(x) if not x or x in self.values else self.look_up(x) for x in node.input]
        try:
            results = self._results(node, operands)
        except FarmError as error:
            if not error.place:
                error.details = [
                    f'"{name}" {x.type}' for name, x in zip(node.input, operands, strict=True) if x
                ]
            raise
        if any(node.output[len(results) :]):
            raise FarmError(f"it names {len(node.output)} outputs, but gives {len(results)}")
        for name, result in zip(node.output, results, strict=False):
            if name and result:
                check_formulas(result.shape)
                simple = self.attempt.builder.folder.simplify(result)
                self.define(name, _named(simple, self.caller or name_of(node)))

    def _results(self, node: NodeProto, operands: Sequence[Node | None]) -> Sequence[Node | None]:
        if function := self.functions.called_by(node):
            return self.inline_function(function, node, operands)
        node, operands = modernised(node, operands, self.opset)
        op, name = op_of(node), self.caller or name_of(node)

        def as_defined() -> Sequence[Node | None]:
            if not defining_schema(op, self.opset):
                raise FarmError(f"its definition needs the unsupported op {op}")
            body = standard_body(node, self.opset, operands)
            return replace(self, caller=name).inline_function(body, node, operands)

        if op not in CONVERTERS:
            return as_defined()
        call = Call(node, name, self.opset, self.attempt, self.values, self.inline_graph, as_defined)
        converted = CONVERTERS.convert(op, call, operands)
        return [converted] if isinstance(converted, Node) else converted
