"""Hearing `sql.notify`. With SQLite, only this process's own notifications are heard."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from typing import Any, TypeAlias

from sqlalchemy import Connection

from farm.errors import FarmError
from farm.models.storage.sql import Channel

Subscriber: TypeAlias = Callable[[str], object]  # takes a payload, which is empty if some may have been lost

_PAUSE_SECONDS = 0.5
_in_process: defaultdict[tuple[object, Channel], list[Subscriber]] = defaultdict(list)


def listen_in_process(database: object, channel: Channel, heard: Subscriber) -> Callable[[], None]:
    """Gives a function that stops listening."""
    _in_process[database, channel].append(heard)
    return lambda: _in_process[database, channel].remove(heard)


def tell_in_process(database: object, notifications: Iterable[tuple[Channel, str]]) -> None:
    for channel, payload in notifications:
        for heard in list(_in_process.get((database, channel), ())):
            heard(payload)


def listen_to_postgresql(
    connect: Callable[[], AbstractContextManager[Connection]], channel: Channel, heard: Subscriber
) -> Callable[[], None]:
    """Listen on a thread, which connects again after an outage. Gives a function that stops it."""
    import psycopg

    stopped = threading.Event()

    def listen() -> None:
        while not stopped.is_set():
            with suppress(FarmError, psycopg.Error), connect() as db:
                db.exec_driver_sql(f"LISTEN {channel}")
                connection: Any = db.connection.driver_connection
                heard("")
                while not stopped.is_set():
                    for notification in connection.notifies(timeout=_PAUSE_SECONDS):
                        heard(notification.payload)
            stopped.wait(_PAUSE_SECONDS)

    threading.Thread(target=listen, daemon=True).start()
    return stopped.set
