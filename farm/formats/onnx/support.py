"""Finding everything in a model that cannot be compiled, so that one message can list it all."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TypeProto

from farm.errors import FarmError
from farm.formats.converters import quoted
from farm.formats.onnx.call import SUBMIT_THE_ORIGINAL, Table
from farm.formats.onnx.functions import LocalFunctions, defining_schema
from farm.formats.onnx.narrow import NARROW_HINT, NARROW_TYPES
from farm.formats.onnx.nodes import name_of, op_of, opset_of, subgraphs
from farm.formats.onnx.tensors import DTYPES, type_name
from farm.ir.state import RANDOM_KEY

MAX_DEPTH = 50  # of subgraphs and function calls, one inside another
MAX_NODES = 2_000_000  # once every function is inlined
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# How the names of the ops start that ONNX Runtime's layout optimisations write.
_FOR_ONE_CPU = ("com.microsoft.nchwc.", "com.microsoft.Nhwc", "com.microsoft.QLinearConv", "com.ms.internal.")


def check_supported(
    model: ModelProto, nodes: Iterable[NodeProto], outputs: Collection[str], opset: int, converters: Table
) -> None:
    """Refuse these nodes and outputs if they use an unsupported op or type, or are too large once inlined."""
    if any(x.name == RANDOM_KEY for x in model.graph.input):
        raise FarmError(f'the name "{RANDOM_KEY}" is reserved', hint="rename that input")
    survey = _Survey(LocalFunctions(model), converters)
    survey.note_tensors(model.graph, outputs)
    size = survey.nodes(nodes, opset, 0)
    if found := {kind: uses for kind, uses in survey.unsupported.items() if uses}:
        raise FarmError(
            "; ".join(
                f"unsupported {kind}{'s' * (len(uses) > 1)}: {', '.join(uses)}"
                for kind, uses in found.items()
            ),
            details=[f"{x}: {quoted(names)}" for uses in found.values() for x, names in uses.items()],
            hint=_hint(model, survey.unsupported["op"], survey.unsupported["type"]),
        )
    if size > MAX_NODES:
        raise FarmError(f"with its functions inlined it has {size} nodes; the limit is {MAX_NODES}")


def _hint(model: ModelProto, ops: Collection[str], types: Collection[str]) -> str | None:
    if any(op.startswith(_FOR_ONE_CPU) for op in ops):
        return "these ops suit one kind of CPU; submit the original model, or optimise at ORT_ENABLE_EXTENDED"
    if any(op.startswith("com.microsoft.") for op in ops):
        return SUBMIT_THE_ORIGINAL
    if any(op.startswith("ai.onnx.ml.TreeEnsemble") for op in ops):
        return "tree ensembles are not tensor arithmetic; run this model with another runtime"
    if "ai.onnx.ml.SVMClassifier" in ops:
        return "for a linear kernel, fit a LinearSVC, which exports as a LinearClassifier"
    if "ai.onnx.ml.ZipMap" in ops:
        return 'export it again with options={"zipmap": False}, which gives the probabilities as a tensor'
    if "sequence" in types or "optional" in types:
        return "a model may use sequences and optionals inside, but its inputs and outputs must be tensors"
    if "string" in types and any(x.domain == "ai.onnx.ml" for x in model.opset_import):
        return "fit the model on integer labels and categories"
    return NARROW_HINT if any(type_name(code) in types for code in NARROW_TYPES) else None


def _element_of(type: TypeProto) -> TypeProto:
    """Inside a model, a value may be optional, a sequence, or both."""
    type = type.optional_type.elem_type if type.HasField("optional_type") else type
    return type.sequence_type.elem_type if type.HasField("sequence_type") else type


class _Survey:
    """A walk over a model that records what is unsupported, and returns the number of nodes that it met."""

    def __init__(self, functions: LocalFunctions, converters: Table) -> None:
        self.unsupported: dict[str, dict[str, list[str]]] = {"op": {}, "type": {}}  # and where each is used
        self._functions, self._converters = functions, converters
        self._sizes: dict[int, int] = {}  # of each function, in nodes

    def graph(self, graph: GraphProto, opset: int, depth: int) -> int:
        self.note_tensors(graph, [x.name for x in graph.output], is_inner=True)
        return self.nodes(graph.node, opset, depth)

    def note_tensors(self, graph: GraphProto, outputs: Collection[str], is_inner: bool = False) -> None:
        for value in (*graph.input, *(x for x in graph.output if x.name in outputs)):
            self._note_value(_element_of(value.type) if is_inner else value.type, value.name)
        for tensor in graph.initializer:
            self._note_element(tensor.data_type, tensor.name, may_be_narrow=True)
        for sparse in graph.sparse_initializer:
            self._note("type", "sparse tensor", sparse.values.name)

    def nodes(self, nodes: Iterable[NodeProto], opset: int, depth: int) -> int:
        if depth > MAX_DEPTH:
            raise FarmError(
                f"its functions call themselves, or they and its subgraphs nest over {MAX_DEPTH} deep"
            )
        size = 0
        for node in nodes:
            size += 1 + sum(self.graph(graph, opset, depth + 1) for graph in subgraphs(node))
            if function := self._functions.called_by(node):
                if id(function) not in self._sizes:
                    version = opset_of(function.opset_import) or opset
                    self._sizes[id(function)] = self.nodes(function.node, version, depth + 1)
                size += self._sizes[id(function)]
            elif (op := op_of(node)) in self._converters or defining_schema(op, opset):
                self._note_attributes(node)
            else:
                self._note("op", op, name_of(node))
        return size

    def _note_attributes(self, node: NodeProto) -> None:
        may_be_narrow = node.op_type in ("Constant", "QuantizeLinear")
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES:
                self._note_element(attribute.i, name_of(node), may_be_narrow)
            elif attribute.type == AttributeProto.TENSOR:
                self._note_element(attribute.t.data_type, name_of(node), may_be_narrow)

    def _note_value(self, type: TypeProto, name: str) -> None:
        kind = type.WhichOneof("value")
        if kind in (None, "tensor_type"):
            self._note_element(type.tensor_type.elem_type, name)
        else:
            self._note("type", str(kind).removesuffix("_type").replace("_", " "), name)

    def _note_element(self, code: int, name: str, may_be_narrow: bool = False) -> None:
        if code and code not in DTYPES and not (may_be_narrow and code in NARROW_TYPES):
            self._note("type", type_name(code), name)

    def _note(self, kind: str, feature: str, name: str) -> None:
        self.unsupported[kind].setdefault(feature, []).append(name)
