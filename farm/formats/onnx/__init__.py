"""The reader of ONNX models. `reader` is its entry point, and `converters` holds the ops."""

from functools import partial

from farm.formats.onnx.reader import read_model as read

__all__ = ["read", "read_exact"]

read_exact = partial(read, exact=True)
