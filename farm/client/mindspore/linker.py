"""Making a library that MindSpore can load: one run of the system's linker for each kernel."""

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
from farm.runtime import abi


@dataclass(frozen=True)
class LinkInput:
    name: str  # a C identifier
    artifact: bytes
    slots: Sequence[int]  # where each of the artifact's buffers is among MindSpore's arguments


def install(kernel: LinkInput, folder: Path) -> None:
    """Write NAME.so, and then the NAME.json by which MindSpore finds it."""
    symbol = f"{kernel.name}_kernel"
    table = struct.pack(f"=I{len(kernel.slots)}I", len(kernel.slots), *kernel.slots)
    library = _run(
        [
            *("ld", "-shared", "-Bsymbolic", "-z", "noexecstack", f"--defsym={symbol}=farm_adapter"),
            *("adapter.o", "kernel.o", "--format=binary", "table"),
        ],
        {"adapter.o": _adapter(), "kernel.o": kernel.artifact, "table": table + f"{kernel.name}\0".encode()},
    )
    record = {"kernelName": symbol, "sha256": hashlib.sha256(library).hexdigest()}
    try:
        write_whole(folder / f"{kernel.name}.so", library)
        write_whole(folder / f"{kernel.name}.json", json.dumps(record).encode())
    except OSError as error:
        raise FarmError(f"cannot write to {folder}: {error.strerror}") from None


@cache
def _adapter() -> bytes:
    macros = {
        "ENTRY": abi.ENTRY,
        "MATH_FUNCTIONS": ",".join(abi.MATH_FUNCTIONS),
        "SCRATCH_ALIGNMENT": abi.SCRATCH_ALIGNMENT,
        **{status.name: status.value for status in abi.Status},
    }
    return _run(
        ["cc", "-O2", "-fPIC", *(f"-D{name}={value}" for name, value in macros.items()), "-c", "adapter.c"],
        {"adapter.c": Path(__file__).with_name("adapter.c").read_bytes()},
    )


def _run(command: Sequence[str], files: dict[str, bytes]) -> bytes:
    """What a tool makes of these files."""
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        try:
            ended = subprocess.run([*command, "-o", "output"], cwd=folder, capture_output=True)
        except OSError as error:
            raise FarmError(
                f"cannot run {command[0]}: {error.strerror}", hint="install gcc, which MindSpore needs too"
            ) from None
        if ended.returncode:
            details = ended.stderr.decode(errors="replace").splitlines()
            raise FarmError(f"{command[0]} failed", details=details)
        return Path(folder, "output").read_bytes()
