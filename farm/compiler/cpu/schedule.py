"""Schedules: how a group's loops run on a CPU. They are plain values, chosen by rule and by knobs.

For a MatMul of `[96, 512]` by weights `[512, 1024]` in 64 panels of 16 columns, on x86-64-v4:

    Tiling      order     panel, column, row      a panel is reused from cache by all the rows
                vector    16 lanes along column
                unroll    panel by 4, row by 6    24 accumulators, of the 32 registers
    Schedule    blocks    4 panels by 48 rows     32 tasks for the thread pool
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from farm import ops
from farm.compiler.cpu.knobs import Knobs
from farm.compiler.loops.axes import MAX_JOINED_TERMS
from farm.compiler.loops.groups import Group
from farm.compiler.loops.lower import APPROXIMATED
from farm.compiler.loops.materialise import cost
from farm.compiler.loops.reuse import broadcast_loads, sliding_axis, transposed_axis
from farm.compiler.loops.stage import Reuse, Stage
from farm.compiler.loops.strides import LANES
from farm.compiler.loops.terms import Apply, Axis, Position, extent, subterms
from farm.ir import Symbol
from farm.ir.dims import bounds, typical
from farm.ir.target import Target

UNROLLED_WORK = 12  # a body with more instructions than this is unrolled less
FOLDED_WORK, MAX_FOLDED_ROWS = 32, 8  # limits on the rows that are reduced in one tile
FOLDED_COLUMNS = 4
TRANSPOSE_BLOCK = 64
MAX_FIELDS = 8
CACHE_LINE, PAGE_ELEMENTS = 64, 1024
PREFETCH_BYTES = 4096  # measured: from half to twice this is within 5%
MIN_LANE_BYTES = 4  # narrower elements get no more lanes, so that a panel is a whole number of vectors
ENOUGH_TASKS = 32
STREAMING_ELEMENTS = 1 << 17
STREAMING_LANES = 8  # measured: such loops are 3 to 10% faster than with 512-bit vectors
MIN_TILE_ROWS, MAX_TILE_ROWS = 4, 12
# Vectors by windows: the largest tile whose sums, inputs and weights all fit in the registers.
WINDOWS_IN_REGISTERS = 2, 6
SHORT_SUM = 160  # measured: up to here, tiles of one panel are 5 to 15% faster, and half the code
TILE_PRODUCTS = 20  # in an inner loop's body: enough to hide its overhead; more tempt LLVM into spilling


@dataclass(frozen=True)
class Tiling:
    """One stage's loops, by axis name. A tile is `unroll` copies of the body along each axis."""

    order: tuple[str, ...]
    vector: str | None = None
    lanes: int = 1
    unroll: dict[str, int] = field(default_factory=dict)
    transposed: str | None = None  # loads that are contiguous along this axis are transposed in registers
    by_lane: str | None = None  # broadcast operands are loaded a vector at a time along this axis
    prefetch_rows: int | None = None  # fetch the next panel over this many rows; 0 is all of them
    prefetch_bytes: int = 0  # fetch the weights this far ahead of the sum
    prefetch_results: bool = False  # fetch what a tile's epilogue reads and writes, while its sum runs
    rolled: bool = False  # the epilogue is a loop over the tile's rows

    def step(self, name: str) -> int:
        return self.unroll.get(name, 1) * (self.lanes if name == self.vector else 1)


@dataclass(frozen=True)
class Schedule:
    """A task takes `blocks[name]` steps of each named axis, outermost first, and the other axes whole."""

    blocks: dict[str, int]
    tilings: tuple[Tiling, ...]
    lines: int = 0  # the lines in one block, if the group has row blocking


