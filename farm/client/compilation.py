"""From one input to its bundle, when none is prepared."""

from __future__ import annotations

from collections.abc import Sequence

from farm.client import submission
from farm.client.connection import on_farm
from farm.client.inputs import Variant, check_dim_names
from farm.client.prepared import Prepared
from farm.errors import Unwritable
from farm.formats import Dims, Options
from farm.protocol.messages import Farm, Report, by_hash
from farm.runtime.bundle import Bundle
from farm.runtime.keys import ArtifactKey


def compile_input(
    input: object,
    dims: Dims,
    options: Options,
    targets: Sequence[str],
    prepared: Prepared,
    *,
    verify: bool,
    local_fallback: bool,
) -> Bundle:
    variant = Variant.read(input, dims, options)
    if variant.error:
        raise variant.error
    check_dim_names([variant], dims)
    data_files = variant.source.data_files if variant.source else ()
    request = by_hash(submission.request_for([variant], targets, verify=verify))

    def fetch(farm: Farm) -> tuple[Report, dict[ArtifactKey, bytes]]:
        if report := farm.cached(request):
            artifacts = farm.download(report.listing)
            if len(artifacts) == len(report.listing.artifacts):  # or a batch must make the rest again
                return report, artifacts
        try:
            batch = submission.submit(farm, [variant], targets, verify=verify)
        except Unwritable:
            if not (report := submission.in_place_of_a_batch(farm, [variant], targets, verify=verify)):
                raise
            return report, farm.download(report.listing)
        report = submission.final_report(farm, submission.wait(farm, batch))
        return report, submission.collect(farm, batch, report, submission.match([variant], targets, report))

    def build(farm: Farm) -> Bundle:
        report, artifacts = fetch(farm)
        [compiled] = submission.match([variant], targets, report)
        bundle = compiled.bundle(artifacts)
        prepared.keep(bundle, request, report, data_files, farm.cached)
        return bundle

    return on_farm(build, local_fallback=local_fallback)
