"""Handing a model that we refuse to the real ONNX Runtime, for `farm onnxruntime --fallback`."""

from __future__ import annotations

import dataclasses
import importlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from farm.errors import FarmError
from farm.onnxruntime.capi import onnxruntime_pybind11_state
from farm.onnxruntime.errors import Fail, NoSuchFile
from farm.onnxruntime.options import SessionOptions

VARIABLE = "FARM_ONNXRUNTIME_FALLBACK"
_importing = threading.Lock()
_log = logging.getLogger(__name__)


def real_session(model: Path | bytes, options: SessionOptions, refusal: FarmError) -> Any:
    """Without the flag, or without ONNX Runtime, this raises the refusal."""
    if os.environ.get(VARIABLE) != "1" or isinstance(refusal, NoSuchFile):
        raise refusal
    try:
        with _importing:
            real = _real_module()
    except ImportError as error:
        refusal.details.append(f"--fallback needs the package onnxruntime: {error}")
        raise refusal from None
    theirs = real.SessionOptions()
    for name in (x.name for x in dataclasses.fields(options) if not x.name.startswith("_")):
        if (value := getattr(options, name)) != getattr(SessionOptions(), name):
            setattr(
                theirs, name, type(getattr(theirs, name))(value.value) if isinstance(value, Enum) else value
            )
    for entry in options._entries.items():
        theirs.add_session_config_entry(*entry)
    for override in options._dims.items():
        theirs.add_free_dimension_override_by_name(*override)
    with our_errors():
        session = real.InferenceSession(model, theirs, providers=["CPUExecutionProvider"])
    _log.warning("warning: ONNX Runtime runs this model, which Kernel Farm refuses: %s", refusal)
    return session


@contextmanager
def our_errors() -> Iterator[None]:
    """The program has imported our exceptions, so ONNX Runtime's become those of the same names."""
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime."):
            raise
        raise getattr(onnxruntime_pybind11_state, type(error).__name__, Fail)(str(error)) from None


@cache
def _real_module() -> Any:
    """The package imports its own parts by name, so it gets that name back for the time of its import."""

    def take_modules() -> dict[str, Any]:
        return {x: sys.modules.pop(x) for x in list(sys.modules) if x.partition(".")[0] == "onnxruntime"}

    path, ours = sys.path.copy(), take_modules()
    sys.path[:] = [entry for entry in path if not Path(entry).match("farm/onnxruntime/hook")]
    try:
        return importlib.import_module("onnxruntime")
    finally:
        take_modules()
        sys.modules.update(ours)
        sys.path[:] = path
