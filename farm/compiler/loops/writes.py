"""The stages that write one materialised node into its buffer.

Most nodes take one loop over their elements. Attention, sorting, the ops on boxes, and ops such as these,
have loops of their own:

    Concat(Exp(a[3]), b[5])    for i < 3:  y[i] = Exp(a[i])
                               for i < 5:  y[i + 3] = b[i]
    Scan(x[5], add)            for k < 5, in order:  y[k] = y[k - 1] + x[k] if k >= 1 else x[k]
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cache, partial, reduce

from farm import ops
from farm.compiler.loops import attention, attention_gradient, boxes, long_products, sorting
from farm.compiler.loops.lower import Index, Lowering, broadcast_index, flat_axis, ravel, unravel
from farm.compiler.loops.matmuls import LongMatMul
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import (
    Buffer,
    Checked,
    Inside,
    Load,
    Lookup,
    Number,
    Position,
    Store,
    Term,
    apply,
    axis,
)
from farm.compiler.loops.words import word_of
from farm.ir import Dim, DType, Node
from farm.ir.dims import at_most, less, minimum, product
from farm.ir.target import Target


def write_stages(node: Node, buffer: Buffer, lowering: Lowering, target: Target) -> Iterator[Stage]:
    match node.op:
        case ops.Concat():
            yield from _pieces(node, node.op.axis, buffer, lowering)
        case ops.Scan():
            yield _scan(node.op, node.inputs[0], buffer, lowering)
        case ops.Scatter():
            yield from _scatter(node.op, node, buffer, lowering)
        case ops.UpdateSlice():
            yield from _update_slice(node.op.axis, node, buffer, lowering)
        case ops.ArgSort():
            yield from sorting.stages(node.op, node.inputs[0], buffer, lowering)
        case ops.Suppress():
            yield from boxes.suppress(node, buffer, lowering)
        case ops.PoolBoxes():
            yield from boxes.pool(node.op, node, buffer, lowering)
        case _ if path := attention.path_to(node, lowering):
            yield from attention.stages(path, buffer, lowering, target)
        case ops.AttentionGrad():
            yield from attention_gradient.stages(node, buffer, lowering)
        case LongMatMul():
            yield from long_products.stages(node, buffer, lowering)
        case ops.Transform():
            yield _transform(node.op, node, buffer, lowering)
        case ops.Pad() if node.dtype in ops.BYTES and node.shape[-1:] == (4,):
            yield _by_word(node, buffer, lowering)
        case _:
            axes, flat = flat_axis("i", node.type.size)
            yield Stage(axes, (Store(buffer, flat, lowering.compute(node, unravel(flat, node.shape))),))


def _placed(x: Node, within: Node, along: int, start: Dim, buffer: Buffer, lowering: Lowering) -> Stage:
    axes, flat = flat_axis("i", x.type.size)
    index = unravel(flat, x.shape)
    offset = ravel((*index[:along], start + index[along], *index[along + 1 :]), within.shape)
    return Stage(axes, (Store(buffer, offset, lowering.element(x, index)),))


def _pieces(node: Node, along: int, buffer: Buffer, lowering: Lowering) -> Iterator[Stage]:
    start: Dim = 0
    for x in node.inputs:
        if x.type.size != 0:
            yield _placed(x, node, along, start, buffer, lowering)
        start += x.shape[along]


def _by_word(node: Node, buffer: Buffer, lowering: Lowering) -> Stage:
    """Four bytes are too few for a vector, so each lane takes a word: a pixel's padded channels."""
    axes, flat = flat_axis("i", node.type.size // 4)
    channels = [lowering.compute(node, (*unravel(flat, node.shape[:-1]), n)) for n in range(4)]
    return Stage(axes, (Store(buffer, flat * 4, word_of(channels, 8), width=4),))


def _scan(op: ops.Scan, x: Node, buffer: Buffer, lowering: Lowering) -> Stage:
    before, after = x.shape[: op.axis], x.shape[op.axis + 1 :]
    (outer, i), (inner, j) = flat_axis("i", product(before)), flat_axis("j", product(after))
    step = axis("k", x.shape[op.axis])
    index = (*unravel(i, before), step, *unravel(j, after))
    offset, value = ravel(index, x.shape), lowering.element(x, index)
    assert op.combine.function
    combined = apply(
        op.combine.function, Load(x.dtype, buffer, dims=(offset - product(after), step - 1)), value
    )
    result = apply(ops.Select(), Inside(DType.BOOL, dims=(step - 1,)), combined, value)
    return Stage((*outer, step, *inner), (Store(buffer, offset, result),), ordered=step)


def _scatter(op: ops.Scatter, node: Node, buffer: Buffer, lowering: Lowering) -> Iterator[Stage]:
    x, indices, updates = node.inputs
    yield _placed(x, node, 0, 0, buffer, lowering)
    if updates.type.size == 0:
        return
    rows, *row = x.shape
    # A bad index stores the first row back unchanged, so with no rows there must be no steps.
    step = axis("k", indices.shape[0] * minimum(rows, 1))
    inner, j = flat_axis("j", product(row))
    found, position, valid = lowering.look_up(indices, (step,), rows, op.out_of_range)
    offset = found * product(row) + j
    old, new = Load(x.dtype, buffer, dims=(offset,)), lowering.element(updates, (step, *unravel(j, row)))
    if op.combine.function:
        new = apply(op.combine.function, old, new)
    value = Lookup(x.dtype, args=(position, apply(ops.Select(), valid, new, old)), binds=(found,))
    yield Stage((step, *inner), (Store(buffer, offset, value),), ordered=step)


def _update_slice(along: int, node: Node, buffer: Buffer, lowering: Lowering) -> Iterator[Stage]:
    x, rows, starts = node.inputs
    yield _placed(x, node, 0, 0, buffer, lowering)
    if rows.type.size == 0:
        return
    last = x.shape[along] - rows.shape[along]
    if isinstance(starts.op, ops.DimValue) and at_most(0, starts.op.dim) and at_most(starts.op.dim, last):
        yield _placed(rows, node, along, starts.op.dim, buffer, lowering)
        return
    # Rows that could fit nowhere take no steps.
    shape = (*rows.shape[:along], rows.shape[along] * less(-1, last), *rows.shape[along + 1 :])
    axes = tuple(axis(f"i{n}", dim) for n, dim in enumerate(shape) if dim != 1)
    index = tuple(0 if dim == 1 else axis(f"i{n}", dim) for n, dim in enumerate(shape))
    start, zero = axis("start", last + 1), Number(DType.INT64, 0)
    wanted = lowering.element(starts, broadcast_index(index[:along], starts.shape))
    limit = Position(DType.INT64, dims=(last,))
    valid = apply(ops.And, apply(ops.LessEqual, zero, wanted), apply(ops.LessEqual, wanted, limit))
    found = Checked(DType.INT64, args=(apply(ops.Not, valid), apply(ops.Select(), valid, wanted, zero)))
    # A bad start stores the first rows back unchanged.
    offset = ravel((*index[:along], start + index[along], *index[along + 1 :]), x.shape)
    new, old = lowering.element(rows, index), Load(x.dtype.computed, buffer, dims=(offset,))
    value = Lookup(new.dtype, args=(found, apply(ops.Select(), valid, new, old)), binds=(start,))
    yield Stage(axes, (Store(buffer, offset, value),))


def _transform(op: ops.Transform, node: Node, buffer: Buffer, lowering: Lowering) -> Stage:
    """Each iteration computes a whole tile of results, which share their loads and partial sums."""
    others = [dim for n, dim in enumerate(node.shape) if n not in op.axes]
    axes, flat = flat_axis("i", product(others))

    @cache
    def mixed(index: Index, along: tuple[int, ...]) -> Term:
        if not along:
            return lowering.element(node.inputs[0], index)
        n, row = along[0], index[along[0]]
        assert isinstance(row, int)
        weighted = [
            (weight, mixed((*index[:n], column, *index[n + 1 :]), along[1:]))
            for column, weight in enumerate(op.matrix[row])
            if weight
        ]
        # With a plain term first, every product fuses into an addition.
        weighted.sort(key=lambda pair: pair[0] != 1)
        terms = [x if weight == 1 else apply(ops.Mul, Number(x.dtype, weight), x) for weight, x in weighted]
        return reduce(partial(apply, ops.Add), terms)

    stores, position = [], unravel(flat, others)
    for rows in itertools.product(range(len(op.matrix)), repeat=len(op.axes)):
        inner, outer = iter(rows), iter(position)
        index = tuple(next(inner) if n in op.axes else next(outer) for n in range(node.rank))
        stores.append(Store(buffer, ravel(index, node.shape), mixed(index, op.axes)))
    return Stage(axes, tuple(stores))
