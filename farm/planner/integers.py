"""Running the products of quantised tensors in integers.

For `a` and `b` with the zero points `za` and `zb`, a product of bytes does nearly all the work:

    (a - za) @ (b - zb)  =  a @ b  -  za * column_sums(b - zb)  -  row_sums(a) * zb

Activations are moved to int8 and weights to unsigned, with their zero points, because that is the pair that
the dot-product instructions take. The column sums of weights are hoisted. Scales that do not vary along the
sum multiply its result, so a pair of `Quantize` and `Dequantize` between two layers stays in bytes.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from farm import ops
from farm.ir import Dim, DType, Graph, Node, Pattern
from farm.ir.dims import at_most, ceil_divide, product
from farm.ir.graph import named_after
from farm.planner.encodings import Encoded, find_encoding
from farm.planner.packing import in_panels, in_words

INT32 = DType.INT32
EXACT_FLOAT_TERMS = 2**24 // 255**2  # products of centred bytes that float32 sums without rounding
EXACT_INTEGER_TERMS = 2**31 // 255**2  # and that int32 sums without overflowing


def use_integers(graph: Graph, constants: Container[Node]) -> Graph:
    """Gives a graph that needs simplifying, if it changes anything."""

    def rule(old: Node, node: Node) -> Node:
        if not isinstance(node.op, ops.MatMul | ops.Conv) or old in constants or node.type.size == 0:
            return node
        a, b = map(_bytes, node.inputs)
        if not a or not b or (a.scale is None) != (b.scale is None):
            return node
        is_weight = old.inputs[1] in constants
        if a.scale and (graph.exact or not is_weight):
            return node
        operands = [_below_views(x) for found in (a, b) for x in (found.values, *found.factors)]
        operands += [y for x in operands for y in x.inputs]
        a, b = _with_sign(a, DType.INT8), _with_sign(b, DType.UINT8)
        result = (
            _convolution(node.op, a, b, is_weight)
            if isinstance(node.op, ops.Conv)
            else _matmul(a, b, is_weight)
        )
        if result is None:
            return node
        return named_after(node.name, ops.cast(result, node.dtype), operands)

    rewritten = graph.rewrite(rule)
    return graph if rewritten is graph else rewritten.rewrite(_in_signed_bytes)


def _bytes(node: Node) -> Encoded | None:
    found = find_encoding(node)
    is_bytes = found and found.values.dtype in ops.BYTES and found.zero.dtype is found.values.dtype
    return found if is_bytes and node.type.size != 0 else None


def _below_views(node: Node) -> Node:
    while node.op.pattern is Pattern.VIEW or isinstance(node.op, ops.Pad):
        node = node.inputs[0]
    return node


def _with_sign(x: Encoded, dtype: DType) -> Encoded:
    """The same real numbers, in bytes of this sign. The change is made below any views, so that it fuses."""
    bits = 8 if dtype.is_signed else x.bits

    def changed(node: Node) -> Node:
        if node.op.pattern is Pattern.VIEW or isinstance(node.op, ops.Pad):
            return node.with_inputs(tuple(map(changed, node.inputs)))
        return _changed_sign(node, dtype, bits)

    return replace(x, values=changed(x.values), factors=(changed(x.zero), *x.factors[1:]))


def _changed_sign(x: Node, dtype: DType, bits: int) -> Node:
    if x.op == ops.Quantize() and x.dtype is not dtype:  # moving its zero point moves its result
        return x.with_inputs((x.inputs[0], ops.change_sign(x.inputs[1], dtype)))
    return ops.change_sign(x, dtype, bits)


def _in_signed_bytes(_: Node, node: Node) -> Node:
    """Other readers of an activation, such as a residual's, take the same bytes as its products do."""
    if isinstance(node.op, ops.Dequantize) and isinstance(node.inputs[0].op, ops.Quantize):
        values, zero, *scale = node.inputs
        if values.dtype is zero.dtype is DType.UINT8:
            signed = (_changed_sign(x, DType.INT8, 8) for x in (values, zero))
            return node.op(*signed, *scale, name=node.name)
    return node


