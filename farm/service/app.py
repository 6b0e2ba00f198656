"""The application: its routes, its OpenAPI document, and its errors, as JSON or as pages."""

import logging
from collections.abc import Callable
from functools import cache
from http import HTTPStatus
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from farm.errors import FarmError
from farm.models.storage.database import Database
from farm.protocol import messages
from farm.protocol.explanations import Explanation, KernelDetails
from farm.protocol.handshake import PROTOCOL
from farm.service import artifacts, batches, dashboard, explanations, metrics
from farm.service.access import Db, is_open
from farm.service.checks import TooLarge
from farm.service.dashboard.rendering import render, render_error
from farm.service.endings import Endings
from farm.service.lookups import Lookups
from farm.service.slots import Slots
from farm.service.wire import (
    RETRY_AFTER_SECONDS,
    SCHEMA_REF,
    Busy,
    Refusal,
    documented,
    name_protocol,
    naming_protocol,
    refuse,
    reply,
)
from farm.versions import Unsupported
from farm.workers import fingerprints

_API = "/v1"
_MESSAGES = (
    messages.Request,
    messages.Progress,
    messages.Accepted,
    messages.Manifest,
    messages.Report,
    messages.Lookup,
    messages.Failure,
    Explanation,
    KernelDetails,
)
_log = logging.getLogger(__name__)

_probes = APIRouter(tags=["probes"])


@_probes.get("/health", **documented(dict[str, str]))
async def health() -> Response:
    """The process is alive."""
    return reply({"status": "ok", "protocol": PROTOCOL})


@_probes.get("/ready", **documented(dict[str, str]))
def ready(request: Request, database: Db) -> Response:
    """No request is stuck, and the database answers with the right schema."""
    if request.app.state.slots.is_stuck:
        raise Refusal(
            HTTPStatus.SERVICE_UNAVAILABLE, "a request has stopped making progress", "restart the service"
        )
    database.check()
    return reply({"status": "ok"})


def create_app(database: Database, *, on_loopback: bool, stopping: Callable[[], bool]) -> FastAPI:
    fingerprints.current()  # now, while the files on disk are the ones that we run
    lookups = Lookups(database)
    app = FastAPI(
        title="Kernel Farm",
        version=PROTOCOL,
        description="Submit graphs, follow their batches, and fetch the artifacts that were built.",
        openapi_url=None,
        lifespan=lookups.flushing,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.database, app.state.on_loopback, app.state.stopping = database, on_loopback, stopping
    app.state.lookups, app.state.endings = lookups, Endings(database)
    app.state.slots = Slots()
    app.state.bodies = {}
    routers = batches.router, artifacts.router, artifacts.code_router, explanations.router, metrics.router
    for router in (*routers, _probes):
        app.include_router(router, prefix=_API)
    app.include_router(_documentation(app))
    dashboard.add_to(app)
    app.add_middleware(naming_protocol)
    for kind in (Refusal, FarmError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)
    return app


def _documentation(app: FastAPI) -> APIRouter:
    # A browser sends no token, and this holds no data. `is_open` still refuses a farm that has no tokens.
    router = APIRouter(include_in_schema=False, dependencies=[Depends(is_open)])

    @cache
    def specification() -> dict[str, Any]:
        document = app.openapi()
        _, schemas = msgspec.json.schema_components(_MESSAGES, ref_template=SCHEMA_REF)
        return document | {"components": document["components"] | {"schemas": schemas}}

    @router.get(f"{_API}/openapi.json")
    def openapi() -> Response:
        return reply(specification())

    @router.get("/api")
    def page(request: Request) -> Response:
        return render(request, "api", api=specification())

    return router


async def _explain(request: Request, error: Exception) -> Response:
    status, fault = _diagnose(error)
    is_api = request.url.path.startswith(_API)
    response = refuse(status, fault) if is_api else render_error(request, status, fault)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    if isinstance(error, Busy):
        response.headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    name_protocol(request.headers, response.headers)  # the reply to a bug passes through no middleware
    return response


def _diagnose(error: Exception) -> tuple[int, FarmError]:
    match error:
        case Refusal():
            return error.status, error.error
        case HTTPException():
            return error.status_code, FarmError(error.detail)
        case RequestValidationError():
            [first, *_] = error.errors()
            problem = "it is not well formed" if first["type"] == "string_pattern_mismatch" else first["msg"]
            return HTTPStatus.BAD_REQUEST, FarmError(problem, place=first["loc"][-1])
        case ClientDisconnect():
            return HTTPStatus.BAD_REQUEST, FarmError("the request was cut short")
        case TooLarge():
            return HTTPStatus.REQUEST_ENTITY_TOO_LARGE, error
        case messages.GraphsLacking():
            return HTTPStatus.FAILED_DEPENDENCY, error
        case Unsupported():  # a stored batch or plan of another release
            return HTTPStatus.GONE, error
        case FarmError():
            # What is left is the database's doing. Its address is for the operator's eyes.
            _log.warning("%s", error)
            return HTTPStatus.SERVICE_UNAVAILABLE, FarmError("the farm cannot use its database")
    bug = FarmError("internal error in the farm", hint="its log has the details; please report them")
    return HTTPStatus.INTERNAL_SERVER_ERROR, bug
