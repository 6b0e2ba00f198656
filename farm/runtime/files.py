"""Writing a file whole or not at all."""

from __future__ import annotations

import errno
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from farm.errors import FarmError, located

_NO_ROOM = "free some space on its disk, or write it elsewhere"
_HINTS = {errno.ENOSPC: _NO_ROOM, errno.EDQUOT: _NO_ROOM, errno.EROFS: "write it elsewhere"}


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """Open a temporary file that atomically replaces `path` once it is complete."""
    if Path(path).exists() and not Path(path).is_file():
        raise FileExistsError(errno.EEXIST, "something other than a file has that name")
    real = Path(os.path.realpath(path))
    draft = real.with_name(f".{os.urandom(8).hex()}.tmp")
    file = open(draft, "xb", opener=partial(os.open, mode=mode))  # noqa: SIM115
    try:
        with file:
            yield file
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


class WatchedFile:
    """A file that is mapped into memory, and so shows whatever is later written over it."""

    def __init__(self, file: BinaryIO, is_intact: Callable[[], bool]) -> None:
        """`is_intact` reads the mapping. It is called only if the file seems changed, and has not shrunk."""
        self._descriptor, self._name, self._is_intact = os.dup(file.fileno()), file.name, is_intact
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)

    def check(self) -> None:
        now, then = os.fstat(self._descriptor), self._status
        if now.st_mtime_ns == then.st_mtime_ns and now.st_size == then.st_size:
            return
        if now.st_size != then.st_size or not self._is_intact():
            raise FarmError(
                "the file was overwritten after it was loaded",
                source=self._name,
                hint="load it again; to replace a file that is in use, copy beside it and rename the copy",
            )
        self._status = now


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
