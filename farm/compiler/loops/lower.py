"""Lowering each primitive to a term: the scalar formula for one element of its result.

An index is pushed down through the graph until it reaches a buffer. Movement ops only change the index, and
may add a *guard*, the conditions under which it is in bounds. Element `i` of each of these is:

    ReduceSum(Exp(x[4, 8]), axis 1)      Reduce(Add, k < 8, Exp(x[8*i + k]))
    Pad(x[8], a zero at each end)        x[i - 1] where i - 1 >= 0 and 8 - i >= 0, and else 0
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from farm import ops
from farm.compiler.loops.matmuls import WordMatMul
from farm.compiler.loops.terms import (
    Buffer,
    Checked,
    Dot,
    Guard,
    Inside,
    Load,
    Lookup,
    Number,
    Position,
    Reduce,
    Term,
    apply,
    axis,
    unproved,
)
from farm.compiler.loops.words import field_of, shifted_right, word_of
from farm.errors import FarmError
from farm.ir import Dim, DType, Graph, Node, Op, Pattern, Shape, Symbol
from farm.ir.dims import at_most, bounds, less, product, total

Index: TypeAlias = tuple[Dim, ...]

APPROXIMATED = (ops.Exp, ops.Log, ops.Tanh, ops.Erf)


def ravel(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    return total(i * product(shape[n + 1 :]) for n, i in enumerate(index))


def unravel(flat: Dim, shape: Sequence[Dim]) -> Index:
    quotients = [flat // product(shape[n + 1 :]) for n in range(len(shape))]
    return tuple(q - outer * dim for q, outer, dim in zip(quotients, [0, *quotients], shape, strict=False))


def flat_axis(name: str, size: Dim) -> tuple[tuple[Symbol, ...], Dim]:
    """One axis over `size` elements, or none for a single element; and the position along it."""
    return ((), 0) if size == 1 else ((axis(name, size),), axis(name, size))


def reshaped(index: Index, shape: Shape, source: Shape) -> Index:
    """The operand's index for a reshape's. Only the axes that the reshape mixes are flattened."""
    result: list[Dim] = []
    start = 0
    for stop in range(1, len(shape)):
        size, done = product(shape[start:stop]), len(result)
        for end in range(done, len(source)):
            if product(source[done:end]) == size:
                result += unravel(ravel(index[start:stop], shape[start:stop]), source[done:end])
                start = stop
                break
    return (*result, *unravel(ravel(index[start:], shape[start:]), source[len(result) :]))


def broadcast_index(index: Index, shape: Shape) -> Index:
    return tuple(0 if dim == 1 else i for i, dim in zip(index[len(index) - len(shape) :], shape, strict=True))


def _within(index: Sequence[Dim], shape: Sequence[Dim]) -> Guard:
    return unproved(edge for i, dim in zip(index, shape, strict=True) for edge in (i, dim - 1 - i))


def _rounds(node: Node) -> bool:
    """Whether the node turns floats into whole numbers, so that one ulp can change its result."""
    if isinstance(node.op, ops.Cast):
        return node.inputs[0].dtype.is_float and not node.dtype.is_float
    return node.op in (ops.Floor, ops.Ceil, ops.Round)


class Lowering:
    """Terms for a graph's nodes. Those in `buffers` are loaded; the rest are computed in place."""

    def __init__(self, graph: Graph, buffers: Mapping[Node, Buffer]) -> None:
        self._buffers = buffers
        self._known: dict[tuple[Node, Index, Guard], Term] = {}
        self._serial = itertools.count()
        self._feeds_rounding: set[Node] = set()
        for node in reversed(graph.nodes):
            if _rounds(node) or (node in self._feeds_rounding and node.op.pattern is not Pattern.CONTRACTION):
                self._feeds_rounding.update(node.inputs)

    def element(self, node: Node, index: Index, guard: Guard = ()) -> Term:
        """The term for one element. Where `guard` fails, the index may be out of bounds and is not used."""
        key = (node, index, guard)
        if key not in self._known:
            if node.type.size == 0:
                term: Term = Number(node.dtype.computed, 0)
            elif buffer := self._buffers.get(node):
                # The index along an axis of at most 1 folds to zero, and then no loop protects the load.
                filled = unproved(dim - 1 for dim in node.shape if bounds(dim)[1] <= 1)
                term = Load(buffer.dtype.computed, buffer, dims=(ravel(index, node.shape), *guard, *filled))
            else:
                term = self.compute(node, index, guard)
            self._known[key] = term
        return self._known[key]

    def is_stored(self, node: Node) -> bool:
        return node in self._buffers

    def compute(self, node: Node, index: Index, guard: Guard = ()) -> Term:
        """The node's own formula, even if it has a buffer."""
        op, dtype = node.op, node.dtype.computed
        match op:
            case ops.Constant():
                return Number(dtype, op.value)
            case ops.DimValue():
                return Position(dtype, dims=(op.dim,))
            case ops.Iota():
                return Position(dtype, dims=index)
            case ops.Pad():
                x, fill = node.inputs
                shifted = tuple(i - before for i, before in zip(index, op.before, strict=True))
                padded = [n for n, widths in enumerate(zip(op.before, op.after, strict=True)) if any(widths)]
                inside = _within([shifted[n] for n in padded], [x.shape[n] for n in padded])
                if any(at_most(edge, -1) for edge in inside):
                    return self.element(fill, ())
                value = self.element(x, shifted, guard + inside)
                if isinstance(fill.op, ops.Constant) and fill.op.text in ("0", "0.0"):
                    return _or_zero(inside, value)
                return apply(ops.Select(), Inside(DType.BOOL, dims=inside), value, self.element(fill, ()))
            case ops.Pack():
                *batch, panel, row, lane = index
                x, column = node.inputs[0], panel * op.width + lane
                inside = unproved([x.shape[-1] - 1 - column])
                return _or_zero(inside, self.element(x, (*batch, row, column), guard + inside))
            case ops.Gather():
                return self._gather(op, *node.inputs, index=index, guard=guard)
            case ops.Fold():
                return self._fold(op, node.inputs[0], index, guard)
            case ops.MatMul() if node.inputs[0].shape[-1] == 0:
                return Number(dtype, 0)
            case ops.MatMul():
                a, b = node.inputs
                axes, k = flat_axis(f"r{next(self._serial)}", a.shape[-1])
                left = self.element(a, broadcast_index((*index[:-1], k), a.shape), guard)
                right = self.element(b, broadcast_index((*index[:-2], k, index[-1]), b.shape), guard)
                return _reduce(ops.Add, axes, a.shape[-1], apply(ops.Mul, left, right), is_matmul=True)
            case WordMatMul():
                return self._dot_products(op, *node.inputs, index=index, guard=guard)
            case ops.Fields():
                x, count = node.inputs[0], 8 * node.inputs[0].dtype.size // op.bits
                position = index[op.axis]
                container = self.element(x, _with(index, op.axis, position // count), guard)
                return field_of(container, position % count, op.bits, op.dtype)
            case ops.Words():
                count = 32 // op.bits
                places = (_with(index, op.axis, index[op.axis] * count + n) for n in range(count))
                return word_of([self.element(node.inputs[0], place, guard) for place in places], op.bits)
        if op.pattern is Pattern.VIEW:
            source, inside = _viewed(node, index)
            return _or_zero(inside, self.element(node.inputs[0], source, guard + inside))
        if op.pattern is Pattern.ELEMENTWISE and op.is_primitive:
            return self._elementwise(
                node, [self.element(x, broadcast_index(index, x.shape), guard) for x in node.inputs]
            )
        raise FarmError(f"{op.name} has no lowering: a kernel holds only primitives")

    def _elementwise(self, node: Node, args: list[Term]) -> Term:
        operand = node.inputs[-1].dtype
        if operand != operand.computed and (_rounds(node) or node.dtype is DType.BOOL):
            # 16-bit floats are carried as float32, but decisions are made on the declared value.
            args = [apply(ops.Cast(operand), arg) for arg in args]
        if node.op in APPROXIMATED and node in self._feeds_rounding:
            return apply(ops.Cast(node.dtype), apply(node.op, apply(ops.Cast(DType.FLOAT64), args[0])))
        return apply(node.op, *args)

    def _dot_products(self, op: WordMatMul, a: Node, words: Node, *, index: Index, guard: Guard) -> Term:
        depth, per_word = op.dot.depth, 32 // op.bits
        count = a.shape[-1] // depth

        def operands(step: Dim) -> tuple[Term, Term]:
            first = step * depth
            left = [
                self.element(a, broadcast_index((*index[:-1], first + n), a.shape), guard)
                for n in range(depth)
            ]
            word = self.element(
                words, broadcast_index((*index[:-2], first // per_word, index[-1]), words.shape), guard
            )
            if depth == 1:
                right = field_of(word, first % per_word, op.bits, op.field)
                return apply(ops.Cast(DType.INT32), left[0]), apply(ops.Cast(DType.INT32), right)
            if op.bits < 8:  # the four fields that lie at the same bits of the word's four bytes
                word = shifted_right(word, step % (per_word // depth) * op.bits)
                word = apply(ops.And, word, Number(ops.WORD, 0x01010101 * ((1 << op.bits) - 1)))
            elif op.dot.is_signed:
                word = apply(ops.Xor, word, Number(ops.WORD, 0x80808080))
            return word_of(left, 32 // depth), word

        if op.is_unrolled:
            words_in_turn = (word for step in range(ops.static(count)[0]) for word in operands(step))
            return Dot(DType.INT32, op.dot, op.bits, args=tuple(words_in_turn))
        axes, step = flat_axis(f"r{next(self._serial)}", count)
        pair = operands(step)
        body = apply(ops.Mul, *pair) if depth == 1 else Dot(DType.INT32, op.dot, op.bits, args=pair)
        return _reduce(ops.Add, axes, count, body, is_matmul=True)

    def _fold(self, op: ops.Fold, x: Node, index: Index, guard: Guard) -> Term:
        sizes = [x.shape[n] for n in op.axes]
        axes, flat = flat_axis(f"r{next(self._serial)}", product(sizes))
        reduced = dict(zip(op.axes, unravel(flat, sizes), strict=True))
        kept = iter(i for n, i in enumerate(index) if not (op.keep_dims and n in reduced))
        source = tuple(reduced[n] if n in reduced else next(kept) for n in range(x.rank))
        return _reduce(op.combine, axes, product(sizes), self.element(x, source, guard))

    def _gather(self, op: ops.Gather, x: Node, indices: Node, *, index: Index, guard: Guard) -> Term:
        size, after = x.shape[op.axis], op.axis + indices.rank
        found, position, valid = self.look_up(indices, index[op.axis : after], size, op.out_of_range, guard)
        body = self.element(x, (*index[: op.axis], found, *index[after:]), guard + unproved([size - 1]))
        value = Lookup(body.dtype, args=(position, body), binds=(found,))
        if op.out_of_range is ops.OutOfRange.ERROR:
            return value
        return apply(ops.Select(), valid, value, Number(value.dtype, 0))

    def look_up(
        self, indices: Node, index: Index, size: Dim, out_of_range: ops.OutOfRange, guard: Guard = ()
    ) -> tuple[Symbol, Term, Term]:
        """A symbol for an index read from data, its value (0 if out of range), and whether it was valid."""
        zero, limit = Number(DType.INT64, 0), Position(DType.INT64, dims=(size,))
        strict = out_of_range is ops.OutOfRange.ERROR
        wanted = apply(ops.Cast(DType.INT64), self.element(indices, index, guard))
        if strict and indices.dtype.is_signed:
            wanted = apply(ops.Select(), apply(ops.Less, wanted, zero), apply(ops.Add, wanted, limit), wanted)
        valid = apply(ops.And, apply(ops.LessEqual, zero, wanted), apply(ops.Less, wanted, limit))
        position = apply(ops.Select(), valid, wanted, zero)
        if strict:
            fault = apply(ops.And, Inside(DType.BOOL, dims=guard), apply(ops.Not, valid))
            position = Checked(DType.INT64, args=(fault, position))
        return axis(f"g{next(self._serial)}", size), position, valid


def _with(index: Index, axis: int, position: Dim) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def _or_zero(inside: Guard, value: Term) -> Term:
    if not inside or isinstance(value, Load):  # which has the guard already
        return value
    return apply(ops.Select(), Inside(DType.BOOL, dims=inside), value, Number(value.dtype, 0))


def _reduce(
    combine: Op, axes: tuple[Symbol, ...], count: Dim, body: Term, *, is_matmul: bool = False
) -> Term:
    if count == 0:
        return Number(body.dtype, ops.identity(combine, body.dtype))
    if not axes:  # one term, but a sum still starts from +0.0
        return apply(combine, Number(body.dtype, 0), body) if combine == ops.Add else body
    return Reduce(body.dtype, combine, is_matmul, args=(body,), dims=(count,), binds=axes)


def _viewed(node: Node, index: Index) -> tuple[Index, Guard]:
    """Where a view reads its operand, and what must hold for that to be in bounds."""
    op, shape = node.op, node.inputs[0].shape
    match op:
        case ops.Reshape():
            return reshaped(index, node.shape, shape), ()
        case ops.Transpose():
            return tuple(index[op.permutation.index(n)] for n in range(len(shape))), ()
        case ops.Broadcast():
            return broadcast_index(index, shape), ()
        case ops.Fit(broadcasts=False):
            return index, unproved(size - wanted for size, wanted in zip(shape, node.shape, strict=True))
        case ops.Fit():
            axes = list(zip(index, shape, node.shape, strict=True))
            has_elements = unproved(size - 1 for _, size, wanted in axes if size != wanted)
            return tuple(i * (1 - less(size, wanted)) for i, size, wanted in axes), has_elements
        case ops.Windows():
            position, tap = index[op.axis : op.axis + 2]
            return (*index[: op.axis], position * op.stride + tap * op.dilation, *index[op.axis + 2 :]), ()
        case ops.Unpack():
            *batch, row, column = index
            return (*batch, column // shape[-1], row, column % shape[-1]), ()
    assert isinstance(op, ops.Slice)
    source: list[Dim] = []
    conditions: list[Dim] = []
    for i, start, step, count, dim in zip(index, op.starts, op.steps, op.shape, shape, strict=True):
        source.append(start + i * step)
        end = start + (count - 1) * step
        lowest, highest = (end, start) if step < 0 else (start, end)
        if not (at_most(0, lowest) and at_most(highest + 1, dim)):
            conditions += _within((source[-1],), (dim,))
    return tuple(source), tuple(conditions)
