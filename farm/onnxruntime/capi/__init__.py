"""Where ONNX Runtime keeps its exceptions."""

from farm.onnxruntime.capi import onnxruntime_pybind11_state

__all__ = ["onnxruntime_pybind11_state"]
