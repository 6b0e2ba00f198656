"""Celery on Redis, set up only to deliver: the database knows what is to do, so messages may be lost."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu.connection import Connection
from kombu.exceptions import KombuError
from redis import RedisError

from farm.errors import FarmError

TASK = "farm.jobs.v1"
KEY_PREFIX = "farm:"
_SOCKET_SECONDS = 5


class Message(NamedTuple):
    """The task's arguments."""

    ids: list[int]
    batch: str  # only for the log


class BrokerUnavailable(FarmError):
    """The broker is out of reach. Trying again may succeed."""


class Publisher:
    def __init__(self, broker_url: str) -> None:
        self._app = celery_app(broker_url)
        self._connection = self._app.connection_for_write()

    def length(self, queue: str) -> int:
        with self._connected() as connection:
            return int(connection.default_channel.queue_declare(queue).message_count)

    def send(self, queue: str, message: Message) -> None:
        with self._connected() as connection:
            self._app.send_task(TASK, message, queue=queue, connection=connection)

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            yield self._connection.ensure_connection(max_retries=0)
        except (KombuError, RedisError, OSError) as error:
            self._connection.collect()
            self._connection = self._app.connection_for_write()
            raise BrokerUnavailable(f"cannot use the broker: {error}") from error


class _EagerConnection(Connection):
    """A connection that retries every second. Celery's own pauses grow to 30 s, and cannot be set."""

    def ensure_connection(self, *arguments: Any, **options: Any) -> Any:
        return super().ensure_connection(*arguments, interval_start=1, interval_step=0, **options)  # type: ignore[no-untyped-call]


def celery_app(broker_url: str) -> Celery:
    _check(broker_url)
    broker_url = _verifying(broker_url)
    app = Celery("farm", set_as_current=False)
    app.amqp.Connection = _EagerConnection
    app.conf.update(
        broker_read_url=broker_url,
        broker_write_url=broker_url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        broker_transport_options={
            "global_keyprefix": KEY_PREFIX,
            "socket_timeout": _SOCKET_SECONDS,
            "socket_connect_timeout": _SOCKET_SECONDS,
            # A worker that waits for a message on a dead connection learns of it only through these.
            "socket_keepalive": True,
            "socket_keepalive_options": {
                socket.TCP_KEEPIDLE: 5,
                socket.TCP_KEEPINTVL: 3,
                socket.TCP_KEEPCNT: 3,
            },
            "priority_steps": [0],
            # An acknowledgement that cannot reach Redis would use up its process's prefetch for good.
            # Redis need not track messages, as the scheduler resends the jobs of one that is lost.
            "ack_emulation": False,
        },
        task_ignore_result=True,
        task_publish_retry=False,
        # Together, these keep a busy process from holding a message that an idle one could take.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_remote_control=False,
    )
    return app


def _verifying(broker_url: str) -> str:
    """Kombu would trust any certificate, and so send the password to any server."""
    url = urlsplit(broker_url)
    query = {"ssl_cert_reqs": "required"} | dict(parse_qsl(url.query))
    query.setdefault("ssl_check_hostname", str(not query["ssl_cert_reqs"].lower().endswith("none")))
    return url._replace(query=urlencode(query)).geturl() if url.scheme == "rediss" else broker_url


def _check(broker_url: str) -> None:
    """Validate the URL here, since a library's parse error may quote the password."""
    try:
        url = urlsplit(broker_url)
        is_valid = url.scheme in ("redis", "rediss") and url.hostname and url.port != 0
        is_valid = is_valid and not url.fragment and int(url.path.lstrip("/") or 0) >= 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise FarmError(
            "the broker's URL is not a Redis URL",
            hint="write it as redis://:PASSWORD@HOST:6379/0, with any special characters percent-encoded",
        )
