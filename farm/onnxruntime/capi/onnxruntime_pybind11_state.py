"""The module from which programs import ONNX Runtime's exceptions."""

from farm.onnxruntime.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

__all__ = ["Fail", "InvalidArgument", "InvalidProtobuf", "NoSuchFile"]

# ONNX Runtime tells these causes apart. One of the names would hide a built-in from a type checker.
globals().update(dict.fromkeys(["EPFail", "InvalidGraph", "NotImplemented", "RuntimeException"], Fail))
