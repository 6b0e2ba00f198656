"""Expanders of convolution and attention."""

from __future__ import annotations

from farm import ops
from farm.ir import Node
from farm.workers.expanders.registry import expander

expander(ops.Conv, widen=False)(ops.convolve_by_patches)
expander(ops.Winograd)(ops.convolve_by_tiles)


@expander(ops.Attention)
def attention(op: ops.Attention, queries: Node, keys: Node, values: Node, bias: Node | None = None) -> Node:
    scores = ops.MatMul()(queries, ops.swap_last_axes(keys))
    scores = scores if op.scale == 1 else scores * op.scale
    return ops.MatMul()(ops.Softmax((scores.rank - 1,))(scores + bias if bias else scores), values)
