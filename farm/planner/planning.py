"""From a graph to a plan that launches scopes. The plan is the same for every target."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from farm import ops
from farm.errors import FarmError
from farm.ir import Graph, Node, Pattern, Symbol
from farm.ir.collector import uncollected
from farm.ir.dims import as_multiple, symbols_of
from farm.ir.document import decode
from farm.ops.simplify import simplify
from farm.planner.rewrites import rewrite
from farm.planner.routines import Launched, Writer
from farm.planner.scopes import Boundary
from farm.planner.split import is_dense
from farm.runtime.plan import Buffer, Plan, Result, Space, StoredWeight


@uncollected()
def plan_graph(
    graph: Graph,
    symbols: Sequence[Symbol],
    *,
    one_scope: bool,
    fuse: bool = True,
    observe: Callable[[Launched], None] | None = None,
) -> tuple[Plan, dict[str, bytes]]:
    """The plan, and the canonical document of each scope that it launches, by hash."""
    _check_weights(graph)
    scopes: dict[str, bytes] = {}
    given = {found[0] for node in graph.inputs for dim in node.shape if (found := as_multiple(dim))}
    writer = Writer(symbols, given, scopes, fuse=fuse, observe=observe)
    init_writer = Writer((), (), scopes, fuse=fuse, runs_once=True, observe=observe)
    inputs = tuple(map(writer.tensor, graph.inputs))
    results = _result_buffers(graph, writer)
    graph = simplify(graph)
    if one_scope:
        if any(node.op.pattern is Pattern.CONTROL for node in graph.nodes):
            raise FarmError("a graph that must be one kernel cannot have control flow")
        stored = list(graph.weights)
        if graph.outputs:
            writer.launch(graph, _parameter_buffers(graph), results, Boundary.WHOLE)
    else:
        remainder, stored = rewrite(graph)
        if ones := _step_symbols(remainder, given):
            writer.with_shortcut(remainder, ones, _parameter_buffers(remainder), results)
        else:
            writer.in_scopes(remainder, _parameter_buffers(remainder), results)
    init = Graph((), tuple(node for node in stored if node not in graph.weight_set), graph.weights)
    weights, prepared = _parameter_buffers(init), _buffers(Space.OUTPUT, init.outputs)
    init_writer.in_scopes(init, weights, prepared)
    origins = dict(zip(init.weights + init.outputs, weights + prepared, strict=True))
    plan = Plan(
        version=1,
        symbols=tuple((s.low, s.high if isinstance(s.high, int) else None) for s in symbols),
        inputs=inputs,
        outputs=tuple(map(Result, map(writer.tensor, graph.outputs), results)),
        weights=tuple(StoredWeight(writer.tensor(node), origins[node]) for node in stored),
        init=init_writer.routine(),
        main=writer.routine(),
    )
    return plan, scopes


def plan_document(document: bytes, one_scope: bool) -> tuple[Plan, dict[str, bytes]]:
    return plan_graph(*decode(document), one_scope=one_scope)


def _step_symbols(graph: Graph, given: Collection[Symbol]) -> tuple[Symbol, ...]:
    """The symbols that are 1 in a step of one token, if the graph is a decoder with a cache.

    Most of its runs are such steps. A product of one row is bound by memory, and so needs kernels of its own.
    """
    if not any(isinstance(graph.outputs[n].op, ops.UpdateSlice | ops.Scatter) for n, _ in graph.aliases):
        return ()
    ones = symbols_of(dim for node in graph.nodes if is_dense(node) for dim in node.shape[:-1])
    if not all(symbol in given and symbol.low <= 1 <= symbol.bounds[1] for symbol in ones):
        return ()
    try:
        graph.substitute(dict.fromkeys(ones, 1))
    except FarmError:  # its shapes are wrong at that size
        return ()
    return ones


def _check_weights(graph: Graph) -> None:
    for weight in graph.weights:
        if symbols_of(weight.shape):
            raise FarmError(f'the weight "{weight.name}" is {weight.type}, and needs a fixed shape')


def _buffers(space: Space, nodes: Sequence[Node]) -> list[Buffer]:
    return [Buffer(space, n) for n in range(len(nodes))]


def _parameter_buffers(graph: Graph) -> list[Buffer]:
    return _buffers(Space.INPUT, graph.inputs) + _buffers(Space.WEIGHT, graph.weights)


def _result_buffers(graph: Graph, writer: Writer) -> list[Buffer]:
    in_place = {output: Buffer(Space.INPUT, target) for output, target in graph.aliases}
    return [
        in_place.get(n, Buffer(Space.OUTPUT, n)) if writer.has_known_shape(x) else writer.cell()
        for n, x in enumerate(graph.outputs)
    ]
