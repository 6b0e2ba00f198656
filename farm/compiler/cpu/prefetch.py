"""Software prefetching for a contraction. Each prefetch is described by the access whose address it fetches.

Take `[96, 512]` by packed weights `[512, 1024]`, in tiles of 6 rows by 4 panels. Sixteen tiles pass over the
same 4 panels, which hold 32,768 elements. Meanwhile, step `k` of tile `t` prefetches the element

    32768 + 2048*t + 4*k

from their start. So the next 4 panels arrive evenly, and are all in cache when they are needed.
"""

from __future__ import annotations

import math
from dataclasses import replace

from farm import ops
from farm.compiler.cpu.schedule import Tiling
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import stride
from farm.compiler.loops.terms import Axis, Load, Store, extent, subterms
from farm.ir import Dim
from farm.ir.dims import ceil_divide, minimum, product, substitute, symbols_of, typical

MAX_LINES = 2  # at each step; with fewer rows than that covers, the hardware's own prefetch does as well


def next_panels(stage: Stage, tiling: Tiling) -> list[Load]:
    """The addresses in the next panels to prefetch at each step of the sum."""
    if tiling.prefetch_rows is None or (reuse := stage.contraction) is None:
        return []
    row = next(along for along in reuse.rows if along.name in tiling.unroll)
    (reduce,) = stage.reduces
    columns = math.prod(tiling.step(along.name) for along in reuse.columns)
    depth, height = reuse.streamed.buffer.panel_rows, tiling.step(row.name)
    rows: Dim = minimum(tiling.prefetch_rows, extent(row)) if tiling.prefetch_rows else extent(row)
    needed = ceil_divide(columns, ceil_divide(rows, height))
    each = max(typical(depth) // typical(product(reduce.dims)), 1)  # rows of a panel that one step reads
    lines = min(-(-typical(needed) * each // ops.PANEL), MAX_LINES * each)
    start = substitute(reuse.streamed.offset, dict.fromkeys(reduce.binds, 0))
    tile = (row % tiling.prefetch_rows if tiling.prefetch_rows else row) // height
    steps = tile * depth + (reuse.streamed.offset - start) // ops.PANEL
    first = start + columns * depth + steps * minimum(needed, lines * ops.PANEL // each)
    return [
        Load(reuse.streamed.dtype, reuse.streamed.buffer, dims=(first + n * ops.PANEL,)) for n in range(lines)
    ]


def further_on(stage: Stage, tiling: Tiling) -> list[Load]:
    """For a product with one row, which reads each weight once: the address some way past each."""
    streamed = (load for load in stage.loads if load.buffer.panel_rows and tiling.prefetch_bytes)
    return [
        replace(load, dims=(load.offset + tiling.prefetch_bytes // load.buffer.dtype.size,))
        for load in streamed
    ]


def epilogue(stage: Stage, tiling: Tiling) -> list[Load | Store]:
    """The epilogue's contiguous accesses that differ at every point, to prefetch before the sum."""
    if not tiling.prefetch_results or (vector := stage.vector) is None:
        return []
    summed = set(subterms(stage.reduces))
    accesses: list[Load | Store] = [*(load for load in stage.loads if load not in summed), *stage.stores]
    return [
        x
        for x in accesses
        if {s for s in symbols_of([x.offset]) if isinstance(s, Axis)} == set(stage.axes)
        and stride(x.offset, vector) == 1
    ]
