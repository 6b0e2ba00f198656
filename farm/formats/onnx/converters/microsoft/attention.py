"""Attention over several heads, with or without its projections, and rotary positions."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import SUBMIT_THE_ORIGINAL, Call, Table
from farm.formats.onnx.converters.heads import default_scale, merge_heads, part, rotate, split_heads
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


def _thirds(x: Node | None, sizes: Sequence[Dim]) -> list[Node | None]:
    """The parts of the last axis for the queries, the keys and the values. One number serves all three."""
    if x is None or not x.rank:
        return [x] * 3
    equate(
        x.shape[-1], sum(sizes), f"a {x.type} does not divide into queries, keys and values of {list(sizes)}"
    )
    return [part(x, -1, sum(sizes[:n]), sizes[n]) for n in range(3)]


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
        return ops.reshape(part(mask, 0, start, batch), (batch, 1, 1, 1))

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
        bias = call.broadcast_to(bias, (batch, heads, length, total))
    if mask:
        padding = ops.where(_visible(mask, batch, length, total), zero, call.real("mask_filter_value", -1e4))
        bias = padding + bias if bias else padding
    stop = ops.reshape(ops.Iota(length)(), (length, 1)) + ops.dim_value(total - length + 1, DType.INT64)
    op = ops.Attention(call.real("scale", 0.0) or default_scale(size))
    is_causal = call.integer("unidirectional", 0)
    return merge_heads(ops.attend(op, queries, keys, values, bias=bias, stop=stop if is_causal else None))


def _self_attention(
    call: Call, projections: Sequence[Node], mask: Node | None, past: Node | None, bias: Node | None
) -> list[Node]:
    queries, keys, values = (split_heads(x, call.integer("num_heads")) for x in projections)
    if not past and not any(call.node.output[1:]):
        return [_attend(call, queries, keys, values, mask, bias)]
    if past:
        if past.rank != 5 or past.shape[0] != 2:
            raise FarmError(f"the past is a {past.type}, and must be [2, batch, heads, length, size]")
        keys, values = (
            ops.concatenate(2, ops.reshape(part(past, 0, n, 1), past.shape[1:]), x)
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
    operands = [
        split_heads(queries, heads),
        *(x if x.rank == 4 else split_heads(x, heads) for x in (keys, values)),
    ]
    biases = _thirds(bias, [heads * x.shape[3] for x in operands])
    # Keys and values that come split into heads have had their biases.
    queries, keys, values = (
        x if x.rank == 4 else split_heads(biased(x, b), heads)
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
    split = x
    if x.rank == 3:
        hidden, width = ops.static(x.shape[2], cos.shape[1])
        split = split_heads(x, call.integer("num_heads", 0) or hidden // max(2 * width, 1))
    batch, _, length, size = split.shape
    if positions.rank < 2 and positions.type.size == 1:  # the first position
        positions = ops.reshape(positions, (1, 1)) + ops.cast(ops.Iota(length)(), positions.dtype)
    else:
        ops.check_shape(positions.type, (batch, length), f"the positions, a {positions.type}, do not fit")
    rotated, is_interleaved = call.integer("rotary_embedding_dim", 0) or size, call.integer("interleaved", 0)
    y = rotate(split, positions, cos, sin, rotated, is_interleaved=bool(is_interleaved))
    return merge_heads(y) if x.rank == 3 else y
