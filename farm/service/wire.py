"""Messages in and out of HTTP: bounded bodies, errors as JSON, and schemas for the OpenAPI document."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from fastapi import Request, Response
from starlette import types as asgi
from starlette.datastructures import Headers, MutableHeaders

from farm.errors import FarmError
from farm.protocol.handshake import PROTOCOL_HEADER, UNDERSTANDS_HEADER, agreed, for_client
from farm.protocol.messages import Failure, Report

MAX_BODY_BYTES = 128 << 20
MAX_VALUES = 10_000_000  # two bytes of JSON can take dozens in memory
BODY_SECONDS, _SLOWEST_BYTES_PER_SECOND = 10.0, 50_000
SCHEMA_REF = "#/components/schemas/{name}"

Message = TypeVar("Message")


class Refusal(Exception):
    def __init__(self, status: int, error: FarmError | str, hint: str | None = None) -> None:
        self.status = status
        self.error = error if isinstance(error, FarmError) else FarmError(error, hint=hint)


def check_limit(count: int, limit: int, what: str, hint: str = "send it in parts") -> None:
    if count > limit:
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"too many {what}: the limit is {limit:,}", hint)


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """Read a request's body, once its sender is authorised. A stalled sender is refused, to free its slot."""
    check_limit(int(request.headers.get("content-length", 0)), limit, "bytes in the request")
    body = bytearray()
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in request.stream():
                body += chunk
                check_limit(len(body), limit, "bytes in the request")
                timeout.reschedule(deadline + len(body) / _SLOWEST_BYTES_PER_SECOND)
    except TimeoutError:
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request arrived too slowly", "send it again") from None
    return body


def decode(body: bytearray, type: type[Message]) -> Message:
    check_limit(sum(map(body.count, b",[{")), MAX_VALUES, "JSON values in the request")
    try:
        return msgspec.json.decode(body, type=type)
    except RecursionError:
        raise Refusal(HTTPStatus.BAD_REQUEST, "the request is nested too deeply") from None
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise Refusal(HTTPStatus.BAD_REQUEST, f"the request is malformed: {error}") from None


def reply(message: object, status: int = HTTPStatus.OK) -> Response:
    headers = {"Cache-Control": "no-store"}
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(msgspec.json.encode(message), status, headers, "application/json")


def reply_with_report(request: Request, report: Report) -> Response:
    return reply(for_client(report, request.headers.get(UNDERSTANDS_HEADER, "").split()))


def name_protocol(request_headers: Headers, reply_headers: MutableHeaders) -> None:
    reply_headers[PROTOCOL_HEADER] = agreed(request_headers.get(PROTOCOL_HEADER))


def naming_protocol(app: asgi.ASGIApp) -> asgi.ASGIApp:
    """Middleware that gives each reply the protocol that was agreed with its client."""

    async def wrapped(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async def send_named(message: asgi.Message) -> None:
            if message["type"] == "http.response.start":
                name_protocol(Headers(scope=scope), MutableHeaders(scope=message))
            await send(message)

        await app(scope, receive, send_named)

    return wrapped


def refuse(status: int, error: FarmError) -> Response:
    return reply(Failure(**error.fields()), status)


def documented(returns: Any, takes: Any = None) -> dict[str, Any]:
    """A route's options, to describe the messages that FastAPI does not see."""

    def content(message: Any) -> dict[str, Any]:
        [schema], _ = msgspec.json.schema_components([message], ref_template=SCHEMA_REF)
        return {"content": {"application/json": {"schema": schema}}}

    return {
        "responses": {200: content(returns), "default": {"description": "An error", **content(Failure)}},
        "openapi_extra": {"requestBody": {"required": True, **content(takes)}} if takes else None,
    }
