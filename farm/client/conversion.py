"""Writing a graph's scopes in MindSpore's formats. Each file must read back as the same kernel."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import msgspec

from farm import formats
from farm.errors import FarmError
from farm.formats import Source
from farm.formats.akg import writer as akg_writer
from farm.formats.akg.document import GraphKernel
from farm.formats.akg.raising import Names, raise_graph
from farm.formats.tbe import writer as tbe_writer
from farm.formats.tbe.document import Fusion
from farm.formats.tbe.kernels import from_kernel, to_stored_kernel
from farm.ir import Graph, Node, document
from farm.ir.canonical import canonicalise
from farm.ops import Attention, Constant, written_out
from farm.ops.simplify import simplify
from farm.planner.split import split
from farm.workers.expanders import expand
from farm.workers.generate import generate

Format = Literal["akg", "tbe"]


class Piece(msgspec.Struct, omit_defaults=True):
    """A scope in the manifest. Equal tensor names are the wiring."""

    name: str
    inputs: list[str]
    outputs: list[str]
    key: str
    file: str | None = None
    error: str | None = None  # why there is no file


class Manifest(msgspec.Struct):
    version: int
    format: Format
    multi_graph: bool
    inputs: list[str]
    weights: list[str]
    outputs: dict[str, str]  # the tensor that each of the graph's outputs is
    scopes: list[Piece]  # each after those that it reads from


@dataclass(frozen=True)
class _Scope:
    graph: Graph
    inputs: Sequence[str]
    outputs: Sequence[str]
    given: GraphKernel | Fusion | None = None  # the user's own ops, if they are MindSpore's


def kernel_key(scope: Graph) -> str:
    canonical, _ = canonicalise(simplify(scope))
    return document.digest(generate(document.encode(canonical))[0])


def convert(
    source: Source, given: GraphKernel | Fusion | None, to: Format, stem: str
) -> tuple[Manifest, dict[str, str]]:
    """The manifest, and the text of each file that it names."""
    graph = simplify(source.graph.rewrite(_without_attention))
    names = Names()
    tensors = {node: names.fresh(node.name or "weight") for node in graph.parameters}
    if source.one_scope or graph.aliases:  # a manifest cannot order the readers and the writer of an input
        scopes = [_Scope(graph, list(tensors.values()), source.output_names, given)]
        in_place = {output: tensors[graph.inputs[target]] for output, target in graph.aliases}
        results = [in_place.get(n, name) for n, name in enumerate(source.output_names)]
    else:
        parts = split(graph)
        wanted = dict(zip(graph.outputs, source.output_names, strict=True))
        for node in (*wanted, *(x for part in parts for x in part.outputs)):
            if node not in tensors:
                tensors[node] = names.fresh(wanted.get(node) or node.name or node.op.name)
        scopes = [
            _Scope(
                part.body.extract(part.outputs),
                [tensors[x] for x in part.operands],
                [tensors[x] for x in part.outputs],
            )
            for part in parts
        ]
        results = [tensors[node] for node in graph.outputs]
    pieces, files = [], {}
    for number, scope in enumerate(scopes):
        piece = Piece(f"{stem}_{number}", list(scope.inputs), list(scope.outputs), kernel_key(scope.graph))
        try:
            text, read_back = _write(scope, piece, to, number)
        except FarmError as error:
            piece.error = str(error)
        else:
            piece.inputs = [x.name for x in read_back.graph.inputs]
            piece.outputs = list(read_back.output_names)
            piece.file = f"{piece.name}.json"
            files[piece.file] = text
        pieces.append(piece)
    inputs, weights = ([tensors[x] for x in nodes] for nodes in (graph.inputs, graph.weights))
    outputs = dict(zip(source.output_names, results, strict=True))
    return Manifest(1, to, len(pieces) > 1, inputs, weights, outputs, pieces), files


def _without_attention(_: Node, node: Node) -> Node:
    return written_out(node.op, *node.inputs).named(node.name) if isinstance(node.op, Attention) else node


def _descriptions(scope: _Scope, to: Format) -> Iterator[Callable[[], GraphKernel | Fusion]]:
    """The ways to describe a scope, best first."""
    if isinstance(given := scope.given, Fusion) and to == "akg":
        yield partial(to_stored_kernel, given)
    elif given:
        yield lambda: given
    graphs = [scope.graph, simplify(expand(scope.graph))]
    # TBE has kernels for composite ops, and AKG is given their expansions.
    for graph in graphs if to == "tbe" else reversed(graphs):
        yield partial(raise_graph, graph, scope.inputs, scope.outputs)


def _write(scope: _Scope, piece: Piece, to: Format, number: int) -> tuple[str, Source]:
    for describe in _descriptions(scope, to):
        try:
            text = _text(describe(), to, piece.name, number)
            read_back = formats.read(json.loads(text), {})
            if kernel_key(read_back.graph) == piece.key:
                return text, read_back
            graph = scope.graph
            scalars = any(
                not x.rank and not isinstance(x.op, Constant) for x in (*graph.parameters, *graph.nodes)
            )
            raise FarmError("its key would change" + ", as a scalar is written with one axis" * scalars)
        except FarmError as error:
            failure = error
    raise failure


def _text(description: GraphKernel | Fusion, to: Format, name: str, number: int) -> str:
    if isinstance(description, Fusion):
        fields = tbe_writer.encode(description, number)
    elif to == "tbe":
        fields = tbe_writer.encode(from_kernel(description), number)
    else:
        fields = akg_writer.encode(description, name)
    try:
        return json.dumps(fields, sort_keys=True, allow_nan=False) + "\n"
    except ValueError:
        raise FarmError("JSON has no infinity and no NaN") from None
