"""Counting lookups, without making each wait for a write."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fastapi import FastAPI
from fastapi.concurrency import run_in_threadpool

from farm.errors import FarmError
from farm.models.reports import statistics
from farm.models.storage.database import Database

_FLUSH_SECONDS = 1


class Lookups:
    """The hits and misses that the database has yet to be told of."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock = threading.Lock()
        self._hits = self._misses = 0

    def count(self, hits: int, asked: int) -> None:
        with self._lock:
            self._hits += hits
            self._misses += asked - hits

    def flush(self) -> None:
        with self._lock:
            usage = statistics.Usage(lookup_hits=self._hits, lookup_misses=self._misses)
            self._hits = self._misses = 0
        if any(usage):
            # Not tried again: a commit that seems to fail may have succeeded, and the cache may be read-only.
            with suppress(FarmError), self._database.writing() as db:
                statistics.add_usage(db, usage)

    @asynccontextmanager
    async def flushing(self, _: FastAPI) -> AsyncIterator[None]:
        """For as long as an application runs, and as it stops."""

        async def repeat() -> None:
            while True:
                await asyncio.sleep(_FLUSH_SECONDS)
                await run_in_threadpool(self.flush)

        task = asyncio.create_task(repeat())
        yield
        task.cancel()
        await run_in_threadpool(self.flush)
