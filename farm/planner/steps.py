"""A graph's scopes as steps that read and write tensors, and which of those tensors lie in its outputs.

An output that aliases an input is written straight into that input's memory, so its step must come after
every other reader of the old value. In

    y = Exp(count);  count <- count + 1

the Exp runs first. If no such order exists, as when two inputs swap, the new value goes to a temporary, and
is copied over the input later.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from farm import ops
from farm.ir import Graph, Node, Parameter, Pattern, parameter
from farm.ir.node import Part
from farm.planner.scopes import Boundary
from farm.planner.split import split
from farm.runtime.plan import Buffer


@dataclass(frozen=True)
class Step:
    """A scope or a control op, and the tensors in whose memory its operands and its results lie."""

    work: Graph | Node
    reads: Sequence[Node]
    written: Sequence[Node]
    reason: Boundary


def copy_of(tensor: Node) -> Graph:
    flat = parameter(tensor.type.with_shape([tensor.type.size]))
    return Graph((flat,), (flat,))


def _copy_step(tensor: Node) -> Step:
    copy = copy_of(tensor)
    return Step(copy, [tensor], copy.outputs, Boundary.COPY)


def make_steps(graph: Graph, outputs: Sequence[Buffer], fuse: bool) -> tuple[list[Step], dict[Node, Buffer]]:
    """The steps in order, and the tensors that are written to `outputs`."""
    steps = []
    owners: dict[Node, Node] = {}  # a reshape shares its operand's memory
    results: dict[Node, list[Node]] = {}
    for scope in split(graph, fuse=fuse):
        node = scope.outputs[-1]
        if isinstance(node.op, Part):
            owners[node] = results[node.inputs[0]][node.op.index]
        elif node.op.pattern is Pattern.CONTROL:
            results[node] = ops.parts(node)
            steps.append(Step(node, [owners.get(x, x) for x in node.inputs], results[node], scope.reason))
        elif scope.only_reshapes:
            owners[node] = owners.get(scope.operands[0], scope.operands[0])
        else:
            reads = [owners.get(x, x) for x in scope.operands]
            steps.append(Step(scope.body.extract(scope.outputs), reads, scope.outputs, scope.reason))

    targets = {output: graph.inputs[target] for output, target in graph.aliases}
    positions: dict[Node, int] = {}
    for n, output in enumerate(graph.outputs):
        tensor = owners.get(output, output)
        if tensor is targets.get(n):
            continue  # the input keeps its value
        if tensor in positions or isinstance(tensor.op, Parameter | Part):  # it lies elsewhere already
            steps.append(_copy_step(tensor))
            [tensor] = steps[-1].written
        positions[tensor] = n
    overwrites = {tensor: targets[n] for tensor, n in positions.items() if n in targets}
    if overwrites:
        order = _Order(steps, overwrites)
        steps = list(order)
        positions = {order.copies.get(tensor, tensor): n for tensor, n in positions.items()}
    return steps, {tensor: outputs[n] for tensor, n in positions.items()}


class _Order:
    """The steps in their given order, except that one which overwrites an input waits for its readers."""

    def __init__(self, steps: Sequence[Step], overwrites: dict[Node, Node]) -> None:
        self.copies: dict[Node, Node] = {}  # for each tensor that could not be written in place
        self._steps, self._overwrites = list(steps), dict(overwrites)
        self._unread = Counter(x for step in steps for x in step.reads)
        self._followers: dict[int, list[int]] = defaultdict(list)
        self._unmet: Counter[int] = Counter()
        writers: dict[Node, int] = {}
        control: list[int] = []  # the latest control op, which may give later steps their sizes
        for n, step in enumerate(steps):
            for earlier in {*control, *(writers[x] for x in step.reads if x in writers)}:
                self._follow(earlier, n)
            writers |= dict.fromkeys(step.written, n)
            control = [n] if isinstance(step.work, Node) else control

    def _follow(self, earlier: int, later: int) -> None:
        self._followers[earlier].append(later)
        self._unmet[later] += 1

    def __iter__(self) -> Iterator[Step]:
        ready = [n for n in range(len(self._steps)) if not self._unmet[n]]
        waiting: dict[Node, tuple[int, Node]] = {}  # for an input's readers: a step, and what it would write
        while ready or waiting:
            if ready:
                n = heapq.heappop(ready)
            else:  # every remaining reader needs what a waiting step writes
                n, tensor = waiting.pop(min(waiting, key=lambda old: waiting[old][0]))
                self._write_by_copy(n, tensor)
            step = self._steps[n]
            if blocked := next((x for x in step.written if self._would_clobber(step, x)), None):
                waiting[self._overwrites[blocked]] = n, blocked
                continue
            yield step
            self._unread.subtract(step.reads)
            self._unmet.subtract(self._followers[n])
            woken = [waiting.pop(x)[0] for x in step.reads if x in waiting]
            for later in (*woken, *(m for m in self._followers[n] if not self._unmet[m])):
                heapq.heappush(ready, later)

    def _would_clobber(self, step: Step, tensor: Node) -> bool:
        """The step itself may read the old value, as one operand: its kernel orders that read."""
        old = self._overwrites.get(tensor)
        return old is not None and self._unread[old] > (old in step.reads)

    def _write_by_copy(self, writer: int, tensor: Node) -> None:
        self._follow(writer, len(self._steps))
        self._steps.append(_copy_step(tensor))
        [copy] = self._steps[-1].written
        self.copies[tensor], self._overwrites[copy] = copy, self._overwrites.pop(tensor)
