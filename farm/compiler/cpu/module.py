"""A whole kernel as LLVM IR: a task function for each group, and the entry that runs them in turn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from farm.compiler.codegen.arithmetic import Arithmetic
from farm.compiler.codegen.builder import Function, Value
from farm.compiler.codegen.memory import ZEROS, Memory
from farm.compiler.codegen.scratch import Layout
from farm.compiler.codegen.sweeps import emit_sweep
from farm.compiler.cpu.schedule import Schedule
from farm.compiler.cpu.tiles import Span, StageEmitter
from farm.compiler.loops.groups import Group
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.terms import Guard, extent
from farm.ir import Dim, DType, Symbol
from farm.ir.dims import ceil_divide, minimum, product
from farm.ir.target import Target
from farm.runtime import abi

_I64, _I32, _BYTE = DType.INT64, DType.INT32, DType.UINT8
_FIELDS = {name: n for n, (name, *_) in enumerate(abi.Context._fields_)}
_ATTRIBUTES = 'attributes #0 = { nounwind "prefer-vector-width"="512" }'


@dataclass(frozen=True)
class _Loop:
    """A group, cut into tasks."""

    group: Group
    schedule: Schedule

    @property
    def blocks(self) -> dict[Symbol, int]:
        axes = {along.name: along for along in self.group.stages[0].axes}
        return {axes[name]: block for name, block in self.schedule.blocks.items()}

    @property
    def grid(self) -> list[Dim]:
        if sweep := self.group.sweep:
            return list(map(extent, sweep.axes))
        return [ceil_divide(extent(along), block) for along, block in self.blocks.items()]

    @property
    def private(self) -> Layout:
        row, blocking = self.group.row, self.group.blocking
        if row is None:
            return Layout({buffer: buffer.size for buffer in self.group.private})
        sizes = {buffer: buffer.size // extent(row) * self.blocks[row] for buffer in self.group.private}
        if blocking:
            lines = minimum(self.schedule.lines, extent(blocking.line))
            sizes |= {buffer: sizes[buffer] // extent(blocking.line) * lines for buffer in blocking.private}
        return Layout(sizes)


def emit_module(
    groups: Sequence[Group],
    schedules: Sequence[Schedule],
    symbols: Sequence[Symbol],
    sizes: Guard,
    target: Target,
) -> str:
    """`sizes` are the dimensions that some values of the symbols would make negative."""
    loops = [_Loop(*pair) for pair in zip(groups, schedules, strict=True)]
    # Scratch holds the buffers that pass between groups, and after them each thread's private ones.
    shared = Layout(
        {
            store.buffer: store.buffer.size
            for group in groups
            for stage in group.stages
            for store in stage.stores
            if store.buffer.argument is None and store.buffer not in group.private
        }
    )
    tasks = [_task(n, loop, shared, symbols, target) for n, loop in enumerate(loops)]
    return "\n".join([ZEROS, _entry(loops, shared, symbols, sizes, target), *tasks, _ATTRIBUTES])


def _memory(f: Function, dims: Value, symbols: Sequence[Symbol]) -> Memory:
    memory = Memory(f)
    memory.values.update({symbol: f.field(dims, n, _I64) for n, symbol in enumerate(symbols)})
    return memory


def _entry(
    loops: Sequence[_Loop], shared: Layout, symbols: Sequence[Symbol], sizes: Guard, target: Target
) -> str:
    f = Function(f"i32 @{abi.ENTRY}(ptr %buffers, ptr %dims, ptr %context) #0", target)
    buffers, dims, context = (f.named(name, None) for name in ("%buffers", "%dims", "%context"))
    call = f.here(None, "alloca [3 x ptr]")
    for n, pointer in enumerate((buffers, dims, context)):
        f.effect(f"store {pointer}, {f.offset(call, None, n)}")
    memory = _memory(f, dims, symbols)
    if sizes:
        f.return_if(~memory.holds(sizes), f.constant(abi.Status.NEGATIVE_SIZE, _I32))

    private = memory.index(0)
    for loop in loops:
        private = private.intrinsic("smax", memory.index(loop.private.bytes))
    needed = private * f.field(context, _FIELDS["threads"], _I64) + memory.index(shared.bytes)
    f.effect(f"store {needed}, {f.offset(context, _I64, _FIELDS['scratch_needed'])}")
    f.return_if(
        needed > f.field(context, _FIELDS["scratch_size"], _I64), f.constant(abi.Status.NEEDS_SCRATCH, _I32)
    )

    status = f.constant(abi.Status.OK, _I32)
    for n, loop in enumerate(loops):
        if (count := product(loop.grid)) == 1:
            status |= f.here(_I32, f"call i32 @task{n}({call}, i64 0, i64 0)")
        else:
            parallel = f.field(context, _FIELDS["parallel"], None)
            status |= f.here(
                _I32, f"call i32 {parallel.text}({context}, ptr @task{n}, {call}, {memory.index(count)})"
            )
    return f.finish(status)


def _task(n: int, loop: _Loop, shared: Layout, symbols: Sequence[Symbol], target: Target) -> str:
    f = Function(f"internal i32 @task{n}(ptr %call, i64 %task, i64 %thread) #0", target)
    buffers, dims, context = (f.field(f.named("%call", None), n, None) for n in range(3))
    memory, group, private = _memory(f, dims, symbols), loop.group, loop.private

    spans: dict[Symbol, Span] = {}
    task = memory.bind(f.named("%task", _I64), product(loop.grid) - 1)
    cuts = zip(loop.blocks.items(), loop.grid, unravel(task, loop.grid), strict=True)
    for (along, block), cells, cell in () if group.sweep else cuts:
        start = 0 if cells == 1 else memory.bind(memory.index(cell), cells - 1) * block
        spans[along] = (start, 1 if block == 1 else minimum(block, extent(along) - start))

    scratch = f.field(context, _FIELDS["scratch"], None)
    own = f.offset(
        scratch, _BYTE, f.named("%thread", _I64) * memory.index(private.bytes) + memory.index(shared.bytes)
    )
    for stage in group.stages:
        for buffer in (x.buffer for x in (*stage.accesses, *stage.prefetches)):
            if buffer.argument is not None:
                memory.bases[buffer] = (f.field(buffers, buffer.argument, None), 0)
            elif buffer in shared.offsets:
                memory.bases[buffer] = (f.offset(scratch, _BYTE, memory.index(shared.offsets[buffer])), 0)
            else:
                first = spans[group.row][0] * (buffer.size // extent(group.row)) if group.row else 0
                memory.bases[buffer] = (f.offset(own, _BYTE, memory.index(private.offsets[buffer])), first)

    table = f.field(context, _FIELDS["math"], None)
    arithmetic = Arithmetic(lambda name: f.field(table, abi.MATH_FUNCTIONS.index(name), None))
    emitters = [
        StageEmitter(stage, tiling, memory, arithmetic)
        for stage, tiling in zip(group.stages, loop.schedule.tilings, strict=True)
    ]
    failed = f.constant(0, DType.BOOL)
    if group.sweep:
        [failed] = emit_sweep(
            group.sweep,
            group.stages,
            memory,
            task,
            lambda k, x: [emitters[k].emit({}, *x)],
            lambda k, term: emitters[k].scalar(term),
            [failed],
        )
    else:
        for emitter in emitters[: group.blocking.first if group.blocking else None]:
            failed = emitter.emit(spans, failed)
    if group.blocking:
        failed = _emit_row_blocks(loop, emitters[group.blocking.first :], memory, spans, failed)
    return f.finish(failed.select(f.constant(abi.Status.INDEX_OUT_OF_RANGE, _I32), abi.Status.OK))


def _emit_row_blocks(
    loop: _Loop, emitters: Sequence[StageEmitter], memory: Memory, spans: Mapping[Symbol, Span], failed: Value
) -> Value:
    f, group, lines = memory.function, loop.group, loop.schedule.lines
    assert group.row and group.blocking
    line = group.blocking.line
    trips = ceil_divide(extent(line), lines)
    writes = [buffer.memory for stage in group.stages[group.blocking.first :] for buffer in stage.writes]
    with f.loop(memory.index(trips), [failed], writes) as steps:
        start = memory.bind(steps.counter, trips - 1) * lines
        for buffer in group.blocking.private:
            pointer, first = memory.bases[buffer]
            memory.bases[buffer] = pointer, first + start * (buffer.size // extent(group.row) // extent(line))
        spans = {**spans, line: (start, minimum(lines, extent(line) - start))}
        for emitter in emitters:
            steps.carried = [emitter.emit(spans, steps.carried[0])]
    return steps.carried[0]
