"""Writing an output over an input, without losing old values that a stage still needs.

`x = Scatter(x, i, rows)` lowers to a stage that copies `x`, and one that writes the rows. In place, the first
would store what is there already, so it is dropped and only the rows are touched.

`x = Reverse(x)` cannot run in place: it would read elements that it has already written. So it goes through
a temporary, which is copied over `x` at the end.
"""

from __future__ import annotations

from dataclasses import replace

from farm import ops
from farm.compiler.loops.lower import flat_axis
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.terms import Buffer, Load, Store
from farm.ir import Graph, Node

UPDATES = ops.Scatter | ops.UpdateSlice  # these copy their first operand, and then write some of it


def copy(source: Buffer, target: Buffer) -> Stage:
    axes, flat = flat_axis("i", target.size)
    return Stage(axes, (Store(target, flat, Load(source.dtype.computed, source, dims=(flat,))),))


def read_before_updates(graph: Graph) -> set[Node]:
    """The indices and rows of scatters that come from an overwritten input. They must be stored first."""
    stale = {graph.inputs[target] for _, target in graph.aliases}
    for node in graph.nodes:
        if not stale.isdisjoint(node.inputs):
            stale.add(node)
    scatters = (node for node in graph.nodes if isinstance(node.op, UPDATES))
    return {x for node in scatters for x in node.inputs[1:] if x in stale}


def write_in_place(stages: list[Stage], output: Buffer) -> list[Stage]:
    """The stages, changed so that they are right when `output` lies over the input that it overwrites."""
    kept = (tuple(store for store in stage.stores if not _changes_nothing(store, output)) for stage in stages)
    trimmed = [replace(stage, stores=stores) for stage, stores in zip(stages, kept, strict=True) if stores]
    if _is_safe(trimmed, output):
        return trimmed
    spare = Buffer(f"new_{output.memory}", output.dtype, output.size)

    def redirected(stage: Stage) -> Stage:
        stage = stage.rewrite(
            lambda t: replace(t, buffer=spare) if isinstance(t, Load) and t.buffer == output else t
        )
        return replace(
            stage, stores=tuple(replace(s, buffer=spare) if s.buffer == output else s for s in stage.stores)
        )

    return [*map(redirected, stages), copy(spare, output)]


def _changes_nothing(store: Store, output: Buffer) -> bool:
    value = store.value
    is_copy = store.buffer == output and isinstance(value, Load) and value.buffer.memory == output.memory
    return is_copy and value.dims == (store.offset,)


def _is_safe(stages: list[Stage], output: Buffer) -> bool:
    """Whether no old value is read after it has been overwritten.

    The first stage that writes may read the element that it replaces. No later one may read the input.
    """
    first = next((n for n, stage in enumerate(stages) if output in stage.writes), None)
    if first is None:
        return True
    writer, old = stages[first], output.overwrites
    replaced = {(store.offset,) for store in writer.stores if store.buffer == output}
    reads_ahead = any(load.dims not in replaced for load in writer.loads if load.buffer == old)
    beside = [stage for stage in stages if writer.sweep and stage.sweep is writer.sweep]  # in other tasks
    return not reads_ahead and not any(old in stage.reads for stage in (*beside, *stages[first + 1 :]))
