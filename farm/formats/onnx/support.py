"""Finding everything in a model that cannot be compiled, so that one message can list it all."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from farm.errors import FarmError
from farm.formats.converters import quoted
from farm.formats.onnx.call import Table
from farm.formats.onnx.functions import defining_schema, name_of, op_of, opset_of, subgraphs
from farm.formats.onnx.tensors import DTYPES, type_name

MAX_DEPTH = 50  # of subgraphs and function calls, one inside another
MAX_NODES = 2_000_000  # once every function is inlined
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


class Library:
    """The ops that one model may use. Making it checks that the model uses no others."""

    def __init__(self, converters: Table, model: ModelProto, opset: int) -> None:
        self.converters = converters
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._sizes: dict[int, int] = {}
        self._lacking: dict[str, dict[str, list[str]]] = {"op": {}, "type": {}}
        size = self._survey_graph(model.graph, opset, 0)
        if found := {kind: uses for kind, uses in self._lacking.items() if uses}:
            raise FarmError(
                "; ".join(
                    f"unsupported {kind}{'s' * (len(uses) > 1)}: {', '.join(uses)}"
                    for kind, uses in found.items()
                ),
                details=[f"{x}: {quoted(names)}" for uses in found.values() for x, names in uses.items()],
            )
        if size > MAX_NODES:
            raise FarmError(f"with its functions inlined it has {size} nodes; the limit is {MAX_NODES}")

    def local_function(self, node: NodeProto) -> FunctionProto | None:
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _survey_graph(self, graph: GraphProto, opset: int, depth: int) -> int:
        for value in (*graph.input, *graph.output):
            self._note_value(value.type, value.name)
        for tensor in graph.initializer:
            self._note_element(tensor.data_type, tensor.name)
        for sparse in graph.sparse_initializer:
            self._note("type", "sparse tensor", sparse.values.name)
        return self._survey(graph.node, opset, depth)

    def _survey(self, nodes: Iterable[NodeProto], opset: int, depth: int) -> int:
        """Note what the nodes lack, and count them."""
        if depth > MAX_DEPTH:
            raise FarmError(
                f"its functions call themselves, or they and its subgraphs nest over {MAX_DEPTH} deep"
            )
        size = 0
        for node in nodes:
            size += 1 + sum(self._survey_graph(graph, opset, depth + 1) for graph in subgraphs(node))
            if function := self.local_function(node):
                if id(function) not in self._sizes:
                    version = opset_of(function.opset_import) or opset
                    self._sizes[id(function)] = self._survey(function.node, version, depth + 1)
                size += self._sizes[id(function)]
            elif (op := op_of(node)) in self.converters or defining_schema(op, opset):
                self._note_attributes(node)
            else:
                self._note("op", op, name_of(node))
        return size

    def _note_attributes(self, node: NodeProto) -> None:
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES:
                self._note_element(attribute.i, name_of(node))
            elif attribute.type == AttributeProto.TENSOR:
                self._note_element(attribute.t.data_type, name_of(node))

    def _note_value(self, type: TypeProto, name: str) -> None:
        kind = type.WhichOneof("value")
        if kind in (None, "tensor_type"):
            self._note_element(type.tensor_type.elem_type, name)
        else:
            self._note("type", str(kind).removesuffix("_type").replace("_", " "), name)

    def _note_element(self, code: int, name: str) -> None:
        if code and code not in DTYPES:
            self._note("type", type_name(code), name)

    def _note(self, kind: str, lacking: str, name: str) -> None:
        self._lacking[kind].setdefault(lacking, []).append(name)
