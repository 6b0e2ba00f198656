"""Attention over several heads, with or without its projections, and rotary positions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.formats.constraints import broadcastable
from farm.formats.converters import Converters
from farm.formats.onnx.call import SUBMIT_THE_ORIGINAL, Call, Table
from farm.formats.onnx.converters.layers import matmul
from farm.formats.onnx.converters.microsoft.fused import biased
from farm.formats.onnx.converters.microsoft.products import scaled_product
from farm.formats.onnx.converters.quantisation import (
    per_column,
)
from farm.ir import Dim, DType, Node
from farm.ir.types import equate

CONVERTERS: Table = Converters()

_ATTRIBUTES = "num_heads", "scale", "mask_filter_value", "unidirectional"


def _part(x: Node, axis: int, start: Dim, count: Dim) -> Node:
    return ops.cut(x, {axis % x.rank: (start, 1, count)})


def _thirds(x: Node | None, sizes: Sequence[Dim]) -> list[Node | None]:
    """The parts of the last axis for the queries, the keys and the values. One number serves all three."""
    if x is None or not x.rank:
        return [x] * 3
    equate(
        x.shape[-1], sum(sizes), f"a {x.type} does not divide into queries, keys and values of {list(sizes)}"
    )
    return [_part(x, -1, sum(sizes[:n]), sizes[n]) for n in range(3)]


def _heads(x: Node, count: int) -> Node:
    """`[batch, length, hidden]` as `[batch, heads, length, size]`."""
    if x.rank != 3:
        raise FarmError(f"it needs a tensor with three axes, not a {x.type}", hint=SUBMIT_THE_ORIGINAL)
    return ops.transpose(
        ops.reshape(x, (*x.shape[:2], count, ops.group_size(x.shape[2], count))), (0, 2, 1, 3)
    )


def _merged(x: Node) -> Node:
    batch, heads, length, size = x.shape
    return ops.reshape(ops.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def _visible(mask: Node, batch: Dim, length: Dim, total: Dim) -> Node:
    """The keys that a mask leaves, in a shape that broadcasts to the scores."""
    if mask.dtype not in ops.INTEGERS:
        raise FarmError(f"the mask must hold integers, not {mask.dtype}")
    if mask.shape[1:] == (1,):
        mask = ops.broadcast(mask, (mask.shape[0], total))
    if mask.rank in (2, 3):
        shape = (batch, total) if mask.rank == 2 else (batch, length, total)
        ops.check_shape(mask.type, shape, f"the mask is a {mask.type}, and must have the shape {list(shape)}")
        return ops.reshape(mask, (batch, 1, 1 if mask.rank == 2 else length, total)) > 0
    if mask.rank != 1 or mask.shape[0] == 3 * batch + 2:
        raise FarmError(f"a mask that is a {mask.type} is not supported", hint=SUBMIT_THE_ORIGINAL)
    has_starts = mask.shape[0] == 2 * batch
    equate(mask.shape[0], batch * (1 + has_starts), "the mask does not have a length for each sequence")
    keys = ops.cast(ops.Iota(total)(), mask.dtype)

    def limits(start: Dim) -> Node:
        return ops.reshape(_part(mask, 0, start, batch), (batch, 1, 1, 1))

    return (keys < limits(0)) & (keys >= limits(batch)) if has_starts else keys < limits(0)


def _attend(
    call: Call, queries: Node, keys: Node, values: Node, mask: Node | None, bias: Node | None
) -> Node:
    """The operands are split into heads, and the keys and values include the past."""
    (batch, heads, length, size), total = queries.shape, keys.shape[2]
    for x in (keys, values):
        ops.check_shape(
            x.type, (batch, heads, total, x.shape[3]), f"the keys or values, a {x.type}, do not fit"
        )
    zero = ops.like(0, queries)
    if bias:
        if bias.rank != 4:
            raise FarmError(f"the attention bias must have four axes, not be a {bias.type}")
        broadcastable(ops.broadcast(zero, (batch, heads, length, total)), bias)
    if mask:
        padding = ops.where(_visible(mask, batch, length, total), zero, call.real("mask_filter_value", -1e4))
        bias = padding + bias if bias else padding
    if call.integer("unidirectional", 0):
        last = ops.reshape(ops.Iota(length)(), (length, 1)) + ops.dim_value(total - length, DType.INT64)
        bias = ops.where(ops.Iota(total)() <= last, bias or zero, -math.inf)
    # The root is rounded as an exporter's constant is, so that the kernel is the same.
    scale = call.real("scale", 0.0) or 1 / float(np.sqrt(np.float32(max(*ops.static(size), 1))))
    return _merged(ops.Attention(scale)(queries, keys, values, *([bias] if bias else [])))


def _self_attention(
    call: Call, projections: Sequence[Node], mask: Node | None, past: Node | None, bias: Node | None
) -> list[Node]:
    queries, keys, values = (_heads(x, call.integer("num_heads")) for x in projections)
    if not past and not any(call.node.output[1:]):
        return [_attend(call, queries, keys, values, mask, bias)]
    if past:
        if past.rank != 5 or past.shape[0] != 2:
            raise FarmError(f"the past is a {past.type}, and must be [2, batch, heads, length, size]")
        keys, values = (
            ops.concatenate(2, ops.reshape(_part(past, 0, n, 1), past.shape[1:]), x)
            for n, x in enumerate((keys, values))
        )
    present = ops.concatenate(0, *(ops.reshape(x, (1, *x.shape)) for x in (keys, values)))
    return [_attend(call, queries, keys, values, mask, bias), present]


def _hidden_sizes(call: Call, weights: Node) -> list[Dim]:
    if weights.rank != 2:
        raise FarmError(f"the weights must be a matrix, not a {weights.type}")
    sizes = call.dims("qkv_hidden_sizes", None, [weights.shape[1] // 3] * 3)
    if len(sizes) != 3 or min(ops.static(*sizes)) < 1:
        raise FarmError(f'"qkv_hidden_sizes" is {sizes}, and must be three positive numbers')
    return sizes


@CONVERTERS.add("com.microsoft.Attention")
def attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    attention_bias: Node | None = None,
    past_length: Node | None = None,
) -> list[Node]:
    call.allow(
        *_ATTRIBUTES, "qkv_hidden_sizes", do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0
    )
    call.refuse(past_sequence_length=past_length)
    sizes = _hidden_sizes(call, weights)
    parts = zip(_thirds(weights, sizes), _thirds(bias, sizes), strict=True)
    return _self_attention(
        call, [biased(matmul(call, x, w), b) for w, b in parts if w], mask, past, attention_bias
    )


@CONVERTERS.add("com.microsoft.QAttention")
def quantised_attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    zero: Node | None = None,
    past: Node | None = None,
) -> list[Node]:
    call.allow(*_ATTRIBUTES, "qkv_hidden_sizes", do_rotary=0, past_present_share_buffer=0)
    sizes = _hidden_sizes(call, weights)
    factors = (each and per_column(call, each, weights.shape[1]) for each in (scale, zero))
    parts = zip(*(_thirds(each, sizes) for each in (weights, bias, *factors)), strict=True)
    projections = [
        biased(ops.cast(scaled_product(call, x, w, x_scale, s, x_zero, z), bias.dtype), b)
        for w, b, s, z in parts
        if w and s
    ]
    return _self_attention(call, projections, mask, past, None)


@CONVERTERS.add("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    call: Call,
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    attention_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    past_length: Node | None = None,
    beams: Node | None = None,
) -> list[Node]:
    call.allow(*_ATTRIBUTES)
    call.refuse(past_sequence_length=past_length, cache_indirection=beams)
    if any(call.node.output[3:]):
        raise FarmError('the output "qk" is not supported', hint=SUBMIT_THE_ORIGINAL)
    if not keys or not values:
        raise FarmError("packed queries, keys and values are not supported", hint=SUBMIT_THE_ORIGINAL)
    if (past_keys is None) != (past_values is None):
        raise FarmError("it needs both past keys and past values, or neither")
    heads = call.integer("num_heads")
    operands = [_heads(queries, heads), *(x if x.rank == 4 else _heads(x, heads) for x in (keys, values))]
    biases = _thirds(bias, [heads * x.shape[3] for x in operands])
    # Keys and values that come split into heads have had their biases.
    queries, keys, values = (
        x if x.rank == 4 else _heads(biased(x, b), heads)
        for x, b in zip((queries, keys, values), biases, strict=True)
    )
    if call.integer("unidirectional", 0):
        equate(keys.shape[2], queries.shape[2], '"unidirectional" needs as many new keys as queries')
    if past_keys and past_values:
        keys, values = ops.concatenate(2, past_keys, keys), ops.concatenate(2, past_values, values)
    return [_attend(call, queries, keys, values, mask, attention_bias), keys, values]


@CONVERTERS.add("com.microsoft.RotaryEmbedding")
def rotary_embedding(call: Call, x: Node, positions: Node, cos: Node, sin: Node) -> Node:
    call.allow("interleaved", "num_heads", "rotary_embedding_dim", "scale", is_packed_batching=0)
    if call.real("scale", 1.0) != 1:  # ONNX Runtime ignores it, though its documents do not say so
        raise FarmError('a "scale" other than 1 is not supported', hint="scale the tables instead")
    if x.rank not in (3, 4) or cos.rank != 2 or cos.shape != sin.shape:
        raise FarmError("it needs an input with three or four axes, and two tables of one shape")
    [width] = ops.static(cos.shape[1])
    rotated = call.integer("rotary_embedding_dim", 0)
    split = x
    if x.rank == 3:
        [hidden] = ops.static(x.shape[2])
        split = _heads(x, call.integer("num_heads", 0) or hidden // max(2 * width, 1))
    batch, heads, length, size = split.shape
    [rotated] = ops.static(rotated or size)
    if (half := rotated // 2) != width or rotated % 2 or rotated > ops.static(size)[0]:
        raise FarmError(f"tables of {width} columns cannot rotate {rotated} elements of a head of {size}")
    if positions.rank < 2 and positions.type.size == 1:  # the first position
        positions = ops.reshape(positions, (1, 1)) + ops.cast(ops.Iota(length)(), positions.dtype)
    else:
        ops.check_shape(positions.type, (batch, length), f"the positions, a {positions.type}, do not fit")
    positions = ops.reshape(positions, (positions.shape[0], 1, length))

    # The two elements of a pair lie along an axis of their own, so that reversing it swaps them.
    axis, pairs = (4, (half, 2)) if call.integer("interleaved", 0) else (3, (2, half))
    paired = ops.reshape(ops.widen(_part(split, 3, 0, rotated)), (batch, heads, length, *pairs))
    spaced = (*positions.shape, *((half, 1) if axis == 4 else (1, half)))
    cos, sin = (
        ops.reshape(ops.widen(ops.Gather(0, ops.OutOfRange.ERROR)(t, positions)), spaced) for t in (cos, sin)
    )
    is_first = ops.reshape(ops.Iota(2)(), (2, *[1] * (4 - axis))) < 1
    turned = paired * cos + ops.cut(paired, {axis: (1, -1, 2)}) * ops.where(is_first, -sin, sin)
    y = ops.cast(ops.reshape(turned, (batch, heads, length, rotated)), x.dtype)
    if rotated != size:
        y = ops.concatenate(3, y, _part(split, 3, rotated, size - rotated))
    return _merged(y) if x.rank == 3 else y
