"""Scaled dot-product attention. It is a primitive, so that the compiler never stores all of its scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from farm.errors import FarmError
from farm.ir import Alignment, Array, Dim, DType, Node, Pattern, TensorType, broadcast_shapes
from farm.ir.alignment import trailing
from farm.ops.build import (
    broadcast,
    cast,
    constant,
    dim_value,
    like,
    reshape,
    swap_last_axes,
    transpose,
    where,
    widen,
)
from farm.ops.contractions import Contraction, MatMul, batch_axes, group_size
from farm.ops.elementwise import FLOATS, Exp, Maximum, Tanh, common_dtype
from farm.ops.indexing import cut
from farm.ops.leaves import Constant, Iota
from farm.ops.reductions import ReduceMax, ReduceSum


class Attention(Contraction, pattern=Pattern.CONTRACTION):
    """`Softmax(scale * queries @ keysᵀ + bias) @ values`, over the last two axes. The others broadcast.

    Three more operands each have a number for each query, on a last axis of 1. A query sees only the keys
    from `first` up to but excluding `stop`. `Exp(sink)` is added to the softmax's divisor.
    """

    scale: float
    softcap: float = 0.0  # if positive, a score `s` becomes `softcap * Tanh(s / softcap)` before the bias
    zeroes_nans: bool = False  # a query whose weights would be NaN, as when it sees no key, gives zeros

    def infer(
        self,
        queries: TensorType,
        keys: TensorType,
        values: TensorType,
        bias: TensorType,
        first: TensorType,
        stop: TensorType,
        sink: TensorType,
    ) -> TensorType:
        common_dtype((queries, keys, values, bias, sink), FLOATS)
        common_dtype((first, stop), frozenset({DType.INT64}))
        if not (math.isfinite(self.scale) and 0 <= self.softcap < math.inf):
            raise FarmError(f"its scale is {self.scale}, and its softcap is {self.softcap}")
        scores = _scores(queries, keys)
        each = (*scores.shape[:-1], 1)
        for x, shape in ((bias, scores.shape), (first, each), (stop, each), (sink, each)):
            if broadcast_shapes(shape, x.shape) != shape:
                raise FarmError(f"{x} does not broadcast to {list(shape)}, as the scores are {scores}")
        return MatMul().infer(scores, values)

    def align(self, operands: Sequence[TensorType]) -> Alignment:
        queries, keys, values, *others = operands
        rank = max(x.rank for x in operands)
        return Alignment(
            (
                (*batch_axes(queries, rank), queries.rank - 2, None),
                (*batch_axes(keys, rank), None, None),
                (*batch_axes(values, rank), None, values.rank - 1),
                *((*trailing(x.rank, rank)[:-1], None) for x in others),
            )
        )

    def products(self, operands: Sequence[TensorType]) -> Dim:
        """As if no key were hidden."""
        queries, keys, values, *_ = operands
        scores = _scores(queries, keys)
        return scores.size * queries.shape[-1] + MatMul().products((scores, values))

    def reference(
        self, queries: Array, keys: Array, values: Array, bias: Array, first: Array, stop: Array, sink: Array
    ) -> Array:
        wide = DType(queries.dtype.name).computed.numpy
        scores = queries.astype(wide) @ keys.astype(wide).swapaxes(-1, -2) * self.scale
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        position = np.arange(keys.shape[-2])
        scores = np.where((first <= position) & (position < stop), scores + bias.astype(wide), -np.inf)
        top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink.astype(wide))
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True) + np.exp(sink.astype(wide) - top)
        result = (weights / total) @ values.astype(wide)
        return np.asarray(np.where(total > 0, result, 0) if self.zeroes_nans else result).astype(
            queries.dtype
        )


class AttentionGrad(Contraction, pattern=Pattern.CONTRACTION):
    """The gradients of an `Attention` with no sink, all of whose matrices are `[batch, heads, length, size]`.

    `dy` takes the place of `sink`. The result is `[batch, queries + 2 * keys, heads, size]`: the gradients
    of the queries, the keys and the values, one after another. A query that sees no key adds nothing.
    """

    scale: float

    def infer(self, *operands: TensorType) -> TensorType:
        if len(operands) != 7:
            raise FarmError(f"it takes 7 operands, not {len(operands)}")
        queries, keys, values, bias, first, stop, dy = operands
        result = Attention(self.scale).infer(queries, keys, values, bias, first, stop, dy.with_shape(()))
        if not (
            result == queries == dy and keys == values and dy.rank == 4 and keys.shape[:-2] == dy.shape[:2]
        ):
            raise FarmError(f"{queries}, {keys}, {values} and {dy} must differ only in the keys' length")
        batch, heads, length, size = dy.shape
        return dy.with_shape((batch, length + 2 * keys.shape[2], heads, size))

    def products(self, operands: Sequence[TensorType]) -> Dim:
        return 5 * operands[0].size * operands[1].shape[2]

    def reference(self, *operands: Array, magnitudes: bool = False) -> Array:
        """With `magnitudes`, no term cancels another: that is the scale of the rounding errors."""
        wide = DType(operands[0].dtype.name).computed.numpy
        queries, keys, values, bias, dy = (operands[n].astype(wide) for n in (0, 1, 2, 3, 6))
        position = np.arange(keys.shape[2])
        is_seen = (operands[4] <= position) & (position < operands[5])
        scores = np.where(is_seen, queries @ keys.swapaxes(2, 3) * self.scale + bias, -np.inf)
        weights = np.exp(scores - scores.max(3, keepdims=True, initial=np.finfo(wide).min))
        weights /= np.maximum(weights.sum(3, keepdims=True), 1)  # the largest is 1, unless all are 0
        if magnitudes:
            queries, keys, values, dy = map(np.abs, (queries, keys, values, dy))
        pulls = dy @ values.swapaxes(2, 3)
        mean = (weights * pulls).sum(3, keepdims=True)
        d_scores = weights * ((pulls + mean) * abs(self.scale) if magnitudes else (pulls - mean) * self.scale)
        parts = d_scores @ keys, d_scores.swapaxes(2, 3) @ queries, weights.swapaxes(2, 3) @ dy
        return np.concatenate(parts, 2).swapaxes(1, 2).astype(operands[0].dtype)


def attention_gradients(result: Node, dy: Node) -> list[Node]:
    """Of the queries, the keys and the values of an `Attention` node."""
    assert isinstance(result.op, Attention)
    joined = AttentionGrad(result.op.scale)(*result.inputs[:6], dy)
    queries, keys = (x.shape[2] for x in result.inputs[:2])
    spans = (0, 1, queries), (queries, 1, keys), (queries + keys, 1, keys)
    return [transpose(cut(joined, {1: span}), (0, 2, 1, 3)) for span in spans]


def _scores(queries: TensorType, keys: TensorType) -> TensorType:
    return MatMul().infer(queries, keys.with_shape((*keys.shape[:-2], *keys.shape[:-3:-1])))


def attend(
    op: Attention,
    queries: Node,
    keys: Node,
    values: Node,
    *,
    bias: Node | None = None,
    first: Node | None = None,
    stop: Node | None = None,
    sink: Node | None = None,
    name: str = "",
) -> Node:
    """Apply the op. An operand that is left out gets the value that changes nothing."""
    return op(
        queries,
        keys,
        values,
        bias or like(0, queries),
        first or constant(0, DType.INT64),
        stop or dim_value(keys.shape[-2], DType.INT64),
        sink or like(-math.inf, queries),
        name=name,
    )


def repeat_heads(x: Node, heads: Dim) -> Node:
    """A view of `[batch, fewer, length, size]` with each head repeated, for the query heads that share it."""
    batch, fewer, *rest = x.shape
    if fewer == heads:
        return x
    if not isinstance(fewer, int):
        raise FarmError(f"the number of heads of a {x.type} must be fixed, or else be {heads}")
    repeated = broadcast(
        reshape(x, (batch, fewer, 1, *rest)), (batch, fewer, group_size(heads, fewer), *rest)
    )
    return reshape(repeated, (batch, heads, *rest))


def written_out(op: Attention, *operands: Node) -> Node:
    """The same result from simpler ops, for formats that have no attention."""
    queries, keys, values, bias, first, stop, sink = map(widen, operands)
    scores = MatMul()(queries, swap_last_axes(keys)) * op.scale
    scores = (Tanh(scores / op.softcap) * op.softcap if op.softcap else scores) + bias
    length, last = keys.shape[-2], (scores.rank - 1,)
    if (first.op, stop.op) != (Constant.of(0, DType.INT64), dim_value(length, DType.INT64).op):
        lowest = float(np.finfo(scores.dtype.numpy).min)  # JSON has no infinity
        scores = where((first <= Iota(length)()) & (Iota(length)() < stop), scores, lowest)
    has_sink = sink.op != like(-math.inf, sink).op
    top = ReduceMax(last, True)(scores)
    top = Maximum(top, sink) if has_sink else top
    weights = Exp(scores - top)
    total = ReduceSum(last, True)(weights)
    total = total + Exp(sink - top) if has_sink else total
    result = MatMul()(weights / total, values)
    if op.zeroes_nans:
        result = where((total > 0) & (first < stop), result, 0)
    return cast(result, operands[0].dtype)
