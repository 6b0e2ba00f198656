"""What the commands print and write."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from farm.errors import FarmError, UsageError, printable
from farm.runtime.files import hint_for


def show(text: object) -> None:
    print(printable(text))


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def show_note(text: str) -> None:
    print(f"note: {printable(text)}", file=sys.stderr)


def show_error(error: FarmError) -> None:
    print("error:", error, file=sys.stderr)


def show_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def local_time(seconds: float | None) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else ""


def spare_inputs(output: Path | None, *inputs: str | Path | None) -> None:
    if output and any(x and os.path.realpath(x) == os.path.realpath(output) for x in inputs):
        raise UsageError("that is one of the inputs, and writing to it would lose it", source=str(output))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make the folder that `path` goes in, and put a failure to write it into words."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise FarmError(
            f"cannot write it: {error.strerror}", source=str(path), hint=hint_for(error)
        ) from None
