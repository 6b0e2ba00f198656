"""PyTorch's graphs: those that `torch.compile` hands its back end, and exported programs.

Only this module and `versions` can be imported without torch.
"""

from __future__ import annotations

from importlib.util import find_spec
from typing import Any

from farm.errors import FarmError
from farm.formats.source import Dims, Source
from farm.formats.torch.versions import private_api


def read(input: Any, dims: Dims) -> Source:
    """`input` is the path of a .pt2 file, or an `ExportedProgram`."""
    if find_spec("torch") is None:
        raise FarmError(
            "it is a zip file, as PyTorch's .pt2 files are, and reading those needs torch",
            hint='install Kernel Farm with its extra "torch"; the bundle will run without it',
        )
    with private_api():
        from farm.formats.torch.exported import read_exported

    return read_exported(input, dims)
