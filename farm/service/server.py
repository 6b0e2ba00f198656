"""`farm serve`."""

from __future__ import annotations

import asyncio
import logging
import socket
import sys
import threading

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from farm.errors import FarmError
from farm.models.storage.database import Database
from farm.service.access import is_loopback
from farm.service.app import create_app
from farm.workers.confinement import warm_up

HEADER_SECONDS = 15.0
_DRAIN_SECONDS = 10
_SWITCH_SECONDS = 0.0005  # a short request takes the GIL many times, and would wait 5 ms for it each time
_log = logging.getLogger(__name__)


class _Impatient(H11Protocol):
    """Closes a connection that is silent, stops inside its headers, or stops reading its reply.

    Uvicorn would wait for ever.
    """

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_request()

    def on_response_complete(self) -> None:
        self._expect_request()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._deadline:
            self._deadline.cancel()
        super().connection_lost(exc)

    def _expect_request(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        unsent = self.transport.get_write_buffer_size()
        self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_idle, self.cycle, unsent)

    def _close_if_idle(self, cycle: object, unsent_before: int) -> None:
        unsent = self.transport.get_write_buffer_size()
        if 0 < unsent < unsent_before:
            self._deadline = self.loop.call_later(HEADER_SECONDS, self._close_if_idle, cycle, unsent)
        elif unsent and unsent == unsent_before:
            self.transport.abort()
        elif self.cycle is cycle:  # no later request has begun
            self.transport.close()


def serve(database: Database, host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise FarmError(f"cannot listen on {host}, port {port}: {error}") from None
    # Connections inherit it. Without it, each reply's body waits for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    address, port = listener.getsockname()[:2]
    app = create_app(database, on_loopback=is_loopback(address), stopping=lambda: server.should_exit)
    # No access log: a URL is where a careless client puts its token.
    config = uvicorn.Config(
        app,
        http=_Impatient,
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server: uvicorn.Server = uvicorn.Server(config)
    _log.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    sys.setswitchinterval(_SWITCH_SECONDS)
    threading.Thread(target=warm_up, daemon=True).start()
    server.run([listener])
