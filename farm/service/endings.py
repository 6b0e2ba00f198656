"""Waking the requests that wait for a batch, as soon as it ends."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from farm.models.storage.database import Database
from farm.models.storage.sql import ENDED


class Endings:
    def __init__(self, database: Database) -> None:
        self._waiting: dict[asyncio.Event, tuple[str, asyncio.AbstractEventLoop]] = {}
        database.subscribe(ENDED, self._heard)

    @contextmanager
    def watching(self, batch: str) -> Iterator[asyncio.Event]:
        """Gives an event that is set when the batch may have ended."""
        self._waiting[event := asyncio.Event()] = batch, asyncio.get_running_loop()
        try:
            yield event
        finally:
            del self._waiting[event]

    def _heard(self, ended: str) -> None:
        for event, (batch, loop) in self._waiting.copy().items():
            if ended in (batch, ""):
                with suppress(RuntimeError):  # the service has stopped
                    loop.call_soon_threadsafe(event.set)
