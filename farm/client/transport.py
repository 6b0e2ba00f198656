"""HTTP requests to a farm. Every request is idempotent, so transient errors are retried."""

from __future__ import annotations

import logging
import math
import os
import random
import re
import ssl
import time
from contextlib import suppress
from http import HTTPStatus
from ipaddress import ip_address
from typing import TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from farm.errors import FarmError, OutOfReach, UsageError
from farm.protocol.handshake import (
    PROTOCOL,
    PROTOCOL_HEADER,
    UNDERSTANDS_HEADER,
    explained,
    mismatch,
    understood,
)
from farm.protocol.messages import Failure

Message = TypeVar("Message")

# Seconds to go on trying a farm that has never answered, one that has only said that it is
# unavailable, and one that has served us and may be restarting.
_PATIENCE_UNSEEN, _PATIENCE_SEEN, _PATIENCE_SERVED = 1.0, 15.0, 120.0
_PATIENCE_BUSY = 3600.0
_CONNECT_SECONDS = 4.0
_FIRST_REPLY_SECONDS, _REPLY_SECONDS = 10.0, 120.0
_CHECKED_BYTES_PER_SECOND = 100_000  # the slowest that a busy service decodes a request
_PASSING = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
_log = logging.getLogger(__name__)


class _Busy(FarmError):
    """The farm has asked for the request again, after so many seconds."""

    seconds = 0


class Transport:
    def __init__(self, url: str, token: str) -> None:
        base = _checked_url(url)
        self._name = str(base).rstrip("/").removesuffix("/v1")
        headers = {
            PROTOCOL_HEADER: PROTOCOL,
            UNDERSTANDS_HEADER: understood(),
            "Content-Type": "application/json",
        }
        if token:
            if not re.fullmatch("[!-~]+", token):
                raise UsageError("FARM_TOKEN has a character that no token has")
            headers["Authorization"] = f"Bearer {token}"
        # Loading the certificates takes longer than a cached submit, and plain HTTP has no use for them.
        verify = base.scheme == "https" and _trusted_certificates()
        self._client = httpx.Client(
            base_url=f"{self._name}/v1", headers=headers, verify=verify, proxy=_proxy(base), trust_env=False
        )
        self._patience = _PATIENCE_UNSEEN

    def close(self) -> None:
        self._client.close()

    def call(
        self,
        method: str,
        path: str,
        returns: type[Message],
        message: object = None,
        *,
        held: float = 0,
        deadline: float = math.inf,
    ) -> Message:
        """`held` is how long the farm is asked to hold its reply back. No retry starts after `deadline`."""
        body = b"" if message is None else msgspec.json.encode(message)
        started, failing_since, pause, has_warned = time.monotonic(), math.inf, 0.1, False
        while True:
            try:
                return self._read(self._send(method, path, body, held), returns)
            except _Busy as error:
                failing_since, self._patience = math.inf, _PATIENCE_SERVED
                if time.monotonic() + error.seconds >= min(started + _PATIENCE_BUSY, deadline):
                    raise OutOfReach(**error.fields()) from None
                if not has_warned:
                    _log.warning("%s: %s; waiting", self._name, error.message)
                    has_warned = True
                pause = error.seconds * 2
            except OutOfReach as error:
                now = time.monotonic()
                failing_since = min(failing_since, now)
                if now >= min(failing_since + self._patience, deadline):
                    raise
                if now > failing_since + _PATIENCE_UNSEEN and not has_warned:
                    _log.warning("%s: %s; trying again", self._name, error.message)
                    has_warned = True
            time.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 1.5, 2)

    def _send(self, method: str, path: str, body: bytes, held: float) -> httpx.Response:
        seconds = _REPLY_SECONDS if self._patience == _PATIENCE_SERVED else _FIRST_REPLY_SECONDS
        seconds += held + len(body) / _CHECKED_BYTES_PER_SECOND
        try:
            return self._client.request(
                method, path, content=body, timeout=httpx.Timeout(seconds, connect=_CONNECT_SECONDS)
            )
        except httpx.RequestError as error:
            if isinstance(error, httpx.ReadTimeout) and self._patience != _PATIENCE_SERVED:
                with suppress(httpx.RequestError):  # a farm that is well, but slow, is given longer
                    if self._client.get("/ready", timeout=_PATIENCE_UNSEEN).is_success:
                        self._patience = _PATIENCE_SERVED
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                hint = "add its authority to the system's certificates, or name its file in SSL_CERT_FILE"
                problem = f"the farm's certificate is not trusted: {error}"
                raise FarmError(problem, source=self._name, hint=hint) from None
            raise self._out_of_reach(str(error) or type(error).__name__) from None

    def _read(self, response: httpx.Response, returns: type[Message]) -> Message:
        status = f"HTTP {response.status_code} {response.reason_phrase}"
        if PROTOCOL_HEADER not in response.headers:
            if response.status_code in _PASSING:
                raise self._out_of_reach(status)
            hint = "check FARM_URL, and the limits of any proxy in front of the farm"
            raise FarmError(f"the reply, {status}, is not from a farm", source=self._name, hint=hint)
        if error := mismatch(response.headers[PROTOCOL_HEADER], is_client=True):
            raise error
        try:
            if response.is_success:
                self._patience = _PATIENCE_SERVED
                return msgspec.json.decode(response.content, type=returns)
            failure = msgspec.json.decode(response.content, type=Failure)
        except (msgspec.MsgspecError, UnicodeDecodeError) as problem:
            raise FarmError(f"the farm's reply is malformed: {problem}", source=self._name) from None
        if re.fullmatch("[0-9]{1,4}", seconds := response.headers.get("Retry-After", "")):
            (busy := _Busy(failure.message, source=self._name)).seconds = int(seconds)
            raise busy
        if response.status_code in _PASSING:
            self._patience = max(self._patience, _PATIENCE_SEEN)
            raise OutOfReach(failure.message, source=self._name)
        raise explained(FarmError(**msgspec.structs.asdict(failure)))

    def _out_of_reach(self, reason: str) -> OutOfReach:
        return OutOfReach(f"the farm is out of reach: {reason}", source=self._name)


