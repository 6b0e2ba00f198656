"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.functions import reads
from farm.ir import Dim, DType, Graph, Node, parameter
from farm.ir.dims import maximum
from farm.ir.types import equate

CONVERTERS: Table = Converters()


@CONVERTERS.add("If")
def branch(call: Call, condition: Node) -> list[Node]:
    graphs = call.graph("else_branch"), call.graph("then_branch")
    condition = _scalar(condition, DType.BOOL)
    if isinstance(known := _known(call, condition), int):
        return call.inline(graphs[known], [])
    run_time = call.run_time
    before = len(run_time.ages)
    branches = []
    for graph in graphs:
        with _body(call) as effects:
            branches.append(Graph((), tuple(call.inline(graph, [])), effects=tuple(effects)))

    def merged(a: Dim, b: Dim) -> Dim:
        return a if a == b and not run_time.is_made_up(a, before) else run_time.fresh(call.name)

    otherwise, then = (x.outputs for x in branches)
    ops.check_alike([x.type for x in then], [x.type for x in otherwise], "the branches give")
    shapes = tuple(tuple(map(merged, a.shape, b.shape)) for a, b in zip(then, otherwise, strict=True))
    bodies, captured = run_time.closed(*branches)
    return _results(call, ops.Switch(bodies, shapes), [ops.cast(condition, DType.INT64), *captured])


class Pass(NamedTuple):
    """What one pass of a loop gives."""

    goes_on: Node
    state: Sequence[Node]
    rows: Sequence[Node]


@CONVERTERS.add("Loop")
def loop(call: Call, limit: Node | None = None, condition: Node | None = None, *initial: Node) -> list[Node]:
    graph, true = call.graph("body"), ops.constant(True, DType.BOOL)
    # Files declare the count and the condition as scalars, or as vectors of one.
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in graph.input[:2]]

    def step(count: Node, state: Sequence[Node]) -> Pass:
        outputs = call.inline(graph, [*map(ops.reshape, (count, true), shapes), *state])
        if len(outputs) <= len(state):
            raise FarmError(f"its body has {len(outputs)} outputs, and needs at least {len(state) + 1}")
        return Pass(_scalar(outputs[0], DType.BOOL), outputs[1 : len(state) + 1], outputs[len(state) + 1 :])

    limit = limit and _scalar(limit, DType.INT64)
    return repeat(call, step, limit, _scalar(condition or true, DType.BOOL), initial)


@CONVERTERS.add("Scan")
def scan(call: Call, *operands: Node) -> list[Node]:
    if call.opset < 9:
        raise FarmError("the batched Scan of opset 8 is not supported", hint="export with a later opset")
    if not 1 <= (scanned := call.integer("num_scan_inputs")) <= len(operands):
        raise FarmError(f"it cannot scan {scanned} of its {len(operands)} operands")
    initial = operands[:-scanned]
    sequences = [_moved(x, axis, 0) for x, axis, _ in _along(call, "input", operands[-scanned:])]
    backwards = [flag for _, _, flag in _along(call, "input", sequences)]
    length = sequences[0].shape[0]
    for x in sequences:
        equate(x.shape[0], length, "the sequences differ in length")

    def step(count: Node, state: Sequence[Node]) -> Pass:
        places = count, ops.dim_value(length - 1, DType.INT64) - count
        take = ops.Gather(0, ops.OutOfRange.ERROR)
        items = [take(x, places[flag]) for x, flag in zip(sequences, backwards, strict=True)]
        outputs = call.inline(call.graph("body"), [*state, *items])
        return Pass(true, outputs[: len(state)], outputs[len(state) :])

    true = ops.constant(True, DType.BOOL)
    results = repeat(call, step, ops.dim_value(length, DType.INT64), true, initial)
    return results[: len(initial)] + [
        _moved(ops.cut(x, {0: (length - 1, -1, length)} if flag else {}), 0, axis)
        for x, axis, flag in _along(call, "output", results[len(initial) :])
    ]


def _along(call: Call, side: str, tensors: Sequence[Node]) -> list[tuple[Node, int, bool]]:
    """Each tensor with the axis that is scanned, and whether that is done backwards."""
    axes, flags = (call.ints(f"scan_{side}_{x}", default=[0] * len(tensors)) for x in ("axes", "directions"))
    if not len(axes) == len(flags) == len(tensors):
        raise FarmError(f"it needs an axis and a direction for each of its {len(tensors)} scanned {side}s")
    return [(x, ops.axis_of(n, x.rank), bool(flag)) for x, n, flag in zip(tensors, axes, flags, strict=True)]