def _multiply(a: Node, b: Node, bits: int, is_weight: bool) -> Node:
    if is_weight:
        b = in_words(b, bits)
        a = ops.pad_axis_to(a, -1, 32 // bits)
    return ops.MatMul(INT32)(a, b)


def _sums(x: Node, axes: tuple[int, ...]) -> Node:
    return ops.ReduceSum(axes, True)(ops.cast(x, INT32))


def _scaled(sums: Node, a: Node | None, b: Node | None) -> Node:
    if a is None or b is None:
        return sums
    wide = max(a.dtype.computed, b.dtype.computed, key=lambda dtype: dtype.size)
    return ops.cast(sums, wide) * (ops.cast(a, wide) * ops.cast(b, wide))


def _may_overflow(weights: Encoded, depth: Dim) -> bool:
    """Whether int32 could wrap, where the model sums floats. An op that is defined on integers wraps too."""
    return weights.scale is not None and not at_most(depth, EXACT_INTEGER_TERMS)


def _matmul(a: Encoded, b: Encoded, is_weight: bool) -> Node | None:
    across, down = a.values.rank - 1, b.values.rank - 2
    if across in a.varying_axes or down in b.varying_axes:
        return _in_blocks(a, b) if is_weight else None
    if max(*a.blocks[:across], b.blocks[-1], *b.blocks[:down]) > 1:
        return None
    if _may_overflow(b, b.values.shape[down]):
        return None
    columns = _sums(ops.Dequantize(INT32)(b.values, b.zero), (down,))
    # The product reads the same padded copy.
    rows = _sums(ops.pad_axis_to(a.values, -1, 32 // b.bits) if is_weight else a.values, (across,))
    raw = _multiply(a.values, b.values, b.bits, is_weight)
    sums = raw - rows * ops.cast(b.zero, INT32) - ops.cast(a.zero, INT32) * columns
    return _scaled(sums, a.scale, b.scale)


def _in_blocks(a: Encoded, b: Encoded) -> Node | None:
    """Both operands have a scale for each block of the sum, and the activations are symmetric."""
    *outer, depth = a.values.shape
    block = a.blocks[-1]
    is_symmetric = _below_views(a.zero).op == ops.Constant.of(0, DType.INT8)
    same_blocks = b.blocks == (block, 1) and set(a.blocks[:-1]) == {1} and not block % (32 // b.bits)
    if not (a.scale and b.scale and is_symmetric and same_blocks):
        return None
    rows, count = product(outer), ceil_divide(depth, block)
    values = ops.reshape(ops.pad_axis_to(a.values, -1, block), (rows, count * block))
    scale = ops.reshape(ops.broadcast(a.scale, (*outer, count)), (rows, count))
    weights = in_words(ops.pad_axis_to(b.values, 0, block), b.bits)
    result = ops.BlockMatMul(block)(values, scale, weights, *map(in_panels, b.factors))
    return ops.reshape(result, (*outer, result.shape[1]))


def _convolution(op: ops.Conv, x: Encoded, filters: Encoded, is_weight: bool) -> Node | None:
    if x.varying_axes or not filters.varying_axes <= {0} or filters.blocks[0] > 1:
        return None
    count, *sizes, width = filters.values.shape
    if _may_overflow(filters, product([*sizes, width])):
        return None
    x_scale, scale = (f.scale and ops.reshape(f.scale, (f.scale.type.size,)) for f in (x, filters))
    if width == 1 and op.groups > 1:
        return _scaled(_depthwise(op, x, filters), x_scale, scale)

    image, weights, last = x.values, filters.values, x.values.rank - 1
    if op.groups == 1:
        # Padded, no word of the sum spans two pixels.
        image, weights = (ops.pad_axis_to(y, -1, 32 // filters.bits) for y in (image, weights))
        matrix = ops.swap_last_axes(ops.reshape(weights, (count, product(weights.shape[1:]))))
        conv = ops.ByteConv(ops.static(*sizes), op.strides, op.dilations)
        raw = conv(image, in_words(matrix, filters.bits) if is_weight else matrix)
    else:
        multiply = partial(_multiply, bits=filters.bits, is_weight=is_weight)
        raw = ops.convolve_by_patches(op, image, weights, multiply)
    by_pixel = _sums(
        ops.reshape(image, (*image.shape[:-1], op.groups, image.shape[-1] // op.groups)), (last + 1,)
    )
    windows = list(map(ops.Window, sizes, op.strides, op.dilations))
    by_window = ops.pool(by_pixel, 1, windows, ops.ReduceSum, 0)
    each = count // op.groups if op.groups > 1 else 1
    rows = ops.reshape(
        ops.broadcast(by_window, (*by_window.shape[:-1], each)), (*raw.shape[:-1], op.groups * each)
    )
    columns = _sums(ops.Dequantize(INT32)(filters.values, filters.zero), tuple(range(1, last + 1)))
    x_zero, zero = (ops.reshape(ops.cast(f.zero, INT32), (f.zero.type.size,)) for f in (x, filters))
    return _scaled(raw - rows * zero - x_zero * ops.reshape(columns, (count,)), x_scale, scale)


def _depthwise(op: ops.Conv, x: Encoded, filters: Encoded) -> Node:
    """No dot product helps here, and a float32 FMA is quicker than an integer multiplication."""
    taps = product(filters.values.shape[1:])
    dtype = DType.FLOAT32 if taps in range(EXACT_FLOAT_TERMS + 1) else INT32
    weights = ops.Dequantize(dtype)(filters.values, filters.zero)
    totals = _sums(ops.Dequantize(INT32)(filters.values, filters.zero), tuple(range(1, weights.rank)))
    offsets = ops.cast(
        ops.reshape(totals, totals.shape[:1]) * ops.reshape(ops.cast(x.zero, INT32), ()), dtype
    )
    image = ops.Dequantize(dtype)(x.values, ops.like(0, x.values))
    return ops.convolve_by_patches(op, image, weights) - offsets
