"""The loops of a sweep, which are the same on every back end."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import groupby

from farm.compiler.codegen.builder import Value
from farm.compiler.codegen.memory import Memory
from farm.compiler.loops.lower import unravel
from farm.compiler.loops.stage import Stage, Sweep
from farm.compiler.loops.terms import Term, extent
from farm.ir import Dim, Symbol


def emit_sweep(
    sweep: Sweep,
    stages: Sequence[Stage],
    memory: Memory,
    task: Dim,
    emit: Callable[[int, list[Value]], list[Value]],
    evaluate: Callable[[int, Term], Value],
    carried: list[Value],
    also_writes: Iterable[Hashable] = (),
) -> list[Value]:
    """Emit one task.

    `emit` writes the stage with a given number, and threads `carried` through it. `evaluate` gives the value
    of a scope that begins with that stage.
    """

    def written(numbers: Iterable[int]) -> list[Hashable]:
        return [*(buffer.memory for n in numbers for buffer in stages[n].writes), *also_writes]

    def emit_scopes(numbers: Iterable[int], carried: list[Value], depth: int = 0) -> list[Value]:
        for scopes, group in groupby(numbers, lambda n: stages[n].within[depth : depth + 1]):
            inside = list(group)
            if not scopes:
                for n in inside:
                    carried = emit(n, carried)
                continue
            [scope] = scopes
            value = evaluate(inside[0], scope.value)
            if scope.is_loop:
                with memory.function.loop(value, carried, written(inside)) as steps:
                    memory.values[scope.symbol] = steps.counter
                    steps.carried = emit_scopes(inside, steps.carried, depth + 1)
                carried = steps.carried
            else:
                memory.values[scope.symbol] = value
                carried = emit_scopes(inside, carried, depth + 1)
        return carried

    for along, position in zip(sweep.axes, unravel(task, list(map(extent, sweep.axes))), strict=True):
        memory.values[along] = memory.index(position)
    repeated = [n for n, stage in enumerate(stages) if stage.repeats]
    carried = emit_scopes(range(repeated[0] if repeated else len(stages)), carried)
    if (blocks := sweep.blocks) is None:
        return carried
    first, stop = (memory.load(blocks.limits, n, (), ()) for n in range(2))
    writes = written(repeated)
    with memory.function.loop((stop - first + (blocks.size - 1)) / blocks.size, carried, writes) as loop:
        start = memory.values[blocks.start] = first + loop.counter * blocks.size
        if isinstance(blocks.length, Symbol):
            memory.values[blocks.length] = (stop - start).intrinsic("smin", blocks.size)
        loop.carried = emit_scopes(repeated, loop.carried)
    return emit_scopes(range(repeated[-1] + 1, len(stages)), loop.carried)
