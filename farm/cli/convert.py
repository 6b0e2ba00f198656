"""`farm convert`."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from farm import formats
from farm.cli.dims import parse_dims
from farm.cli.output import counted, show, show_error, writing
from farm.client.conversion import Format, convert
from farm.client.inputs import read_variants
from farm.errors import FarmError, UsageError, located

MANIFEST = "manifest.json"


def convert_file(input: Path, to: Format, dims: Sequence[str], folder: Path, *, exact: bool) -> int:
    choices = parse_dims(dims)
    if os.path.isdir(input) or any(len(sizes) > 1 for sizes in choices.values()):
        raise UsageError("convert takes one file, and one size or range for each --dim")
    (variant,) = read_variants([input], choices, formats.Options(exact))
    if variant.error:
        raise variant.error
    assert variant.source is not None
    with located(source=str(input)):
        manifest, files = convert(variant.source, formats.read_description(input), to, input.stem)
    files[MANIFEST] = json.dumps(msgspec.to_builtins(manifest), indent=2) + "\n"
    if input.resolve() in {(folder / name).resolve() for name in files}:
        raise UsageError("it would be overwritten", source=str(input), hint="choose another folder with -o")
    for name, text in files.items():
        with writing(folder / name):
            (folder / name).write_text(text)
    failed = [piece for piece in manifest.scopes if piece.error]
    for piece in failed:
        message = f"{to.upper()} JSON cannot express it: {piece.error}"
        show_error(FarmError(message, source=str(input), place=f'scope "{piece.name}"'))
    total = len(manifest.scopes)
    show(f"wrote {total - len(failed):,} of {counted(total, 'scope')} and {MANIFEST} to {folder}")
    return int(bool(failed))
