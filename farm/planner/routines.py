"""Writing a graph as instructions: a launch for each scope, and jumps around the bodies of control ops.

`y = Switch(i, [Exp(x), Neg(x)])` becomes the following. A *cell* is a buffer that is sized during the run.

            Jump to other, unless i == 0
            Reserve cell 0;  Launch Exp(x) into it;  Jump to end
    other:  Reserve cell 0;  Launch Neg(x) into it;  Jump to end
    end:    Launch a copy of cell 0 into y
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import msgspec

from farm import ops
from farm.errors import FarmError
from farm.ir import Dim, DType, Graph, Node, Symbol, document
from farm.ir.canonical import canonicalise
from farm.ir.dim_text import dim_text
from farm.ir.dims import at_most, product, substitute, symbols_of
from farm.ir.node import Part
from farm.ops.cost import flops, traffic
from farm.ops.simplify import simplify
from farm.planner.arena import assign_slots
from farm.planner.link import bind
from farm.planner.names import names_in
from farm.planner.polymorphism import widely_sliced, with_symbolic_sizes, with_symbolic_starts
from farm.planner.scopes import Boundary
from farm.planner.steps import Step, copy_of, make_steps
from farm.runtime.plan import (
    Assign,
    Buffer,
    DimText,
    Instruction,
    Jump,
    Label,
    Launch,
    Load,
    Require,
    Reserve,
    Routine,
    Space,
    Swap,
    Tensor,
)

MAX_BODY_BYTES = 1 << 20  # of a tensor that a branch or a loop keeps in the arena


@dataclass(frozen=True)
class Launched:
    """The details of a launch that `farm explain` shows, and that the plan does not store."""

    launch: Launch
    scope: Graph
    operands: Sequence[Node]  # the scope's parameters, in the order of the launch's inputs
    reason: Boundary
    runs_once: bool


def _with_aliases(scope: Graph, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> Graph:
    """The scope, with an alias for each output that has the same buffer as an input."""
    aliases = {n: inputs.index(buffer) for n, buffer in enumerate(outputs) if buffer in inputs}
    shaped = (
        ops.reshape(x, scope.inputs[aliases[n]].shape) if n in aliases else x
        for n, x in enumerate(scope.outputs)
    )
    return replace(scope, outputs=tuple(shaped), aliases=tuple(aliases.items())) if aliases else scope


class Writer:
    """Writes one routine over the plan's numbered symbols, and adds the scopes it launches to `scopes`."""

    def __init__(
        self,
        symbols: Sequence[Symbol],
        given: Iterable[Symbol],
        scopes: dict[str, bytes],
        *,
        fuse: bool,
        runs_once: bool = False,
        observe: Callable[[Launched], None] | None = None,
    ) -> None:
        """The values of the `given` symbols are known before the routine starts."""
        self._numbered = {s: Symbol(f"s{n}", s.low, s.high) for n, s in enumerate(symbols)}
        self._given = frozenset(given)
        self._known = set(self._given)
        self._scopes, self._fuse, self._runs_once, self._observe = scopes, fuse, runs_once, observe
        self._instructions: list[Instruction] = []
        self._arena: list[Dim] = []
        self._cells, self._labels = count(), count()

    def routine(self) -> Routine:
        return Routine(tuple(self._instructions), self._dims(self._arena))

    def tensor(self, node: Node) -> Tensor:
        return Tensor(node.dtype, self._dims(node.shape))

    def has_known_shape(self, node: Node) -> bool:
        """Whether its shape is known before the routine starts."""
        return self._given.issuperset(symbols_of(node.shape))

    def cell(self) -> Buffer:
        return Buffer(Space.CELL, next(self._cells))

    def launch(
        self,
        scope: Graph,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        reason: Boundary,
        sliced: Collection[Node] = (),
    ) -> None:
        """`sliced` are the scope's parameters of which many scopes take a slice."""
        sizes: Mapping[Symbol, Dim]
        if sliced:
            general, sizes = with_symbolic_starts(scope, sliced)
        else:
            general, sizes = with_symbolic_sizes(scope) if self._runs_once else (scope, {})
        canonical, binding = canonicalise(general)
        data = document.encode(canonical)
        key = document.digest(data)
        self._scopes[key] = data
        for node, buffer in zip(scope.outputs, outputs, strict=True):
            if buffer.space is Space.CELL:
                self._emit(Reserve(buffer, self._dim(node.type.bytes)))
        costs = self._dim(flops(scope)), self._dim(traffic(scope))
        dims = self._dims(sizes.get(symbol, symbol) for symbol in general.symbols)
        launch = Launch(key, tuple(inputs), tuple(outputs), dims, names_in(scope), *costs)
        if not self._runs_once and any(map(ops.multiplies_bytes, scope.nodes)):
            launch = msgspec.structs.replace(launch, has_variants=True)
        self._emit(launch := bind(launch, key, binding))
        if self._observe:
            operands = [scope.parameters[n] for n in binding.inputs]
            self._observe(Launched(launch, scope, operands, reason, self._runs_once))

    def in_scopes(
        self, graph: Graph, parameters: Sequence[Buffer], outputs: Sequence[Buffer], *, is_body: bool = False
    ) -> None:
        steps, buffers = make_steps(graph, outputs, self._fuse)
        buffers |= zip(graph.parameters, parameters, strict=True)
        buffers |= self._place(steps, buffers, is_body)
        wide = widely_sliced(graph)
        for step in steps:
            reads, written = ([buffers[x] for x in tensors] for tensors in (step.reads, step.written))
            match step.work:
                case Graph() as scope:
                    sliced = {x for x, read in zip(scope.parameters, step.reads, strict=True) if read in wide}
                    self.launch(_with_aliases(scope, reads, written), reads, written, step.reason, sliced)
                case Node(op=ops.Match(dim=dim)) as node:
                    self._match(node, dim, reads[0])
                case Node(op=ops.Declare(dim=dim, size=size)) as node:
                    self._unify(node, [(dim, size)], self._known)
                case Node(op=ops.Switch() as switch) as node:
                    self._switch(node, switch, reads, written)
                case Node(op=ops.Loop() as loop) as node:
                    self._loop(node, loop, reads, written)

    def with_shortcut(
        self, graph: Graph, ones: Sequence[Symbol], parameters: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> None:
        """Write the graph twice: for the runs in which these symbols are all 1, and for the others."""
        general, end, known = next(self._labels), next(self._labels), set(self._known)
        test = Buffer(Space.ARENA, len(self._arena))
        self._arena.append(DType.INT64.size)
        self.launch(Graph((), (ops.DimValue(product(ones))(),)), [], [test], Boundary.CONTROL)
        self._emit(Jump(general, (test, 1)))
        self.in_scopes(simplify(graph.substitute(dict.fromkeys(ones, 1))), parameters, outputs)
        self._emit(Jump(end), Label(general))
        self._known = known
        self.in_scopes(graph, parameters, outputs)
        self._emit(Label(end))

    def _place(self, steps: Sequence[Step], placed: Collection[Node], is_body: bool) -> dict[Node, Buffer]:
        """Assign buffers. The arena is laid out before the run, so data-dependent tensors go in cells.

        So do a body's tensors that may be large, as a body that does not run should take no memory.
        """
        uses = [(step.reads, step.written) for step in steps]
        unplaced = [x for step in steps for x in step.written if x not in placed]
        in_arena = {x for x in unplaced if self.has_known_shape(x) and not isinstance(x.op, Part)}
        in_arena -= {x for x in in_arena if is_body and not at_most(x.type.bytes, MAX_BODY_BYTES)}
        slots, sizes = assign_slots(uses, in_arena)
        buffers = {x: Buffer(Space.ARENA, len(self._arena) + slot) for x, slot in slots.items()}
        self._arena += sizes
        slots, sizes = assign_slots(uses, set(unplaced) - in_arena)
        cells = [self.cell() for _ in sizes]
        return buffers | {x: cells[slot] for x, slot in slots.items()}

    def _match(self, node: Node, dim: Dim, size: Buffer) -> None:
        found = Symbol("found", -(2**63))
        self._numbered[found] = Symbol(Load.SYMBOL, found.low)
        self._known.add(found)
        self._emit(Load(size))
        self._unify(node, [(dim, found)], self._known)
        self._known.remove(found)

    def _switch(self, node: Node, op: ops.Switch, reads: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        outside, end = self._known, next(self._labels)
        for number, body in enumerate(op.bodies):
            self._known, following = set(outside), next(self._labels)
            if number < len(op.bodies) - 1:
                self._emit(Jump(following, (reads[0], number)))
            self.in_scopes(body, reads[1:], results, is_body=True)
            self._unify(node, ops.paired_dims(op.shapes, body.outputs), self._known)
            self._emit(Jump(end), Label(following))
        self._emit(Label(end))
        self._known = outside | {dim for shape in op.shapes for dim in shape if isinstance(dim, Symbol)}

    def _loop(self, node: Node, op: ops.Loop, reads: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        """The body reads the state from one set of cells and writes it to another, and then they swap."""
        [body], carried = op.bodies, op.carried
        state, spare = results[:carried], [self.cell() for _ in range(carried)]
        shapes = [x.shape for x in body.inputs[:carried]]
        outside = set(self._known)
        for x, source, cell in zip(node.inputs, reads, state, strict=False):
            self.launch(copy_of(x), [source], [cell], Boundary.COPY)
        starts = ops.paired_dims(shapes, node.inputs[:carried])
        self._unify(node, [*((length, 0) for length in op.lengths), *starts], outside)
        after = set(self._known)

        gathered = list(zip(body.outputs[carried:], op.lengths, results[carried:], strict=True))
        ends = [Buffer(Space.CELL, cell.index, self._dim(n * x.dtype.size)) for x, n, cell in gathered]
        top, end = next(self._labels), next(self._labels)
        self._emit(Label(top), Jump(end, (state[0], 1)))
        self.in_scopes(body, [*state, *reads[carried:]], [*spare, *ends], is_body=True)
        grown = [(length, length + x.type.size) for x, length, _ in gathered]
        self._unify(node, [*grown, *ops.paired_dims(shapes, body.outputs[:carried])], outside)
        self._emit(*(Swap(a.index, b.index) for a, b in zip(state, spare, strict=True)))
        self._emit(Jump(top), Label(end))
        self._known = after

    def _unify(self, node: Node, pairs: Sequence[tuple[Dim, Dim]], fixed: Collection[Symbol]) -> None:
        """Emit the checks and assignments that equate each (declared, found) pair of dimensions.

        Symbols that are not `fixed` are assigned, and all else is checked.
        """
        values = ops.new_values(pairs, fixed)
        limits: list[tuple[Dim, Dim, Dim | None]] = [(x, s.low, s.high) for s, x in values.items()]
        for declared, found in pairs:
            if (expected := substitute(declared, values)) != found:
                limits.append((found, expected, expected))
        names = (node.name,) if node.name else ()
        problem = node.op.problem if isinstance(node.op, ops.Match | ops.Declare) else ""
        shown = self._dims(node.op.shown) if isinstance(node.op, ops.Declare) else msgspec.UNSET
        for found, low, high in limits:
            most = None if high is None else self._dim(high)
            self._emit(
                Require(self._dim(found), self._dim(low), most, names, problem or msgspec.UNSET, shown)
            )
        if values:
            self._emit(Assign({self._numbered[s].name: self._dim(x) for s, x in values.items()}))
            self._known.update(values)

    def _dims(self, dims: Iterable[Dim]) -> tuple[DimText, ...]:
        return tuple(map(self._dim, dims))

    def _dim(self, dim: Dim) -> DimText:
        for symbol in symbols_of([dim]):
            if symbol not in self._known:
                raise FarmError(
                    f'no input has "{symbol}" as a whole dimension, so a run could not tell its value',
                    hint=f"fix it with --dim {symbol}=N",
                )
        return dim_text(substitute(dim, self._numbered))

    def _emit(self, *instructions: Instruction) -> None:
        self._instructions += instructions
