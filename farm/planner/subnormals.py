"""Setting the subnormal weights of products to zero. Some CPUs take a hundred cycles to multiply by one."""

from __future__ import annotations

from collections.abc import Container
from functools import cache

import numpy as np

from farm import ops
from farm.ir import DType, Graph, Node

SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def _stored(x: Node) -> Node:
    return x.inputs[0] if isinstance(x.op, ops.Transpose) else x


def flush_subnormals(graph: Graph, constants: Container[Node]) -> Graph:
    tables = {_stored(node.inputs[0]) for node in graph.nodes if isinstance(node.op, ops.Gather)}

    @cache
    def flushed(x: Node) -> Node:
        if _stored(x) in tables:
            return x  # tied embeddings are stored once, and a lookup must give their own values
        return ops.where(ops.Abs(x) < SMALLEST_NORMAL, 0, x).named(x.name)

    def rule(old: Node, node: Node) -> Node:
        is_product = isinstance(node.op, ops.MatMul | ops.Conv) and node.dtype is DType.FLOAT32
        if not is_product or old in constants:
            return node
        pairs = zip(old.inputs, node.inputs, strict=True)
        return node.with_inputs(tuple(flushed(new) if x in constants else new for x, new in pairs))

    return graph.rewrite(rule)
