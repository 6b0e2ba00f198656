"""Turning a plan that launches scopes into one that launches their kernels."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from farm.ir.canonical import Binding
from farm.runtime.plan import Launch, Plan, Routine


def bind(launch: Launch, kernel: str, binding: Binding) -> Launch:
    """The same work as a launch of `kernel`, with the arguments in its order."""
    return replace(
        launch,
        kernel=kernel,
        inputs=tuple(launch.inputs[n] for n in binding.inputs),
        outputs=tuple(launch.outputs[n] for n in binding.outputs),
        dims=tuple(launch.dims[n] for n in binding.symbols),
    )


def link(plan: Plan, kernels: Mapping[str, tuple[str, Binding]]) -> Plan:
    """`kernels` gives the kernel's hash and the binding for each scope's hash."""

    def linked(routine: Routine) -> Routine:
        bound = (bind(x, *kernels[x.kernel]) if isinstance(x, Launch) else x for x in routine.instructions)
        return replace(routine, instructions=tuple(bound))

    return replace(plan, init=linked(plan.init), main=linked(plan.main))
