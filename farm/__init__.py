"""Kernel Farm: compile tensor graphs once, for everyone."""

from importlib import import_module
from typing import TYPE_CHECKING

from farm.errors import FarmError
from farm.release import VERSION

__version__ = VERSION
__all__ = ["FarmError", "Program", "Session", "compile", "get_include", "load"]

if TYPE_CHECKING:
    from farm.client.api import compile
    from farm.runtime.c import get_include
    from farm.runtime.program import Program, load
    from farm.runtime.session import Session
else:
    # Imported on first use, so that running a bundle never pays for the means to make one.
    _MODULES = {
        "compile": "farm.client.api",
        "get_include": "farm.runtime.c",
        "load": "farm.runtime.program",
        "Program": "farm.runtime.program",
        "Session": "farm.runtime.session",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'farm' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
