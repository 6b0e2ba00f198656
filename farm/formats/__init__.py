"""Readers: files in, graphs out."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError, located
from farm.formats.source import Dims, Source
from farm.ir.collector import uncollected

if TYPE_CHECKING:
    from onnx import ModelProto

    from farm.formats.akg.document import GraphKernel
    from farm.formats.tbe.document import Fusion

__all__ = ["Dims", "Source", "UnrelatedFile", "find_inputs", "read", "read_description"]

SUFFIXES = (".onnx", ".json", ".info")
MAX_JSON_BYTES = 256 << 20
_ONNX_START = b"\x08"  # the tag of `ir_version`, a model's first field
_AKG_KEYS = {"op_desc", "input_desc", "output_desc"}


class UnrelatedFile(FarmError):
    """Well-formed JSON that is plainly no kernel, such as a `config.json`. A folder search passes it over."""


def find_inputs(path: Path) -> list[Path]:
    """The file itself, or whatever in a folder may be an input. No file is opened."""
    if not os.path.isdir(path):
        return [path]
    named = (found for found in path.rglob("*") if found.suffix.lower() in SUFFIXES)
    # A broken link stays in, so that reading it says what is missing.
    return sorted(found for found in named if found.is_file() or not found.exists())


@uncollected()
def read(input: Path | ModelProto | dict[str, Any], dims: Dims) -> Source:
    """Read a model or a kernel. Keys of `dims` that it does not have are ignored."""
    if isinstance(input, dict):
        return _read_json(input, dims)
    if not isinstance(input, Path):
        return _read_onnx(input, dims)
    with located(source=str(input)):
        data = _json_bytes(input)
        return _read_onnx(input, dims) if data is None else _read_json(_parse_json(data), dims)


def read_description(path: Path) -> GraphKernel | Fusion | None:
    """The ops of a file that `read` accepts, as MindSpore listed them. A model has none."""
    from farm.formats import akg, tbe

    if (data := _json_bytes(path)) is None:
        return None
    document = _parse_json(data)
    return akg.document.decode(document) if document.keys() & _AKG_KEYS else tbe.document.decode(document)


def _json_bytes(path: Path) -> bytes | None:
    """None for an ONNX model."""
    try:
        with path.open("rb") as file:
            start = file.read(1)
            return None if start == _ONNX_START else start + file.read(MAX_JSON_BYTES)
    except OSError as error:
        raise FarmError(f"cannot read it: {error.strerror}") from None


def _read_onnx(input: Path | ModelProto, dims: Dims) -> Source:
    from farm.formats.onnx import read_model

    return read_model(input, dims)


def _parse_json(data: bytes) -> Any:
    if not data.strip():
        raise FarmError("the file is empty")
    if len(data) > MAX_JSON_BYTES:
        raise FarmError(f"it is no ONNX model, and kernel JSON is limited to {MAX_JSON_BYTES >> 20} MiB")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.doc.lstrip().startswith("{"):
            place = f"line {error.lineno}, column {error.colno}"
            raise FarmError(
                f"the JSON is truncated or malformed ({error.msg.removesuffix(' starting at')})", place=place
            ) from None
        raise FarmError("it is neither an ONNX model nor kernel JSON") from None


def _read_json(document: Any, dims: Dims) -> Source:
    keys = set(document) if isinstance(document, dict) else set()
    if keys & _AKG_KEYS:
        from farm.formats.akg import read_kernel

        return read_kernel(document, dims)
    if "op_list" in keys:
        from farm.formats.tbe import read_fusion

        return read_fusion(document, dims)
    raise UnrelatedFile('this JSON is not a kernel: it has no "op_desc" and no "op_list"')
