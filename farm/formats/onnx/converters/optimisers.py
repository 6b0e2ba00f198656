"""The optimisers of the domain `ai.onnx.preview.training`. Each takes one step on any number of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from farm import ops
from farm.errors import FarmError
from farm.formats.converters import Converters
from farm.formats.onnx.call import Call, Table
from farm.ir import DType, Node

CONVERTERS: Table = Converters()

_DOMAIN = "ai.onnx.preview.training"


def _scalars(*operands: Node) -> list[Node]:
    return [ops.cast(ops.reshape(x, ()), DType.FLOAT64) for x in operands]


def _each(call: Call, tensors: Sequence[Node], kinds: int, step: Callable[..., Sequence[Node]]) -> list[Node]:
    """Apply `step` to each tensor, its gradient and its states. Operands and results are listed by kind."""
    count, rest = divmod(len(tensors), kinds)
    if rest or not count:
        raise FarmError(f"after the rate and the step count it takes sets of {kinds}, not {len(tensors)}")
    results = []
    for x, gradient, *states in (tensors[n::count] for n in range(count)):
        ops.common_dtype((x.type,), ops.FLOATS)
        results.append(step(x, x * call.real("norm_coefficient", 0.0) + gradient, *states))
    return [x for kind in zip(*results, strict=True) for x in kind]


@CONVERTERS.add(f"{_DOMAIN}.Adagrad")
def adagrad(call: Call, rate: Node, steps: Node, *tensors: Node) -> list[Node]:
    rate, steps = _scalars(rate, steps)
    rate /= 1 + steps * call.real("decay_factor", 0.0)

    def step(x: Node, gradient: Node, squares: Node) -> Sequence[Node]:
        squares += gradient * gradient
        scale = ops.Sqrt(squares) + call.real("epsilon", 1e-6)
        return x - ops.cast(rate, x.dtype) * gradient / scale, squares

    return _each(call, tensors, 3, step)


@CONVERTERS.add(f"{_DOMAIN}.Momentum")
def momentum(call: Call, rate: Node, steps: Node, *tensors: Node) -> list[Node]:
    rate, steps = _scalars(rate, steps)
    alpha, beta = call.real("alpha"), ops.where(steps > 0, ops.like(call.real("beta"), rate), 1)
    looks_ahead = call.choice("mode", "standard", "nesterov") == "nesterov"

    def step(x: Node, gradient: Node, velocity: Node) -> Sequence[Node]:
        velocity = velocity * alpha + ops.cast(beta, x.dtype) * gradient
        direction = gradient + velocity * alpha if looks_ahead else velocity
        return x - ops.cast(rate, x.dtype) * direction, velocity

    return _each(call, tensors, 3, step)


@CONVERTERS.add(f"{_DOMAIN}.Adam")
def adam(call: Call, rate: Node, steps: Node, *tensors: Node) -> list[Node]:
    rate, steps = _scalars(rate, steps)
    alpha, beta = call.real("alpha", 0.9), call.real("beta", 0.999)
    first, second = (1 - ops.Pow(ops.like(decay, steps), steps) for decay in (alpha, beta))
    rate = ops.where(steps > 0, rate * ops.Sqrt(second) / first, rate)

    def step(x: Node, gradient: Node, mean: Node, squares: Node) -> Sequence[Node]:
        mean = mean * alpha + gradient * (1 - alpha)
        squares = squares * beta + gradient * gradient * (1 - beta)
        x -= ops.cast(rate, x.dtype) * mean / (ops.Sqrt(squares) + call.real("epsilon", 1e-6))
        return x * (1 - call.real("norm_coefficient_post", 0.0)), mean, squares

    return _each(call, tensors, 4, step)
