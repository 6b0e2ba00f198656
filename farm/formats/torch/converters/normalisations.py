"""Softmax and the normalisations, with their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from farm import ops
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, along, fixed
from farm.ir import Dim, Node
from farm.ir.dims import product

CONVERTERS: Table = Converters()


@CONVERTERS.add("_softmax", "_log_softmax", "_safe_softmax")
def softmax(call: Call, x: Node, axis: int, _: object) -> Node:
    x, axis = along(ops.cast(x, call.dtype), axis)
    y = (ops.LogSoftmax if call.op == "_log_softmax" else ops.Softmax)((axis,))(x)
    if call.op != "_safe_softmax":
        return y
    return ops.where(ops.Equal(ops.ReduceMax((axis,), True)(x), ops.like(-math.inf, x)), 0, y)


@CONVERTERS.add("_softmax_backward_data", "_log_softmax_backward_data")
def softmax_backward(call: Call, dy: Node, y: Node, axis: int, _: object) -> Node:
    (dy, axis), (y, _) = (along(x, axis) for x in call.operands(dy, y))
    if call.op == "_log_softmax_backward_data":
        return ops.LogSoftmaxGrad((axis,))(y, dy)
    return y * (dy - ops.ReduceSum((axis,), True)(dy * y))


def _normalised(
    x: Node, axes: tuple[int, ...], scale: Node | None, bias: Node | None, epsilon: float
) -> list[Node]:
    """The result, the mean and the inverse deviation."""
    # ONNX stores a float32, and the two must give one kernel.
    epsilon = float(np.array(fixed(epsilon), x.dtype.computed.numpy))
    mean, variance = (ops.Moments(n, axes)(ops.widen(x)) for n in range(2))
    y = ops.LayerNorm(axes, epsilon)(x, scale or ops.like(1, x), bias or ops.like(0, x))
    return [y, mean, 1 / ops.Sqrt(variance + epsilon)]


def _gradients(
    dy: Node,
    x: Node,
    axes: tuple[int, ...],
    mean: Node,
    spread: Node,
    scale: Node | None,
    shared: Sequence[int],
) -> list[Node]:
    """Of the operand, the scale and the bias. The last two are the same along the `shared` axes."""
    average, total = ops.ReduceMean(axes, True), ops.ReduceSum(tuple(shared), True)
    normalised, scaled = (x - mean) * spread, dy * scale if scale else dy
    dx = spread * (scaled - average(scaled) - normalised * average(scaled * normalised))
    return [dx, total(dy * normalised), total(dy)]


@CONVERTERS.add("native_layer_norm")
def layer_norm(
    call: Call, x: Node, shape: Sequence[Dim], scale: Node | None, bias: Node | None, epsilon: float
) -> list[Node]:
    return _normalised(x, tuple(range(x.rank - len(shape), x.rank)), scale, bias, epsilon)


@CONVERTERS.add("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    dy: Node,
    x: Node,
    shape: Sequence[Dim],
    mean: Node,
    spread: Node,
    scale: Node | None,
    *_: object,
) -> list[Node]:
    first, (dy, x, mean, spread) = x.rank - len(shape), map(call.wide, (dy, x, mean, spread))
    return _gradients(
        dy, x, tuple(range(first, x.rank)), mean, spread, scale and call.wide(scale), range(first)
    )


def _in_groups(x: Node, groups: int) -> Node:
    """`[batch, space, groups, channels of a group]`."""
    each = ops.group_size(x.shape[1], fixed(groups))
    return ops.reshape(ops.channels_last(x), (x.shape[0], product(x.shape[2:]), groups, each))


def _ungrouped(y: Node, like: Node) -> Node:
    return ops.channels_first(ops.reshape(y, ops.channels_last(like).shape))


@CONVERTERS.add("native_group_norm")
def group_norm(call: Call, x: Node, scale: Node | None, bias: Node | None, *settings: int) -> list[Node]:
    *_, groups, epsilon = settings
    grouped = _in_groups(x, groups)
    scale, bias = (v and ops.reshape(v, grouped.shape[2:]) for v in (scale, bias))
    y, *statistics = _normalised(grouped, (1, 3), scale, bias, epsilon)
    return [_ungrouped(y, x), *statistics]


@CONVERTERS.add("native_group_norm_backward")
def group_norm_backward(
    call: Call, dy: Node, x: Node, mean: Node, spread: Node, scale: Node | None, *settings: int
) -> list[Node]:
    groups = settings[3]
    dy, grouped = (_in_groups(call.wide(y), groups) for y in (dy, x))
    mean, spread = (ops.reshape(call.wide(v), (x.shape[0], 1, groups, 1)) for v in (mean, spread))
    scale = scale and ops.reshape(call.wide(scale), grouped.shape[2:])
    dx, *others = _gradients(dy, grouped, (1, 3), mean, spread, scale, (0, 1))
    return [_ungrouped(dx, x), *others]


def _affine(call: Call, x: Node, mean: Node, spread: Node, scale: Node | None, bias: Node | None) -> Node:
    y = (x - mean) * (spread * call.wide(scale) if scale else spread)
    return ops.channels_first(y + call.wide(bias) if bias else y)


@CONVERTERS.add("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    call: Call,
    x: Node,
    scale: Node | None,
    bias: Node | None,
    mean: Node,
    variance: Node,
    _: float,
    epsilon: float,
) -> list[Node]:
    factor = call.wide(scale or 1) / ops.Sqrt(call.wide(variance) + call.wide(epsilon))
    # In this form, which is eager's too, a frozen factor folds into the convolution before it.
    y = call.wide(ops.channels_last(x)) * factor + (call.wide(bias or 0) - call.wide(mean) * factor)
    return [ops.channels_first(y), call.wide(0), call.wide(0)]


@CONVERTERS.add("_native_batch_norm_legit.no_stats")
def batch_norm(
    call: Call, x: Node, scale: Node | None, bias: Node | None, _: bool, __: float, epsilon: float
) -> list[Node]:
    last = call.wide(ops.channels_last(x))
    mean, variance = (ops.Moments(n, tuple(range(x.rank - 1)))(last) for n in range(2))
    spread = 1 / ops.Sqrt(variance + call.wide(epsilon))
    return [_affine(call, last, mean, spread, scale, bias), mean, spread]


@CONVERTERS.add("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    call: Call,
    x: Node,
    scale: Node | None,
    bias: Node | None,
    old_mean: Node,
    old_variance: Node,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> list[Node]:
    if not is_training:
        frozen = frozen_batch_norm(call, x, scale, bias, old_mean, old_variance, momentum, epsilon)
        return [*frozen, old_mean, old_variance]
    y, mean, spread = batch_norm(call, x, scale, bias, True, momentum, epsilon)
    variance = ops.Moments(1, tuple(range(x.rank - 1)))(*mean.inputs)
    count, rate = call.wide(product((x.shape[0], *x.shape[2:]))), call.wide(momentum)
    pairs = (old_mean, mean), (old_variance, variance * (count / (count - 1)))
    return [y, mean, spread, *((1 - rate) * call.wide(old) + rate * new for old, new in pairs)]


@CONVERTERS.add("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    dy: Node,
    x: Node,
    scale: Node | None,
    old_mean: Node,
    old_variance: Node,
    mean: Node,
    spread: Node,
    is_training: bool,
    epsilon: float,
    _: object,
) -> list[Node]:
    dy, x = (call.wide(ops.channels_last(y)) for y in (dy, x))
    if not is_training:
        mean, spread = old_mean, 1 / ops.Sqrt(call.wide(old_variance) + call.wide(epsilon))
    total, spread, centred = (
        ops.ReduceSum(tuple(range(x.rank - 1)), True),
        call.wide(spread),
        x - call.wide(mean),
    )
    d_scale, d_bias = total(dy * centred) * spread, total(dy)
    if is_training:  # the statistics depend on `x` too
        count = call.wide(product(x.shape[:-1]))
        dy = dy - d_bias / count - centred * (d_scale * spread / count)
    return [ops.channels_first(dy * (spread * call.wide(scale) if scale else spread)), d_scale, d_bias]
