"""What is stored beside a kernel, so that it can be found and listed without reading it."""

from __future__ import annotations

from typing import NamedTuple

import msgspec

from farm.ir.document import Document, digest

# These come and go with dtypes, with sizes of 1, and with constants that happen to be equal.
_INCIDENTAL = {
    "Cast",
    "Reshape",
    "Transpose",
    "Broadcast",
    "Slice",
    "Windows",
    "Unpack",
    "Constant",
    "DimValue",
    "Iota",
}
_OPS_SHOWN, _INPUTS_SHOWN = 6, 3


class KernelSummary(NamedTuple):
    family: str  # a hash of the ops that compute, whatever the shapes, dtypes and constants
    summary: str  # such as "MatMul Add of float32[8, 64], float32[64, 16], float32[16]"
    ops: list[str]  # each once


def summarise(kernel: bytes) -> KernelSummary:
    document = msgspec.json.decode(kernel, type=Document)
    names = [op.name for op in document.op_desc]
    computing = [name for name in names if name not in _INCIDENTAL]
    shown = list(dict.fromkeys(computing or names or ["Copy"]))
    types = [f"{x.dtype}[{', '.join(map(str, x.shape))}]" for x in document.input_desc]
    parts = " ".join(_first(shown, _OPS_SHOWN)), ", ".join(_first(types, _INPUTS_SHOWN))
    family = digest(" ".join(sorted(computing)).encode())[:16]
    return KernelSummary(family, " of ".join(filter(None, parts)), list(dict.fromkeys(names)))


def _first(words: list[str], count: int) -> list[str]:
    return words if len(words) <= count else [*words[:count], "..."]