def _trusted_certificates() -> ssl.SSLContext:
    """The system's, and Mozilla's for a system that has none, unless the user has named others."""
    import certifi
    import truststore

    context, named = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT), os.environ.get("SSL_CERT_FILE")
    try:
        context.load_verify_locations(named or certifi.where())
    except OSError as error:
        raise UsageError(f"cannot read SSL_CERT_FILE: {error.strerror}", source=named) from None
    return context


def _proxy(url: httpx.URL) -> httpx.Proxy | None:
    """The one that the environment names. httpx would fail on some NO_PROXY, and proxy loopback."""
    proxies = getproxies()
    scheme = next((x for x in (url.scheme, "all") if x in proxies), None)
    if not scheme or _is_loopback(url.host) or proxy_bypass(url.netloc.decode()):
        return None
    try:
        return httpx.Proxy(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
    except (ValueError, httpx.InvalidURL):  # the message does not repeat it, as it may hold a password
        raise UsageError(f"{scheme.upper()}_PROXY must be an http, https or socks5 URL") from None


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _checked_url(text: str) -> httpx.URL:
    # The message does not repeat it, as it may hold a password.
    wrong = UsageError("FARM_URL must look like https://HOST or http://HOST:PORT")
    try:
        url = httpx.URL(text)
        url.raw_host.decode().encode("idna")  # as the resolver will
    except (httpx.InvalidURL, UnicodeError):
        raise wrong from None
    if url.scheme not in ("http", "https") or not url.host or url.query or url.fragment:
        raise wrong
    if not 0 <= (url.port or 0) < 1 << 16:
        raise wrong
    if url.userinfo:
        raise UsageError("FARM_URL must hold no user or password", hint="put the token in FARM_TOKEN")
    return url
