"""Expanders of convolution, and of attention's cache."""

from __future__ import annotations

from farm import ops
from farm.ir import Node
from farm.workers.expanders.registry import expander

expander(ops.Conv, widen=False)(ops.convolve_by_patches)
expander(ops.Winograd)(ops.convolve_by_tiles)


@expander(ops.Append, widen=False)
def append(op: ops.Append, past: Node, rows: Node, starts: Node, ends: Node) -> Node:
    spare = [op.length - dim if n == op.axis else 0 for n, dim in enumerate(past.shape)]
    padded = ops.pad(past, [0] * past.rank, spare)
    limits = ops.reshape(starts, (*starts.shape, *[1] * (past.rank - op.axis)))
    kept = ops.where(ops.positions(padded, op.axis) < limits, padded, 0)
    return ops.UpdateSlice(op.axis)(kept, rows, starts)
