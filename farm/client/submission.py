"""Sending variants to a farm, and making bundles of what comes back."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from farm.client.inputs import Variant
from farm.errors import FarmError, contained, located, printable
from farm.protocol.messages import (
    MAX_DETAILS,
    Artifact,
    Entry,
    Farm,
    Listing,
    Outcome,
    Progress,
    Report,
    Request,
    Unread,
    Watch,
)
from farm.runtime.abi import CONVENTION
from farm.runtime.bundle import Bundle, Provenance
from farm.runtime.code import Code
from farm.runtime.keys import RUNNER, ArtifactKey, needed_artifacts, variant_artifacts
from farm.runtime.plan import Plan, Routine
from farm.runtime.targets import cpu_model, runnable_targets, target_named
from farm.runtime.weights import initialise

_NUMBERS = re.compile(r"(?:-?\d[\d.e+-]{0,24},?\s+){8,}-?\d[\d.e+-]*")
_ERROR_CHARACTERS = 2000
_SHOW_SECONDS = 0.2
_QUIET_SECONDS = 4  # before we say why a batch is not moving
_LOST = FarmError("one of its artifacts is damaged or has left the cache", hint="submit it again")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiled:
    """What the farm has for one variant."""

    variant: Variant
    outcomes: Mapping[str, Outcome]  # by target
    host: str  # the target that its init plan was built for
    abi: int  # the version of its artifacts' calling convention
    listed: Mapping[ArtifactKey, Artifact] = field(default_factory=dict)  # these say what variants there are

    @property
    def is_complete(self) -> bool:
        return all(outcome.plan for outcome in self.outcomes.values())

    def error(self, target: str) -> FarmError | None:
        fields = self.outcomes[target].error
        if fields is None:
            return None
        error = FarmError(**fields)
        error.source = error.source or self.variant.path
        return error

    def artifact_keys(self) -> set[ArtifactKey]:
        needed = {key for target, plan in self._plans() for key in needed_artifacts(plan, target, self.host)}
        return needed | self._cpu_variants()

    def _plans(self) -> list[tuple[str, Plan]]:
        return [(target, outcome.plan) for target, outcome in self.outcomes.items() if outcome.plan]

    def _cpu_variants(self) -> set[ArtifactKey]:
        keys = (key for target, plan in self._plans() for key in variant_artifacts(plan, target))
        return {key for key in keys if key in self.listed}

    def bundle(self, artifacts: Mapping[ArtifactKey, bytes]) -> Bundle:
        """Run the init plan over the variant's weights."""
        wanted = self.artifact_keys()

        def code(routine: Routine, target: str) -> Code:
            keys = ((launch.kernel, target) for launch in routine.launches)
            kernels = {key[0]: artifacts[key] for key in keys if key in wanted}
            # Code from a newer farm also follows the newest convention that this release knows.
            return Code(artifacts.get((RUNNER, target), b""), kernels, min(self.abi, CONVENTION.newest))

        with located(source=self.variant.path), contained():
            for target in self.outcomes:
                if error := self.error(target):
                    raise error
            plan = next(iter(self.outcomes.values())).plan  # all targets share one
            if plan is None or not self.is_complete or not wanted <= artifacts.keys():
                raise FarmError(**_LOST.fields())
            host = target_named(self.host)
            if plan.init.instructions and host not in runnable_targets():
                raise FarmError(
                    f"the kernels that prepare its weights were built for {host.name}, which this CPU lacks",
                    hint="submit it from this machine",
                )
            init = code(plan.init, host.name) if plan.init.instructions else Code(b"", {})
            try:
                weights = initialise(plan, self.variant.weight, host, init)
            finally:
                self.variant.source = None
            targets = [*self.outcomes, *sorted({target for _, target in self._cpu_variants()})]
            codes = {x: code(plan.main, x) for x in targets}
            provenance = {x: self.provenance(x, codes[x].kernels) for x in targets}
            return Bundle(self.variant.signature, plan, weights, codes, provenance=provenance)

    def provenance(self, target: str, kernels: Iterable[str]) -> Provenance:
        listed = [self.listed[kernel, target] for kernel in kernels]
        return Provenance(sum(bool(x.verified) for x in listed), sum(bool(x.schedule) for x in listed))


def submit(
    farm: Farm,
    variants: Sequence[Variant],
    targets: Sequence[str],
    *,
    verify: bool,
    cpu: str | None = None,
    tune_seconds: float = 0,
    detached: bool = False,
) -> str:
    """Start building whatever is missing, and give the batch's id. `cpu` defaults to this machine's model."""
    batch = os.urandom(6).hex()
    request = msgspec.structs.replace(
        request_for(variants, targets, cpu, verify=verify),
        tune_seconds=tune_seconds,
        unread=[_unread(x, x.error) for x in variants if x.error],
    )
    farm.submit(batch, request, detached=detached)
    return batch


