"""If, Loop and Scan. `farm.formats.control_flow` builds the nodes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from farm import ops
from farm.errors import FarmError
from farm.formats import control_flow, list_loops
from farm.formats.control_flow import Iteration, Step
from farm.formats.converters import Converters
from farm.formats.list_loops import Pass
from farm.formats.lists import Value, as_tensor
from farm.formats.onnx.call import Call, Table
from farm.ir import DType, Node
from farm.ir.types import equate

CONVERTERS: Table = Converters()


@CONVERTERS.add("If")
def branch(call: Call, condition: Node) -> list[Value]:
    otherwise, then = (partial(call.inline, call.graph(x), []) for x in ("else_branch", "then_branch"))
    condition = _scalar(call, condition, DType.BOOL)
    return control_flow.branch(call.builder, call.name, condition, then, otherwise, call.used_tensors())


@CONVERTERS.add("Loop")
def loop(
    call: Call, limit: Value | None = None, condition: Value | None = None, *initial: Value
) -> list[Value]:
    """As in ONNX Runtime, the body's condition ends even a loop that has only a count."""
    graph, true = call.graph("body"), ops.constant(True, DType.BOOL)
    # Files declare the count and the condition as scalars, or as vectors of one.
    shapes = [(1,) * len(x.type.tensor_type.shape.dim) for x in graph.input[:2]]

    def step(count: Node, state: Sequence[Value]) -> Pass:
        outputs = call.inline(graph, [*map(ops.reshape, (count, true), shapes), *state])
        if len(outputs) <= len(state):
            raise FarmError(f"its body has {len(outputs)} outputs, and needs at least {len(state) + 1}")
        rows = [as_tensor(x) for x in outputs[len(state) + 1 :]]
        return Pass(_scalar(call, outputs[0], DType.BOOL), outputs[1 : len(state) + 1], rows)

    most = _scalar(call, limit, DType.INT64) if limit else None
    starts = _scalar(call, condition or true, DType.BOOL)
    return list_loops.loop(call.builder, call.name, step, most, starts, initial, call.used_tensors())


@CONVERTERS.add("Scan")
def scan(call: Call, *operands: Node) -> list[Node]:
    if not 1 <= (scanned := call.integer("num_scan_inputs")) <= len(operands):
        raise FarmError(f"it cannot scan {scanned} of its {len(operands)} operands")
    initial = operands[:-scanned]
    sequences = [ops.move_axis(x, axis, 0) for x, axis, _ in _scan_axes(call, "input", operands[-scanned:])]
    backwards = [flag for _, _, flag in _scan_axes(call, "input", sequences)]
    length = sequences[0].shape[0]
    for x in sequences:
        equate(x.shape[0], length, "the sequences differ in length")

    def step(count: Node, state: Sequence[Node]) -> Iteration:
        places = count, ops.dim_value(length - 1, DType.INT64) - count
        take = ops.Gather(0, ops.OutOfRange.ERROR)
        items = [take(x, places[flag]) for x, flag in zip(sequences, backwards, strict=True)]
        outputs = [as_tensor(x) for x in call.inline(call.graph("body"), [*state, *items])]
        return Iteration(true, outputs[: len(state)], outputs[len(state) :])

    true = ops.constant(True, DType.BOOL)
    results = repeat(call, step, ops.dim_value(length, DType.INT64), true, initial)
    return results[: len(initial)] + [
        ops.move_axis(ops.cut(x, {0: (length - 1, -1, length)} if flag else {}), 0, axis)
        for x, axis, flag in _scan_axes(call, "output", results[len(initial) :])
    ]


def _scan_axes(call: Call, side: str, tensors: Sequence[Node]) -> list[tuple[Node, int, bool]]:
    """Each tensor, with its scan axis and whether it is scanned backwards."""
    axes, flags = (call.ints(f"scan_{side}_{x}", default=[0] * len(tensors)) for x in ("axes", "directions"))
    if not len(axes) == len(flags) == len(tensors):
        raise FarmError(f"it needs an axis and a direction for each of its {len(tensors)} scanned {side}s")
    return [(x, ops.axis_of(n, x.rank), bool(flag)) for x, n, flag in zip(tensors, axes, flags, strict=True)]


def repeat(
    call: Call, step: Step, limit: Node | None, condition: Node, initial: Sequence[Node]
) -> list[Node]:
    return control_flow.loop(call.builder, call.name, step, limit, condition, initial, call.used_tensors())


def _scalar(call: Call, value: Value, dtype: DType) -> Node:
    if (x := as_tensor(value)).dtype is not dtype:
        raise FarmError(f"a condition or a count is {x.type}, and must be one {dtype}")
    return call.reshape(x, ())
