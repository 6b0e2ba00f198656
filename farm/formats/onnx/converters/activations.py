"""Activations that an op names in an attribute, as an LSTM or a fused convolution does."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from farm import ops
from farm.errors import FarmError
from farm.ir import Node

Activation = Callable[[Node], Node]


def clipped(x: Node, low: float, high: float) -> Node:
    return ops.Minimum(ops.Maximum(x, ops.like(low, x)), ops.like(high, x))


def _elu(x: Node, alpha: float) -> Node:
    return ops.where(x < 0, ops.Expm1(x) * alpha, x)


# Each activation's formula, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Node], tuple[float, ...]]] = {
    "relu": (lambda x: ops.Maximum(x, ops.like(0, x)), ()),
    "tanh": (ops.Tanh, ()),
    "sigmoid": (ops.Sigmoid(), ()),
    "softsign": (ops.Softsign(), ()),
    "softplus": (ops.Softplus(), ()),
    "leakyrelu": (lambda x, a: ops.where(x < 0, x * a, x), (0.01,)),
    "thresholdedrelu": (lambda x, a: ops.where(x > a, x, 0), (1.0,)),
    "elu": (_elu, (1.0,)),
    "selu": (lambda x, a, b: _elu(x, a) * b, (1.6732632, 1.050701)),
    "affine": (lambda x, a, b: x * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda x, a, b: ops.Tanh(x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda x, a, b: clipped(x * a + b, 0, 1), (0.2, 0.5)),
    "hardswish": (lambda x: x * clipped(x * (1 / 6) + 0.5, 0, 1), ()),
    "clip": (clipped, (-math.inf, math.inf)),
}


def activation(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """The activation of this name. It takes the next of `alphas` and of `betas` if it needs them."""
    if name.lower() not in _ACTIVATIONS:
        raise FarmError(f"the activation {name!r} is not supported")
    formula, defaults = _ACTIVATIONS[name.lower()]
    arguments = list(map(next, (alphas, betas), defaults))
    return lambda x: formula(x, *arguments)
