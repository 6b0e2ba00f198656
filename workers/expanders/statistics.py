"""Expanders of means, and of the normalisations and losses that are made from reductions."""

from __future__ import annotations

import math

from farm import ops
from farm.ir import DType, Node, Op
from farm.ir.dims import product
from farm.workers.expanders.elementwise import log1p
from farm.workers.expanders.registry import expander

SMALLEST_PROBABILITY = 1e-6  # a cross entropy clamps probabilities to this


def total(x: Node, axes: tuple[int, ...]) -> Node:
    return ops.ReduceSum(axes, keep_dims=True)(x)


def _count(x: Node, axes: tuple[int, ...]) -> Node:
    return ops.dim_value(product(x.shape[axis] for axis in axes), x.dtype)


def _sum_of_all(x: Node) -> Node:
    return ops.reshape(total(x, tuple(range(x.rank))), (1,))


def inverse_deviation(variance: Node, epsilon: float) -> Node:
    return 1 / ops.Sqrt(variance + epsilon)


def per_channel(x: Node, axis: int, *vectors: Node) -> tuple[tuple[int, ...], list[Node]]:
    """The other axes of `x`, and `vectors` laid along this one."""
    others = tuple(n for n in range(x.rank) if n != axis)
    shape = [1 if n in others else dim for n, dim in enumerate(x.shape)]
    return others, [ops.reshape(vector, shape) for vector in vectors]


@expander(ops.ReduceMean)
def reduce_mean(op: ops.ReduceMean, x: Node) -> Node:
    # Narrow integers could hold neither the sum nor the count.
    wide = x if x.dtype.is_float or x.dtype.size == 8 else ops.cast(x, DType.INT64)
    return ops.ReduceSum(op.axes, op.keep_dims)(wide) / _count(wide, op.axes)


@expander(ops.SquareSum)
def square_sum(op: Op, x: Node) -> Node:
    return _sum_of_all(x * x)


@expander(ops.EqualCount, widen=False)
def equal_count(op: Op, a: Node, b: Node) -> Node:
    return _sum_of_all(ops.cast(ops.Equal(a, b), DType.INT64))


def _below_maximum(x: Node, axes: tuple[int, ...]) -> Node:
    """Subtracting the maximum keeps exp finite and leaves a softmax unchanged."""
    return x - ops.ReduceMax(axes, keep_dims=True)(x)


@expander(ops.Softmax)
def softmax(op: ops.Softmax, x: Node) -> Node:
    weights = ops.Exp(_below_maximum(x, op.axes))
    # One division for each row, not for each element.
    return weights * (1 / total(weights, op.axes))


@expander(ops.LogSoftmax)
def log_softmax(op: ops.LogSoftmax, x: Node) -> Node:
    shifted = _below_maximum(x, op.axes)
    # The largest weight is 1. Summed with it, the others would lose the digits of a result near zero.
    is_largest = ops.Equal(shifted, ops.like(0, x))
    ties = total(ops.cast(is_largest, x.dtype), op.axes) - 1
    return shifted - log1p(total(ops.where(is_largest, 0, ops.Exp(shifted)), op.axes) + ties)


@expander(ops.SoftmaxCrossEntropy)
def softmax_cross_entropy(op: Op, logits: Node, labels: Node) -> tuple[Node, Node]:
    last = (logits.rank - 1,)
    logarithms = ops.Maximum(ops.LogSoftmax(last)(logits), ops.like(math.log(SMALLEST_PROBABILITY), logits))
    return -ops.ReduceSum(last, keep_dims=False)(labels * logarithms), ops.Softmax(last)(logits) - labels


def _moments(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node, Node]:
    """The mean, the variance, and `x` less its mean."""
    average = ops.ReduceMean(axes, keep_dims=True)
    mean = average(x)
    # Two passes: the mean of squares less the squared mean cancels when the mean is large.
    centred = x - mean
    return mean, average(centred * centred), centred


@expander(ops.Moments)
def moments(op: ops.Moments, x: Node) -> tuple[Node, Node]:
    return _moments(x, op.axes)[:2]


@expander(ops.LayerNorm)
def layer_norm(op: ops.LayerNorm, x: Node, scale: Node, bias: Node) -> Node:
    _, variance, centred = _moments(x, op.axes)
    return centred * inverse_deviation(variance, op.epsilon) * scale + bias


@expander(ops.BatchNorm)
def batch_norm(op: ops.BatchNorm, x: Node, *vectors: Node) -> list[Node]:
    axes, (scale, bias, running_mean, running_variance) = per_channel(x, op.axis, *vectors)
    mean, variance = running_mean, running_variance
    if op.is_training:
        mean, variance, _ = _moments(x, axes)
        count = _count(x, axes)
        unbiased = variance * (count / ops.Maximum(count - 1, ops.like(1, x)))
        running_mean = (1 - op.momentum) * running_mean + op.momentum * mean
        running_variance = (1 - op.momentum) * running_variance + op.momentum * unbiased
    spread = inverse_deviation(variance, op.epsilon)
    statistics = zip((running_mean, running_variance, mean, spread), vectors[2:] * 2, strict=True)
    return [(x - mean) * (spread * scale) + bias, *(ops.reshape(new, old.shape) for new, old in statistics)]
