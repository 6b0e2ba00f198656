"""The module from which programs import ONNX Runtime's exceptions."""

from farm.onnxruntime.errors import Fail, InvalidArgument, InvalidProtobuf, NoSuchFile

InvalidGraph = RuntimeException = Fail

__all__ = ["Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "RuntimeException"]
