"""The versions of PyTorch that the readers fit. They use much of its private API."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from farm.errors import FarmError

TESTED = ((2, 13),)


@contextmanager
def private_api() -> Iterator[None]:
    """Refuse an older torch, and blame an untested one for any name that it lacks."""
    installed = version("torch")
    release = tuple(map(int, installed.split(".")[:2]))
    hint = f"install torch {' or '.join(f'{major}.{minor}' for major, minor in TESTED)}"
    if release < TESTED[0]:
        raise FarmError(f"torch {installed} is too old for Kernel Farm", hint=hint)
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if release in TESTED:
            raise
        raise FarmError(f"Kernel Farm does not fit torch {installed}: {error}", hint=hint) from error
