"""ONNX Runtime's Python interface, on Kernel Farm: `from farm import onnxruntime as ort`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from farm.onnxruntime import capi
from farm.onnxruntime.declarations import ModelMetadata, NodeArg
from farm.onnxruntime.errors import Lacking
from farm.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from farm.onnxruntime.session import PROVIDER, InferenceSession, set_seed

__version__ = "1.32.0"  # of the ONNX Runtime that the tests compare it with
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "capi",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]


def get_available_providers() -> list[str]:
    return [PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def preload_dlls(*arguments: object, **options: object) -> None:
    """Only ONNX Runtime's providers for GPUs need any."""


def disable_telemetry_events() -> None:
    """There are none."""


def set_default_logger_severity(severity: int) -> None:
    """Kernel Farm logs only through Python's logger `farm`."""


set_default_logger_verbosity = set_default_logger_severity

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise Lacking(name)
