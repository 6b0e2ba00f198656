"""Readers, which turn a model or a kernel description into a graph.

Each subpackage reads one format, and has a row in `READERS`. The modules beside them are what readers share.
"""

from __future__ import annotations

import json
import os
import sys
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from farm.errors import FarmError, located
from farm.formats.source import DEFAULTS, MAX_JSON_BYTES, Dims, Options, Source, refuse_lfs_pointer
from farm.ir.collector import uncollected

if TYPE_CHECKING:
    from farm.formats.akg.document import GraphKernel
    from farm.formats.tbe.document import Fusion

__all__ = [
    "DEFAULTS",
    "READERS",
    "Dims",
    "Options",
    "Reader",
    "Source",
    "UnrelatedFile",
    "find_inputs",
    "is_clutter",
    "is_model",
    "read",
    "read_description",
]


@dataclass(frozen=True)
class Reader:
    """How to recognise a format without importing the module that reads it."""

    module: str  # has `read(input, dims) -> Source`, or else `read_with`, which takes `Options` too
    suffixes: tuple[str, ...]  # of the files to pick up in a folder; only their contents choose the reader
    magic: tuple[bytes, ...] = ()  # a file that starts with one of these is passed to `read` as a `Path`
    json_keys: tuple[str, ...] = ()  # a JSON object with one of these keys is passed as a `dict`
    classes: tuple[str, ...] = ()  # an instance of one of these is passed as it is


# The first row that matches is used.
READERS = (
    # The byte 8 is the protobuf tag of `ir_version`, a model's first field.
    Reader("farm.formats.onnx", (".onnx",), magic=(b"\x08",), classes=("onnx.ModelProto",)),
    Reader(
        "farm.formats.torch", (".pt2",), magic=(b"PK\x03\x04",), classes=("torch.export.ExportedProgram",)
    ),
    Reader("farm.formats.akg", (".json", ".info"), json_keys=("op_desc", "input_desc", "output_desc")),
    Reader("farm.formats.tbe", (".json", ".info"), json_keys=("op_list",)),
)


class UnrelatedFile(FarmError):
    """Valid JSON that no reader recognises, such as a `config.json`. A search of a folder skips it."""


def find_inputs(path: Path) -> list[Path]:
    """The file itself, or the files under a folder that have a reader's suffix. No file is opened."""
    if not os.path.isdir(path):
        return [path]
    suffixes = {suffix for reader in READERS for suffix in reader.suffixes}
    named = (found for found in path.rglob("*") if found.suffix.lower() in suffixes)
    # A broken link is kept, so that reading it reports what is missing.
    return sorted(found for found in named if found.is_file() or not found.exists())


def is_clutter(path: Path, folder: Path) -> bool:
    """Whether a file that was found in a folder, and could not be read, was never meant as an input.

    It has no mark of any format. It is also hidden, as `._model.onnx` is, or ends as whole JSON does.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_JSON_BYTES)
    except OSError:
        return False
    for reader in READERS:
        if data.startswith(reader.magic) or any(f'"{key}"'.encode() in data for key in reader.json_keys):
            return False
    is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
    return is_hidden or data.rstrip().endswith((b"}", b"]"))


@uncollected()
def read(input: object, dims: Dims, options: Options = DEFAULTS) -> Source:
    """Read a `Path`, parsed JSON or a model in memory. Keys of `dims` that it does not have are ignored."""
    if isinstance(input, Source):
        return input
    with located(source=str(input) if isinstance(input, Path) else None):
        module, content = _recognise(input)
        source: Source = (
            module.read_with(content, dims, options)
            if hasattr(module, "read_with")
            else module.read(content, dims)
        )
        if options == DEFAULTS:
            return source
        # These import the ops, which a warm start has no use for.
        from farm.formats.selection import select_outputs
        from farm.formats.state import with_state

        source = replace(source, graph=replace(source.graph, exact=options.exact))
        return with_state(select_outputs(source, options), options)


def is_model(value: object) -> bool:
    """Whether a reader takes this object as it is."""
    return any(_is_instance(value, name) for reader in READERS for name in reader.classes)


def read_description(path: Path) -> GraphKernel | Fusion | None:
    """The ops of an AKG or TBE file, as MindSpore listed them. For any other format, None."""
    module, content = _recognise(path)
    return module.decode(content) if hasattr(module, "decode") else None


def _recognise(input: object) -> tuple[ModuleType, object]:
    """The module that reads `input`, and the argument to pass to it."""
    if isinstance(input, Path):
        return _recognise_file(input)
    if isinstance(input, dict):
        return _recognise_json(input)
    for reader in READERS:
        if any(_is_instance(input, name) for name in reader.classes):
            return import_module(reader.module), input
    raise FarmError(
        f"an input must be a path, a ModelProto, an ExportedProgram or a dict, not {type(input).__name__}"
    )


def _recognise_file(path: Path) -> tuple[ModuleType, object]:
    try:
        with path.open("rb") as file:
            start = file.read(max(len(magic) for reader in READERS for magic in reader.magic))
            reader = next((reader for reader in READERS if start.startswith(reader.magic)), None)
            rest = b"" if reader else file.read(MAX_JSON_BYTES)
    except OSError as error:
        raise FarmError(f"cannot read it: {error.strerror}") from None
    return (import_module(reader.module), path) if reader else _recognise_json(_parse_json(start + rest))


def _recognise_json(document: object) -> tuple[ModuleType, object]:
    for reader in READERS:
        if isinstance(document, dict) and any(key in document for key in reader.json_keys):
            return import_module(reader.module), document
    raise UnrelatedFile('this JSON is not a kernel: it has no "op_desc" and no "op_list"')


def _is_instance(value: object, class_name: str) -> bool:
    """`isinstance` without an import: a class whose module is not loaded can have no instances."""
    module, _, name = class_name.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _parse_json(data: bytes) -> Any:
    if not data.strip():
        raise FarmError("the file is empty")
    refuse_lfs_pointer(data)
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
