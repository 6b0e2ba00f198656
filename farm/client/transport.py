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
from typing import TypeVar, cast
from urllib.parse import SplitResult, unquote, urlsplit

import msgspec
import urllib3
from urllib3.exceptions import HTTPError, ReadTimeoutError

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


class Refused(FarmError):
    """The farm's own answer to a request that it will not serve."""

    status = 0


class Transport:
    def __init__(self, url: str, token: str) -> None:
        base = _checked_url(url)
        self._name = base.geturl().rstrip("/").removesuffix("/v1")
        self._headers = {
            PROTOCOL_HEADER: PROTOCOL,
            UNDERSTANDS_HEADER: understood(),
            "Accept-Encoding": "gzip",
            "Content-Type": "application/json",
        }
        if token:
            if not re.fullmatch("[!-~]+", token):
                raise UsageError("FARM_TOKEN has a character that no token has")
            self._headers["Authorization"] = f"Bearer {token}"
        self._pools = _pools_for(base)
        self._patience = _PATIENCE_UNSEEN

    def close(self) -> None:
        self._pools.clear()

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
        """`held` is how long the farm is asked to hold its reply back. No retry starts after `deadline`.

        A reply is JSON, unless `returns` is `bytes`.
        """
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

    def _send(self, method: str, path: str, body: bytes, held: float) -> urllib3.BaseHTTPResponse:
        seconds = _REPLY_SECONDS if self._patience == _PATIENCE_SERVED else _FIRST_REPLY_SECONDS
        more = len(body) / _CHECKED_BYTES_PER_SECOND  # the limit for connecting also covers sending
        try:
            return self._request(method, path, body, _CONNECT_SECONDS + more, seconds + held + more)
        except HTTPError as error:
            if isinstance(error, ReadTimeoutError) and self._patience != _PATIENCE_SERVED:
                with suppress(HTTPError):  # a farm that is well, but slow, is given longer
                    if self._request("GET", "/ready", b"", _PATIENCE_UNSEEN, _PATIENCE_UNSEEN).status < 300:
                        self._patience = _PATIENCE_SERVED
            reason = str(error.__cause__ or error.__context__ or error) or type(error).__name__
            if "CERTIFICATE_VERIFY_FAILED" in reason:
                hint = "add its authority to the system's certificates, or name its file in SSL_CERT_FILE"
                problem = f"the farm's certificate is not trusted: {reason}"
                raise FarmError(problem, source=self._name, hint=hint) from None
            raise self._out_of_reach(reason) from None

    def _request(
        self, method: str, path: str, body: bytes, to_connect: float, to_reply: float
    ) -> urllib3.BaseHTTPResponse:
        return self._pools.urlopen(
            method,
            f"{self._name}/v1{path}",
            body=body or None,
            headers=self._headers,
            timeout=urllib3.Timeout(connect=to_connect, read=to_reply),
            retries=False,
            redirect=False,
        )

    def _read(self, response: urllib3.BaseHTTPResponse, returns: type[Message]) -> Message:
        status = f"HTTP {response.status} {response.reason}"
        if PROTOCOL_HEADER not in response.headers:
            if response.status in _PASSING:
                raise self._out_of_reach(status)
            hint = "check FARM_URL, and the limits of any proxy in front of the farm"
            raise FarmError(f"the reply, {status}, is not from a farm", source=self._name, hint=hint)
        if error := mismatch(response.headers[PROTOCOL_HEADER], is_client=True):
            raise error
        try:
            if 200 <= response.status < 300:
                self._patience = _PATIENCE_SERVED
                if returns is bytes:
                    return cast(Message, response.data)
                return msgspec.json.decode(response.data, type=returns)
            failure = msgspec.json.decode(response.data, type=Failure)
        except (msgspec.MsgspecError, UnicodeDecodeError) as problem:
            hint = "check FARM_URL: it is the dashboard's first page, with no further path"
            raise FarmError(
                f"the farm's reply is malformed: {problem}", source=self._name, hint=hint
            ) from None
        if re.fullmatch("[0-9]{1,4}", seconds := response.headers.get("Retry-After", "")):
            (busy := _Busy(failure.message, source=self._name)).seconds = int(seconds)
            raise busy
        if response.status in _PASSING:
            self._patience = max(self._patience, _PATIENCE_SEEN)
            raise OutOfReach(failure.message, source=self._name)
        (refusal := Refused(**msgspec.structs.asdict(failure))).status = response.status
        raise explained(refusal)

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


def _pools_for(url: SplitResult) -> urllib3.PoolManager:
    """Connections to the farm, through the proxy that the environment names. Loopback is never proxied."""
    from urllib.request import getproxies, proxy_bypass

    # Loading the certificates takes longer than a cached submit, and plain HTTP has no use for them.
    context = _trusted_certificates() if url.scheme == "https" else None
    proxies = getproxies()
    scheme = next((x for x in (url.scheme, "all") if x in proxies), None)
    if not scheme or _is_loopback(url.hostname or "") or proxy_bypass(url.netloc):
        return urllib3.PoolManager(ssl_context=context)
    with suppress(ValueError):  # the message does not repeat it, as it may hold a password
        proxy = urlsplit(proxies[scheme] if "://" in proxies[scheme] else f"http://{proxies[scheme]}")
        user, password = unquote(proxy.username or ""), unquote(proxy.password or "")
        address = proxy.netloc.rpartition("@")[2]
        if proxy.scheme in ("socks5", "socks5h"):
            from urllib3.contrib.socks import SOCKSProxyManager

            return SOCKSProxyManager(
                f"socks5h://{address}", user or None, password or None, ssl_context=context
            )
        headers = urllib3.make_headers(proxy_basic_auth=(user and f"{user}:{password}") or None)
        return urllib3.ProxyManager(f"{proxy.scheme}://{address}", proxy_headers=headers, ssl_context=context)
    raise UsageError(f"{scheme.upper()}_PROXY must be an http, https or socks5 URL")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _checked_url(text: str) -> SplitResult:
    # The message does not repeat it, as it may hold a password.
    wrong = UsageError("FARM_URL must look like https://HOST or http://HOST:PORT")
    try:
        url = urlsplit(text)
        if "@" in url.netloc:
            raise UsageError("FARM_URL must hold no user or password", hint="put the token in FARM_TOKEN")
        host = (url.hostname or "").encode("idna").decode()  # as the resolver will
        port = "" if url.port is None else f":{url.port}"
        url = url._replace(netloc=(f"[{host}]" if ":" in host else host) + port)
        urllib3.util.parse_url(url.geturl())
    except ValueError:
        raise wrong from None
    if url.scheme not in ("http", "https") or not re.fullmatch("[!-~]+", host) or url.query or url.fragment:
        raise wrong
    return url
