"""ONNX's own Attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import TensorProto

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.lists import Value
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.heads import default_scale, merge_heads, split_heads
from farm.ir import Dim, DType, Node
from farm.ir.dims import maximum
from farm.ir.types import equate

CONVERTERS: Table = Converters()


@CONVERTERS.add("Attention")
def attention(
    call: Call,
    queries: Node,
    keys: Node,
    values: Node,
    mask: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    lengths: Node | None = None,
) -> Sequence[Value | None]:
    is_wider = call.integer("softmax_precision", 0) == TensorProto.DOUBLE and queries.dtype.size < 8
    has_scale = call.has("scale") or isinstance(queries.shape[-1], int)
    if any(call.node.output[3:]) or is_wider or not has_scale or values.dtype is not queries.dtype:
        return call.as_defined()
    is_merged = queries.rank == 3
    if {x.rank for x in (queries, keys, values)} not in ({3}, {4}):
        raise FarmError("the queries, the keys and the values must all have three axes, or all have four")
    if is_merged:
        queries = split_heads(queries, call.integer("q_num_heads"))
        keys, values = (split_heads(x, call.integer("kv_num_heads")) for x in (keys, values))
    if (past_keys is None) != (past_values is None) or (past_keys and lengths):
        raise FarmError('it takes both past keys and past values, or "nonpad_kv_seqlen", or neither')
    batch, heads, length, size = queries.shape
    passed = ops.dim_value(past_keys.shape[2] if past_keys and past_keys.rank == 4 else 0, DType.INT64)
    if past_keys and past_values:
        keys, values = ops.concatenate(2, past_keys, keys), ops.concatenate(2, past_values, values)
    for x in (keys, values):
        equate(x.shape[0], batch, "the queries, the keys and the values differ in their batches")

    # The newest query is at the newest key, unless nothing says that there is a past.
    stops = []
    if lengths:
        ops.check_shape(
            lengths.type, (batch,), f'"nonpad_kv_seqlen", a {lengths.type}, does not fit the batch'
        )
        stops.append(ops.reshape(ops.cast(lengths, DType.INT64), (batch, 1, 1, 1)))
        passed = stops[0] - ops.dim_value(length, DType.INT64)
    position = ops.reshape(ops.Iota(length)(), (length, 1)) + passed
    left, right = (call.integer(f"{side}_window_size", -1) for side in ("left", "right"))
    if min(left, right) < -1:
        raise FarmError(f"the windows' sizes are {left} and {right}, and must be -1 or more")
    if (right := 0 if call.integer("is_causal", 0) else right) >= 0:
        stops.append(position + (right + 1))
    op = ops.Attention(
        call.real("scale") if call.has("scale") else default_scale(size),
        max(call.real("softcap", 0.0), 0.0),
        zeroes_nans=bool(mask or lengths or left >= 0),
    )
    y = ops.attend(
        op,
        queries,
        ops.repeat_heads(keys, heads),
        ops.repeat_heads(values, heads),
        bias=mask and _bias(call, mask, queries, keys.shape[2]),
        first=position - left if left >= 0 else None,
        stop=ops.Minimum(*stops) if len(stops) > 1 else next(iter(stops), None),
    )
    return [merge_heads(y) if is_merged else y, keys, values]


def _bias(call: Call, mask: Node, queries: Node, total: Dim) -> Node:
    """The mask as a number to add. Any keys past its end are hidden."""
    zero = ops.like(0, queries)
    bias = ops.where(mask, zero, -math.inf) if mask.dtype is DType.BOOL else ops.cast(mask, queries.dtype)
    if bias.rank and bias.shape[-1] != total:
        spare = [0] * (bias.rank - 1)
        padded = ops.pad(bias, [*spare, 0], [*spare, maximum(total - bias.shape[-1], 0)], -math.inf)
        bias = ops.crop(padded, (*bias.shape[:-1], total))
    return call.broadcast_to(bias, (*queries.shape[:3], total))
