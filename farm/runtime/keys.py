"""How artifacts are named, by clients and farms alike."""

from __future__ import annotations

from farm.runtime.plan import Launch, Plan
from farm.runtime.targets import VARIANTS, target_named, variants_of

RUNNER = "runner"  # stands for a kernel's hash in the key of each CPU target's plan runner

ArtifactKey = tuple[str, str]  # a kernel's hash and a target


def runners(*targets: str) -> list[ArtifactKey]:
    """The keys of these targets' runners. Python launches a GPU's kernels, and a variant needs none."""
    return [(RUNNER, x) for x in dict.fromkeys(targets) if x not in VARIANTS and not target_named(x).is_gpu]


def needed_artifacts(plan: Plan, target: str, host: str) -> dict[ArtifactKey, tuple[str, ...]]:
    """What a linked plan needs, each with the user's names for the nodes of one launch of it."""
    needed: dict[ArtifactKey, tuple[str, ...]] = {}
    for routine, where in ((plan.main, target), (plan.init, host)):
        for launch in routine.launches:
            needed.setdefault((launch.kernel, where), launch.nodes)
    return dict.fromkeys(runners(target, *(where for _, where in needed)), ()) | needed


def variant_keys(launch: Launch, target: str) -> list[ArtifactKey]:
    """The keys of the variants that speed up a launch on this target, best first."""
    return [(launch.kernel, x.name) for x in variants_of(target)] if launch.has_variants is True else []


def variant_artifacts(plan: Plan, target: str) -> dict[ArtifactKey, tuple[str, ...]]:
    """What a linked plan gains from but can run without, in the form of `needed_artifacts`."""
    found: dict[ArtifactKey, tuple[str, ...]] = {}
    for launch in plan.main.launches:
        for key in variant_keys(launch, target):
            found.setdefault(key, launch.nodes)
    return found
