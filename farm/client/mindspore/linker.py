"""Making a library that MindSpore can load.

Running the system's linker takes half as long as building a kernel. So it runs once, to make a library of
`adapter.c` with a placeholder for the name and one for the code. Each kernel's library is an edited copy.
"""

from __future__ import annotations

import hashlib
import json
import struct
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from farm.errors import FarmError
from farm.home import write_whole
from farm.runtime import abi, loader
from farm.runtime.memory import aligned

_PLACEHOLDER = b"X" * 256  # as long as any kernel's symbol
_KERNEL_ADDRESS = 1 << 20  # after all of the adapter, so that its segment can grow
_HEADER = struct.Struct("<32xQQ8xH2xH2x")  # the offsets and numbers of the program and the section headers
_SEGMENT = struct.Struct("<IIQQQQQQ")  # type, flags, offset, two addresses, two sizes, alignment
_SECTION = struct.Struct("<4xI16xQ32x")  # type, offset
_PT_LOAD, _SHT_HASH = 1, 5


@dataclass(frozen=True)
class LinkInput:
    name: str  # a C identifier
    artifact: bytes
    slots: Sequence[int]  # where each of the artifact's buffers is among MindSpore's arguments


def install(kernel: LinkInput, folder: Path) -> None:
    """Write NAME.so, and then the NAME.json by which MindSpore finds it."""
    symbol = f"{kernel.name}_kernel"
    library = _library(symbol, _segment(kernel))
    record = {"kernelName": symbol, "sha256": hashlib.sha256(library).hexdigest()}
    try:
        write_whole(folder / f"{kernel.name}.so", library)
        write_whole(folder / f"{kernel.name}.json", json.dumps(record).encode())
    except OSError as error:
        raise FarmError(f"cannot write to {folder}: {error.strerror}") from None


def _segment(kernel: LinkInput) -> bytearray:
    """The table that `adapter.c` describes, and then the code."""
    image = bytearray(struct.pack(f"=4xI{len(kernel.slots)}I", len(kernel.slots), *kernel.slots))
    image += f"{kernel.name}\0".encode()
    struct.pack_into("=I", image, 0, loader.link(kernel.artifact, image)[abi.ENTRY])
    return image


def _library(symbol: str, segment: bytearray) -> bytes:
    library = bytearray(_template().replace(_PLACEHOLDER, symbol.encode().ljust(len(_PLACEHOLDER), b"\0")))
    start, _, count, _ = _HEADER.unpack_from(library)
    for place in range(start, start + count * _SEGMENT.size, _SEGMENT.size):
        kind, flags, _, address, *_, alignment = _SEGMENT.unpack_from(library, place)
        if (kind, address) == (_PT_LOAD, _KERNEL_ADDRESS):
            offset, size = aligned(len(library), alignment), len(segment)
            _SEGMENT.pack_into(library, place, kind, flags, offset, address, address, size, size, alignment)
            return bytes(library.ljust(offset, b"\0") + segment)
    raise FarmError("the system's linker gave the kernel no segment of its own", hint="install GNU binutils")


@cache
def _template() -> bytes:
    """The adapter's library, in whose hash table every bucket leads to every symbol, so any name is found."""
    library = bytearray(_link_adapter())
    _, start, _, count = _HEADER.unpack_from(library)
    sections = _SECTION.iter_unpack(bytes(library[start : start + count * _SECTION.size]))
    [table] = (offset for kind, offset in sections if kind == _SHT_HASH)
    buckets, symbols = struct.unpack_from("=II", library, table)
    chained = [*[symbols - 1] * buckets, 0, *range(symbols - 1)]
    struct.pack_into(f"={len(chained)}I", library, table + 8, *chained)
    return bytes(library)


def _link_adapter() -> bytes:
    macros = {
        "EXPORTED": _PLACEHOLDER.decode(),
        "MATH_FUNCTIONS": ",".join(abi.MATH_FUNCTIONS),
        "SCRATCH_ALIGNMENT": abi.SCRATCH_ALIGNMENT,
        **{status.name: status.value for status in abi.Status},
    }
    command = [
        *("cc", "-O2", "-fPIC", "-shared", "-nostdlib", str(Path(__file__).with_name("adapter.c"))),
        *(f"-D{name}={value}" for name, value in macros.items()),
        f"-Wl,-z,noexecstack,--hash-style=sysv,--build-id=none,--section-start=.kernel={_KERNEL_ADDRESS:#x}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        try:
            ended = subprocess.run([*command, "-o", "output"], cwd=folder, capture_output=True)
        except OSError as error:
            raise FarmError(
                f"cannot run cc: {error.strerror}", hint="install gcc, which MindSpore needs too"
            ) from None
        if ended.returncode:
            raise FarmError("cc failed", details=ended.stderr.decode(errors="replace").splitlines())
        return Path(folder, "output").read_bytes()
