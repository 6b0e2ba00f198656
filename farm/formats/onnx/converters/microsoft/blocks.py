"""Weights of 2, 4 or 8 bits, with a scale and a zero point for each block."""

from __future__ import annotations

from collections.abc import Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.layers import matmul
from farm.formats.onnx.converters.microsoft.fused import biased
from farm.formats.onnx.converters.quantisation import check_scale
from farm.formats.onnx.narrow import bits_of, check_bits
from farm.ir import Dim, DType, Node
from farm.ir.dims import ceil_divide
from farm.ir.types import equate

CONVERTERS: Table = Converters()


def _format(call: Call, default_block: int | None) -> tuple[int, int]:
    """The bits of a value, and the values in a block."""
    bits, block = call.integer("bits", 4), call.integer("block_size", default_block)
    if bits not in (2, 4, 8):
        raise FarmError(f'"bits" is {bits}, and must be 2, 4 or 8')
    if block < 16 or block & (block - 1):
        raise FarmError(f'"block_size" is {block}, and must be a power of 2 from 16')
    return bits, block


def _shaped(name: str, x: Node, *shape: Dim) -> Node:
    """The operand in this shape. Older quantisers wrote it flat."""
    if x.shape not in (shape, (x.type.with_shape(shape).size,)):
        raise FarmError(f"{name} is a {x.type}, and must have the shape {list(shape)}")
    return ops.reshape(x, shape)


def _unpacked(name: str, x: Node, bits: int, shape: Sequence[Dim]) -> Node:
    """The integers that are packed along the last axis, where each row is padded to a whole byte."""
    if x.dtype is not DType.UINT8 or bits_of(x):
        raise FarmError(f"{name} must be packed in uint8")
    x = _shaped(name, x, *shape[:-1], ceil_divide(shape[-1] * bits, 8))
    return ops.crop(ops.Fields(x.rank - 1, bits, DType.UINT8)(x), shape)


@CONVERTERS.add("com.microsoft.MatMulNBits")
def matmul_in_blocks(
    call: Call,
    a: Node,
    b: Node,
    scale: Node,
    zero: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
) -> Node:
    call.allow("K", "N", "bits", "block_size", "accuracy_level", weight_prepacked=0)
    if groups:
        raise FarmError('the input "g_idx" is not supported', hint="quantise without reordering (act_order)")
    (bits, block), depth, columns = _format(call, None), call.integer("K"), call.integer("N")
    if min(depth, columns) < 1:
        raise FarmError(f'"K" and "N" are {depth} and {columns}, and must be positive')
    if (level := call.integer("accuracy_level", 0)) not in range(5):
        raise FarmError(f'"accuracy_level" is {level}, and must be 0 to 4')
    if not a.dtype.is_float or scale.dtype is not a.dtype:
        raise FarmError(f"A and the scales must be floats of one type, not {a.dtype} and {scale.dtype}")
    count = ceil_divide(depth, block)
    equate((a.shape or (1,))[-1], depth, "the inner dimensions of A and of K differ")
    rows = _shaped(
        f"B, for K={depth}, N={columns}, bits={bits} and block_size={block},",
        b,
        columns,
        count,
        block * bits // 8,
    )
    rows = ops.reshape(rows, (columns, count * block * bits // 8))
    values = ops.crop(_unpacked('"B"', rows, bits, (columns, count * block)), (columns, depth))
    if zero is None:
        zero = ops.constant(1 << (bits - 1), DType.UINT8)
    elif zero.dtype.is_float:
        zero = _shaped('"zero_points"', zero, columns, count)
    else:
        zero = _unpacked('"zero_points"', zero, bits, (columns, count))
    x = ops.widen(a)
    weights = ops.Dequantize(x.dtype, (1, block))(values, zero, _shaped('"scales"', scale, columns, count))
    if level == 4 and not zero.dtype.is_float:  # ONNX Runtime too has no int8 route for those
        x = ops.round_in_blocks(x, block)
    return ops.cast(biased(matmul(call, x, ops.swap_last_axes(weights)), bias and ops.widen(bias)), a.dtype)


@CONVERTERS.add("com.microsoft.GatherBlockQuantized")
def gather_in_blocks(call: Call, data: Node, indices: Node, scale: Node, zero: Node | None = None) -> Node:
    call.allow("bits", "block_size", "gather_axis", "quantize_axis")
    bits, block = _format(call, 128)
    axis = ops.axis_of(call.integer("gather_axis", 0), data.rank)
    blocked = ops.axis_of(call.integer("quantize_axis", 1), data.rank)
    is_packed = not bits_of(data)  # in uint8, and not of a narrow type
    if is_packed:
        data = _unpacked('"data"', data, bits, (*data.shape[:-1], data.shape[-1] * 8 // bits))
    elif call.has("bits") and bits != bits_of(data):
        raise FarmError(f'"bits" is {bits}, but the data has {bits_of(data)}')
    blocks = [block if n == blocked else 1 for n in range(data.rank)]
    counts = tuple(map(ceil_divide, data.shape, blocks))
    scale = _shaped('"scales"', check_scale(scale), *counts)
    if zero:
        zero = (
            _unpacked('"zero_points"', zero, bits, counts)
            if is_packed
            else _shaped('"zero_points"', zero, *counts)
        )
        check_bits(zero, data.dtype, bits_of(data))

    def rows(x: Node) -> Node:
        return ops.Gather(axis, ops.OutOfRange.ERROR)(x, indices)

    def of_rows(factor: Node) -> Node:
        if axis == blocked:
            return rows(ops.broadcast(ops.spread_blocks(factor, blocks, data.shape), data.shape))
        return rows(factor)

    zero = of_rows(zero) if zero else ops.constant(is_packed << (bits - 1), data.dtype)
    kept = () if axis == blocked else (*blocks[:axis], *[1] * indices.rank, *blocks[axis + 1 :])
    return ops.Dequantize(scale.dtype, kept)(rows(data), zero, of_rows(scale))
