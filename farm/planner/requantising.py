"""Shortening the way from one quantised layer's sums to the next layer's bytes.

    Quantize((sums * scale + bias) / next_scale, zero)    becomes    Quantize(sums * a + b, 0)

`a` and `b` are hoisted. That rounds differently, so a value very near a tie may land one step away.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from functools import reduce

from farm import ops
from farm.ir import DType, Graph, Node

MAX_DEPTH = 6  # of the ops that a reciprocal is pushed through

Terms = tuple[list[Node], list[Node]]  # of a sum: those that vary, and the constants


def fold_requantisation(graph: Graph, constants: Container[Node]) -> Graph:
    rewritten = {node: node for node in graph.parameters}
    from_integers: set[Node] = set()

    def has_constants(old: Node) -> bool:
        """Whether its operands after the first are constant."""
        return all(x in constants for x in old.inputs[1:])

    def scaled(old: Node, factor: Node, depth: int) -> Terms | None:
        """`old * factor`, if that costs no instruction."""
        node = rewritten[old]
        if old in constants:
            return [], [node * factor]
        if isinstance(old.op, ops.Dequantize) and old.inputs[2:] and has_constants(old):
            values, zero, scale = node.inputs
            if old.op.blocks or scale.dtype is not factor.dtype:
                return None
            uncentred = node.with_inputs((values, ops.like(0, values), scale * factor))
            return [uncentred], [-ops.cast(zero, scale.dtype) * uncentred.inputs[2]]
        if not depth or not graph.is_read_once(old):
            return None
        if old.op == ops.Mul and has_constants(old):
            (x, scale), source = node.inputs, old.inputs[0]
            if source.op == ops.Sub and has_constants(source) and graph.is_read_once(source):
                return [node.with_inputs((x.inputs[0], scale * factor))], [-x.inputs[1] * scale * factor]
            return [node.with_inputs((x, scale * factor))], []
        if old.op == ops.Add:
            a, b = (scaled(x, factor, depth - 1) for x in old.inputs)
            return a and b and (a[0] + b[0], a[1] + b[1])
        if isinstance(old.op, ops.Reshape) and (terms := scaled(old.inputs[0], factor, depth - 1)):
            return [node.with_inputs((_total(terms),))], []
        return None

    def requantises(old: Node) -> bool:
        steps = old.inputs[0]
        if steps.op != ops.Div or steps not in from_integers or not graph.is_read_once(steps):
            return False
        x, scale = steps.inputs
        is_single = steps.dtype is DType.FLOAT32 and has_constants(steps) and scale.type.size == 1
        return is_single and x.shape == steps.shape

    def requantised(old: Node, node: Node) -> Node:
        (x, scale), (steps, zero) = old.inputs[0].inputs, node.inputs
        reciprocal = 1 / ops.reshape(rewritten[scale], ())
        varying, fixed = scaled(x, reciprocal, MAX_DEPTH) or ([rewritten[x] * reciprocal], [])
        if fixed and has_constants(old):
            fixed, zero = [*fixed, ops.cast(zero, steps.dtype)], ops.like(0, zero)
        return node.with_inputs((_total((varying, fixed)).named(x.name or steps.name), zero))

    def rule(old: Node, node: Node) -> Node:
        is_source = isinstance(old.op, ops.Dequantize) or ops.multiplies_bytes(old)
        passes_on = not isinstance(old.op, ops.Quantize) and not from_integers.isdisjoint(old.inputs)
        if old not in constants and (is_source or passes_on):
            from_integers.add(old)
        if isinstance(old.op, ops.Quantize) and requantises(old):
            node = requantised(old, node)
        rewritten[old] = node
        return node

    return graph.rewrite(rule)


def _total(terms: Terms) -> Node:
    """The constants are added to each other first, so that their sum is hoisted."""
    varying, fixed = terms
    return reduce(operator.add, [*([reduce(operator.add, fixed)] if fixed else []), *varying])
