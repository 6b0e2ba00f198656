"""`farm submit`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from farm.cli.dims import parse_dims
from farm.cli.output import show, show_error, show_json, show_note
from farm.cli.results import Ended, conclude, progress_bar
from farm.client import saved_submissions, submission
from farm.client.api import target_names
from farm.client.connection import on_farm
from farm.client.inputs import Variant, bundle_paths, read_variants
from farm.errors import Unwritable
from farm.formats import Options
from farm.ir.lazy import cached_property
from farm.protocol.messages import Farm


@dataclass
class Submission:
    inputs: Sequence[Path]
    targets: Sequence[str]
    dims: Sequence[str]
    options: Options
    verify: bool
    cpu: str
    tune_seconds: float
    local_fallback: bool
    as_json: bool

    def __post_init__(self) -> None:
        self.targets, self._choices = target_names(self.targets), parse_dims(self.dims)

    @cached_property
    def _variants(self) -> list[Variant]:
        return read_variants(self.inputs, self._choices, self.options)

    @cached_property
    def _bundles(self) -> list[Path]:
        return bundle_paths(self.inputs, self._variants, self._choices)

    def _send(self, farm: Farm, *, detached: bool) -> str:
        batch = submission.submit(
            farm,
            self._variants,
            self.targets,
            verify=self.verify,
            cpu=self.cpu,
            tune_seconds=self.tune_seconds,
            detached=detached,
        )
        saved_submissions.write(batch, self._variants, self._bundles)
        return batch

    def _from_cache(self, farm: Farm, refusal: Unwritable, *, downloads: bool) -> Ended:
        if self.tune_seconds:
            raise refusal
        variants, targets = self._variants, self.targets
        report = submission.in_place_of_a_batch(
            farm, variants, targets, self.cpu, verify=self.verify, refusal=refusal
        )
        compiled = submission.match(variants, targets, report)
        artifacts = submission.download(farm, report, compiled if downloads else ())
        return Ended(None, report, compiled, artifacts, self.verify, tune=False)

    def leave(self) -> int:
        """Submit, and print the batch's id."""
        errors = [variant.error for variant in self._variants if variant.error]
        for error in errors:
            show_error(error)
        batch = on_farm(lambda farm: self._send(farm, detached=True), local_fallback=self.local_fallback)
        if self.as_json:
            graphs = len(self._variants) - len(errors)
            show_json({"batch": batch, "graphs": graphs, "errors": [str(error) for error in errors]})
        else:
            show(batch)
        return int(bool(errors))

    def finish(self, output: Path | None) -> int:
        """Submit, wait, and write the bundles if there is a folder for them."""
        start = time.perf_counter()
        with progress_bar() as bar:
            variants = self._variants

            def build(farm: Farm) -> Ended:
                try:
                    batch = self._send(farm, detached=False)
                except Unwritable as refusal:
                    return self._from_cache(farm, refusal, downloads=bool(output))
                try:
                    progress = submission.wait(farm, batch, bar)
                except KeyboardInterrupt:
                    show_note(
                        f"`farm wait {batch}` sees the batch through, and `farm cancel {batch}` ends it"
                    )
                    raise
                report = submission.final_report(farm, progress)
                compiled = submission.match(variants, self.targets, report)
                artifacts = submission.collect(farm, progress.batch, report, compiled if output else ())
                return Ended(progress, report, compiled, artifacts, self.verify, bool(self.tune_seconds))

            ended = on_farm(build, local_fallback=self.local_fallback)
        bundles = [output / path for path in self._bundles] if output else None
        return conclude(ended, bundles, start, as_json=self.as_json)
