"""Convolution, pooling, and the blocked layouts of channels."""

from __future__ import annotations

import re

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import UNSTATED, Call, Table
from farm.formats.converters import Converters
from farm.ir import Node
from farm.ir.dims import ceil_divide, maximum
from farm.ir.types import equate
from farm.ops.rearrange import rearrange

CONVERTERS: Table = Converters()

_CHANNEL_BLOCK = re.compile(r"NCHW([1-9][0-9]{0,5})c")


def _last(call: Call, name: str, count: int, default: int | None = None) -> list[int]:
    """The last `count` values of an attribute, which may begin with entries for batch and channels."""
    values = call.ints(name, None if default is None else [default] * count)
    if len(values) < count:
        raise FarmError(f'the attribute "{name}" is {values}, and needs {count} numbers')
    return values[-count:]


def check_images(x: Node, filters: Node) -> None:
    if (x.rank, filters.rank) != (4, 4):
        raise FarmError(f"the data and the filters need 4 axes each, but are {x.type} and {filters.type}")


def windows_of(call: Call, filters: Node) -> list[ops.Window]:
    pads = _last(call, "pad_list", 4, 0)  # top, bottom, left, right
    rows = filters.shape[1:3], _last(call, "stride", 2), _last(call, "dilation", 2, 1), pads[::2], pads[1::2]
    return [ops.Window(*row) for row in zip(*rows, strict=True)]


@CONVERTERS.add("Conv2D")
def convolution(call: Call, x: Node, filters: Node) -> Node:
    """The operands are NHWC, whatever their labels say."""
    check_images(x, filters)
    windows = windows_of(call, filters)
    dtype = call.product_dtype(x, filters)
    return ops.cast(ops.convolve(ops.cast(x, dtype), ops.cast(filters, dtype), windows), call.result.dtype)


@CONVERTERS.add("Pool2D")
def pooling(call: Call, x: Node) -> Node:
    """Max or average pooling. An average includes the padding in its count."""
    kind = call.attribute("pool_type", str)
    if kind not in ("max", "avg"):
        raise FarmError(f'"pool_type" is "{kind}", and must be "max" or "avg"')
    if x.rank not in (4, 5) or call.result.rank != x.rank:
        raise FarmError(f"it cannot pool {x.type} into {call.result}")
    reduction = ops.ReduceMax if kind == "max" else ops.ReduceMean
    first = 1 if call.attribute("data_layout", str, "NHWC" if x.rank == 4 else "NCHWc") == "NHWC" else 2
    if call.flag("global"):
        return reduction((first, first + 1), True)(x)
    pads = _last(call, "pad", 4, 0)  # top, left, bottom, right
    rows = zip(_last(call, "kernel_size", 2), _last(call, "strides", 2), pads[:2], pads[2:], strict=True)
    windows = []
    for axis, (size, stride, before, after) in enumerate(rows, first):
        # MindSpore and AKG read "round_mode" in opposite senses, so the declared shape decides.
        reach = x.shape[axis] + before + after - size
        overhang = ceil_divide(reach, maximum(stride, 1)) * stride - reach
        if overhang and call.result.shape[axis] == UNSTATED:
            raise FarmError(f"axis {axis} of the result is -1, so nothing tells which way to round it")
        rounds_up = (reach + overhang) // maximum(stride, 1) + 1 == call.result.shape[axis]
        windows.append(ops.Window(size, stride, 1, before, after + overhang * rounds_up))
    return ops.pool(x, first, windows, reduction, ops.identity(ops.Maximum, x.dtype) if kind == "max" else 0)


def _channel_block(layout: str) -> int | None:
    if match := _CHANNEL_BLOCK.fullmatch(layout):
        return int(match[1])
    if layout not in ("NCHW", "NHWC"):
        raise FarmError(f'unknown layout "{layout}"', hint="the layouts are NCHW, NHWC, and such as NCHW8c")
    return None


@CONVERTERS.add("LayoutTransform")
def change_layout(call: Call, x: Node) -> Node:
    source, target = call.attribute("src_format", str), call.attribute("dst_format", str)
    source_block, target_block = _channel_block(source), _channel_block(target)
    if x.rank != 4 + bool(source_block):
        raise FarmError(f"{x.type} is not {source}")
    if source_block:
        equate(x.shape[4], source_block, f"the last axis is not the block of {source}")
        x = rearrange(x, "n C h w c -> n (C c) h w")
    else:
        x = ops.from_device(x, source, ops.fake_logical_shape(x.shape, source))
    return (
        rearrange(x, "n (C c) h w -> n C h w c", c=target_block) if target_block else ops.to_device(x, target)
    )
