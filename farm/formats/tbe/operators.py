"""The ops that mean something else in TBE than in AKG."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.akg import images, reader
from farm.formats.akg.call import Call, Table
from farm.formats.converters import Converters
from farm.ir import Node
from farm.ir.types import equate
from farm.ops.rearrange import rearrange

CONVERTERS: Table = Converters(reader.CONVERTERS)


@CONVERTERS.add("TransData")
def change_format(call: Call, x: Node) -> Node:
    """A no-op, because ops work on logical tensors, and the reader converts inputs and outputs."""
    return x


@CONVERTERS.add("Conv2D")
def convolution(call: Call, x: Node, filters: Node, bias: Node | None = None) -> Node:
    images.check_images(x, filters)
    format, groups = call.attribute("format", str, "NCHW"), call.integer("groups", 1)
    if format not in ("NCHW", "NHWC") or call.integer("offset_x", 0):
        raise FarmError('"format" must be NCHW or NHWC, and "offset_x" 0')
    if format == "NCHW":
        x, filters = (ops.to_device(operand, "NHWC") for operand in (x, filters))
    result = images.convolution(call, x, filters) if groups == 1 else _grouped(call, x, filters, groups)
    if bias is not None:
        result += ops.cast(ops.reshape(bias, result.shape[-1:]), result.dtype)
    return ops.transpose(result, (0, 3, 1, 2)) if format == "NCHW" else result


def _grouped(call: Call, x: Node, filters: Node, groups: int) -> Node:
    """A grouped convolution, as one MatMul for each group."""
    count = filters.shape[0]
    if groups < 1 or count % groups != 0:
        raise FarmError(f"{count} filters do not make {groups} groups")
    equate(x.shape[-1], filters.shape[-1] * groups, "the channels of the data and of the groups differ")
    dtype = call.product_dtype(x, filters)
    slid = ops.slide(ops.cast(x, dtype), 1, images.windows_of(call, filters))
    patches = rearrange(slid, "n H h W w (g i) -> n H g W (h w i)", g=groups, i=filters.shape[-1])
    columns = rearrange(ops.cast(filters, dtype), "(g o) h w i -> g (h w i) o", g=groups, o=count // groups)
    return ops.cast(rearrange(ops.MatMul()(patches, columns), "n H g W o -> n H W (g o)"), call.result.dtype)
