"""Concurrency limits for each kind of request, so that no kind and no token starves the others.

A request's work first runs in a slot of its own kind, where it may only read and write the database. If it
turns out to need a child process, as for a graph that the farm has not seen, it starts again in a *costly*
slot. So a cached submit or a lookup never waits behind planning.
"""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal, TypeAlias, TypeVar

from fastapi import Depends, Request
from fastapi.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect

from farm.service.checks import TooLarge
from farm.service.wire import SMALL_BODY_BYTES, Busy, caller_of
from farm.workers.confinement import Unwanted, confining
from farm.workers.jobs import STUCK_SECONDS

T = TypeVar("T")
Kind: TypeAlias = Literal[
    "submit", "progress", "cached", "resolve", "lookup", "report", "explain", "overview", "large", "costly"
]

# One token may hold all but one of a kind.
SLOTS: dict[Kind, int] = {
    "submit": 3,
    "progress": 4,
    "cached": 2,
    "resolve": 2,
    "lookup": 3,
    "report": 2,
    "explain": 2,
    "overview": 2,
    "large": 2,  # in place of its own kind, for a request with a large body
    "costly": 4,
}
CONNECTIONS = sum(SLOTS.values()) + 3  # for LISTEN, and for short reads that take no slot, such as a token's
WAIT_SECONDS = 5.0  # for a slot: less than a client of release 0.1 waits for its first reply
MAX_COSTLY_SECONDS = 600
_POLL_SECONDS = 0.2


class Slots:
    def __init__(self) -> None:
        self._all = {kind: asyncio.Semaphore(count) for kind, count in SLOTS.items()}
        self._shares = {kind: defaultdict[str, asyncio.Semaphore](_share_of(kind)) for kind in SLOTS}
        self._progressed_at: dict[object, float] = {}  # of each holder

    @property
    def is_stuck(self) -> bool:
        return any(time.monotonic() - last > STUCK_SECONDS for last in list(self._progressed_at.values()))

    @asynccontextmanager
    async def taken(self, kind: Kind, owner: str) -> AsyncIterator[Callable[[], None]]:
        """Gives a function by which long work says that it goes on."""
        holder, held = object(), []
        try:
            try:
                async with asyncio.timeout(WAIT_SECONDS):
                    for semaphore in (self._shares[kind][owner], self._all[kind]):
                        await semaphore.acquire()
                        held.append(semaphore)
            except TimeoutError:
                raise Busy("the farm is busy") from None
            self._progressed_at[holder] = time.monotonic()
            yield lambda: self._progressed_at.update({holder: time.monotonic()})
        finally:
            self._progressed_at.pop(holder, None)
            for semaphore in held:
                semaphore.release()


def _share_of(kind: Kind) -> Callable[[], asyncio.Semaphore]:
    return lambda: asyncio.Semaphore(SLOTS[kind] - 1)


def _refuse() -> None:
    raise Unwanted


async def in_slot(request: Request, kind: Kind, work: Callable[[], T], body: bytes | bytearray = b"") -> T:
    """Run `work` on a thread. It may run twice, so it must change nothing before its last confined call."""
    slots: Slots = request.app.state.slots
    async with slots.taken(kind if len(body) <= SMALL_BODY_BYTES else "large", caller_of(request)):
        with suppress(Unwanted), confining(_refuse):
            return await run_in_threadpool(work)

    give_up, deadline = threading.Event(), time.monotonic() + MAX_COSTLY_SECONDS

    async def watch() -> None:
        while time.monotonic() < deadline and not await request.is_disconnected():
            await asyncio.sleep(_POLL_SECONDS)
        give_up.set()

    async with slots.taken("costly", caller_of(request)) as progress:
        watcher = asyncio.create_task(watch())
        try:
            with confining(lambda: _refuse() if give_up.is_set() else progress()):
                return await run_in_threadpool(work)
        except Unwanted:
            if time.monotonic() < deadline:
                raise ClientDisconnect from None
            problem = f"the request took longer than the limit of {MAX_COSTLY_SECONDS:g} s"
            raise TooLarge(problem, hint="send it in parts") from None
        finally:
            give_up.set()  # for the thread, if this task is cancelled
            watcher.cancel()


async def _overview_slot(request: Request) -> AsyncIterator[None]:
    async with request.app.state.slots.taken("overview", caller_of(request)):
        yield


# For pages and metrics. It is given back before the response is sent, so a slow reader does not keep it.
in_overview_slot = Depends(_overview_slot, scope="function")
