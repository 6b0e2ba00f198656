"""Finding the narrow tensor behind a wide one: what a `Dequantize` or a `Cast` decodes, seen through views.

    Transpose(Dequantize(q[N, K], zero, scale[N, 1]))    is    Dequantize(Transpose(q), zero, scale[1, N])

A product can then read `q` itself, whatever views lie between.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from farm import ops
from farm.ir import DType, Node, Pattern
from farm.ir.alignment import AxisMap


@dataclass(frozen=True)
class Encoded:
    """The operands of a `Dequantize`, all of one rank. With no factors, it stands for a `Cast`."""

    values: Node
    factors: tuple[Node, ...]  # the zero point, and any scale
    blocks: tuple[int, ...]
    bits: int  # that the values need

    @property
    def zero(self) -> Node:
        return self.factors[0]

    @property
    def scale(self) -> Node | None:
        return self.factors[1] if len(self.factors) > 1 else None

    @property
    def varying_axes(self) -> set[int]:
        """Those along which a factor has more than one entry."""
        return {axis for factor in self.factors for axis, dim in enumerate(factor.shape) if dim != 1}

    def decoded(self, dtype: DType) -> Node:
        if not self.factors:
            return ops.cast(self.values, dtype)
        blocks = self.blocks if any(block > 1 for block in self.blocks) else ()
        return ops.Dequantize(dtype, blocks)(self.values, *self.factors)


def find_encoding(node: Node) -> Encoded | None:
    views = []
    while node.op.pattern is Pattern.VIEW or _pads_with_zeros(node):
        views.append(node)
        node = node.inputs[0]
    if not is_decoding(node):
        return None
    values, *factors = node.inputs
    ranked = tuple(ops.reshape(x, (*[1] * (node.rank - x.rank), *x.shape)) for x in factors)
    blocks = (node.op.blocks if isinstance(node.op, ops.Dequantize) else ()) or (1,) * node.rank
    found: Encoded | None = Encoded(values, ranked, blocks, _bits(values))
    for view in reversed(views):
        found = found and _through(view, found)
    return found


def is_decoding(node: Node) -> bool:
    """Whether it gives the wide values that a narrow tensor stands for."""
    if isinstance(node.op, ops.Cast):
        source = node.inputs[0].dtype
        return source.is_float and node.dtype is source.computed is not source
    return isinstance(node.op, ops.Dequantize) and node.inputs[0].dtype in ops.NARROW


def _pads_with_zeros(node: Node) -> bool:
    fill = node.inputs[1].op if isinstance(node.op, ops.Pad) else None
    return isinstance(fill, ops.Constant) and fill.value == 0


def _bits(values: Node) -> int:
    while values.op.pattern is Pattern.VIEW:
        values = values.inputs[0]
    narrowed = values.op.bits if isinstance(values.op, ops.Fields | ops.Quantize) else 0
    return narrowed or 8 * values.dtype.size


def _through(view: Node, found: Encoded) -> Encoded | None:
    """None if the view mixes an axis along which the factors vary."""
    alignment = view.alignment
    sources: AxisMap = (None,) * view.rank
    if alignment:
        sources = tuple(None if n in alignment.mixes else x for n, x in enumerate(alignment.operands[0]))
    if not found.varying_axes <= set(sources):
        return None

    def moved(factor: Node) -> Node:
        if factor.type.size == 1:
            return ops.reshape(factor, (1,) * view.rank)
        kept = list(dict.fromkeys(axis for axis in sources if axis is not None))
        ordered = ops.transpose(factor, [*kept, *(axis for axis in range(factor.rank) if axis not in kept)])
        return ops.reshape(ordered, [1 if axis is None else factor.shape[axis] for axis in sources])

    fill = []
    if isinstance(view.op, ops.Pad):  # the zero point stands for zero
        zero = found.zero if found.factors else ops.like(0, found.values)
        if zero.type.size != 1 or zero.dtype is not found.values.dtype:
            return None
        fill = [ops.reshape(zero, ())]
    return replace(
        found,
        values=view.op(found.values, *fill, name=view.name),
        factors=tuple(map(moved, found.factors)),
        blocks=tuple(1 if axis is None else found.blocks[axis] for axis in sources),
    )
