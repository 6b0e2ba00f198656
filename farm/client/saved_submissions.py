"""Saves which files a batch was submitted from, so that `farm fetch` can write its bundles later.

The farm never has the weights, so the batch's entries must be matched to the files again.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Literal

import msgspec

from farm.client import folders
from farm.client.inputs import Variant, bundle_paths, find_variants
from farm.client.submission import Compiled
from farm.errors import FarmError
from farm.formats import DEFAULTS, Options
from farm.home import file_digest, home, write_whole
from farm.ir.document import digest
from farm.protocol.messages import Manifest, Outcome, Report


class _Input(msgspec.Struct):
    path: bytes  # a file's name need not be text
    dims: dict[str, int | tuple[int, int]]
    digest: str
    bundle: bytes
    options: Options = DEFAULTS


class _SavedSubmission(msgspec.Struct):
    version: Literal[1]
    inputs: list[_Input]


def write(batch: str, variants: Sequence[Variant], bundles: Sequence[Path]) -> None:
    digest_of = cache(file_digest)
    inputs = [
        _Input(bytes(x.input.absolute()), dict(x.dims), digest_of(x.input), bytes(bundle), x.options)
        for x, bundle in zip(variants, bundles, strict=True)
        if not x.error
    ]
    with suppress(OSError):  # the batch is good without it, and `fetch` will ask for the inputs
        write_whole(_path(batch), msgspec.msgpack.encode(_SavedSubmission(1, inputs)))
    if batch.startswith("00"):  # ids are random, so one submission in 256 pays for this
        folders.trim(_path(batch).parent, max_age=folders.SUBMISSION_SECONDS)


def read(batch: str, options: Options) -> tuple[list[Variant], list[Path]]:
    """The variants that were submitted from this FARM_HOME, and their bundles' paths."""
    given = {name: value for name, value in vars(options).items() if value}
    hint = f"name the files to take the weights from: farm fetch {batch} INPUT... -o DIR"
    try:
        inputs = msgspec.msgpack.decode(_path(batch).read_bytes(), type=_SavedSubmission).inputs
    except (OSError, msgspec.MsgspecError, UnicodeDecodeError):
        raise FarmError(f"FARM_HOME has no record of the inputs of batch {batch}", hint=hint) from None
    digest_of = cache(file_digest)
    variants: list[Variant] = []
    for each in inputs:
        path = Path(os.fsdecode(each.path))
        if variants:
            variants[-1].source = None
        if each.digest and digest_of(path) == each.digest:
            variants.append(Variant.read(path, each.dims, replace(each.options, **given)))
        else:
            error = FarmError("it has changed or gone since it was submitted", source=str(path), hint=hint)
            variants.append(Variant(path, each.dims, error))
    return variants, [Path(os.fsdecode(each.bundle)) for each in inputs]


def supplied(
    inputs: Sequence[Path], manifest: Manifest, options: Options
) -> tuple[list[Variant], list[Path]]:
    """These files at the dimensions that the batch was built for, and their bundles' paths."""
    sizes: defaultdict[str, dict[int | tuple[int, int], None]] = defaultdict(dict)
    for entry in manifest.entries:
        for name, size in entry.dims.items():
            sizes[name][size] = None
    choices = {name: list(distinct) for name, distinct in sizes.items()}
    variants = find_variants(inputs, choices, options)
    return variants, bundle_paths(inputs, variants, choices)


def match_by_graph(variants: Sequence[Variant], manifest: Manifest, report: Report) -> list[Compiled]:
    by_graph: defaultdict[tuple[str, bool], dict[str, Outcome]] = defaultdict(dict)
    for entry, outcome in zip(manifest.entries, report.outcomes, strict=True):
        by_graph[entry.graph, entry.one_scope][entry.target] = outcome
    targets = dict.fromkeys(entry.target for entry in manifest.entries) or [manifest.host]
    hint = "submit it, or give the --exact, --outputs, --state and --cache-dtype that the batch had"
    changed = FarmError("its graph is not one that the batch was built for", hint=hint)

    def outcomes(variant: Variant) -> dict[str, Outcome]:
        found = by_graph.get((digest(variant.document), variant.one_scope))
        return found or dict.fromkeys(targets, Outcome([], error=(variant.error or changed).fields()))

    listed = report.listing.by_key
    return [Compiled(x, outcomes(x), manifest.host, report.abi, listed) for x in variants]


def as_submitted(manifest: Manifest, report: Report) -> list[Compiled]:
    """A batch's results from its manifest alone. No file is read, so they cannot make bundles."""
    found: dict[object, tuple[Variant, dict[str, Outcome]]] = {}
    for entry, outcome in zip(manifest.entries, report.outcomes, strict=True):
        key = entry.name, entry.graph, *entry.dims.items()
        _, outcomes = found.setdefault(key, (Variant(Path(entry.name), entry.dims), {}))
        outcomes[entry.target] = outcome
    read = [Compiled(variant, outcomes, manifest.host, report.abi) for variant, outcomes in found.values()]
    return read + unread(manifest, report)


def unread(manifest: Manifest, report: Report) -> list[Compiled]:
    """The failures of the inputs that the submitter could not read."""
    targets = dict.fromkeys(entry.target for entry in manifest.entries) or [manifest.host]
    failures = []
    for x in manifest.unread:
        error = FarmError(x.message, source=x.name, place=x.place, details=x.details, hint=x.hint)
        outcomes = dict.fromkeys(targets, Outcome([], error=error.fields()))
        failures.append(Compiled(Variant(Path(x.name), {}, error), outcomes, manifest.host, report.abi))
    return failures


def _path(batch: str) -> Path:
    return home() / folders.SAVED_SUBMISSIONS / batch
