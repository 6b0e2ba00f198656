"""How a client and a farm of different releases agree, through two HTTP headers.

`Farm-Protocol: WIRE.ABI` has the versions of the messages and of the CPU calling convention. A farm accepts
any that it reads, and repeats the client's value in its reply, since a client of release 0.1 insists on that.

`Farm-Understands: plan/1 plan/2 plan/state` lists the versions and features that a client reads. A farm sends
nothing else, and takes a client that lists nothing for one of release 0.1.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from farm.errors import FarmError
from farm.protocol.messages import Outcome, Report
from farm.runtime import abi, plan
from farm.versions import Format

PROTOCOL_HEADER, UNDERSTANDS_HEADER = "Farm-Protocol", "Farm-Understands"
# The messages only gain optional fields, so every version is read by the same classes.
WIRE = Format("protocol", {1: None})
PROTOCOL = f"{WIRE.newest}.{abi.CONVENTION.newest}"
FIRST_PROTOCOL = "1.1"
_FIRST_UNDERSTOOD = frozenset({"plan/1"})


def mismatch(theirs: str, *, is_client: bool) -> FarmError | None:
    """Why we cannot work with the other end's protocol, if we cannot. `is_client` describes our end."""
    parsed = re.fullmatch(r"([0-9]{1,9})\.([0-9]{1,9})", theirs)
    wire, convention = map(int, parsed.groups()) if parsed else (0, 0)
    if wire in WIRE.readers and convention in abi.CONVENTION.readers:
        return None
    is_newer = (wire, convention) > (WIRE.newest, abi.CONVENTION.newest)
    client, farm = (PROTOCOL, theirs) if is_client else (theirs, PROTOCOL)
    age, remedy = ("old", "upgrade kernel-farm") if is_newer == is_client else ("new", "upgrade the farm")
    return FarmError(
        f"this client is too {age} for the farm: its protocol is {client}, and the farm's {farm}", hint=remedy
    )


def explained(refusal: FarmError) -> FarmError:
    """A farm's refusal, in the user's terms if it comes from an option that the farm predates."""
    if "unknown field `exact`" not in refusal.message:
        return refusal
    problem, hint = "the farm is too old to build with `exact`", "upgrade the farm, or unset FARM_URL"
    return FarmError(problem, source=refusal.source, hint=hint)


def agreed(asked: str | None) -> str:
    """The protocol of a farm's reply: the request's if the farm speaks it, and otherwise the farm's own."""
    asked = asked or FIRST_PROTOCOL
    return PROTOCOL if mismatch(asked, is_client=False) else asked


def understood() -> str:
    """What this release sends as `Farm-Understands`."""
    formats: dict[str, Format[Any]] = {"plan": plan.FORMAT}
    return " ".join(f"{name}/{x}" for name, each in formats.items() for x in (*each.readers, *each.features))


def for_client(report: Report, understands: Collection[str]) -> Report:
    """The report, with an error in place of each plan that the client cannot read."""
    known = _FIRST_UNDERSTOOD.union(understands)

    def checked(outcome: Outcome) -> Outcome:
        needs = (outcome.plan.version, *outcome.plan.requires) if outcome.plan else ()
        if not (lacking := [name for x in needs if (name := f"plan/{x}") not in known]):
            return outcome
        error = FarmError(
            f"this client is too old for its plan, which needs {', '.join(lacking)}",
            hint="upgrade kernel-farm",
        )
        return Outcome(outcome.kernels, error=error.fields())

    return replace(report, outcomes=list(map(checked, report.outcomes)))
