"""Who is asking, and whether they may."""

import ipaddress
import re
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from farm.models import tokens
from farm.models.storage.database import Database
from farm.models.tokens import Holder, Role
from farm.protocol.handshake import FIRST_PROTOCOL, PROTOCOL_HEADER, mismatch
from farm.service.wire import Refusal

_ANYONE = Holder("(local)", Role.admin)  # no token can have this name
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_bearer = HTTPBearer(auto_error=False, description="From `farm token create`.")


async def _database(request: Request) -> Database:
    database: Database = request.app.state.database
    return database


Db = Annotated[Database, Depends(_database)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def is_open(request: Request, database: Db) -> bool:
    """Until its first token is made, a farm serves this machine freely, and nobody else at all."""
    with database.reading() as db:
        if tokens.any_created(db):
            return False
    # A proxy reaches loopback too, and so does a web page whose own name has been pointed at it.
    host = re.sub(r":\d+$", "", request.headers.get("host", ""))
    proxied = any(name in request.headers for name in _PROXY_HEADERS)
    if request.app.state.on_loopback and is_loopback(host) and not proxied:
        return True
    raise Refusal(
        HTTPStatus.UNAUTHORIZED,
        "this farm has no tokens yet",
        "its operator can make one with `farm token create NAME --role submit`",
    )


def _needs(role: Role) -> Any:
    def caller(
        request: Request,
        database: Db,
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    ) -> Holder:
        if error := mismatch(request.headers.get(PROTOCOL_HEADER, FIRST_PROTOCOL), is_client=False):
            raise Refusal(HTTPStatus.BAD_REQUEST, error)
        with database.reading() as db:
            holder = tokens.holder(db, bearer.credentials) if bearer else None
        if holder is None:
            if is_open(request, database):
                return _ANYONE
            problem = "the token is unknown or revoked" if bearer else "this farm needs a token"
            raise Refusal(HTTPStatus.UNAUTHORIZED, problem, "set FARM_TOKEN to one from the farm's operator")
        request.state.caller = holder.name
        if holder.role < role:
            problem = f'this needs the role {role.name}, and "{holder.name}" has {holder.role.name}'
            raise Refusal(HTTPStatus.FORBIDDEN, problem)
        return holder

    return Depends(caller)


may_read = _needs(Role.read)
Submitter = Annotated[Holder, _needs(Role.submit)]
