"""Loads and runs Kernel Farm's bundles. The names are those of the package `farm`."""

from farm_runtime.errors import FarmError
from farm_runtime.release import VERSION as __version__
from farm_runtime.runtime.c import get_include
from farm_runtime.runtime.program import Program, load
from farm_runtime.runtime.session import Session

__all__ = ["FarmError", "Program", "Session", "__version__", "get_include", "load"]