def _moved(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    return ops.transpose(x, [*order[:target], source, *order[target:]])


def repeat(
    call: Call,
    step: Callable[[Node, Sequence[Node]], Pass],
    limit: Node | None,
    begins: Node,
    initial: Sequence[Node],
) -> list[Node]:
    """The last state, and then each row of `step` stacked over the passes."""
    run_time, name, zero = call.run_time, call.name, ops.constant(0, DType.INT64)
    before = len(run_time.ages)
    count, state, result, effects = _read_body(call, step, initial)

    def flag(condition: Node, count: Node) -> Node:
        return ops.cast(condition if limit is None else condition & (count < limit), DType.INT64)

    # A row's size that the body works out is carried too, so that it is known after the loop.
    inner = list(dict.fromkeys(d for x in result.rows for d in x.shape if run_time.is_made_up(d, before)))
    going, *unused = (parameter(zero.type, name) for _ in range(len(inner) + 1))
    following = count + 1
    last_sizes = (ops.dim_value(dim, DType.INT64) for dim in inner)
    outputs = (flag(result.goes_on, following), following, *last_sizes, *result.state, *result.rows)
    body = Graph((going, count, *unused, *state), outputs, effects=tuple(effects))
    bodies, captured = run_time.closed(body)
    op = ops.Loop(bodies, len(body.inputs), tuple(run_time.fresh(name) for _ in result.rows))
    _, passes, *results = _results(
        call, op, [flag(begins, zero), zero, *[zero] * len(inner), *initial, *captured]
    )

    final, gathered = results[len(inner) :][: len(state)], results[len(inner) + len(state) :]
    if not gathered:
        return final
    sizes = {dim: run_time.size(x, name) for dim, x in zip(inner, results, strict=False)}
    most = limit and _known(call, limit)
    is_counted = most is not None and _known(call, begins) == _known(call, result.goes_on) == 1
    length = maximum(most or 0, 0) if is_counted else run_time.size(passes, name)
    return final + [
        run_time.reshape(x, [length, *(sizes.get(dim, dim) for dim in row.shape)], name)
        for x, row in zip(gathered, result.rows, strict=True)
    ]


def _read_body(
    call: Call, step: Callable[[Node, Sequence[Node]], Pass], initial: Sequence[Node]
) -> tuple[Node, list[Node], Pass, list[Node]]:
    """Read it again, with a symbol for each dimension of the state that a pass changed, until none is new."""
    shapes = [list(x.shape) for x in initial]
    varying: set[tuple[int, int]] = set()
    while True:
        count = parameter(ops.INDEX, call.name)
        state = [parameter(x.type.with_shape(s), call.name) for x, s in zip(initial, shapes, strict=True)]
        with _body(call) as effects:
            result = step(count, state)
        ops.check_alike([x.type for x in state], [x.type for x in result.state], "the body takes and gives")
        changed = {
            (n, axis)
            for n, x in enumerate(result.state)
            for axis in range(x.rank)
            if x.shape[axis] != shapes[n][axis]
        }
        if changed <= varying:
            return count, state, result, effects
        for n, axis in sorted(changed - varying):
            shapes[n][axis] = call.run_time.fresh(call.name)
        varying |= changed


def _body(call: Call) -> AbstractContextManager[list[Node]]:
    return call.run_time.body(filter(None, map(call.scope.values.get, reads(call.node))))


def _results(call: Call, op: ops.Nested, operands: Sequence[Node]) -> list[Node]:
    node = op(*operands, name=call.name)
    results = ops.parts(node)
    if any(call.run_time.is_made_up(dim) for x in results for dim in x.shape):
        call.run_time.effects.append(node)
    return results


def _scalar(x: Node, dtype: DType) -> Node:
    if x.dtype is not dtype:
        raise FarmError(f"a condition or a count is {x.type}, and must be one {dtype}")
    equate(x.type.size, 1, "a condition or a count must have one element")
    return ops.reshape(x, ())


def _known(call: Call, scalar: Node) -> Dim | None:
    return call.value(scalar).item() + 0 if call.knows(scalar) else None
