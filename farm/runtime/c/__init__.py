"""The runtime for C: farm.h and farm.c, which users compile into their own programs."""

from pathlib import Path


def get_include() -> str:
    """The folder of farm.h and farm.c."""
    return str(Path(__file__).parent)
