"""From one input to its bundle, when none is prepared."""

from __future__ import annotations

from collections.abc import Sequence

from farm.client import submission
from farm.client.connection import is_remote, on_farm
from farm.client.inputs import Variant, check_dim_names
from farm.client.prepared import Prepared
from farm.errors import Unwritable
from farm.formats import DEFAULTS, Dims, Options, Source
from farm.protocol.messages import Farm, Report, by_hash
from farm.runtime.bundle import Bundle
from farm.runtime.keys import ArtifactKey
from farm.runtime.targets import target_named


def compile_input(
    farm: Farm,
    input: object,
    dims: Dims,
    options: Options,
    targets: Sequence[str],
    prepared: Prepared,
    *,
    verify: bool,
) -> Bundle:
    variant = Variant.read(input, dims, options)
    if variant.error:
        raise variant.error
    check_dim_names([variant], dims)
    data_files = variant.source.data_files if variant.source else {}
    request = by_hash(submission.request_for([variant], targets, verify=verify))
    report = cached = farm.cached(request)
    artifacts = farm.download(report.listing) if report else {}
    if not report or len(artifacts) < len(report.listing.artifacts):
        report, artifacts = _build(farm, variant, targets, verify=verify)
    [compiled] = submission.match([variant], targets, report)
    bundle = compiled.bundle(artifacts)
    has_answered = is_remote() and report is cached  # which saves the farm a second request
    prepared.keep(bundle, request, report, data_files, (lambda _: cached) if has_answered else farm.cached)
    return bundle


def compile_source(source: Source, *, verify: bool, local_fallback: bool) -> Bundle:
    """A graph that has been read already, for this machine. Its bundle is not kept."""
    targets, prepared = [target_named("host").name], Prepared(source, ())
    return on_farm(
        lambda farm: compile_input(farm, source, {}, DEFAULTS, targets, prepared, verify=verify),
        local_fallback=local_fallback,
    )


def _build(
    farm: Farm, variant: Variant, targets: Sequence[str], *, verify: bool
) -> tuple[Report, dict[ArtifactKey, bytes]]:
    try:
        batch = submission.submit(farm, [variant], targets, verify=verify)
    except Unwritable as refusal:
        report = submission.in_place_of_a_batch(farm, [variant], targets, verify=verify, refusal=refusal)
        return report, farm.download(report.listing)
    report = submission.final_report(farm, submission.wait(farm, batch))
    return report, submission.collect(farm, batch, report, submission.match([variant], targets, report))
