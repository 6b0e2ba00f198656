"""GroupQueryAttention: causal attention over a cache, in which each sequence has a length of its own."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.heads import default_scale, merge_heads, part, rotate, split_heads
from farm.ir import Dim, DType, Node
from farm.ir.dims import less, maximum, minimum
from farm.ir.graph import named_after

CONVERTERS: Table = Converters()

_I64 = DType.INT64
_ATTRIBUTES = "num_heads", "kv_num_heads", "scale", "softcap", "local_window_size", "smooth_softmax"
_ROTARY = "do_rotary", "rotary_interleaved"
# These say nothing without the inputs that are refused.
_INERT = "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon", "k_quant_type", "v_quant_type"


@CONVERTERS.add("com.microsoft.GroupQueryAttention")
def group_query_attention(
    call: Call,
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    last_keys: Node | None = None,
    total_length: Node | None = None,
    cos: Node | None = None,
    sin: Node | None = None,
    positions: Node | None = None,
    bias: Node | None = None,
    sink: Node | None = None,
    k_scale: Node | None = None,
    v_scale: Node | None = None,
    q_norm: Node | None = None,
    k_norm: Node | None = None,
    query_lengths: Node | None = None,
) -> list[Node]:
    call.allow(
        *_ATTRIBUTES, *_ROTARY, *_INERT, causal=1, sliding_window_cache=0, qk_output=0, kv_cache_bit_width=0
    )
    call.refuse(
        k_scale=k_scale,
        v_scale=v_scale,
        q_norm_weight=q_norm,
        k_norm_weight=k_norm,
        query_seqlens=query_lengths,
    )
    if not last_keys or not total_length or (past_keys is None) != (past_values is None):
        raise FarmError('it needs "seqlens_k" and "total_sequence_length", and both pasts or neither')
    queries, keys, values = _in_heads(call, queries, keys, values)
    batch, heads, length, size = queries.shape
    total = _total(call, total_length, length)
    past_keys, past_values = (_past(x, rows) for x, rows in ((past_keys, keys), (past_values, values)))
    lengths, starts = _extents(call, last_keys, batch, past_keys.shape[2], length, total)
    places = ops.reshape(starts, (batch, 1)) + ops.Iota(length)()

    if call.integer("do_rotary", 0):
        if not cos or not sin or not cos.rank:
            raise FarmError('"do_rotary" needs the tables "cos_cache" and "sin_cache"')
        if positions:
            ops.check_shape(positions.type, (batch, length), f"the positions, a {positions.type}, do not fit")
            positions = _as_read(ops.cast(positions, _I64), total)
        else:
            problem = (
                f"the context has {{}} tokens, but the model's tables of positions end at {cos.shape[0]}"
            )
            _require_at_most(call, total, cos.shape[0], problem)
        is_interleaved = bool(call.integer("rotary_interleaved", 0))
        queries, keys = (
            rotate(x, positions or places, cos, sin, 2 * cos.shape[-1], is_interleaved=is_interleaved)
            for x in (queries, keys)
        )
    present = [
        _appended(past, x, starts, lengths, total) for past, x in ((past_keys, keys), (past_values, values))
    ]

    stop = ops.reshape(ops.Minimum(places + 1, ops.reshape(lengths, (batch, 1))), (batch, 1, length, 1))
    window = call.integer("local_window_size", -1)
    if bias:
        bias = ops.cast(call.broadcast_to(bias, (batch, heads, length, total)), queries.dtype)
    if sink:
        ops.check_shape(sink.type, (heads,), f'"head_sink", a {sink.type}, does not fit the heads')
        sink = ops.reshape(ops.cast(sink, queries.dtype), (heads, 1, 1))
    elif call.integer("smooth_softmax", -1) == 1:
        sink = ops.like(0, queries)
    op = ops.Attention(call.real("scale", 0.0) or default_scale(size), max(call.real("softcap", 0.0), 0.0))
    keys, values = (ops.repeat_heads(part(x, 2, 0, total), heads) for x in present)
    first = stop - window if window > 0 else None
    y = ops.attend(op, queries, keys, values, bias=bias, first=first, stop=stop, sink=sink)
    return [named_after(call.name, x, call.used_tensors()) for x in (merge_heads(y), *present)]


def _in_heads(call: Call, queries: Node, keys: Node | None, values: Node | None) -> list[Node]:
    heads, shared = call.integer("num_heads"), call.integer("kv_num_heads")
    if min(heads, shared) < 1 or heads % shared:
        raise FarmError(f"{heads} query heads cannot share {shared} heads of keys and values")
    if (keys is None) != (values is None):
        raise FarmError("it needs both keys and values, or neither if they are packed with the queries")
    if keys and values:
        split = [split_heads(x, n) for x, n in ((queries, heads), (keys, shared), (values, shared))]
        batch, _, length, size = split[0].shape
        for x in split[1:]:
            ops.check_shape(
                x.type, (batch, shared, length, size), "the keys or values do not fit the queries"
            )
        return split
    packed = split_heads(queries, heads + 2 * shared)
    return [part(packed, 1, start, n) for start, n in ((0, heads), (heads, shared), (heads + shared, shared))]


def _require_at_most(call: Call, size: Dim, limit: Dim, problem: str) -> None:
    call.builder.sizes.check(maximum(size - limit, 0), call.name, problem, [size])


def _total(call: Call, total_length: Node, length: Dim) -> Dim:
    """The length of the longest sequence after this step."""
    if total_length.dtype not in ops.INTEGERS or total_length.type.size != 1:
        raise FarmError(f'"total_sequence_length" must be one integer, not a {total_length.type}')
    known = call.builder.fold_scalar(total_length)
    total = call.builder.sizes.fresh(call.name) if known is None else known
    if known is None:
        problem = '"total_sequence_length" is {}, which is not the length of the past and the new tokens'
        call.builder.sizes.require(total_length, total, call.name, problem)
    _require_at_most(
        call, length, total, 'there are {} new tokens, more than "total_sequence_length" or the mask has'
    )
    return total


def _extents(
    call: Call, last_keys: Node, batch: Dim, past: Dim, length: Dim, total: Dim
) -> tuple[Node, Node]:
    """For each sequence, its length after this step, and where its new rows start."""
    if last_keys.dtype not in ops.INTEGERS:
        raise FarmError(f'"seqlens_k" must hold integers, not {last_keys.dtype}')
    shape = (batch, *[1] * (last_keys.rank - 1))
    ops.check_shape(last_keys.type, shape, f'"seqlens_k", a {last_keys.type}, does not fit the batch')
    lengths = ops.reshape(ops.cast(last_keys, _I64), (batch,)) + 1
    # A first prompt is padded on the right, so its rows start at 0 whatever its length.
    starts = (lengths - ops.dim_value(length, _I64)) * ops.dim_value(less(length, total), _I64)
    is_wrong = (starts < 0) | (lengths < ops.dim_value(minimum(length, 1), _I64))
    is_wrong |= (lengths > ops.dim_value(total, _I64)) | (starts > ops.dim_value(past, _I64))
    problem = (
        'the mask or "seqlens_k" disagrees with the length for {} of the sequences: '
        "it must count each one's past and new tokens"
    )
    call.builder.sizes.require(ops.ReduceSum((0,), False)(ops.cast(is_wrong, _I64)), 0, call.name, problem)
    return lengths, starts


def _as_read(positions: Node, total: Dim) -> Node:
    """In a first prompt only the first position is read, and those of every sequence count up from it."""
    length, size = positions.shape[1], positions.type.size
    first = ops.ReduceSum((0,), False)(part(ops.reshape(positions, (size,)), 0, 0, minimum(size, 1)))
    return ops.where(ops.dim_value(less(length, total), _I64) > 0, positions, first + ops.Iota(length)())


def _past(past: Node | None, rows: Node) -> Node:
    if past and past.rank != 4:
        raise FarmError(f"a past is a {past.type}, and must be [batch, heads, length, size]")
    return past or part(rows, 2, 0, 0)


def _appended(past: Node, rows: Node, starts: Node, ends: Node, total: Dim) -> Node:
    by_head = (ops.reshape(x, (*x.shape, 1)) for x in (starts, ends))
    return ops.Append(2, maximum(past.shape[2], total))(past, rows, *by_head)
