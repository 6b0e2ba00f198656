"""The reader of ONNX models. `reader` is its entry point, and `converters` holds the ops."""

from farm.formats.onnx.reader import read_model as read_with

__all__ = ["read_with"]
