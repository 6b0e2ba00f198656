"""Arithmetic that is a short formula over the primitives."""

from __future__ import annotations

from farm.ir import Node
from farm.ops.build import cast, where, widen
from farm.ops.elementwise import Floor, Rem


def sign(x: Node) -> Node:
    """-1 or 1 by the sign of `x`. A zero or a NaN is returned as it is."""
    return where(x > 0, 1, where(x < 0, -cast(x < 0, x.dtype), x))


def floor_modulo(a: Node, b: Node) -> Node:
    """The remainder with the divisor's sign."""
    rest = Rem(a, b)
    return where(_signs_differ(rest, b), rest + b, rest)


def floor_divide(a: Node, b: Node) -> Node:
    if a.dtype.is_float:
        return cast(Floor(widen(a) / widen(b)), a.dtype)
    return a / b - cast(_signs_differ(Rem(a, b), b), a.dtype)


def _signs_differ(a: Node, b: Node) -> Node:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))
