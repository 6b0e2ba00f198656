"""The pipeline from a kernel's graph to its stages: materialise, lower, fuse loops, then reshape them.

A Softmax lowers to four stages, one for each materialised node. The second and the third visit the same
elements, so they are fused:

    m = ReduceMax(x)             m = ReduceMax(x)
    e = Exp(x - m)               s = 1 / ReduceSum(Exp(x - m)), storing e at each step of the sum
    s = 1 / ReduceSum(e)         y = e * s
    y = e * s

Then `in_place` handles the outputs that alias inputs, and `axes` reshapes each stage's loops.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from farm import ops
from farm.compiler.loops import attention
from farm.compiler.loops.axes import block_reduction, join_short_rows, merge_rows, split_axes
from farm.compiler.loops.in_place import UPDATES, copy, read_before_updates, write_in_place
from farm.compiler.loops.lower import Lowering
from farm.compiler.loops.materialise import materialised_nodes
from farm.compiler.loops.matmuls import Prepared
from farm.compiler.loops.stage import Stage
from farm.compiler.loops.strides import leading_axes
from farm.compiler.loops.terms import Buffer, Guard, Load, Term, extent, unproved
from farm.compiler.loops.writes import write_stages
from farm.ir import Dim, Graph, Node
from farm.ir.dims import product
from farm.ir.target import Target

MAX_TERMS = 200  # LLVM's time grows faster than a loop body does
MAX_FUSED_DEPTH = 100  # the emitter recurses, and takes four of Python's frames for each term
MAX_DISTANCE = 32  # between stages that are joined, which keeps the search linear


def arguments(graph: Graph) -> list[Buffer]:
    packed = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Unpack)}
    inputs = [
        Buffer(f"arg{n}", x.dtype, x.type.size, n, panel_rows=x.shape[-2] if x in packed else 0)
        for n, x in enumerate(graph.parameters)
    ]
    overwritten = {len(inputs) + output: inputs[target] for output, target in graph.aliases}
    outputs = enumerate(graph.outputs, len(inputs))
    return inputs + [Buffer(f"arg{n}", x.dtype, x.type.size, n, overwritten.get(n)) for n, x in outputs]


def open_sizes(graph: Graph) -> Guard:
    """The dimensions that some values of the symbols would make negative."""
    return unproved(dim for node in graph.nodes for dim in node.shape)


def make_stages(graph: Graph, target: Target) -> list[Stage]:
    """The kernel's stages, in order."""
    stages = _without_dead_stores(_fuse_loops(_without_dead_stores(list(_lower(graph, target)))))
    stages = _decode_last(stages)
    outputs = arguments(graph)[len(graph.parameters) :]
    for output, _ in graph.aliases:
        stages = write_in_place(stages, outputs[output])
    return [
        part
        for n, stage in enumerate(stages)
        for part in ([stage] if stage.sweep else _reshape_loops(stage, f"partials{n}"))
    ]


def _reshape_loops(stage: Stage, partials: str) -> list[Stage]:
    return block_reduction(join_short_rows(merge_rows(split_axes(stage))), partials)


def _lower(graph: Graph, target: Target) -> Iterator[Stage]:
    passed = arguments(graph)
    prepared = Prepared(graph, target)
    graph = prepared.graph
    outputs = list(zip(graph.outputs, passed[len(graph.parameters) :], strict=True))
    # Where a tensor is several arguments, the first holds it and the others are copies.
    buffers = dict(reversed([*zip(graph.parameters, passed, strict=False), *outputs]))
    required = (
        read_before_updates(graph) | attention.destinations(graph) | prepared.copies | prepared.by_panel
    )
    stored = materialised_nodes(graph, required)
    _write_straight_to_outputs(graph, stored, buffers)
    lowering = Lowering(graph, buffers)
    for n, node in enumerate(graph.nodes):
        if node not in stored or node.type.size == 0:
            continue
        dtype = node.dtype if node in prepared.narrow else node.dtype.computed
        buffer = buffers.get(node) or Buffer(
            f"temporary{n}", dtype, node.type.size, is_by_panel=node in prepared.by_panel
        )
        yield from write_stages(node, buffer, lowering, target)
        buffers[node] = buffer
    yield from (copy(buffers[node], to) for node, to in outputs if buffers[node] != to and to.size != 0)


