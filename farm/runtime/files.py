"""Writing a file whole or not at all."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from farm.errors import FarmError, located

_NO_ROOM = "free some space on its disk, or write it elsewhere"
_HINTS = {errno.ENOSPC: _NO_ROOM, errno.EDQUOT: _NO_ROOM, errno.EROFS: "write it elsewhere"}


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` once it is complete."""
    if Path(path).exists() and not Path(path).is_file():
        raise FileExistsError(errno.EEXIST, "something other than a file has that name")
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
    file = draft.open("xb")
    try:
        with file:
            yield file
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def accessing(path: str | os.PathLike[str], verb: str, noun: str) -> Iterator[None]:
    """Name `path` in any error, and turn an `OSError` into "cannot VERB the NOUN"."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        article = "an" if noun[0] in "aeiou" else "a"
        raise FarmError(f"expected the path of {article} {noun}, not {path!r:.80}")
    with located(source=os.fspath(path)):
        try:
            yield
        except OSError as error:
            raise FarmError(f"cannot {verb} the {noun}: {error.strerror}", hint=hint_for(error)) from None


def hint_for(error: OSError) -> str | None:
    return _HINTS.get(error.errno or 0)
