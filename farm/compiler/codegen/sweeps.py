"""The loops of a sweep, which are the same on every back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.memory import Memory
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.stage import Stage, Sweep
from farm.compiler.loops.terms import extent
from farm.ir import Dim, Symbol


def emit_sweep(
    sweep: Sweep,
    stages: Sequence[Stage],
    memory: Memory,
    task: Dim,
    emit: Callable[[int, list[Value]], list[Value]],
    carried: list[Value],
    also_writes: Iterable[Hashable] = (),
) -> list[Value]:
    """Emit one task. `emit` writes the stage with a given number, and threads `carried` through it."""
    for along, position in zip(sweep.axes, unravel(task, list(map(extent, sweep.axes))), strict=True):
        memory.values[along] = memory.index(position)
    repeated = [n for n, stage in enumerate(stages) if stage.repeats]
    for n in range(repeated[0] if repeated else len(stages)):
        carried = emit(n, carried)
    if (blocks := sweep.blocks) is None:
        return carried
    first, stop = (memory.load(blocks.limits, n, (), ()) for n in range(2))
    writes = [*(buffer.memory for n in repeated for buffer in stages[n].writes), *also_writes]
    with memory.function.loop((stop - first + (blocks.size - 1)) / blocks.size, carried, writes) as loop:
        start = memory.values[blocks.start] = first + loop.counter * blocks.size
        if isinstance(blocks.length, Symbol):
            memory.values[blocks.length] = (stop - start).intrinsic("smin", blocks.size)
        for n in repeated:
            loop.carried = emit(n, loop.carried)
    carried = loop.carried
    for n in range(repeated[-1] + 1, len(stages)):
        carried = emit(n, carried)
    return carried
