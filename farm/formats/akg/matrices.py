"""Matrix products, and the layouts that MindSpore stores matrices in."""

from __future__ import annotations

from farm import ops
from farm.errors import FarmError
from farm.formats.akg.call import Call, Table, fill_unstated
from farm.formats.converters import Converters
from farm.ir import Dim, Node, Shape
from farm.ir.dims import ceil_divide, product
from farm.ir.types import equate
from farm.ops.rearrange import rearrange

CONVERTERS: Table = Converters()

NZ = "FRACTAL_NZ"
_PANEL_WIDTHS = {"sse": 12, "neon": 12, "avx": 24, "avx2": 24, "avx512": 48}


def align_formats(call: Call, *operands: Node) -> list[Node]:
    """If one operand of an elementwise op is FRACTAL_NZ, convert the unblocked ones to match it."""
    fractals = [x for x, format in zip(operands, call.formats, strict=True) if format == NZ and x.rank >= 4]
    if not fractals:
        return list(operands)
    template = max(fractals, key=lambda x: sum(dim != 1 for dim in x.shape[-4:]))
    # A tensor's format label varies between its uses, so only its rank shows that it is not yet blocked.
    return [
        x
        if x in fractals or x.type.size == 1 or x.rank > call.result.rank - 2
        else _blocked_like(x, template)
        for x in operands
    ]


def _blocked_like(x: Node, template: Node) -> Node:
    """Block `x` like the FRACTAL_NZ `template`. A single row or column is kept, so that it broadcasts."""

    def block(size: Dim, count: Dim, width: Dim) -> Dim:
        if size == 1:
            return 1
        if (count, width) == (1, 1):  # the template is itself a single row or column
            return ops.FRACTAL_ROWS
        equate(ceil_divide(size, width), count, f"{x.type} and the {NZ} {template.type} differ in blocks")
        return width

    x = ops.reshape(x, (1, *x.shape)) if x.rank == 1 else x
    across, down, height, width = template.shape[-4:]
    sizes = {"r": block(x.shape[-2], down, height), "c": block(x.shape[-1], across, width)}
    return rearrange(x, "... (R r) (C c) -> ... C R r c", **sizes)


def _logical_shape(call: Call, position: int, format: str) -> Shape:
    """An operand's logical shape in `format`, which comes from an attribute and overrules its label."""
    if call.formats[position] == format:
        return call.logical_shape(position)
    return ops.fake_logical_shape(call.shapes[position], format)


@CONVERTERS.add("TransData")
def change_format(call: Call, x: Node) -> Node:
    source = call.attribute("src_format", str, call.formats[0])
    target = call.attribute("dst_format", str, call.result_formats[0])
    logical = _logical_shape(call, 0, source)
    if target in ("DefaultFormat", "ND", "NCHW", "NHWC"):  # the result tells how much was padding
        logical = fill_unstated(ops.fake_logical_shape(call.result.shape, target), logical)
    return ops.to_device(ops.from_device(x, source, logical), target)


@CONVERTERS.add("MatMul", "BatchMatMul")
def matmul(call: Call, a: Node, b: Node, bias: Node | None = None) -> Node:
    dtype = call.product_dtype(a, b)
    left_blocked, right_blocked, stored = _is_blocked(call, 0), _is_blocked(call, 1), b
    a, b = _matrix(call, 0, a), _matrix(call, 1, b)
    if call.flag("pack_b"):
        b = _unpacked(ops.reshape(stored, b.shape), call.cpu_feature)
    a = _unpadded(a, -1, b.shape[-2]) if left_blocked else a
    b = _unpadded(b, -2, a.shape[-1]) if right_blocked else b
    total = ops.MatMul()(ops.cast(a, dtype), ops.cast(b, dtype))
    blocked = call.result.rank == total.rank + 2
    if not blocked and call.result.rank >= 2:
        total = _unpadded(total, -2, call.result.shape[-2]) if left_blocked else total
        total = _unpadded(total, -1, call.result.shape[-1]) if right_blocked else total
    if bias is not None:
        total = _unpadded(total, -1, bias.shape[-1]) if right_blocked and bias.type.size != 1 else total
        total += ops.cast(bias, dtype)
    result = ops.cast(total, call.result.dtype)
    return (
        ops.to_device(result, NZ)
        if blocked and (left_blocked or right_blocked or call.result_formats[0] == NZ)
        else result
    )


def _is_blocked(call: Call, position: int) -> bool:
    return NZ in (call.formats[position], call.attributes.get(("left_format", "right_format")[position]))


def _matrix(call: Call, position: int, x: Node) -> Node:
    """An operand of a MatMul, unblocked and transposed as the attributes say."""
    if _is_blocked(call, position):
        x = ops.from_device(x, NZ, _logical_shape(call, position, NZ))
    transposed = call.flag(f"transpose_{'ab'[position]}") or call.flag(f"transpose_x{position + 1}")
    if x.rank < 2:
        raise FarmError(f"it needs matrices, not a {x.type}")
    return ops.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]) if transposed else x


def _unpadded(x: Node, axis: int, size: Dim) -> Node:
    """Crop `x` to `size` along `axis`, if that removes only the padding of its FRACTAL_NZ blocks."""
    if x.shape[axis] != ceil_divide(size, ops.FRACTAL_ROWS) * ops.FRACTAL_ROWS:
        return x
    return ops.cut(x, {x.rank + axis: (0, 1, size)})


def _unpacked(x: Node, feature: str | None) -> Node:
    """Undo `pack_b`. The memory of `x` holds one panel of columns after another; the last may be narrower."""
    if feature not in _PANEL_WIDTHS:
        raise FarmError(
            f'pack_b needs the "feature" in "target_info" to be one of {", ".join(_PANEL_WIDTHS)}'
        )
    width = _PANEL_WIDTHS[feature]
    *batch, rows, columns = x.shape
    flat = ops.reshape(x, (*batch, rows * columns))
    whole, rest = columns // width * width, columns % width

    def piece(start: Dim, *shape: Dim) -> Node:
        return ops.reshape(ops.cut(flat, {len(batch): (start * rows, 1, product(shape))}), (*batch, *shape))

    panels = piece(0, columns // width, rows, width)
    by_row = ops.transpose(panels, (*range(len(batch)), x.rank - 1, x.rank - 2, x.rank))
    parts = [ops.reshape(by_row, (*batch, rows, whole)), piece(whole, rows, rest)]
    return ops.concatenate(x.rank - 1, *([part for part in parts if part.shape[-1] != 0] or [x]))