def choose_schedule(group: Group, target: Target, knobs: Sequence[Knobs]) -> Schedule:
    """The group's schedule. `knobs` has an entry for each of its stages."""
    schedules = [
        _with_epilogue(_schedule_stage(stage, target, own), stage, own)
        for stage, own in zip(group.stages, knobs, strict=True)
    ]
    tilings = tuple(schedule.tilings[0] for schedule in schedules)
    if group.row is None:
        return Schedule({}, tilings) if group.sweep else schedules[0]
    if blocking := group.blocking:
        line_bytes = max(
            typical(b.size // extent(group.row) // extent(blocking.line)) * b.dtype.size
            for b in blocking.private
        )
        # A block must be whole tiles, except along a dynamic vector axis, whose loops handle partial vectors.
        whole = (
            t for t in tilings if t.vector != blocking.line.name or isinstance(extent(blocking.line), int)
        )
        step = math.lcm(*(tiling.step(blocking.line.name) for tiling in whole))
        lines = _even_block(blocking.line, knobs[0].row_bytes // len(blocking.private) // line_bytes, step)
        return Schedule({group.row.name: 1}, tilings, lines)
    row_bytes = max(_elements(stage, stage.axes[1:]) * _result_bytes(stage) for stage in group.stages)
    step = math.lcm(*(tiling.step(group.row.name) for tiling in tilings))
    return Schedule({group.row.name: _even_block(group.row, knobs[0].row_bytes // row_bytes, step)}, tilings)


def _with_epilogue(schedule: Schedule, stage: Stage, knobs: Knobs) -> Schedule:
    """Roll the epilogue if a polynomial makes it too long to copy for each row."""
    (tiling,) = schedule.tilings
    if len(stage.reduces) != 1 or not tiling.order or tiling.order[-1] == tiling.vector:
        return schedule
    after = set(stage.terms).difference(subterms(stage.reduces))
    rolled = any(isinstance(term, Apply) and term.op in APPROXIMATED for term in after)
    if knobs.epilogue and stage.contraction:
        rolled = knobs.epilogue == "rolled"
    return replace(schedule, tilings=(replace(tiling, rolled=rolled),))


def _elements(stage: Stage, axes: tuple[Symbol, ...] = ()) -> int:
    """How often the innermost body runs, over these axes."""
    reduced = stage.reduces[0].binds if stage.reduces else ()
    return math.prod(typical(extent(along)) for along in (*axes, *reduced))


def _result_bytes(stage: Stage) -> int:
    """Of one result, in the type that it is computed in."""
    return max(store.value.dtype.size for store in stage.stores)


def _work(stage: Stage) -> int:
    computing = sum(cost(term.op, term.dtype) for term in stage.terms if isinstance(term, Apply))
    return computing + len(stage.loads) + len(stage.stores)


def _even_block(along: Symbol, most: int, step: int = 1) -> int:
    """A multiple of `step`, near `most`, that cuts the axis into parts of about one size."""
    size, most = extent(along), max(most // step, 1) * step
    if isinstance(size, int):
        most = -(-size // -(-size // most))
    return -(-most // step) * step


def _schedule_stage(stage: Stage, target: Target, knobs: Knobs) -> Schedule:
    order = tuple(along.name for along in stage.axes)
    vector = stage.vector
    if vector is None:
        return Schedule(_blocks(stage, Tiling(order), knobs), (Tiling(order),))
    varying = [term.dtype.size for term in stage.terms if vector in term.symbols]
    lanes = _lanes(vector, target.vector_bytes // max([MIN_LANE_BYTES, *varying]))
    lanes = min(lanes, knobs.lanes or lanes)
    if reuse := stage.contraction:
        return _schedule_contraction(stage, reuse, vector, lanes, target, knobs)

    order = tuple(sorted(order, key=lambda name: name == vector.name))
    if along := sliding_axis(stage, vector):
        # Neighbouring windows share their loads, which stay in registers beside the accumulators.
        tap = stage.reduces[0].binds[-1]
        width, height = (1, MAX_TILE_ROWS) if target.has_memory_operands else WINDOWS_IN_REGISTERS
        is_narrow = any(load.buffer.dtype.size < 4 for load in stage.loads)  # so a load costs a conversion
        most = min(target.registers // (2 if is_narrow or knobs.height else 4), knobs.height or height)
        unroll = {along.name: _even_block(along, most), tap.name: typical(extent(tap))}
        tiling = Tiling(order, vector.name, lanes, {**unroll, vector.name: knobs.width or width})
        return Schedule(_blocks(stage, tiling, knobs), (tiling,))

    if across := transposed_axis(stage, vector):
        lanes = min(_lanes(across, lanes), lanes if knobs.lanes or _work(stage) <= 4 else 8)
        order = tuple(sorted(order, key=lambda name: (name == vector.name, name == across.name)))
        tiling = Tiling(order, vector.name, lanes, {across.name: lanes}, transposed=across.name)
        return Schedule(_blocks(stage, tiling, knobs, {vector.name: TRANSPOSE_BLOCK * 4}), (tiling,))

    if vector not in stage.axes and stage.reduces[0].is_matmul and len(stage.tileable) > 1:
        # Sums along both operands' rows: a tile loads each row once, and folds all of its sums together.
        short, long = sorted(stage.tileable[-2:], key=lambda along: typical(extent(along)))
        height = _even_block(short, knobs.height or (target.registers - 1) // (FOLDED_COLUMNS + 1))
        width = min(knobs.width or FOLDED_COLUMNS * (1 + (height == 1)), typical(extent(long)))
        tiling = Tiling(order, vector.name, lanes, {short.name: height, long.name: width})
        return Schedule(_blocks(stage, tiling, knobs), (tiling,))

    if not knobs.lanes and _only_streams(stage):
        lanes = min(lanes, STREAMING_LANES)
    # Several accumulators hide a reduction's latency; other loops only need to hide their own overhead.
    widest = 2 if not stage.reduces else 8 if vector in stage.axes else 4
    most = knobs.width or min(_power_of_two_below(UNROLLED_WORK * widest // _work(stage)), widest)
    vectors = -(-typical(extent(vector)) // lanes)
    if None in stage.strides(vector) and vectors * lanes < LANES**2 and len(stage.terms) <= MAX_JOINED_TERMS:
        most = vectors  # which makes each vector's pattern of lanes a constant
    unroll = {vector.name: min(most, vectors)} | ({} if stage.reduces else _field_axes(stage))
    if vector not in stage.axes and stage.axes and stage.axes[-1] in stage.tileable:
        # Folding the lanes is most of a short row's work, and several rows can share it.
        rows = knobs.height or _power_of_two_below(FOLDED_WORK // (vectors * _work(stage)))
        unroll[stage.axes[-1].name] = min(rows, lanes, MAX_FOLDED_ROWS, typical(extent(stage.axes[-1])) or 1)
    tiling = Tiling(order, vector.name, lanes, unroll)
    return Schedule(_blocks(stage, tiling, knobs), (tiling,))


def _field_axes(stage: Stage) -> dict[str, int]:
    """The short axes that number the fields of a word. Unrolled, they make each field's shift a constant."""
    shifts = (term.args[1] for term in stage.terms if isinstance(term, Apply) and term.op == ops.ShiftRight)
    counters = (term for term in subterms(shifts) if isinstance(term, Position))
    axes = (x for term in counters for x in term.symbols if isinstance(x, Axis) and x != stage.vector)
    return {
        x.name: typical(extent(x)) for x in axes if extent(x) in range(MAX_FIELDS + 1) and x != stage.ordered
    }


def _power_of_two_below(n: int) -> int:
    return 1 << max(n.bit_length() - 1, 0)


def _lanes(along: Symbol, most: int) -> int:
    longest = int(min(bounds(extent(along))[1], most))
    return 1 << max(longest - 1, 0).bit_length()


def _only_streams(stage: Stage) -> bool:
    """Whether the stage is bound by memory: little arithmetic, on more data than the L2 cache holds."""
    is_light = not stage.reduces and _work(stage) < UNROLLED_WORK
    in_memory = all(buffer.argument is not None and buffer.dtype.size >= 4 for buffer in stage.writes)
    return is_light and in_memory and _elements(stage, stage.axes) >= STREAMING_ELEMENTS


def _blocks(
    stage: Stage, tiling: Tiling, knobs: Knobs, limits: dict[str, int] | None = None
) -> dict[str, int]:
    """Give a task whole inner loops until it has enough work, and part of the next."""
    axes = {along.name: along for along in stage.axes}
    work = _work(stage) * _elements(stage)
    blocks: dict[str, int] = {}
    # A task has all of an ordered axis, wherever its loop is.
    for name in sorted(tiling.order, key=lambda name: axes[name] == stage.ordered)[::-1]:
        most = min(knobs.task_work // work, (limits or {}).get(name, knobs.task_work))
        block = _even_block(axes[name], most, tiling.step(name))
        if axes[name] == stage.ordered:
            block = typical(extent(axes[name]))
        elif block < bounds(extent(axes[name]))[1]:
            blocks[name] = block
        work *= min(block, typical(extent(axes[name])))
    return dict(reversed(blocks.items()))


def _register_tile(
    reuse: Reuse, vector: Symbol, row: Symbol | None, lanes: int, width: int, height: int
) -> tuple[float, dict[str, int]]:
    """The loads per product, and the unrolling, of a tile within `width` vectors by `height` rows."""
    unroll: dict[str, int] = {}
    filled = 1.0
    for column in sorted(reuse.columns, key=lambda along: along == vector)[::-1]:
        available = max(-(-typical(extent(column)) // (lanes if column == vector else 1)), 1)
        unroll[column.name] = min(max(width // math.prod(unroll.values()), 1), available)
        filled *= available / -(-available // unroll[column.name])
    if row is None:
        return 1 + 1 / filled, unroll
    rows, unroll[row.name] = max(typical(extent(row)), 1), _even_block(row, height)
    return -(-rows // unroll[row.name]) / rows + 1 / filled, unroll


def _merit_as_row(stage: Stage, along: Symbol) -> int:
    """A long axis fills its tiles. But rows that are whole pages apart evict each other from the cache."""
    steps = (step for step in stage.strides(along) if isinstance(step, int) and step)
    return min(
        typical(extent(along)), MAX_TILE_ROWS if any(step % PAGE_ELEMENTS == 0 for step in steps) else 48
    )


def _schedule_contraction(
    stage: Stage, reuse: Reuse, vector: Symbol, lanes: int, target: Target, knobs: Knobs
) -> Schedule:
    row = max(reversed(reuse.rows), key=partial(_merit_as_row, stage), default=None)
    panel = max(ops.PANEL // lanes, 1)
    products = max((dot.instruction.depth for dot in stage.dots), default=1)  # in a lane, at each step
    is_short = (
        _elements(stage) * products <= SHORT_SUM
        and row is not None
        and reuse.streamed.buffer.argument is not None
    )
    depth = stage.reduces[0].binds[-1]
    # If a multiplication can pick a lane of a register, one load of a row serves several steps of the sum.
    by_lane = target.multiplies_by_lane and lanes > 1 and bool(broadcast_loads(stage, vector, depth))
    widest = panel if is_short else max(target.registers // 8, panel)
    # An unrolled dot product keeps all of its words in registers, beside their scale, for each vector.
    words = sum(len(dot.args) // 2 for dot in stage.dots)
    held = words + 1 if words > 1 and row else 1
    widest = max(min(widest, target.registers // (held + MIN_TILE_ROWS)), 1)
    widths = [knobs.width] if knobs.width else range(widest, 0, -panel)

    def tile(width: int) -> tuple[float, dict[str, int]]:
        # Accumulators fill the registers, less those for each streamed vector and those for the broadcast.
        fitting = (target.registers - (1 if knobs.height else 2) - (held > 1) - width * held) // width
        if target.multiplies_by_lane:  # each row keeps a register
            fitting = (target.registers - 1 - width * held) // (width + 1)
        return _register_tile(
            reuse, vector, row, lanes, width, min(max(fitting, 1), knobs.height or MAX_TILE_ROWS)
        )

    _, unroll = min(map(tile, widths), key=lambda found: found[0])
    # A dot product that does not accumulate takes a second instruction.
    body = math.prod(unroll.values()) * (1 + any(not dot.instruction.accumulates for dot in stage.dots))
    steps = knobs.depth or (lanes if by_lane else min(-(-TILE_PRODUCTS // body), 4))
    unroll[depth.name] = min(steps if words <= 1 else knobs.depth or 1, typical(extent(depth)))
    unroll |= _field_axes(stage)

    # Rows run innermost, so that each panel is fetched from memory once and then reused from cache.
    outer = [along for along in stage.axes if along not in reuse.rows]
    order = tuple(along.name for along in (*outer, *sorted(reuse.rows, key=lambda along: along == row)))
    tiling = Tiling(order, vector.name, lanes, unroll, by_lane=depth.name if by_lane else None)
    if row is None and knobs.prefetch:
        tiling = replace(tiling, prefetch_bytes=PREFETCH_BYTES)
    # One row waits on memory, so a smaller product is worth sharing among threads.
    if _elements(stage, stage.axes) * (words * products if words > 1 else 1) <= knobs.task_work * (
        4 if row else 1
    ):
        return Schedule({}, (tiling,))
    blocks = {along.name: tiling.step(along.name) for along in outer}
    if row is None and (panels := [along for along in reuse.columns if along != vector]):
        # Taking a task waits for the loads under way, so each should stream many panels.
        streamed = reuse.streamed.buffer.size * reuse.streamed.buffer.dtype.size
        most = knobs.task_work // 2 * typical(extent(panels[0])) // typical(streamed)
        blocks[panels[0].name] = _even_block(panels[0], most, tiling.step(panels[0].name))
    span = 0
    budget = knobs.operand_bytes // (reuse.streamed.dtype.size * _elements(stage))
    rows, columns = (math.prod(typical(extent(x)) for x in axes) for axes in (reuse.rows, reuse.columns))
    stored = min(store.buffer.dtype.size for store in stage.stores)
    if rows > columns and ops.PANEL * stored < CACHE_LINE:
        # Several panels write each line of results, so they take turns on a few rows, and on one thread.
        budget = min(budget, knobs.row_bytes * 2 // (columns * stored))
    for along in sorted(reuse.rows, key=lambda along: along != row):
        block = _even_block(along, budget, tiling.step(along.name))
        if block < bounds(extent(along))[1]:
            blocks = {along.name: block, **blocks}
            span = block if along == row else span
        budget //= min(block, typical(extent(along)))
    # For many threads, cut the rows too. These cuts go innermost, so that one thread still keeps its panel.
    tasks = math.prod(-(-typical(extent(x)) // blocks[x.name]) for x in stage.axes if x.name in blocks)
    for along in reuse.rows:
        if along.name not in blocks and tasks < ENOUGH_TASKS:
            least = knobs.task_work * 8 * typical(extent(along)) * tasks // _elements(stage, stage.axes)
            most = max(typical(extent(along)) * tasks // ENOUGH_TASKS, least)
            blocks[along.name] = _even_block(along, most, tiling.step(along.name))
            tasks *= -(-typical(extent(along)) // blocks[along.name])
    packed = reuse.streamed.buffer.panel_rows != 0
    prefetch = span if knobs.prefetch and packed and row and row in stage.tileable else None
    is_far = (
        _result_bytes(stage) * math.prod(typical(extent(along)) for along in stage.axes) >= knobs.far_bytes
    )
    return Schedule(blocks, (replace(tiling, prefetch_rows=prefetch, prefetch_results=is_far),))
