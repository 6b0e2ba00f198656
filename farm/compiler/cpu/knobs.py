"""Knobs: the choices that a tuner may make for each stage, and the text that stores them.

Any setting gives correct code, and none names a loop. So a setting suits other shapes, and later compilers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_type_hints

import msgspec

from farm.errors import FarmError


class StaleSchedule(FarmError):
    """A stored schedule does not fit this compiler, or this kernel."""


class Knobs(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One stage's knobs, the most promising first. Each lists the values to try; 0 or "" is "by rule"."""

    width: Annotated[int, (4, 3, 2, 1, 6, 8)] = 0  # vectors in a tile
    height: Annotated[int, (14, 8, 6, 4, 3, 2)] = 0  # the most rows in a MatMul's tile
    depth: Annotated[int, (1, 2, 4, 8)] = 0  # steps of a MatMul's sum in one trip of its loop
    # What follows a MatMul's sums, such as requantising, is a loop over the tile's rows or a copy for each.
    epilogue: Annotated[str, ("rolled", "unrolled")] = ""
    prefetch: Annotated[bool, (False,)] = True
    # The bytes of a MatMul's left operand that one task multiplies by each panel.
    operand_bytes: Annotated[int, (1 << 18, 1 << 19, 1 << 16, 1 << 22)] = 1 << 20
    # From this size of result on, a MatMul prefetches what its epilogue reads and writes.
    far_bytes: Annotated[int, (0, 1 << 40)] = 1 << 19
    lanes: Annotated[int, (16, 8, 4)] = 0
    # The bytes of rows in a fused task, which should stay in cache. A group's first stage decides.
    row_bytes: Annotated[int, (1 << 12, 1 << 16)] = 1 << 14
    # A task's size in scalar instructions. It takes microseconds, and dispatching it far less.
    task_work: Annotated[int, (1 << 19, 1 << 15)] = 1 << 17


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    version: Literal[1]
    stages: list[Knobs]


def choices() -> dict[str, tuple[Any, ...]]:
    """Every value of every knob, the default first."""
    hints = get_type_hints(Knobs, include_extras=True)
    return {name: (getattr(Knobs(), name), *hints[name].__metadata__[0]) for name in Knobs.__struct_fields__}


def encode_knobs(stages: Sequence[Knobs]) -> str:
    """Canonical: equal settings give equal text, and the default's is empty."""
    if all(knobs == Knobs() for knobs in stages):
        return ""
    return msgspec.json.encode(_Stored(1, list(stages)), order="sorted").decode()


def decode_knobs(schedule: str, count: int) -> list[Knobs]:
    """The knobs for each of `count` stages."""
    if not schedule:
        return [Knobs()] * count
    try:
        stages = msgspec.json.decode(schedule, type=_Stored).stages
    except msgspec.DecodeError as error:
        raise StaleSchedule(f"the schedule cannot be read: {error}") from None
    if len(stages) != count:
        raise StaleSchedule(f"the schedule is for {len(stages)} stages, but the kernel has {count}")
    for name, values in choices().items():
        for knobs in stages:
            if (value := getattr(knobs, name)) not in values:
                raise StaleSchedule(f"the schedule sets {name} to {value}, which is not one of {values}")
    return stages
