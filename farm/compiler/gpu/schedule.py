"""How a kernel's stages are spread over a GPU's threads. Each schedule is a plain value, and one launch.

Some stages and their schedules are:

    x[4, 32] + b[32]             Walk            each thread computes 4 neighbouring elements
    row sums of x[64, 256]       Walk            a warp shares each sum, with 4 lanes in each thread
    Softmax of x[64, 256]        Rows            a warp takes a row through three walks
    attention of a prompt        TensorAttention a warp takes 16 queries through the keys, on tensor cores
    attention of one query       Swept           a block takes the query through some of the keys
    a transpose                  Transposition   a block moves a 32x32 square through shared memory
    [1024, 512] @ [512, 1024]    TensorProduct   a block computes 64x64 results, on tensor cores
    the same in float64          Product         a block computes 64x64 results, and a thread 4x4
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from farm.compiler.gpu.tensor_cores import Tiling, attention_keys, choose_tiling, operand_type
from farm.compiler.loops.groups import Group
from farm.compiler.loops.reuse import transposed_axis
from farm.compiler.loops.stage import Stage, Sweep
from farm.compiler.loops.strides import slope
from farm.compiler.loops.terms import Attend, Axis, Buffer, Load, extent, subterms
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import bounds, exact_quotient, typical

THREADS, WARP = 256, 32  # in a block, and in a warp
ATTENTION_THREADS = 128
SIDE = 16  # of a block, where its threads stand in a square
ACCESS_BYTES = 16  # the most that one instruction loads
ENOUGH_BLOCKS = 128  # about one for each multiprocessor
PRIVATE_BYTES = 1 << 15  # of a block's 48 KiB of shared memory
SWEEP_BYTES = 40 << 10  # all of it, less what a fold needs
STEPS = 4  # of a sum for each thread, before more threads are worth their folding
MIN_COLUMNS = 4  # threads that go down neighbouring columns: fewer would waste the memory's sectors
MIN_SIDE = 8  # with fewer rows or columns than this, a stage is not tiled
MAX_TRANSPOSED = 4  # operands
LIGHT_TERMS = 16  # in a body or an epilogue of which a thread may hold many copies


@dataclass(frozen=True)
class Walk:
    """An untiled stage. A thread takes `lanes` elements along `vector`; `split` threads share a sum."""

    stage: Stage
    vector: Symbol | None
    lanes: int
    split: int

    @property
    def is_horizontal(self) -> bool:
        return self.vector is not None and self.vector not in self.stage.axes


@dataclass(frozen=True)
class Rows:
    """A team of threads takes a row through several stages. What is `private` lies in shared memory."""

    row: Symbol
    team: int
    walks: tuple[Walk, ...]
    private: tuple[Buffer, ...]


@dataclass(frozen=True)
class Swept:
    """A block runs one task of a sweep. Its private buffers lie in shared memory if they fit."""

    sweep: Sweep
    walks: tuple[Walk, ...]
    is_shared: bool


@dataclass(frozen=True)
class Transposition:
    """A block reads a square of `loads` along `across`, and writes its results along `vector`."""

    stage: Stage
    vector: Symbol
    across: Symbol
    loads: tuple[Load, ...]


@dataclass(frozen=True)
class Product:
    """A tiled MatMul. Shared memory holds `depth` steps of the sum, and a thread `side` x `side` sums."""

    stage: Stage
    rows: tuple[Symbol, ...]
    columns: tuple[Symbol, ...]
    side: int
    depth: int


@dataclass(frozen=True)
class TensorProduct:
    """A MatMul on tensor cores, whose operands are of `dtype`."""

    stage: Stage
    rows: tuple[Symbol, ...]
    columns: tuple[Symbol, ...]
    dtype: DType
    tiling: Tiling


@dataclass(frozen=True)
class TensorAttention:
    """Attention on tensor cores, over so many `keys` at a time."""

    stage: Stage
    term: Attend
    dtype: DType
    keys: int


Schedule: TypeAlias = Walk | Rows | Swept | Transposition | Product | TensorProduct | TensorAttention


def threads_of(schedule: Schedule) -> int:
    """In each of its blocks."""
    if isinstance(schedule, TensorProduct):
        return WARP * math.prod(schedule.tiling.warps)
    return ATTENTION_THREADS if isinstance(schedule, TensorAttention) else THREADS


def is_light(stage: Stage) -> bool:
    """Whether a thread may hold many copies of its epilogue."""
    return len(set(stage.terms).difference(subterms(stage.reduces))) <= LIGHT_TERMS


def can_join(stage: Stage) -> bool:
    """Whether the stage may be fused row by row with others: it may if it needs no tile."""
    return _tiled(stage) is None


def choose_schedules(groups: Sequence[Group]) -> Iterator[Schedule]:
    for group in groups:
        if isinstance(term := group.stages[0].stores[0].value, Attend):
            dtype, (stage,) = operand_type(term.args[:3]), group.stages
            yield TensorAttention(
                stage, term, dtype, attention_keys(dtype, _size(term.binds[1:]), _size(stage.axes[1:]))
            )
        elif sweep := group.sweep:
            size = sum(bounds(x.size)[1] * x.dtype.size + ACCESS_BYTES for x in sweep.private)
            yield Swept(sweep, tuple(_walk(x, None, THREADS) for x in group.stages), size <= SWEEP_BYTES)
        elif rows := _rows(group):
            yield rows
        else:
            yield from (_tiled(stage) or _walk(stage, None, THREADS) for stage in group.stages)


def _size(axes: Iterable[Symbol]) -> int:
    return math.prod(typical(extent(along)) for along in axes)


def _power_of_two_above(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _team(steps: int) -> int:
    """The threads that share this many steps: at least a warp if it can be filled, to coalesce loads."""
    wanted = _power_of_two_above(steps)
    return min(max(wanted // STEPS, min(wanted, WARP)), THREADS)


def _rows(group: Group) -> Rows | None:
    if (row := group.row) is None:
        return None
    steps = max(
        _size([*stage.axes[1:], *_reduced(stage)]) // _vector(stage, row)[1] for stage in group.stages
    )
    team = _team(steps)
    if _size([row]) < ENOUGH_BLOCKS // 2 and steps > THREADS * STEPS**2:
        return None  # a few long rows would leave most of the GPU idle
    each = sum(bounds(x.size // extent(row))[1] * x.dtype.size + ACCESS_BYTES for x in group.private)
    private = group.private if each * (THREADS // team) <= PRIVATE_BYTES else ()
    return Rows(row, team, tuple(_walk(stage, row, team) for stage in group.stages), private)


def _reduced(stage: Stage) -> tuple[Symbol, ...]:
    return stage.reduces[0].binds if len(stage.reduces) == 1 else ()


def _vector(stage: Stage, row: Symbol | None) -> tuple[Symbol | None, int]:
    """The axis that neighbouring threads follow, and lanes that divide it, so that no vector is partial."""
    if (vector := stage.vector) is None or vector == row:
        return None, 1
    sizes = [x.buffer.dtype.size for x in stage.accesses if slope(x.offset, vector) != 0]
    held = max(term.dtype.size for term in stage.terms)
    is_worthwhile = 1 in stage.strides(vector) and len(stage.stores) <= LIGHT_TERMS // 2
    most = (
        min(ACCESS_BYTES // max(sizes, default=4), 2 * ACCESS_BYTES // max(held, 4)) if is_worthwhile else 1
    )
    count: Dim = next(
        (r.dims[r.binds.index(vector)] for r in stage.reduces if vector in r.binds), extent(vector)
    )
    return vector, next(n for n in (8, 4, 2, 1) if n <= most and exact_quotient(count, n) is not None)


def _walk(stage: Stage, row: Symbol | None, team: int) -> Walk:
    vector, lanes = _vector(stage, row)
    length = _size(_reduced(stage))
    if vector in _reduced(stage):
        return Walk(stage, vector, lanes, min(_team(length // lanes), team))
    # In a column reduction, threads share a sum only if there are too few sums to occupy them all.
    sums = _power_of_two_above(_size(along for along in stage.axes if along != row) // lanes)
    is_alone = row or stage.sweep  # the team does all of the stage
    spare = (team if is_alone else 2 * ENOUGH_BLOCKS * THREADS) // sums
    columns = min(sums, WARP if is_alone else max(sums // (2 * ENOUGH_BLOCKS), MIN_COLUMNS), WARP)
    split = min(spare, team // columns, _power_of_two_above(length) // STEPS)
    return Walk(stage, vector, lanes, 1 if stage.ordered else max(split, 1))


def _tiled(stage: Stage) -> TensorProduct | Product | Transposition | None:
    if (vector := stage.vector) is None or len(stage.tileable) < len(stage.axes):
        return None
    products = (_product(stage, along) for along in (vector, *reversed(stage.axes)))
    return next(filter(None, products), None) or _transposition(stage, vector)


def _product(stage: Stage, vector: Symbol) -> TensorProduct | Product | None:
    reuse = stage.contraction_along(vector)
    if reuse is None or stage.dots or min(_size(reuse.rows), _size(reuse.columns)) < MIN_SIDE:
        return None
    rows, columns = reuse.rows, tuple(sorted(reuse.columns, key=lambda along: along == vector))
    if stage.reduces[0].dtype is DType.FLOAT32:
        return _tensor_product(stage, rows, columns)
    sizes = _size(rows), _size(columns)
    tiles = math.prod(-(-size // (4 * SIDE)) for size in sizes) * _size(stage.axes) // math.prod(sizes)
    return Product(stage, rows, columns, 4 if min(sizes) > 2 * SIDE and tiles >= ENOUGH_BLOCKS else 2, 16)


def _tensor_product(stage: Stage, rows: tuple[Symbol, ...], columns: tuple[Symbol, ...]) -> TensorProduct:
    if slope(stage.stores[0].offset, rows[-1]) == 1:  # the epilogue's vectors lie along the columns
        rows, columns = columns, rows
    (total,) = stage.reduces
    dtype, sizes = operand_type(total.args[0].args), (_size(rows), _size(columns))
    tiling = choose_tiling(dtype, _size(stage.axes) // math.prod(sizes), *sizes)
    return TensorProduct(stage, rows, columns, dtype, tiling)


def _transposition(stage: Stage, vector: Symbol) -> Transposition | None:
    across = transposed_axis(stage, vector)
    if across is None or min(_size([vector]), _size([across])) < MIN_SIDE:
        return None
    loads = [
        load
        for load in stage.loads
        if slope(load.offset, across) == 1
        and slope(load.offset, vector) not in (0, 1)
        and all(symbol in stage.axes for symbol in load.symbols if isinstance(symbol, Axis))
    ]
    return Transposition(stage, vector, across, tuple(loads[:MAX_TRANSPOSED])) if loads else None
