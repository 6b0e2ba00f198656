"""RNN, GRU and LSTM. The inputs of every step are projected at once, so a step only multiplies the state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from farm import ops
from farm.errors import FarmError
from farm.formats.control_flow import Iteration
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.formats.onnx.converters.activations import Activation, activation, clipped
from farm.formats.onnx.converters.control import repeat
from farm.ir import Dim, DType, Node

CONVERTERS: Table = Converters()

# Multiplies rows by a matrix that has a row for each result. Its first argument is the direction's number.
Product = Callable[[int, Node, Node], Node]
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(call: Call, names: Sequence[str]) -> Iterator[Activation]:
    alphas, betas = (
        iter(call.reals(key) if call.has(key) else ()) for key in ("activation_alpha", "activation_beta")
    )
    return (activation(name, alphas, betas) for name in names)


def _rows(x: Node, start: Dim, count: Dim) -> Node:
    return ops.cut(x, {0: (start, 1, count)})


def _entry(x: Node, n: int) -> Node:
    return ops.reshape(_rows(x, n, 1), x.shape[1:])


def _times(way: int, x: Node, weights: Node) -> Node:
    return ops.MatMul()(x, ops.transpose(weights, (1, 0)))


@dataclass(frozen=True)
class _Cell:
    """One direction's step. It takes the projected input and the state, and gives the next state."""

    call: Call
    kind: str
    times: Callable[[Node, Node], Node]
    recurrence: Node
    bias: Node
    peepholes: Node | None
    activations: list[Activation]

    def __call__(self, x: Node, state: Sequence[Node]) -> list[Node]:
        steps: dict[str, Callable[..., list[Node]]] = {"RNN": self.plain, "GRU": self.gru, "LSTM": self.lstm}
        return steps[self.kind](x, *state)

    def gates(self, x: Node) -> list[Node]:
        size = self.recurrence.shape[1]
        return [ops.cut(x, {1: (n * size, 1, size)}) for n in range(*ops.static(x.shape[1] // size))]

    def activate(self, n: int, x: Node) -> Node:
        if self.call.has("clip"):
            x = clipped(x, -self.call.real("clip"), self.call.real("clip"))
        return self.activations[n](x)

    def recur(self, h: Node, first: int, count: int) -> Node:
        """The hidden state's contribution to `count` gates, starting at gate `first`."""
        weights, bias = (
            _rows(v, first * h.shape[1], count * h.shape[1]) for v in (self.recurrence, self.bias)
        )
        return self.times(h, weights) + bias

    def plain(self, x: Node, h: Node) -> list[Node]:
        return [self.activate(0, x + self.recur(h, 0, 1))]

    def gru(self, x: Node, h: Node) -> list[Node]:
        is_linear = self.call.integer("linear_before_reset", 0)
        fed, held = self.gates(x), self.gates(self.recur(h, 0, 3 if is_linear else 2))
        update, reset = (self.activate(0, fed[n] + held[n]) for n in range(2))
        candidate = self.activate(1, fed[2] + (reset * held[2] if is_linear else self.recur(reset * h, 2, 1)))
        return [(1 - update) * candidate + update * h]

    def lstm(self, x: Node, h: Node, c: Node) -> list[Node]:
        sums = self.gates(x + self.recur(h, 0, 4))

        def gate(n: int, memory: Node) -> Node:
            return self.activate(
                0, sums[n] + memory * self.gates(self.peepholes)[n] if self.peepholes else sums[n]
            )

        admitted = gate(0, c)
        kept = 1 - admitted if self.call.integer("input_forget", 0) else gate(2, c)
        c = kept * c + admitted * self.activate(1, sums[3])
        return [gate(1, c) * self.activations[2](c), c]


def _run(cell: _Cell, inputs: Node, first: list[Node], lengths: Node | None, reverse: bool) -> list[Node]:
    """Run one direction. Returns the stacked outputs of all steps, followed by the final state."""
    steps, batch, _ = inputs.shape
    true = ops.constant(True, DType.BOOL)

    def step(count: Node, state: Sequence[Node]) -> Iteration:
        time = ops.dim_value(steps - 1, DType.INT64) - count if reverse else count
        new = cell(ops.Gather(0, ops.OutOfRange.IGNORE)(inputs, time), state)
        if not lengths:
            return Iteration(true, new, new[:1])
        running = time < ops.reshape(ops.cast(lengths, DType.INT64), (batch, 1))
        kept = [ops.where(running, a, b) for a, b in zip(new, state, strict=True)]
        return Iteration(true, kept, [ops.where(running, new[0], 0)])

    cell.call.builder.keep_outside([inputs])
    *last, outputs = repeat(cell.call, step, ops.dim_value(steps, DType.INT64), true, first)
    return [ops.cut(outputs, {0: (steps - 1, -1, steps)} if reverse else {}), *last]


def _checked(name: str, x: Node, *shape: Dim) -> Node:
    ops.check_shape(x.type, shape, f"{name} is a {x.type}, and must have the shape {list(shape)}")
    return ops.widen(x)


@CONVERTERS.add("RNN", "GRU", "LSTM")
def recurrent(
    call: Call,
    x: Node,
    weights: Node,
    recurrence: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    hidden: Node | None = None,
    memory: Node | None = None,
    peepholes: Node | None = None,
) -> list[Node]:
    optional = bias, lengths, hidden, memory, peepholes
    return layer(call, call.node.op_type, (_times, _times), x, weights, recurrence, optional)


def layer(
    call: Call,
    kind: str,
    products: Sequence[Product],
    x: Node,
    weights: Node,
    recurrence: Node,
    optional: Sequence[Node | None],
) -> list[Node]:
    """An RNN, a GRU or an LSTM. `products` multiply by the weights and by the recurrence."""
    bias, lengths, hidden, memory, peepholes = optional
    gates, defaults, starts = {
        "RNN": (1, ["Tanh"], [hidden]),
        "GRU": (3, ["Sigmoid", "Tanh"], [hidden]),
        "LSTM": (4, ["Sigmoid", "Tanh", "Tanh"], [hidden, memory]),
    }[kind]
    if (direction := call.text("direction", "forward")) not in _REVERSED:
        raise FarmError(f'"direction" is {direction!r}, and must be one of {", ".join(_REVERSED)}')
    if x.rank != 3 or recurrence.rank != 3 or not isinstance(size := recurrence.shape[2], int) or not size:
        raise FarmError("X and R need three axes, and the hidden size must be fixed")
    ways, batch_first = len(_REVERSED[direction]), call.integer("layout", 0)
    names = call.texts("activations", defaults * ways)
    if len(names) < len(defaults) * ways:
        raise FarmError(f"it needs {len(defaults) * ways} activations, not {len(names)}")
    activations = _activations(call, names)

    def swapped(v: Node) -> Node:
        return ops.transpose(v, (1, 0, 2)) if batch_first else v

    def or_zeros(name: str, v: Node | None, *shape: Dim) -> Node:
        return _checked(name, v or ops.broadcast(ops.like(0, x), shape), *shape)

    steps, batch, width = swapped(x).shape
    flat = ops.reshape(ops.widen(swapped(x)), (steps * batch, width))
    weights = _checked("W", weights, ways, gates * size, width)
    recurrence = _checked("R", recurrence, ways, gates * size, size)
    biases = ops.reshape(or_zeros("B", bias, ways, 2 * gates * size), (2 * ways, gates * size))
    peepholes = peepholes and _checked("P", peepholes, ways, 3 * size)
    states = [or_zeros("the first state", v and swapped(v), ways, batch, size) for v in starts]
    runs = []
    for n, reverse in enumerate(_REVERSED[direction]):
        own = [next(activations) for _ in defaults]
        cell = _Cell(
            call,
            kind,
            partial(products[1], n),
            _entry(recurrence, n),
            _entry(biases, 2 * n + 1),
            peepholes and _rows(peepholes, n, 1),
            own,
        )
        inputs = ops.reshape(
            products[0](n, flat, _entry(weights, n)) + _entry(biases, 2 * n), (steps, batch, gates * size)
        )
        runs.append(_run(cell, inputs, [_entry(v, n) for v in states], lengths, reverse))
    outputs, *last = (
        ops.cast(ops.concatenate(0, *(ops.reshape(v, (1, *v.shape)) for v in parts)), x.dtype)
        for parts in zip(*runs, strict=True)
    )
    return [ops.transpose(outputs, (2, 1, 0, 3) if batch_first else (1, 0, 2, 3)), *map(swapped, last)]
