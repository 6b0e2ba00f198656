"""Showing a batch as it runs, and writing and describing its results."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from farm.cli.output import counted, show, show_error, show_json, writing
from farm.cli.tuning import show_tuning
from farm.client.submission import Compiled
from farm.errors import FarmError
from farm.protocol.messages import Counts, Progress, Report
from farm.runtime.keys import ArtifactKey

_BUNDLES_LISTED = 10


class Ended(NamedTuple):
    progress: Progress | None  # None if FARM_HOME could store no batch, and none was needed
    report: Report
    compiled: Sequence[Compiled]
    artifacts: Mapping[ArtifactKey, bytes]
    verify: bool
    tune: bool

    @property
    def state(self) -> str:
        if self.progress:
            return self.progress.state
        return "failed" if any(each.variant.error for each in self.compiled) else "done"


def conclude(ended: Ended, bundles: Sequence[Path] | None, start: float, *, as_json: bool) -> int:
    """Write each variant's bundle if there are paths for them, print the summary, and give the exit code."""
    results, shown = [], set[str]()
    for each, path in zip_longest(ended.compiled, bundles or ()):
        results += _results(each, ended.artifacts, path, shown)
    batch, state, counts = ended.progress and ended.progress.batch, ended.state, ended.report.counts
    graphs, seconds = sum(not each.variant.error for each in ended.compiled), time.perf_counter() - start
    if as_json:
        totals = {"batch": batch, "state": state, "graphs": graphs, **msgspec.structs.asdict(counts)}
        tuning = msgspec.structs.asdict(ended.report.tuning)
        totals |= {"tuned": tuning.pop("searches"), "tuning": tuning}
        show_json(totals | {"seconds": round(seconds, 3), "results": results})
    else:
        title = f"batch {batch}" if batch else "from a read-only cache"
        show(f"{title}: {counted(graphs, 'graph')}, {counted(counts.scopes, 'scope')}, {seconds:.2f} s")
        _show_summary(ended, results)
    return int(state == "cancelled" or any(result["error"] for result in results))


def _results(
    compiled: Compiled, artifacts: Mapping[ArtifactKey, bytes], path: Path | None, shown: set[str]
) -> list[dict[str, Any]]:
    """Write the bundle, print the errors that are not yet `shown`, and describe each target's result."""
    errors = {target: compiled.error(target) for target in compiled.outcomes}
    if any(errors.values()):
        path = None
    elif path:
        try:
            bundle = compiled.bundle(artifacts)
            with writing(path):
                bundle.write(path)
        except FarmError as error:
            errors, path = dict.fromkeys(errors, error), None
    for fault in filter(None, errors.values()):
        if str(fault) not in shown:
            show_error(fault)
            shown.add(str(fault))
    return [
        {
            "input": compiled.variant.path,
            "dims": compiled.variant.dims,
            "target": target,
            "status": "failed" if errors[target] else "ok",
            "kernels": outcome.kernels,
            "bundle": str(path) if path else None,
            "error": str(errors[target]) if errors[target] else None,
        }
        for target, outcome in compiled.outcomes.items()
    ]


def kernels_line(counts: Counts, state: str) -> str:
    rest = "not built" if state == "cancelled" else "failed"
    line = f"{counts.built:,} built, {counts.cached:,} cached, {counts.failed:,} {rest}"
    return f"{counted(counts.kernels, 'kernel')}: {line}"


def _show_summary(ended: Ended, results: Sequence[dict[str, Any]]) -> None:
    counts, cancelled = ended.report.counts, ended.state == "cancelled"
    show(kernels_line(counts, ended.state))
    if ended.verify:
        show(f"{counts.built + counts.cached - counts.unverified:,} passed verification")
    if counts.unverified:
        each = ", ".join(f"{n:,} for {target}" for target, n in counts.unverified_by_target.items())
        show(
            f"unverified: {each}"
            + "; no worker runs them, they are too large, or no sampled input suits them"
            * (ended.verify and not counts.failed)
        )
    show_tuning(ended.report.tuning, asked=ended.tune)
    bundles = list(dict.fromkeys(result["bundle"] for result in results if result["bundle"]))
    for bundle in bundles[:_BUNDLES_LISTED]:
        show(f"wrote {bundle}")
    if len(bundles) > _BUNDLES_LISTED:
        show(f"and {counted(len(bundles) - _BUNDLES_LISTED, 'more bundle')}")
    if cancelled:
        show("the batch was cancelled")
    elif failed := {result["input"] for result in results if result["error"]}:
        line = f"{len(failed):,} of {counted(len({result['input'] for result in results}), 'input')} failed"
        targets = {result["target"] for result in results if result["error"]}
        if any(result["target"] not in targets for result in results):
            line += f", only for {', '.join(sorted(targets))}; a bundle needs every target that is asked for"
        show(line)


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = ("{task.description}", progress.BarColumn(), progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task("reading", total=None)

        def watch(now: Progress) -> None:
            entries_ended, jobs_ended = now.ok + now.failed, now.jobs - now.jobs_left
            bar.update(
                task,
                description=f"{entries_ended:,}/{now.entries:,} graphs, {jobs_ended:,}/{now.jobs:,} jobs",
                completed=entries_ended + jobs_ended,
                total=now.entries + now.jobs,
            )

        yield watch
