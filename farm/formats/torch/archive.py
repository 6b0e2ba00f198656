"""A .pt2 file: a zip with a graph in JSON, and the weights' raw bytes.

PyTorch's own loader unpickles parts of it and evaluates others. Here it is only ever data.
"""

from __future__ import annotations

import ast
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import torch
from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

from farm.errors import FarmError
from farm.formats.source import MAX_JSON_BYTES
from farm.formats.torch.sizes import dtype_of
from farm.formats.torch.tracer import array_of
from farm.ir import Array, TensorType

T = TypeVar("T")
Union = dict[str, Any]  # one key, such as `as_int`, says what the value is

_SCHEMA = 8
_MAX_FORMULA = 1000  # characters


class TensorMeta(msgspec.Struct):
    dtype: int
    sizes: list[Union]
    strides: list[Union]
    storage_offset: Union

    @property
    def torch_dtype(self) -> torch.dtype:
        return _SERIALIZE_TO_TORCH_DTYPE[self.dtype]


class Argument(msgspec.Struct):
    name: str
    arg: Union
    kind: int | None = None  # 2 if it is passed by name


class Step(msgspec.Struct):
    target: str
    inputs: list[Argument]
    outputs: list[Union]
    metadata: dict[str, str]
    name: str | None = None


class Body(msgspec.Struct):
    inputs: list[Union]
    outputs: list[Union]
    nodes: list[Step]
    tensor_values: dict[str, TensorMeta]


class Signature(msgspec.Struct):
    input_specs: list[Union]
    output_specs: list[Union]


class Module(msgspec.Struct):
    graph: Body
    signature: Signature
    module_call_graph: list[Union]


class Range(msgspec.Struct):
    min_val: int | None
    max_val: int | None


class Model(msgspec.Struct):
    graph_module: Module
    range_constraints: dict[str, Range]
    schema_version: dict[str, int]


class Payload(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: TensorMeta | None


class _Payloads(msgspec.Struct):
    config: dict[str, Payload]


@contextmanager
def malformed() -> Iterator[None]:
    """Whatever a file's contents make go wrong is the file's fault."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        SyntaxError,
        RuntimeError,
        OSError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        problem = f"{type(error).__name__}: {error!s:.300}".partition("\n")[0]
        raise FarmError(
            f"the .pt2 file is damaged or truncated ({problem})", hint="export and save it again"
        ) from None


class Archive:
    def __init__(self, file: Path | IO[bytes]) -> None:
        self._zip = zipfile.ZipFile(file)
        found = [name for name in self._zip.namelist() if name.endswith("/models/model.json")]
        if len(found) != 1:
            raise FarmError(
                "it is a zip file, but no exported program: it may be a checkpoint, or TorchScript",
                hint="write one with torch.export.save(torch.export.export(model, inputs), path)",
            )
        self._root = found[0].removesuffix("models/model.json")
        self.model = self._decoded("models/model.json", Model)
        if (major := self.model.schema_version["major"]) != _SCHEMA:
            raise FarmError(f"its schema has version {major}, and we read {_SCHEMA}", hint="export it again")
        self._payloads = {
            name: (f"data/{folder}/{payload.path_name}", payload)
            for folder in ("weights", "constants")
            for name, payload in self._decoded(
                f"data/{folder}/model_{folder}_config.json", _Payloads
            ).config.items()
        }

    def _decoded(self, name: str, kind: type[T]) -> T:
        if self._zip.getinfo(self._root + name).file_size > MAX_JSON_BYTES:
            raise FarmError(f"its {name} is over the limit of {MAX_JSON_BYTES >> 20} MiB")
        return msgspec.json.decode(self._zip.read(self._root + name), type=kind)

    def weight(self, name: str) -> tuple[object, TensorType, Callable[[], Array]]:
        """A key that tied weights share, the type, and a loader."""
        path, payload = self._payloads[name]
        if payload.use_pickle or (meta := payload.tensor_meta) is None:
            raise FarmError(
                f'"{name}" is stored as a pickle, and opening that could run any code',
                hint="make it a plain tensor before exporting",
            )
        shape, strides = (tuple(x["as_int"] for x in sizes) for sizes in (meta.sizes, meta.strides))
        type, offset = TensorType(dtype_of(meta.torch_dtype), shape), meta.storage_offset["as_int"]

        def load() -> Array:
            with malformed():
                memory = torch.frombuffer(
                    bytearray(self._zip.read(self._root + path)) or bytearray(8), dtype=meta.torch_dtype
                )
                return array_of(memory.as_strided(shape, strides, offset))

        return (path, type, strides, offset), type, load


def size_from(size: Union, symbol: Callable[[str, int], Any]) -> Any:
    """A size such as `Mul(Integer(2), Symbol('s3'))`. `symbol` gets each name, and an example of the size."""
    if "as_int" in size:
        return int(size["as_int"])
    text, hint = size["as_expr"]["expr_str"], (size["as_expr"].get("hint") or {}).get("as_int", 2)

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name("Symbol"), args=[ast.Constant(str(name))]):
                return symbol(name, hint)
            case ast.Call(func=ast.Name("Integer"), args=[number]):
                return int(ast.literal_eval(number))
            case ast.Call(func=ast.Name("Add"), args=[a, b]):
                return value(a) + value(b)
            case ast.Call(func=ast.Name("Mul"), args=[a, b]):
                return value(a) * value(b)
        raise FarmError(f"an input has the size {text[:80]}, which is not linear in a dimension")

    return value(ast.parse(text[:_MAX_FORMULA], mode="eval").body)
