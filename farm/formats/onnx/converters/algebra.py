"""Linear algebra beyond one matrix product."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Sequence
from typing import NamedTuple

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table, stretched
from farm.ir import Dim, DType, Node
from farm.ir.dims import product
from farm.ir.types import equate

CONVERTERS: Table = Converters()

MAX_DETERMINANT = 64  # the most rows, because the elimination is unrolled
_TERM = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")


class _Term(NamedTuple):
    """An operand of an Einsum, with a label for each axis."""

    x: Node
    labels: list[str]

    def grouped(self, *groups: Sequence[str]) -> Node:
        """The operand, transposed into this order of labels, with each group merged into one axis."""
        moved = ops.transpose(self.x, [self.labels.index(label) for group in groups for label in group])
        sizes = dict(zip(self.labels, self.x.shape, strict=True))
        return ops.reshape(moved, [product(sizes[label] for label in group) for group in groups])

    def summed(self, needed: Container[str]) -> _Term:
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        kept = [label for label in self.labels if label in needed]
        return _Term(ops.ReduceSum(axes, False)(self.x), kept) if axes else self


@CONVERTERS.add("Einsum")
def einsum(call: Call, first: Node, *rest: Node) -> Node:
    equation, operands = call.text("equation", "").replace(" ", ""), (first, *rest)
    left, arrow, right = equation.partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(map(_TERM.fullmatch, [*texts, right])):
        raise FarmError(f"{equation!r} is not an equation for {len(operands)} operands")
    ops.common_dtype(tuple(x.type for x in operands), ops.NUMBERS)
    unnamed = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts, strict=True)]
    given = [_Term(x, _labels(text, n)) for x, text, n in zip(operands, texts, unnamed, strict=True)]
    if any(len(term.labels) != term.x.rank for term in given):
        raise FarmError(f"{equation!r} does not have one letter for each axis of each operand")
    sizes: dict[str, Dim] = {}
    for x, labels in given:
        for label, dim in zip(labels, x.shape, strict=True):
            (sizes[label],) = call.common_shape((sizes.get(label, 1),), (dim,))
    given = [_Term(stretched(x, tuple(sizes[label] for label in labels)), labels) for x, labels in given]
    if not arrow:
        right = "..." + "".join(sorted(c for c, uses in Counter(left).items() if c.isalpha() and uses == 1))
    output = _labels(right, max(unnamed))
    if len(set(output) & set(sizes)) < len(output):
        raise FarmError(f"the output of {equation!r} repeats a letter, or has one that no operand has")

    terms = [_simplified(term) for term in given]
    uses = Counter([*output, *(label for term in terms for label in term.labels)])
    result = terms[0]
    uses -= Counter(result.labels)
    for term in terms[1:]:
        uses -= Counter(term.labels)
        a, b = result.summed({*uses, *term.labels}), term.summed({*uses, *result.labels})
        batch = [label for label in a.labels if label in b.labels and label in uses]
        inner = [label for label in a.labels if label not in uses]
        rows = [label for label in a.labels if label not in b.labels]
        columns = [label for label in b.labels if label not in a.labels]
        outer = [[label] for label in batch]
        p, q = a.grouped(*outer, rows, inner), b.grouped(*outer, inner, columns)
        labels = [*batch, *rows, *columns]
        merged = ops.MatMul()(p, q) if inner else p * q
        result = _Term(ops.reshape(merged, [sizes[label] for label in labels]), labels)
    result = result.summed(output)
    ordered = result.grouped(*([label] if label in result.labels else [] for label in output))
    return ops.cast(ordered, first.dtype)


def _labels(text: str, unnamed: int) -> list[str]:
    """A label for each axis. The axes of an ellipsis are numbered from its end, as they broadcast."""
    head, dots, tail = text.partition("...")
    return [*head, *(map(str, range(-unnamed, 0)) if dots else ()), *tail]


def _simplified(term: _Term) -> _Term:
    """Drop the axes of length 1, which broadcast, and take the diagonal of axes that share a label."""
    axes = [(label, dim) for label, dim in zip(term.labels, term.x.shape, strict=True) if dim != 1]
    x, sizes = ops.reshape(ops.widen(term.x), [dim for _, dim in axes]), dict(axes)
    if len(sizes) < len(axes):
        diagonal = ops.broadcast(ops.like(0, x), list(sizes.values()))
        places = [ops.positions(diagonal, list(sizes).index(label)) for label, _ in axes]
        x = ops.take(x, places, ops.OutOfRange.IGNORE)
    return _Term(x, list(sizes))


@CONVERTERS.add("Det")
def determinant(_: Call, x: Node) -> Node:
    """Gaussian elimination with partial pivoting."""
    ops.common_dtype((x.type,), ops.FLOATS)
    equate(x.shape[ops.axis_of(-2, x.rank)], size := x.shape[-1], "the matrices are not square")
    if not isinstance(size, int) or size > MAX_DETERMINANT:
        raise FarmError(
            f"the matrices have {size} rows, and must have a fixed number up to {MAX_DETERMINANT}"
        )
    count = product(x.shape[:-2])
    a = ops.reshape(ops.cast(x, DType.FLOAT64), (count, size, size))
    result = ops.broadcast(ops.like(1, a), (count, 1, 1))
    for rest in reversed(range(size)):
        best = ops.arg_extreme(ops.Abs(ops.cut(a, {2: (0, 1, 1)})), 1, largest=True)
        row = ops.Iota(rest + 1)()
        swapped = ops.where(row < 1, best, ops.where(ops.Equal(row, best), 0, row))
        a = ops.take(a, [ops.positions(best, 0), swapped], ops.OutOfRange.IGNORE)
        parts = (0, 1, 1), (1, 1, rest)
        pivot, top, side, corner = (ops.cut(a, {1: down, 2: across}) for down in parts for across in parts)
        result *= ops.where(ops.reshape(best, pivot.shape) > 0, -pivot, pivot)
        a = corner - side / ops.where(ops.Equal(pivot, ops.like(0, a)), 1, pivot) * top
    return ops.cast(ops.reshape(result, x.shape[:-2]), x.dtype)
