"""Explanations, as a farm sends them to a client."""

from __future__ import annotations

from typing import Literal, TypeAlias

import msgspec

from farm.errors import FarmError

PREFIX_PATTERN = "^[0-9a-f]{6,64}$"

View: TypeAlias = Literal["json", "schedule", "ir", "assembly"]
Aspect: TypeAlias = Literal["dimension", "constant", "dtype", "attribute", "structure", "target", "compiler"]
State: TypeAlias = Literal["cached", "absent", "evicted", "queued", "failed to build", "failed verification"]


class Unexplainable(FarmError):
    """The fault is in what was asked, and not in the farm."""


class Build(msgspec.Struct, frozen=True):
    """An artifact without its code."""

    kernel: str
    target: str
    compiler: str
    schedule: str  # empty for the default
    digest: str
    size: int
    passed: bool | None  # None until it is verified
    fault: str | None
    builder: str
    build_seconds: float
    built_at: float
    used_at: float


class Difference(msgspec.Struct, frozen=True):
    aspect: Aspect
    here: str
    there: str  # in the nearest kernel
    place: str = ""


class Finding(msgspec.Struct, frozen=True):
    """A kernel's state for a target, and how it differs from the nearest that was cached before it."""

    kernel: str
    target: str
    state: State
    fault: str | None = None
    served: Build | None = None
    nearest: str | None = None
    differences: list[Difference] = []


class KernelDetails(msgspec.Struct, frozen=True):
    finding: Finding
    formula: list[str]
    builds: list[Build]  # for every target, compiler and schedule, newest first
    compiler: str  # the farm's present one
    text: str | None = None  # the view that was asked for


class Scope(msgspec.Struct, frozen=True):
    nodes: list[str]  # the user's names
    ops: list[str]
    results: list[str]  # their types
    boundary: str  # why it ends where it does
    runs_once: bool  # it prepares weights
    inputs: list[str]  # those of the graph's that it reads
    reads: list[int]  # the scopes whose results it reads, by position
    finding: int  # a position in `findings`
    variants: list[int] = []  # the positions of the findings for its kernel's variants


class Explanation(msgspec.Struct, frozen=True):
    """Scopes are in the order that they run in. The last findings are for the runner of plans."""

    scopes: list[Scope]
    findings: list[Finding]
    compiler: str
    only_in_other: list[str] = []  # kernels, if it is compared with another graph
