"""How artifacts are named, by clients and farms alike."""

from __future__ import annotations

from farm.runtime.plan import Plan
from farm.runtime.targets import target_named

RUNNER = "runner"  # stands for a kernel's hash in the key of each CPU target's plan runner

ArtifactKey = tuple[str, str]  # a kernel's hash and a target


def runners(*targets: str) -> list[ArtifactKey]:
    """The keys of these targets' runners. A GPU has none, since Python launches its kernels."""
    return [(RUNNER, target) for target in dict.fromkeys(targets) if not target_named(target).is_gpu]


def needed_artifacts(plan: Plan, target: str, host: str) -> dict[ArtifactKey, tuple[str, ...]]:
    """What a linked plan needs, each with the user's names for the nodes of one launch of it."""
    needed: dict[ArtifactKey, tuple[str, ...]] = {}
    for routine, where in ((plan.main, target), (plan.init, host)):
        for launch in routine.launches:
            needed.setdefault((launch.kernel, where), launch.nodes)
    return dict.fromkeys(runners(target, *(where for _, where in needed)), ()) | needed
