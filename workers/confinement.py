"""Bounding the work that a client's graph can cause in a server.

Checking, planning or explaining a graph may cost anything, whatever its size. Code that does so goes through
`confined`. In a client that is a plain call. Inside `confining`, it runs in a child process, at low priority,
under limits of time and memory, and only for as long as somebody wants the result.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

from farm.chunks import chunks
from farm.errors import FarmError, contained
from farm.workers import fingerprints
from farm.workers.children import Child, Pool, Task

T = TypeVar("T")
Call: TypeAlias = tuple[bytes, *tuple[Any, ...]]  # a document, and any other arguments

MAX_SECONDS, MAX_BYTES = 300, 4 << 30  # for one graph: several times what the largest allowed one needs
_NICENESS = 15
_GROUP_BYTES, _GROUP_SECONDS = 32 << 10, 5

_poll: ContextVar[Callable[[], None] | None] = ContextVar("poll", default=None)


class Unwanted(BaseException):
    """Raised by a `poll` to give the work up. It is no fault, so no handler of faults catches it."""


def _load() -> fingerprints.Fingerprints:
    for module in (*fingerprints.ROOTS["planner"], *fingerprints.ROOTS["expander"]):
        import_module(module)
    return fingerprints.current()


def _start() -> Child:
    """After an upgrade in place a child would run other code, so the work then stays in this process."""
    child = Child(_NICENESS)
    if child.call(Task("starting a process"), _load) != fingerprints.current():
        child.close()
    return child


_children = Pool(_start)


@contextmanager
def confining(poll: Callable[[], None]) -> Iterator[None]:
    """`poll` is called before each confined call, and several times a second during it."""
    token = _poll.set(poll)
    try:
        yield
    finally:
        _poll.reset(token)


def confined(doing: str, function: Callable[..., T], *arguments: object, seconds: float | None = None) -> T:
    """Call a pure function that a module defines. `doing` names the work in an error."""
    if (poll := _poll.get()) is None:
        return function(*arguments)
    poll()
    with _children.borrowed() as child:
        return child.call(
            Task(doing, min(seconds or MAX_SECONDS, MAX_SECONDS), MAX_BYTES), function, *arguments, poll=poll
        )


def confined_each(
    doing: str, function: Callable[..., T], calls: Iterable[Call], seconds: float
) -> Iterator[T | FarmError]:
    """The result or the error of each call, in order. Once `seconds` have passed, the rest are not made.

    Small documents go to the child in groups, since a trip there costs half as much as planning one. If a
    group fails or is slow, its calls are made again one by one, so that only the guilty one is blamed.
    """
    deadline = time.monotonic() + seconds
    for group in chunks(calls, lambda call: len(call[0]), _GROUP_BYTES if _poll.get() else 0):
        results: list[T] = []
        if len(group) > 1:
            with suppress(FarmError):
                results = confined(doing, _call_all, function, group, seconds=_GROUP_SECONDS)
        yield from results or (_outcome(doing, function, call) for call in group)
        if time.monotonic() > deadline:
            return


def _outcome(doing: str, function: Callable[..., T], call: Call) -> T | FarmError:
    try:
        with contained():
            return confined(doing, function, *call)
    except FarmError as error:
        return error


def _call_all(function: Callable[..., T], calls: Sequence[Call]) -> list[T]:
    return [function(*call) for call in calls]


def checkpoint() -> None:
    """For long work that cannot leave this process: give it up here if it is no longer wanted."""
    if poll := _poll.get():
        poll()


def warm_up() -> None:
    """Start a child now, so that the first graph need not wait for one."""
    with _children.borrowed():
        pass
