"""Messages about sizes, whose numbers only a run knows."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec


def filled(template: str, sizes: Iterable[object]) -> str:
    """The text with each "{}" replaced by the next size."""
    first, *rest = template.split("{}")
    return first + "".join(f"{size}{text}" for size, text in zip(sizes, rest, strict=False))


class Reason(msgspec.Struct, frozen=True):
    """Why a graph's inputs must have related sizes: a node needs the first two of `dims` to be equal."""

    node: str
    problem: str  # a template for `dims`
    dims: tuple[int | str, ...]  # formulas over `a0`, `a1`...
    axes: tuple[tuple[str, int], ...]  # the input and the axis that each of those stands for
