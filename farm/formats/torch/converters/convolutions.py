"""Convolutions and their gradients, all channels last."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.formats.converters import Converters
from farm.formats.torch.call import Call, Table, fixed
from farm.ir import Dim, Node

CONVERTERS: Table = Converters()


def windows_of(
    sizes: Sequence[Dim], strides: Sequence[int], padding: Sequence[int], dilations: Sequence[int]
) -> list[ops.Window]:
    """A setting with one number holds for every axis."""
    settings = (
        x * len(sizes) if len(x) == 1 else x for x in map(list, (strides, dilations, padding, padding))
    )
    return [ops.Window(*map(fixed, row)) for row in zip(sizes, *settings, strict=True)]


def _transposed(
    x: Node, filters: Node, windows: Sequence[ops.Window], groups: int, space: Sequence[Dim]
) -> Node:
    """The transposed convolution whose result has this `space`."""
    ends = [
        w._replace(after=(size - 1) * w.stride + w.span - w.before - wanted)
        for w, size, wanted in zip(windows, x.shape[1:], space, strict=False)
    ]
    return ops.convolve_transposed(x, filters, ends, groups)


@CONVERTERS.add("convolution")
def convolution(
    call: Call,
    x: Node,
    filters: Node,
    bias: Node | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    _: object,
    groups: int,
) -> Node:
    x, windows = ops.channels_last(x), windows_of(filters.shape[2:], strides, padding, dilations)
    if is_transposed:
        y = _transposed(x, filters, windows, fixed(groups), call.shape[2:])
    else:
        y = ops.convolve(x, ops.channels_last(filters), windows, fixed(groups))
    return ops.channels_first(call.wide(y) + call.wide(bias) if bias else y)


@CONVERTERS.add("convolution_backward")
def convolution_backward(
    call: Call,
    dy: Node,
    x: Node,
    filters: Node,
    _: object,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    is_transposed: bool,
    __: object,
    groups: int,
    ___: object,
) -> list[Node]:
    dy, x = ops.channels_last(dy), ops.channels_last(x)
    windows = windows_of(filters.shape[2:], strides, padding, dilations)
    if is_transposed:  # which is itself the gradient of a convolution, so the two sides change places
        dx = ops.crop(ops.convolve(dy, ops.channels_last(filters), windows, fixed(groups)), x.shape)
        d_filters = ops.filter_gradient(dy, x, windows, groups)
    else:
        dx = _transposed(dy, filters, windows, fixed(groups), x.shape[1:-1])
        d_filters = ops.filter_gradient(x, dy, windows, groups)
    d_bias = ops.ReduceSum(tuple(range(dy.rank - 1)), False)(ops.widen(dy))
    return [ops.channels_first(dx), ops.channels_first(d_filters), d_bias]
