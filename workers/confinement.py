"""Bounding the work that a client's graph can cause in a server.

Checking, planning or explaining a graph may cost anything, whatever its size. Code that does so goes through
`confined`. In a client that is a plain call. Inside `confining`, it runs in a child process, at low priority,
under limits of time and memory, and only for as long as somebody wants the result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import TypeVar

from farm.workers import fingerprints
from farm.workers.children import Child, Pool, Task

T = TypeVar("T")

MAX_SECONDS, MAX_BYTES = 300, 4 << 30  # for one graph: several times what the largest allowed one needs
_NICENESS = 15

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


def confined(doing: str, function: Callable[..., T], *arguments: object) -> T:
    """Call a pure function that a module defines. `doing` names the work in an error."""
    if (poll := _poll.get()) is None:
        return function(*arguments)
    poll()
    with _children.borrowed() as child:
        return child.call(Task(doing, MAX_SECONDS, MAX_BYTES), function, *arguments, poll=poll)


def checkpoint() -> None:
    """For long work that cannot leave this process: give it up here if it is no longer wanted."""
    if poll := _poll.get():
        poll()


def warm_up() -> None:
    """Start a child now, so that the first graph need not wait for one."""
    with _children.borrowed():
        pass
