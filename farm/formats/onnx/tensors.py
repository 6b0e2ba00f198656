"""Constant tensors. Their types are read at once, and their values only on demand."""

from __future__ import annotations

import math
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
from onnx import TensorProto, numpy_helper

from farm import ops
from farm.errors import FarmError
from farm.formats.folding import Loader
from farm.formats.onnx.narrow import NARROW_TYPES, packed_type
from farm.formats.source import refuse_lfs_pointer
from farm.ir import Array, DType, TensorType
from farm.ir.lazy import cached_property

DTYPES: dict[int, DType] = {
    TensorProto.DataType.Value({"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype, dtype.name)): dtype
    for dtype in DType
}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise FarmError(f"the element type {type_name(code)} is not supported")
    return DTYPES[code]


def code_of(dtype: DType) -> int:
    return next(code for code, other in DTYPES.items() if other is dtype)


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else str(code)


class Storage:
    """Finds a model's tensor data, which is in a protobuf message, the model's file or an external file.

    Files are memory-mapped, so an array may be unaligned, and a caller that keeps one must copy it.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path and path.absolute()
        self._mapped: dict[str, Array] = {}
        self.opened: dict[str, os.stat_result] = {}  # the external files

    def open(self, tensor: TensorProto, span: range | None = None) -> tuple[TensorType, Loader]:
        """A tensor's type and loader. `span` is its byte range, if its data was left in the model's file.

        Integers of less than a byte are left packed, so their type is that of their bytes.
        """
        narrow = NARROW_TYPES.get(tensor.data_type)
        type = TensorType(narrow[0] if narrow else dtype_of(tensor.data_type), tuple(tensor.dims))
        type = packed_type(tensor.dims, narrow[1]) if narrow else type
        shape = ops.static(*type.shape)
        size = math.prod(shape) * type.dtype.size
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external(tensor, size)
            _check_length(len(data), size, type)
            return type, lambda: data.view(type.dtype.numpy).reshape(shape)
        if span is not None:
            _check_length(len(span), size, type)
            return type, lambda: self._inline(span).view(type.dtype.numpy).reshape(shape)
        return type, lambda: (_packed_bytes if narrow else _from_message)(tensor, type)

    def _inline(self, span: range) -> Array:
        try:
            if self._file.size() < span.stop:  # reading a mapping beyond a truncated file raises SIGBUS
                raise ValueError
            data = np.frombuffer(self._file, np.uint8, len(span), span.start)
        except OSError as error:
            raise FarmError(f"cannot read it: {error.strerror}", source=str(self._path)) from None
        except ValueError:
            raise FarmError("the file changed while it was being read", source=str(self._path)) from None
        if len(span) >= mmap.PAGESIZE:  # release the pages when the array is freed
            start = span.start - span.start % mmap.PAGESIZE
            weakref.finalize(data, self._file.madvise, mmap.MADV_DONTNEED, start, span.stop - start)
        return data

    @cached_property
    def _file(self) -> mmap.mmap:
        assert self._path is not None
        with self._path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def _external(self, tensor: TensorProto, size: int) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        try:
            # A length of 0 means that none is stated.
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0)) or size
            if min(offset, length) < 0:
                raise ValueError("its offset or length is negative")
            if location not in self._mapped:
                file = self._beside(location)
                self.opened[location] = file.stat()
                is_empty = not self.opened[location].st_size  # and so cannot be mapped
                self._mapped[location] = np.asarray([] if is_empty else np.memmap(file, mode="r"), np.uint8)
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", error)
            raise FarmError(f'cannot read the external data "{location}": {reason}') from None
        refuse_lfs_pointer(self._mapped[location][:64].tobytes(), f'the external data "{location}"')
        return self._mapped[location][offset : offset + length]

    def _beside(self, location: str) -> Path:
        if self._path is None:
            raise FarmError(
                f'its data is in "{location}"', hint="pass the model's path, or load that data first"
            )
        file = (self._path.parent / location).resolve()
        if not any(map(file.is_relative_to, _data_folders(self._path, Path(location)))):
            raise FarmError(f'the external data "{location}" is outside the model\'s folder')
        if not file.is_file():
            raise FarmError(f'the external data "{location}" is missing', details=[f"it is not at {file}"])
        return file


def _data_folders(model: Path, location: Path) -> list[Path]:
    """Where external data may really lie. A stranger's model must not read the user's other files."""
    named, real = model.parent.resolve(), model.resolve().parent
    if location.is_absolute() or ".." in location.parts:
        return [named, real]
    # In a download cache, the model and its data are links into a store. Trust the data's link as far as
    # the model's own leads.
    store = Path(os.path.commonpath([named, real]))
    # Hugging Face keeps a small model in its repository's folder, and large data in a store beside that.
    return [store, *([store.parent / "blobs"] if store.name.startswith("models--") else [])]


def _check_length(found: int, needed: int, type: TensorType) -> None:
    if found != needed:
        raise FarmError(f"it has {found} bytes of data, and a {type} needs {needed}")


def _packed_bytes(tensor: TensorProto, type: TensorType) -> Array:
    raw, shape = tensor.raw_data, ops.static(*type.shape)
    data = np.frombuffer(raw, np.uint8) if raw else np.array(tensor.int32_data, np.int32).astype(np.uint8)
    if data.size != type.size:
        raise FarmError(f'the tensor "{tensor.name}" has {data.size} bytes of data, and needs {type.size}')
    return data.reshape(shape)


def _from_message(tensor: TensorProto, type: TensorType) -> Array:
    try:
        if type.dtype is DType.BFLOAT16:  # onnx 1.18 would give its bits as integers
            bits = tensor.raw_data or np.array(tensor.int32_data).astype(np.uint16).tobytes()
            return np.frombuffer(bits, type.dtype.numpy).reshape(ops.static(*type.shape))
        return numpy_helper.to_array(tensor)
    except ValueError:
        raise FarmError(f'the data of the tensor "{tensor.name}" does not make a {type}') from None
