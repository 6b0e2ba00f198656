"""Scaled dot-product attention and its gradients."""

from __future__ import annotations

import math

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, fixed
from farm.ir import Node

CONVERTERS: Table = Converters()


def _attend(
    queries: Node, keys: Node, values: Node, is_causal: bool, mask: Node | None, scale: float | None
) -> Node:
    scale = 1 / math.sqrt(fixed(queries.shape[-1])) if scale is None else fixed(scale)
    return ops.attend(
        ops.Attention(scale, zeroes_nans=bool(mask)),
        queries,
        *(ops.repeat_heads(x, queries.shape[1]) for x in (keys, values)),
        bias=mask and ops.cast(mask, queries.dtype),
        stop=ops.positions(queries, 2) + 1 if is_causal else None,
    )


@CONVERTERS.add("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    call: Call,
    queries: Node,
    keys: Node,
    values: Node,
    dropout: float,
    is_causal: bool,
    mask: Node | None,
    scale: float | None,
) -> list[Node]:
    if dropout:
        raise FarmError("it has dropout")
    result = _attend(queries, keys, values, is_causal, mask, scale)
    return [result, _log_sum_exp(result)]


def _log_sum_exp(result: Node) -> Node:
    """Of each query's scores. It is computed only if something other than our gradient reads it."""
    assert isinstance(result.op, ops.Attention)
    queries, keys, _, bias, _, stop, _ = map(ops.widen, result.inputs)
    scores = ops.MatMul()(queries, ops.swap_last_axes(keys)) * result.op.scale + bias
    scores = ops.where(ops.Iota(keys.shape[2])() < stop, scores, -math.inf)
    top = ops.ReduceMax((3,), True)(scores)
    return ops.where(top > -math.inf, top + ops.Log(ops.ReduceSum((3,), True)(ops.Exp(scores - top))), 0)


@CONVERTERS.add("farm.attention_backward")
def attention_backward(
    call: Call,
    dy: Node,
    queries: Node,
    keys: Node,
    values: Node,
    is_causal: bool,
    mask: Node | None,
    scale: float | None,
) -> list[Node]:
    d_queries, *others = ops.attention_gradients(_attend(queries, keys, values, is_causal, mask, scale), dy)
    batch, fewer, *rest = keys.shape
    if fewer != queries.shape[1]:
        shared = (batch, fewer, queries.shape[1] // fewer, *rest)
        others = [ops.ReduceSum((2,), False)(ops.reshape(x, shared)) for x in others]
    return [d_queries, *others]