def _write_straight_to_outputs(graph: Graph, stored: set[Node], buffers: dict[Node, Buffer]) -> None:
    """Give an output's buffer to a materialised node that the output only reshapes, or scatters into."""
    for node in reversed(graph.nodes):
        if node in buffers and node.inputs and (x := node.inputs[0]) in stored and x not in buffers:
            if isinstance(node.op, ops.Reshape):
                buffers[x] = buffers[node]
                stored.remove(node)
            elif isinstance(node.op, UPDATES) and isinstance(x.op, UPDATES) and graph.is_read_once(x):
                buffers[x] = buffers[node]


def _fuse_loops(stages: list[Stage]) -> list[Stage]:
    """Fuse the stages that loop over the same data, so that it is read once."""
    merged: list[Stage] = []
    for stage in stages:
        for n in reversed(range(len(merged))[-MAX_DISTANCE:]):
            if joined := _fused(merged[n], stage):
                merged[n] = joined
                break
            if merged[n].writes & (stage.reads | stage.writes):
                merged.append(stage)
                break
        else:
            merged.append(stage)
    return merged


def _decode_last(stages: list[Stage]) -> list[Stage]:
    """Move each stage that decodes panels to just before their reader, so that the two can form a group."""
    ordered: list[Stage] = []
    for stage in stages:
        if panels := {buffer for buffer in stage.reads if buffer.is_by_panel}:
            ordered.sort(key=lambda earlier: earlier.writes == panels)
        ordered.append(stage)
    return ordered


def _without_dead_stores(stages: list[Stage]) -> list[Stage]:
    """The stages, less their stores to temporaries that no later stage reads."""
    kept: list[Stage] = []
    read: set[Buffer] = set()
    for stage in reversed(stages):
        read.update(stage.sweep.private if stage.sweep else ())  # an earlier stage may read these again
        if stores := tuple(s for s in stage.stores if s.buffer.argument is not None or s.buffer in read):
            kept.append(replace(stage, stores=stores))
            read |= kept[-1].reads
    return kept[::-1]


def _fused(first: Stage, second: Stage) -> Stage | None:
    if not second.reads & (first.reads | first.writes) or len({*first.terms, *second.terms}) > MAX_TERMS:
        return None
    if (first.reduces and second.reduces) or any(x.ordered or x.sweep for x in (first, second)):
        return None
    if first.axes != second.axes:
        if (position := _visited_once(first, second)) is None:
            return None
        first = first.reindex({first.axes[0]: position}, second.axes)
    values: Mapping[tuple[Buffer, tuple[Dim, ...]], Term] = {
        (store.buffer, (store.offset,)): store.value for store in first.stores if store.width == 1
    }
    passed = (load for load in second.loads if load.buffer in first.writes)
    if any(load.width > 1 or (load.buffer, load.dims) not in values for load in passed):
        return None
    second = second.rewrite(lambda t: values.get((t.buffer, t.dims), t) if isinstance(t, Load) else t)
    joined = Stage(second.axes, first.stores + second.stores)
    return joined if len(joined.reduces) <= 1 and joined.depth <= MAX_FUSED_DEPTH else None


def _visited_once(plain: Stage, reducing: Stage) -> Dim | None:
    """`plain`'s one axis as an index over `reducing`'s loops, if they visit each point exactly once."""
    if plain.reduces or len(plain.axes) != 1 or len(reducing.reduces) != 1:
        return None
    size = extent(plain.axes[0])
    if size != product(map(extent, (*reducing.axes, *reducing.reduces[0].binds))):
        return None
    in_step = {x.buffer for x in plain.accesses if x.offset == plain.axes[0]}
    split = split_axes(reducing)
    axes = (*split.axes, *split.reduces[0].binds)
    for load, plainly in zip(reducing.loads, split.loads, strict=True):
        if load.buffer in in_step and len(leading_axes(plainly.offset, size, axes)) == len(axes):
            return load.offset
    return None
