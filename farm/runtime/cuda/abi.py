"""The calling convention of every GPU kernel.

An artifact is PTX text whose first line is a comment that holds its `Header`. Its entries are launched in
that order, on one stream, each with a one-dimensional grid and the same 8-byte parameters:

    entry(void *buffers..., int64 dims..., void *scratch, int32 *status);

The buffers are the kernel's inputs and then its outputs, dense and row-major; an output that aliases an input
is passed the same pointer. They and the scratch are aligned to `ALIGNMENT`. An entry that meets a bad index
stores `Status.INDEX_OUT_OF_RANGE` in `status`, and none stores anything else there.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import msgspec

from farm.errors import FarmError
from farm.runtime.plan import DimText
from farm.versions import Format, read_json

ALIGNMENT = 16
MAX_PARAMETERS = 512  # in 4 KiB
_COMMENT = b"// kernel-farm "


class Entry(msgspec.Struct, frozen=True):
    name: str
    blocks: DimText  # an entry with none is not launched
    threads: int  # in a block


class Header(msgspec.Struct, frozen=True):
    """Its dimensions are over the kernel's own symbols, `s0`, `s1`..."""

    version: Literal[1]
    entries: tuple[Entry, ...]
    scratch: DimText  # bytes
    sizes: tuple[DimText, ...]  # if one is negative, nothing may be launched: `Status.NEGATIVE_SIZE`

    def line(self) -> bytes:
        return _COMMENT + msgspec.json.encode(self) + b"\n"

    @staticmethod
    def of(artifact: bytes) -> Header:
        try:
            return read_json(FORMAT, artifact.partition(b"\n")[0].removeprefix(_COMMENT))
        except msgspec.DecodeError as error:
            raise FarmError(
                f"a GPU kernel has a header that this version of Kernel Farm cannot read: {error}",
                hint="upgrade Kernel Farm, or build it again with this version",
            ) from None


FORMAT: Format[Callable[[bytes], Header]] = Format("GPU header", {1: msgspec.json.Decoder(Header).decode})
