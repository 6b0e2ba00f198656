"""Layer normalisations, with the sum of a residual or of embeddings before them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.microsoft.fused import biased, vector_for
from farm.formats.onnx.converters.microsoft.qlinear import dequantised
from farm.ir import DType, Node

CONVERTERS: Table = Converters()

_EPSILON = float(np.float32(1e-12))


def _layer_norm(call: Call, x: Node, gamma: Node, beta: Node | None) -> Node:
    gamma, beta = vector_for("gamma", gamma, x), vector_for("beta", beta, x) if beta else ops.like(0, x)
    axes, epsilon = (x.rank - 1,), call.real("epsilon", _EPSILON)
    if call.opset >= 17 or x.dtype is not DType.FLOAT32:
        return ops.LayerNorm(axes, epsilon)(x, gamma, beta)
    mean = ops.ReduceMean(axes, True)  # the original had no such op, so this is how an exporter wrote it
    centred = x - mean(x)
    return centred / ops.Sqrt(mean(ops.Pow(centred, ops.like(2, x))) + epsilon) * gamma + beta


def _rms_norm(x: Node, gamma: Node, axes: tuple[int, ...], epsilon: float) -> list[Node]:
    """The result, and the reciprocal of the root mean square."""
    wide = ops.widen(x)
    inverse = 1 / ops.Sqrt(ops.ReduceMean(axes, True)(wide * wide) + epsilon)
    scaled = wide * inverse * ops.cast(gamma, wide.dtype)
    return [ops.cast(ops.broadcast(scaled, x.shape), gamma.dtype), inverse]


@CONVERTERS.add("SimplifiedLayerNormalization")  # in the standard domain, though ONNX does not define it
def rms_normalization(call: Call, x: Node, gamma: Node) -> list[Node]:
    call.allow("axis", "epsilon", stash_type=1)
    axes = tuple(range(ops.axis_of(call.integer("axis", -1), x.rank), x.rank))
    return _rms_norm(x, gamma, axes, call.real("epsilon", 1e-5))


def _with_skip(call: Call, x: Node, skip: Node, bias: Node | None) -> Node:
    call.allow("epsilon")
    if not x.rank:
        raise FarmError("its input needs at least one axis")
    return biased(x, bias) + call.broadcast_to(skip, x.shape)


@CONVERTERS.add("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    call: Call, x: Node, skip: Node, gamma: Node, beta: Node | None = None, bias: Node | None = None
) -> list[Node]:
    total = _with_skip(call, x, skip, bias)
    mean, variance = (ops.Moments(n, (x.rank - 1,))(ops.widen(total)) for n in range(2))
    inverse = 1 / ops.Sqrt(variance + call.real("epsilon", _EPSILON))
    return [_layer_norm(call, total, gamma, beta), mean, inverse, total]


@CONVERTERS.add("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    call: Call, x: Node, skip: Node, gamma: Node, bias: Node | None = None
) -> list[Node]:
    total = _with_skip(call, x, skip, bias)
    y, inverse = _rms_norm(
        total, vector_for("gamma", gamma, x), (x.rank - 1,), call.real("epsilon", _EPSILON)
    )
    return [y, ops.broadcast(ops.like(0, inverse), inverse.shape), inverse, total]


def _embedding_rows(
    ids: Node,
    segments: Node | None,
    positions: Node | None,
    words: Node | None,
    places: Node | None,
    kinds: Node | None,
) -> list[Node]:
    """The rows of the word table and of the position table, and of any segment table."""
    if not words or not places or (segments is None) != (kinds is None):
        raise FarmError(
            "it needs tables of words and of positions, and segment ids exactly if it has their table"
        )
    if ids.rank != 2 or any(table and table.rank != 2 for table in (words, places, kinds)):
        raise FarmError("the ids and the tables must each have two axes")
    gather = ops.Gather(0, ops.OutOfRange.ERROR)
    rows = [
        gather(words, ids),
        gather(places, positions or ops.reshape(ops.Iota(ids.shape[1])(), (1, ids.shape[1]))),
    ]
    return [*rows, gather(kinds, segments)] if kinds and segments else rows


def _embedded(
    call: Call, rows: Sequence[Node], gamma: Node | None, beta: Node | None, mask: Node | None
) -> list[Node]:
    if gamma is None:
        raise FarmError("gamma is left out, but is not optional")
    words, places, *kinds = call.broadcast(*rows)
    total = ops.broadcast(reduce(ops.Add, (words, *kinds, places)), words.shape)
    lengths = ops.broadcast(ops.constant(0, DType.INT32), words.shape[:1])
    if mask:
        ops.check_shape(mask.type, words.shape[:2], f"the mask, a {mask.type}, does not fit the ids")
        lengths = ops.ReduceSum((1,), False)(ops.cast(ops.Equal(mask, ops.like(1, mask)), DType.INT32))
    return [_layer_norm(call, total, gamma, beta), lengths, total]


@CONVERTERS.add("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    call: Call,
    ids: Node,
    segments: Node | None = None,
    words: Node | None = None,
    places: Node | None = None,
    kinds: Node | None = None,
    gamma: Node | None = None,
    beta: Node | None = None,
    mask: Node | None = None,
    positions: Node | None = None,
) -> list[Node]:
    call.allow("epsilon", "mask_index_type")  # the second only says whether that output is used
    return _embedded(call, _embedding_rows(ids, segments, positions, words, places, kinds), gamma, beta, mask)


@CONVERTERS.add("com.microsoft.QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    call: Call,
    ids: Node,
    segments: Node | None = None,
    words: Node | None = None,
    places: Node | None = None,
    kinds: Node | None = None,
    gamma: Node | None = None,
    beta: Node | None = None,
    mask: Node | None = None,
    word_scale: Node | None = None,
    place_scale: Node | None = None,
    kind_scale: Node | None = None,
    gamma_scale: Node | None = None,
    beta_scale: Node | None = None,
    word_zero: Node | None = None,
    place_zero: Node | None = None,
    kind_zero: Node | None = None,
    gamma_zero: Node | None = None,
    beta_zero: Node | None = None,
) -> list[Node]:
    call.allow("epsilon", "mask_index_type")

    def decoded(x: Node, scale: Node | None, zero: Node | None) -> Node:
        if scale is None:
            raise FarmError("a scale is left out, but is not optional")
        return dequantised(call, x, scale, zero)

    rows = _embedding_rows(ids, segments, None, words, places, kinds)
    rows = list(map(decoded, rows, (word_scale, place_scale, kind_scale), (word_zero, place_zero, kind_zero)))
    gamma, beta = (
        gamma and decoded(gamma, gamma_scale, gamma_zero),
        beta and decoded(beta, beta_scale, beta_zero),
    )
    return _embedded(call, rows, gamma, beta, mask)[:2]
