"""`farm serve`."""

from __future__ import annotations

import logging
import socket

import uvicorn

from farm.errors import FarmError
from farm.models.storage.database import Database
from farm.service.access import is_loopback
from farm.service.app import create_app

_DRAIN_SECONDS = 10
_log = logging.getLogger(__name__)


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
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_DRAIN_SECONDS
    )
    server: uvicorn.Server = uvicorn.Server(config)
    _log.info("serving on http://%s:%d", f"[{address}]" if ":" in address else address, port)
    server.run([listener])