def _name(variant: Variant) -> str:
    return os.fsencode(variant.path or variant.title or "(in memory)").decode(errors="replace")


def _unread(variant: Variant, error: FarmError) -> Unread:
    """A library's text is cut off, and so is any list of numbers longer than a shape: they may be weights."""

    def sent(text: str) -> str:
        return printable(_NUMBERS.sub("...", text[: 2 * _ERROR_CHARACTERS]))[:_ERROR_CHARACTERS]

    message = re.sub(r"(?s)(internal error: \w+).*", r"\1", error.message)
    place, hint = (x and sent(x) for x in (error.place, error.hint))
    return Unread(_name(variant), sent(message), place, list(map(sent, error.details[:MAX_DETAILS])), hint)


def wait(
    farm: Farm, batch: str, show: Callable[[Progress], None] | None = None, timeout: float = math.inf
) -> Progress:
    """Wait for a batch to end, and report once each reason that holds it up."""
    said: set[str] = set()

    def watch(progress: Progress) -> None:
        for reason in sorted(set(progress.waiting) - said):
            _log.warning("batch %s is waiting: %s", batch, reason)
        said.update(progress.waiting)
        if show:
            show(progress)

    if show:
        show(*farm.status(batch))
    return farm.wait(batch, Watch(watch, _SHOW_SECONDS if show else _QUIET_SECONDS), timeout)


def final_report(farm: Farm, ended: Progress) -> Report:
    """The report of a batch that has ended, in which each entry has a plan or an error."""
    report = farm.report(ended.batch)
    error = FarmError(f"batch {ended.batch} was cancelled") if ended.state == "cancelled" else _LOST
    outcomes = [x if x.plan or x.error else Outcome(x.kernels, error=error.fields()) for x in report.outcomes]
    return msgspec.structs.replace(report, outcomes=outcomes)


def look_up(
    farm: Farm, variants: Sequence[Variant], targets: Sequence[str], cpu: str | None = None
) -> Report:
    request = request_for(variants, targets, cpu)
    return farm.cached(request) or farm.resolve(request)


def in_place_of_a_batch(
    farm: Farm,
    variants: Sequence[Variant],
    targets: Sequence[str],
    cpu: str | None = None,
    *,
    verify: bool,
    refusal: FarmError,
) -> Report:
    """The cache's report, for a home that has refused to store a batch. A miss raises that `refusal`."""
    report = look_up(farm, variants, targets, cpu)
    if not report.is_complete:
        refusal.details += ["not all of its kernels are cached"]
    elif verify and report.counts.unverified:
        refusal.details += ["its kernels are cached, but not all are verified"]
    else:
        return report
    raise refusal


def download(farm: Farm, report: Report, compiled: Iterable[Compiled]) -> dict[ArtifactKey, bytes]:
    """Those of a report's artifacts that these bundles need."""
    keys = {key for each in compiled if each.is_complete for key in each.artifact_keys()}
    listing = report.listing
    return farm.download(Listing(listing.compiler, [x for x in listing.artifacts if x.key in keys]))


def collect(
    farm: Farm, batch: str, report: Report, compiled: Iterable[Compiled] = ()
) -> dict[ArtifactKey, bytes]:
    """Download what these bundles need, and end the batch's hold on the cache."""
    artifacts = download(farm, report, compiled)
    with suppress(FarmError):  # the hold also ends by itself
        farm.release(batch)
    return artifacts


def request_for(
    variants: Sequence[Variant], targets: Sequence[str], cpu: str | None = None, *, verify: bool = False
) -> Request:
    graphs: dict[bytes, int] = {}
    entries = [
        Entry(
            name=_name(variant),
            graph=graphs.setdefault(variant.document, len(graphs)),
            one_scope=variant.one_scope,
            target=target,
            dims=dict(variant.dims),
        )
        for variant in variants
        if not variant.error
        for target in targets
    ]
    return Request(
        [msgspec.Raw(graph) for graph in graphs],
        entries,
        target_named("host").name,
        verify,
        cpu=cpu or cpu_model(),
        cpu_variants=True,
    )


def match(variants: Sequence[Variant], targets: Sequence[str], report: Report) -> list[Compiled]:
    """Divide a report among the variants that this process made the request from."""
    outcomes, host = iter(report.outcomes), target_named("host").name

    def outcome(variant: Variant) -> Outcome:
        return Outcome([], error=variant.error.fields()) if variant.error else next(outcomes)

    listed = report.listing.by_key
    return [
        Compiled(x, {target: outcome(x) for target in targets}, host, report.abi, listed) for x in variants
    ]
