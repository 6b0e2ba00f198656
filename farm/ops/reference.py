"""Evaluating a graph of primitives with NumPy: for folding, verifying and testing, never for running."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from farm.errors import FarmError
from farm.ir import Array, Dim, Graph, Node, Pattern, Shape, Symbol
from farm.ir.dims import at_most, substitute
from farm.ir.node import Part
from farm.ops.control import Declare, Loop, Match, Switch, new_values

_Apply = Callable[[Node, Sequence[Array]], Array]


def apply_reference(node: Node, operands: Sequence[Array]) -> Array:
    return np.asarray(node.op.reference(*operands))


def evaluate(graph: Graph, parameters: Sequence[Array], apply: _Apply = apply_reference) -> list[Array]:
    """The outputs of a graph whose parameters have no symbols, given its inputs and then its weights."""
    with np.errstate(all="ignore"):
        return _evaluate(graph, parameters, apply, {})


def _evaluate(
    graph: Graph, parameters: Sequence[Array], apply: _Apply, sizes: dict[Symbol, Dim]
) -> list[Array]:
    values: dict[Node, Any] = dict(zip(graph.parameters, parameters, strict=True))
    remaining = graph.reference_counts()
    for node in graph.nodes:
        operands = [values[x] for x in node.inputs]
        if isinstance(node.op, Part):
            values[node] = operands[0][node.op.index]
        elif node.op.pattern is Pattern.CONTROL:
            values[node] = _control(node, operands, apply, sizes)
        else:
            sized = replace(node, op=node.op.map_dims(partial(substitute, values=sizes))) if sizes else node
            values[node] = apply(sized, operands)
        for operand in node.inputs:
            remaining[operand] -= 1
            if not remaining[operand]:
                del values[operand]
    return [values[node] for node in graph.outputs]


def _control(node: Node, operands: list[Array], apply: _Apply, sizes: dict[Symbol, Dim]) -> list[Array]:
    """Run a control op and return its results. The symbols that it defines are added to `sizes`."""
    op, results = node.op, []
    if isinstance(op, Match):
        sizes |= _unified([(op.dim,)], [(int(operands[0]),)], sizes)
    elif isinstance(op, Declare):
        sizes |= _unified([(op.dim,)], [(substitute(op.size, sizes),)], sizes)
    elif isinstance(op, Switch):
        body = op.bodies[int(operands[0]) if 0 <= operands[0] < len(op.bodies) else -1]
        results = _evaluate(body, operands[1:], apply, dict(sizes))
        sizes |= _unified(op.shapes, [x.shape for x in results], sizes)
    elif isinstance(op, Loop):
        [body], state = op.bodies, operands[: op.carried]
        shapes = [x.shape for x in body.inputs[: op.carried]]
        pieces = [[np.empty(0, x.dtype.numpy)] for x in body.outputs[op.carried :]]
        while state[0] == 1:
            inside = _unified(shapes, [x.shape for x in state], sizes)
            outputs = _evaluate(body, [*state, *operands[op.carried :]], apply, inside)
            state = outputs[: op.carried]
            for earlier, x in zip(pieces, outputs[op.carried :], strict=True):
                earlier.append(x.ravel())
        results = [*state, *map(np.concatenate, pieces)]
        sizes |= _unified([*shapes, *zip(op.lengths)], [x.shape for x in results], sizes)
    return results


def _unified(
    declared: Sequence[Shape], found: Sequence[Shape], sizes: dict[Symbol, Dim]
) -> dict[Symbol, Dim]:
    pairs = [pair for a, b in zip(declared, found, strict=True) for pair in zip(a, b, strict=True)]
    sizes = sizes | new_values(pairs, sizes)
    for dim, size in pairs:
        if substitute(dim, sizes) != size or not at_most(0, size):
            raise FarmError(f"a size that the data gives is {size}, which {dim} cannot be")
    return sizes
