"""The one exception that users see, whether through Python, the command line or HTTP."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class FarmError(Exception):
    """What went wrong, in which file (`source`) and where in it (`place`), and what to do (`hint`)."""

    def __init__(
        self,
        message: str,
        *,
        source: str | None = None,
        place: str | None = None,
        details: Sequence[str] = (),
        hint: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.source = source
        self.place = place
        self.details = list(details)
        self.hint = hint

    def __str__(self) -> str:
        headline = ": ".join(part for part in (self.source, self.place, self.message) if part)
        hints = [f"hint: {self.hint}"] if self.hint else []
        return "\n  ".join(map(printable, [headline, *self.details, *hints]))

    def fields(self) -> dict[str, Any]:
        """The error as JSON values; `FarmError(**fields)` restores it."""
        return {name: getattr(self, name) for name in ("message", "source", "place", "details", "hint")}


class UsageError(FarmError):
    """The fault is in the options, and not in an input."""


class OutOfReach(FarmError):
    """A farm did not answer, or cannot work for now. Trying again may succeed."""


class Unwritable(FarmError):
    """FARM_HOME is read-only, or its disk is full. It can still be read."""


class GpuUnavailable(FarmError):
    """The fault is in the machine's driver, GPU or free memory, and not in the code that it was given."""


class Unverifiable(FarmError):
    """A kernel is too large, or has no valid input that can be drawn. That says nothing against its code."""


def printable(text: object) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


@contextmanager
def located(*, source: str | None = None, place: str | None = None) -> Iterator[None]:
    """Give errors raised inside a location, unless they already know a better one."""
    try:
        yield
    except FarmError as error:
        error.source = error.source or source
        error.place = error.place or place
        raise


@contextmanager
def contained() -> Iterator[None]:
    """Make any exception a `FarmError`, so that a bug of ours fails one input and not its whole batch."""
    try:
        yield
    except FarmError:
        raise
    except MemoryError as error:
        raise FarmError("there is not enough memory") from error
    except Exception as error:
        import traceback

        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise FarmError(
            f"internal error: {type(error).__name__}: {error}",
            details=[f"at {frame.filename}:{frame.lineno}"],
            hint="this is a bug in Kernel Farm; please report it, with the input and the command",
        ) from error
