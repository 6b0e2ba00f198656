"""Graphs as JSON. Submitted graphs, scopes and kernels all use this one format.

Tensors are numbered: inputs, then weights, then the result of each op. Symbols are `s0`, `s1`...
in the order of `Graph.symbols`. Decoding trusts nothing: it infers every type again.
An attribute that has its default is left out.
The body of a control op is a document among its attributes, over the symbols of the outermost.
"""

from __future__ import annotations

import hashlib
import typing
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

import msgspec

from farm.errors import FarmError, located
from farm.ir.collector import uncollected
from farm.ir.dim_text import dim_text, parse_dim
from farm.ir.dims import Dim, Expr, Symbol, substitute
from farm.ir.graph import Graph
from farm.ir.node import Node, Op, parameter
from farm.ir.types import DType, TensorType
from farm.versions import Format, read_json

Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]

MAX_NESTING = 16  # bodies within bodies
_NEWER = "if a newer Kernel Farm wrote this graph, upgrade the one that reads it"


class _Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class SymbolDesc(_Record):
    low: Size
    high: Size | None
    label: str = ""


class TensorDesc(_Record):
    dtype: DType
    shape: list[int | str]
    label: str = ""


class OpDesc(_Record):
    name: str
    inputs: list[Size] = []
    attr: dict[str, Any] = {}
    label: str = ""


class Document(_Record):
    version: Literal[1]
    input_desc: list[TensorDesc]
    op_desc: list[OpDesc]
    output_desc: list[Size]
    weight_desc: list[TensorDesc] = []
    symbols: list[SymbolDesc] = []
    aliases: list[tuple[Size, Size]] = []
    effects: list[Size] = []
    exact: bool = False


FORMAT: Format[Callable[[bytes], Document]] = Format(
    "graph format", {1: msgspec.json.Decoder(Document).decode}
)


def digest(data: bytes) -> str:
    """The key of a document or an artifact."""
    return hashlib.sha256(data).hexdigest()


def positional_symbols(graph: Graph) -> dict[Symbol, Symbol]:
    """Each of the graph's symbols under the name that documents and plans give it."""
    return {symbol: Symbol(f"s{n}", symbol.low, symbol.high) for n, symbol in enumerate(graph.symbols)}


@uncollected()
def encode(graph: Graph, *, labels: bool = False) -> bytes:
    """The graph in its given order. With `labels`, the user's names go along, for messages."""
    document = _document(graph, positional_symbols(graph), labels)
    document.symbols = [
        SymbolDesc(s.low, None if s.high is None else int(s.bounds[1]), s.name if labels else "")
        for s in graph.symbols
    ]
    return msgspec.json.encode(document, order="sorted")


def _document(graph: Graph, renamed: dict[Symbol, Symbol], labels: bool) -> Document:
    ids = {node: n for n, node in enumerate((*graph.parameters, *graph.nodes))}

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return [plain(item) for item in value]
        if isinstance(value, Graph):
            return _document(value, renamed, labels)
        return dim_text(substitute(value, renamed)) if isinstance(value, Expr) else value

    def tensor(node: Node) -> TensorDesc:
        return TensorDesc(node.dtype, plain(node.shape), node.name if labels else "")

    def op(node: Node) -> OpDesc:
        attributes = {name: plain(value) for name, value in node.op.stated_attributes.items()}
        return OpDesc(node.op.name, [ids[x] for x in node.inputs], attributes, node.name if labels else "")

    return Document(
        version=1,
        input_desc=[tensor(node) for node in graph.inputs],
        op_desc=[op(node) for node in graph.nodes],
        output_desc=[ids[node] for node in graph.outputs],
        weight_desc=[tensor(node) for node in graph.weights],
        aliases=list(graph.aliases),
        effects=[ids[node] for node in graph.effects],
        exact=graph.exact,
    )


@uncollected()
def decode(data: bytes) -> tuple[Graph, tuple[Symbol, ...]]:
    """The graph, and its symbols in the document's order. `farm.ops` must have been imported."""
    try:
        document = read_json(FORMAT, data)
        symbols = _symbols(document)
        return _graph(document, symbols, 0), tuple(symbols.values())
    except (msgspec.MsgspecError, RecursionError, UnicodeDecodeError) as error:
        raise FarmError(f"not a valid graph document: {error}") from None


def _symbols(document: Document) -> dict[str, Symbol]:
    symbols = {f"s{n}": Symbol(s.label or f"s{n}", s.low, s.high) for n, s in enumerate(document.symbols)}
    if len({symbol.name for symbol in symbols.values()}) < len(symbols):
        raise FarmError("two symbols have the same name")
    if any(symbol.low > symbol.bounds[1] for symbol in symbols.values()):
        raise FarmError("a symbol's range is empty")
    return symbols


def _graph(document: Document, symbols: dict[str, Symbol], depth: int) -> Graph:
    if depth > MAX_NESTING:
        raise FarmError(f"bodies are nested more than {MAX_NESTING} deep")
    nodes = [
        parameter(TensorType(desc.dtype, tuple(parse_dim(dim, symbols) for dim in desc.shape)), desc.label)
        for desc in (*document.input_desc, *document.weight_desc)
    ]
    inputs, weights = nodes[: len(document.input_desc)], nodes[len(document.input_desc) :]

    def tensors(ids: list[int]) -> tuple[Node, ...]:
        if ids and max(ids) >= len(nodes):
            raise FarmError(f"tensor {max(ids)} is read before it is defined")
        return tuple(nodes[n] for n in ids)

    for desc in document.op_desc:
        with located(place=f'node "{desc.label or len(nodes)}" ({desc.name})'):
            op, operands = _op(desc, symbols, depth), tensors(desc.inputs)
            try:
                nodes.append(op(*operands, name=desc.label))
            except TypeError:
                raise FarmError(f"it cannot take {len(operands)} operands") from None
    graph = Graph(
        tuple(inputs),
        tensors(document.output_desc),
        tuple(weights),
        tuple(document.aliases),
        tensors(document.effects),
        document.exact,
    )
    graph.check_wiring()
    return graph


def _op(desc: OpDesc, symbols: dict[str, Symbol], depth: int) -> Op:
    if desc.name not in Op.registry:
        raise FarmError("unknown op", hint=_NEWER)
    op: type = Op.registry[desc.name]
    types = _attribute_types(op)
    required = {name for name in types if not hasattr(op, name)}
    if not required <= desc.attr.keys() <= types.keys():
        hint = _NEWER if desc.attr.keys() - types.keys() else None
        raise FarmError(f"it has the attributes {sorted(desc.attr)}, and needs {sorted(types)}", hint=hint)

    def typed(value: Any, annotation: Any) -> Any:
        if typing.get_origin(annotation) is tuple:
            return tuple(typed(item, typing.get_args(annotation)[0]) for item in msgspec.convert(value, list))
        if annotation is Graph:
            return _graph(msgspec.convert(value, Document), symbols, depth + 1)
        if annotation == int | Expr:
            return parse_dim(msgspec.convert(value, int | str), symbols)
        return msgspec.convert(value, annotation)

    return Op.registry[desc.name](**{name: typed(value, types[name]) for name, value in desc.attr.items()})


@cache
def _attribute_types(op: type) -> dict[str, Any]:
    hints = typing.get_type_hints(op, localns={"Dim": Dim, "Expr": Expr})
    return {name: hint for name, hint in hints.items() if typing.get_origin(hint) is not typing.ClassVar}
