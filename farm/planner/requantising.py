"""Shortening the way from one quantised layer's sums to the next layer's bytes.

    Quantize((sums * scale + bias) / next_scale, zero)    becomes    Quantize(sums * a + b, zero)

`a` and `b` are hoisted. That rounds differently, so a value very near a tie may land one step away.
"""

from __future__ import annotations

from collections.abc import Container

from farm import ops
from farm.ir import DType, Graph, Node

MAX_DEPTH = 6  # of the ops that a reciprocal is pushed through


def fold_requantisation(graph: Graph, constants: Container[Node]) -> Graph:
    rewritten = {node: node for node in graph.parameters}
    from_integers: set[Node] = set()

    def scaled(old: Node, factor: Node, depth: int) -> Node | None:
        """`old * factor`, if that costs no instruction."""
        node = rewritten[old]
        if old in constants:
            return node * factor
        if isinstance(old.op, ops.Dequantize) and old.inputs[2:] and old.inputs[2] in constants:
            values, zero, scale = node.inputs
            return node.with_inputs((values, zero, scale * factor)) if scale.dtype is factor.dtype else None
        if not depth or not graph.is_read_once(old):
            return None
        if old.op == ops.Mul and old.inputs[1] in constants:
            return node.with_inputs((node.inputs[0], node.inputs[1] * factor))
        if old.op == ops.Add or isinstance(old.op, ops.Reshape):
            operands = tuple(filter(None, (scaled(x, factor, depth - 1) for x in old.inputs)))
            return node.with_inputs(operands) if len(operands) == len(old.inputs) else None
        return None

    def requantises(old: Node) -> bool:
        is_private = graph.is_read_once(old) and isinstance(graph.readers[old][0].op, ops.Quantize)
        is_single = old.dtype is DType.FLOAT32 and old.inputs[1] in constants and old.inputs[1].type.size == 1
        return is_private and is_single and old in from_integers and old.inputs[0].shape == old.shape

    def rule(old: Node, node: Node) -> Node:
        is_source = isinstance(old.op, ops.Dequantize) or ops.multiplies_bytes(old)
        passes_on = not isinstance(old.op, ops.Quantize) and not from_integers.isdisjoint(old.inputs)
        if old not in constants and (is_source or passes_on):
            from_integers.add(old)
        if old.op == ops.Div and requantises(old):
            reciprocal = 1 / ops.reshape(node.inputs[1], ())
            node = scaled(old.inputs[0], reciprocal, MAX_DEPTH) or ops.Mul(
                node.inputs[0], reciprocal, name=node.name
            )
        rewritten[old] = node
        return node

    return graph.rewrite(rule)
