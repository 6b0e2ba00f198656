"""Which other kernels' winners a search tries first."""

from __future__ import annotations

import math
from collections.abc import Sequence

import msgspec

from farm.ir import document
from farm.models.cache.schedules import Kinship

SEEDS = 4


def family(kernel: bytes) -> str:
    """Names a kernel's structure without its sizes: what won for one member is worth trying on another."""
    described = msgspec.json.decode(kernel, type=document.Document)
    types = [tensor.dtype for tensor in (*described.input_desc, *described.weight_desc)]
    wiring = [(op.name, op.inputs) for op in described.op_desc]
    return document.digest(msgspec.json.encode([types, wiring, described.output_desc]))[:16]


def seeds_for(kernel: Kinship, winners: Sequence[tuple[Kinship, str]]) -> list[str]:
    """The winners of the kernel's possible predecessors, and then those of its nearest relatives.

    A release that changes a kernel's ops gives it another key and another family, but usually leaves its
    arguments alone. So a winner of another family with the same sizes may be this kernel's former winner.
    """
    sizes = sorted(kernel.sizes)
    relatives = [(x.sizes, schedule) for x, schedule in winners if x.family == kernel.family]
    others = [schedule for x, schedule in winners if x.family != kernel.family and sorted(x.sizes) == sizes]
    return [*list(dict.fromkeys(others))[:SEEDS], *_nearest(kernel.sizes, relatives)]


def _nearest(sizes: Sequence[int], winners: Sequence[tuple[Sequence[int], str]]) -> list[str]:
    """The schedules of the kernels whose sizes differ from these by the smallest factors."""

    def distance(theirs: Sequence[int]) -> float:
        return sum(abs(math.log1p(a) - math.log1p(b)) for a, b in zip(sizes, theirs, strict=False))

    ranked = sorted((distance(theirs), schedule) for theirs, schedule in winners)
    return list(dict.fromkeys(schedule for _, schedule in ranked))[:SEEDS]
