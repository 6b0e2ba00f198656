"""`farm lookup`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farm.cli.dims import parse_dims
from farm.cli.options import first_flag
from farm.cli.output import counted, show, show_error, show_json, spare_inputs, writing
from farm.client.api import target_names
from farm.client.connection import connect
from farm.client.inputs import read_variants
from farm.client.submission import download, look_up, match
from farm.errors import UsageError
from farm.formats import Options
from farm.runtime.targets import VARIANTS


def is_key(subject: str) -> bool:
    return bool(re.fullmatch("[0-9a-fA-F]{6,}", subject)) and not os.path.lexists(subject)


def target_for(subject: str, name: str) -> str:
    """The target that `--target` names. For a key, it may also be a variant."""
    return name if name in VARIANTS and is_key(subject) else target_names(name)[0]


def lookup(
    subject: str,
    target: str,
    cpu: str,
    dims: Sequence[str],
    output: Path | None,
    *,
    options: Options,
    as_json: bool,
) -> int:
    target = target_for(subject, target)
    spare_inputs(output, subject)
    if is_key(subject):
        if len(subject) != 64:
            problem = f'"{subject}" is no file, and a key has 64 hex digits, not {len(subject)}'
            raise UsageError(problem, hint="`farm explain` finds a key by its first digits")
        if flag := "--dim" if dims else first_flag(options):
            raise UsageError(f"{flag} applies to an input, and not to a key")
        answer, lines = _look_up_key(subject.lower(), target, cpu, output)
    else:
        answer, lines = _look_up_input(Path(subject), target, cpu, dims, options, output)
    if as_json:
        show_json(answer)
    else:
        for line in lines:
            show(line)
    return 0 if answer["hit"] else 1


def _look_up_key(kernel: str, target: str, cpu: str, output: Path | None) -> tuple[dict[str, Any], list[str]]:
    with connect() as farm:
        listing = farm.find([(kernel, target)], cpu)
        code = farm.download(listing).get((kernel, target))
    answer = {"hit": code is not None, "kernel": kernel, "target": target}
    if code is None:
        return answer, [f"miss  {kernel}  {target}"]
    if output:
        with writing(output):
            output.write_bytes(code)
    [found] = listing.artifacts
    line = f"hit   {kernel}  {target}  {counted(found.size, 'byte')}" + "  unverified" * (not found.verified)
    answer |= {name: getattr(found, name) for name in ("digest", "size", "schedule", "verified")}
    return answer, [line + f"  tuned for {cpu}" * bool(found.schedule)]


def _look_up_input(
    path: Path, target: str, cpu: str, dims: Sequence[str], options: Options, output: Path | None
) -> tuple[dict[str, Any], list[str]]:
    variants = read_variants([path], parse_dims(dims), options)
    if output and len(variants) > 1:
        raise UsageError(
            f"-o writes one bundle, and this is {len(variants)} graphs", hint="use farm submit -o"
        )
    with connect() as farm:
        report = look_up(farm, variants, [target], cpu)
        compiled, counts = match(variants, [target], report), report.counts
        artifacts = download(farm, report, compiled)
    results, lines = [], []
    for each in compiled:
        hit = each.is_complete and each.artifact_keys() <= artifacts.keys()
        variant, kernels = each.variant, each.outcomes[target].kernels
        if error := each.error(target):
            show_error(error)
        if hit and output:
            bundle = each.bundle(artifacts)
            with writing(output):
                bundle.write(output)
        result = {"input": variant.path, "dims": variant.dims, "hit": hit, "kernels": kernels}
        results.append(result | {"error": str(error) if error else None})
        sizes = "".join(f"  {name}={size}" for name, size in variant.dims.items())
        lines.append(f"{'hit ' if hit else 'miss'}  {variant.path}{sizes}  {target}")
    improved = report.tuning.improved
    tuned = f", {improved:,} tuned for {cpu}" if improved else ""
    unverified = f", {counts.unverified:,} unverified" if counts.unverified else ""
    lines.append(f"{counts.cached:,} of {counted(counts.kernels, 'kernel')} cached{unverified}{tuned}")
    answer = {"hit": all(result["hit"] for result in results), "target": target, "improved": improved}
    answer |= {name: getattr(counts, name) for name in ("kernels", "cached", "unverified")}
    return answer | {"results": results}, lines
