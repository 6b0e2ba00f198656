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
from farm.service.checks import check_limit

MAX_BODY_BYTES = 128 << 20
SMALL_BODY_BYTES = 1 << 20
MAX_HELD_BYTES = 1 << 30  # in all the larger bodies at once
RETRY_AFTER_SECONDS = 2
_PAUSE_SECONDS = 30.0  # within a body
MAX_VALUES = 10_000_000  # two bytes of JSON can take dozens in memory
BODY_SECONDS, _SLOWEST_BYTES_PER_SECOND = 10.0, 50_000
SCHEMA_REF = "#/components/schemas/{name}"

Message = TypeVar("Message")


class Refusal(Exception):
    def __init__(self, status: int, error: FarmError | str, hint: str | None = None) -> None:
        self.status = status
        self.error = error if isinstance(error, FarmError) else FarmError(error, hint=hint)


class Busy(Refusal):
    """The request is sound, and should be sent again later."""

    def __init__(self, problem: str, status: int = HTTPStatus.SERVICE_UNAVAILABLE) -> None:
        super().__init__(status, problem, "try again later")


def caller_of(request: Request) -> str:
    """The name of the request's token, once that has been checked."""
    return getattr(request.state, "caller", "")


async def read_body(request: Request, limit: int = MAX_BODY_BYTES) -> bytearray:
    """Read a request's body, once its sender is authorised, and before it takes a slot.

    A large one counts against its token's share of memory until the reply has been sent.
    """
    check_limit(int(request.headers.get("content-length", 0)), limit, "bytes in the request")
    body, clock = bytearray(), asyncio.get_running_loop().time
    deadline = clock() + BODY_SECONDS
    try:
        async with asyncio.timeout_at(deadline) as timeout:
            async for chunk in request.stream():
                body += chunk
                check_limit(len(body), limit, "bytes in the request")
                if len(body) > SMALL_BODY_BYTES:
                    _hold(request, len(body))
                timeout.reschedule(
                    min(deadline + len(body) / _SLOWEST_BYTES_PER_SECOND, clock() + _PAUSE_SECONDS)
                )
    except TimeoutError:
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request arrived too slowly", "send it again") from None
    return body


def _hold(request: Request, size: int) -> None:
    held: dict[asyncio.Task[Any], tuple[str, int]] = request.app.state.bodies
    task, caller = asyncio.current_task(), caller_of(request)
    assert task
    if task not in held:
        task.add_done_callback(held.pop)
    held[task] = caller, size
    own = sum(size for name, size in held.values() if name == caller)
    if own > MAX_HELD_BYTES // 2 or sum(size for _, size in held.values()) > MAX_HELD_BYTES:
        raise Busy("the farm is busy with other large requests")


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


def understood(request: Request, report: Report) -> Report:
    """The report, without what the request's client cannot read."""
    return for_client(report, request.headers.get(UNDERSTANDS_HEADER, "").split())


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
