"""`farm explain`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import msgspec

from farm.cli.dims import parse_dims
from farm.cli.explain.picture import draw
from farm.cli.explain.text import graph_lines, kernel_lines
from farm.cli.lookup import is_key, target_for
from farm.cli.options import first_flag
from farm.cli.output import show, show_json, spare_inputs, writing
from farm.client.connection import connect
from farm.client.inputs import Variant, check_dim_names, find_variants
from farm.client.submission import request_for
from farm.errors import UsageError
from farm.formats import Options
from farm.protocol.explanations import View


def explain(
    subject: str,
    against: str | None,
    target: str,
    cpu: str,
    dims: Sequence[str],
    view: View | None,
    picture: Path | None,
    *,
    options: Options,
    as_json: bool,
) -> None:
    target = target_for(subject, target)
    spare_inputs(picture, subject, against)
    if against is not None and is_key(against) != is_key(subject):
        raise UsageError("--against compares two inputs, or two keys")
    if is_key(subject):
        if dims or picture:
            raise UsageError("--dim and --svg apply to an input, and not to a key")
        if flag := first_flag(options):
            raise UsageError(f"{flag} applies to an input, and not to a key")
        answer, lines = _kernel(subject.lower(), against and against.lower(), target, cpu, view)
    else:
        if view:
            raise UsageError("--show applies to a key", hint="`farm explain INPUT` lists an input's keys")
        answer, lines = _graph(
            [Path(x) for x in (subject, against) if x is not None], target, cpu, dims, options, picture
        )
    if as_json:
        show_json(msgspec.to_builtins(answer))
    else:
        for line in lines:
            show(line)


def _kernel(
    key: str, against: str | None, target: str, cpu: str, view: View | None
) -> tuple[object, list[str]]:
    if (digits := max(len(key), len(against or ""))) > 64:
        raise UsageError(f"a key has 64 hex digits, not {digits}")
    with connect() as farm:
        details = farm.explain_kernel(key, target, cpu, view, against)
    if details.text is not None:
        return details, details.text.expandtabs().splitlines()
    return details, list(kernel_lines(details, is_against=against is not None))


def _graph(
    paths: Sequence[Path], target: str, cpu: str, dims: Sequence[str], options: Options, picture: Path | None
) -> tuple[object, list[str]]:
    choices = parse_dims(dims)
    variants = [_only(path, find_variants([path], choices, options)) for path in paths]
    check_dim_names(variants, choices)
    with connect() as farm:
        explanation = farm.explain(request_for(variants, [target], cpu))
    ours, *others = variants
    sizes = (f"{name}={x if isinstance(x, int) else '{}:{}'.format(*x)}" for name, x in ours.dims.items())
    title = "  ".join([str(ours.path), *sizes, target])
    if picture:
        drawn = draw(explanation, title)
        with writing(picture):
            picture.write_bytes(drawn)
    return explanation, list(graph_lines(explanation, title, others[0].path if others else None))


def _only(path: Path, variants: Sequence[Variant]) -> Variant:
    if len(variants) > 1:
        problem = f"farm explain takes one graph, and this is {len(variants):,}"
        raise UsageError(
            problem, source=str(path), hint="name one file, and one size or range for each --dim"
        )
    if error := variants[0].error:
        raise error
    return variants[0]
