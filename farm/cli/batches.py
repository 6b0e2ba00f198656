"""The commands about a batch that was submitted earlier: `status`, `wait`, `cancel` and `fetch`."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec

from farm.cli.output import counted, local_time, show, show_json, show_table
from farm.cli.results import Ended, conclude, kernels_line, progress_bar
from farm.client import saved_submissions, submission
from farm.client.connection import connect
from farm.errors import FarmError
from farm.formats import Options
from farm.protocol.messages import WORD_PATTERN, Progress


def status(batch: str | None, *, as_json: bool) -> None:
    with connect() as farm:
        batches = farm.status(None if batch is None else _checked(batch))
    if as_json:
        show_json(msgspec.to_builtins(batches[0] if batch else batches))
    elif not batches:
        show("no batches yet")
    else:
        show_table([("BATCH", "STARTED", "STATE", "OK", "FAILED", "JOBS", "INPUT"), *map(_row, batches)])
        for each in batches:
            for reason in each.waiting:
                show(f"batch {each.batch} is waiting: {reason}")
        if batch and (counts := batches[0].counts):
            show(kernels_line(counts, batches[0].state))
        if batch and (failed := batches[0].failed_inputs) and (inputs := batches[0].inputs):
            show(f"{failed:,} of {counted(inputs, 'input')} failed")
        for fields in batches[0].errors:
            for line in str(FarmError(**fields)).split("\n"):
                show(line)


def _row(batch: Progress) -> tuple[object, ...]:
    return (
        batch.batch,
        local_time(batch.created_at),
        batch.state,
        f"{batch.ok}/{batch.entries}",
        batch.failed,
        "-" if batch.state == "cancelled" else f"{batch.jobs - batch.jobs_left}/{batch.jobs}",
        (batch.first or "") + ", ..." * ((batch.inputs or batch.entries) > 1),
    )


def wait(batch: str, timeout: float, *, as_json: bool) -> int:
    start = time.perf_counter()
    with progress_bar() as bar, connect() as farm:
        progress = _ended(submission.wait(farm, _checked(batch), bar, timeout))
        manifest, report = farm.manifest(batch), submission.final_report(farm, progress)
    compiled = saved_submissions.as_submitted(manifest, report)
    ended = Ended(progress, report, compiled, {}, manifest.verify, bool(manifest.tune_seconds))
    return conclude(ended, None, start, as_json=as_json)


def cancel(batch: str) -> None:
    with connect() as farm:
        state = farm.cancel(_checked(batch)).state
    show(f"batch {batch} is cancelled" if state == "cancelled" else f"batch {batch} had ended: {state}")


def fetch(batch: str, inputs: Sequence[Path], output: Path, *, options: Options, as_json: bool) -> int:
    start = time.perf_counter()
    with connect() as farm:
        progress = _ended(*farm.status(_checked(batch)))
        manifest, report = farm.manifest(batch), submission.final_report(farm, progress)
        variants, bundles = (
            saved_submissions.supplied(inputs, manifest, options)
            if inputs
            else saved_submissions.read(batch, options)
        )
        compiled = saved_submissions.match_by_graph(variants, manifest, report)
        if not inputs:
            compiled += saved_submissions.unread(manifest, report)
        artifacts = submission.collect(farm, batch, report, compiled)
    ended = Ended(progress, report, compiled, artifacts, manifest.verify, bool(manifest.tune_seconds))
    return conclude(ended, [output / path for path in bundles], start, as_json=as_json)


def _ended(progress: Progress) -> Progress:
    if not progress.has_ended:
        done, count = progress.ok + progress.failed, progress.entries
        state = (
            "it is built, but not yet tuned" if done == count else f"{done:,} of its {count:,} entries have"
        )
        hint = f"`farm wait {progress.batch}` sees it through"
        if progress.state == "interrupted":
            hint = f"it was interrupted: {hint}, on its own machine and without FARM_URL"
        raise FarmError(f"batch {progress.batch} has not ended: {state}", details=progress.waiting, hint=hint)
    return progress


def _checked(batch: str) -> str:
    """Validate a batch id, since it goes into URLs and file names."""
    if not re.fullmatch(WORD_PATTERN, batch):
        raise FarmError(f'there is no batch "{batch}"', hint="`farm status` lists the latest")
    return batch
