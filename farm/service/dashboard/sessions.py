"""Signing in and out. The cookie holds a token's pass, which opens the pages and nothing of the API."""

import re
from http import HTTPStatus
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Cookie, Depends, Header, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from farm.errors import FarmError
from farm.models import tokens
from farm.models.storage.database import Database
from farm.service.access import Db, is_open
from farm.service.dashboard.rendering import render
from farm.service.wire import Refusal, read_body

_COOKIE = "farm_pass"
_COOKIE_SECONDS = 30 * 86_400
_MAX_FORM_BYTES = 16 << 10
_OUR_PATH = re.compile(r"/(?![/\\])[!-~]*")  # to a browser, two slashes begin another site's address


def _holder(database: Database, its_pass: str) -> tokens.Holder | None:
    with database.reading() as db:
        return tokens.pass_holder(db, its_pass)


def _viewer(request: Request, database: Db, its_pass: Annotated[str, Cookie(alias=_COOKIE)] = "") -> None:
    if holder := _holder(database, its_pass):
        request.state.caller = request.state.signed_in_as = holder.name
    elif not is_open(request, database):
        problem = "your token is no longer valid" if its_pass else "this farm needs a token"
        raise Refusal(HTTPStatus.UNAUTHORIZED, problem)


async def _from_our_page(sec_fetch_site: Annotated[str, Header()] = "same-origin") -> None:
    if sec_fetch_site != "same-origin":
        raise Refusal(HTTPStatus.FORBIDDEN, "this form was sent from another site")


may_view = Depends(_viewer)
router, _forms = APIRouter(), [Depends(_from_our_page)]


@router.get("/sign-in")
@router.get("/sign-out")
async def reloaded() -> Response:
    return RedirectResponse("./", HTTPStatus.SEE_OTHER)


@router.post("/sign-in", dependencies=_forms)
async def sign_in(request: Request, database: Db, origin: Annotated[str, Header()] = "") -> Response:
    form = dict(parse_qsl((await read_body(request, _MAX_FORM_BYTES)).decode("latin-1")))
    destination = asked if _OUR_PATH.fullmatch(asked := form.get("destination", "")) else "/"
    its_pass = tokens.pass_of(form.get("token", "").strip())
    if not await run_in_threadpool(_holder, database, its_pass):
        error = FarmError("that token is unknown or revoked")
        return render(request, "sign_in", HTTPStatus.UNAUTHORIZED, error=error, destination=destination)
    response = RedirectResponse(f".{destination}", HTTPStatus.SEE_OTHER)
    # Behind a proxy, only the browser knows whether it uses TLS.
    secure = origin.startswith("https:")
    # With no path, the cookie is for the prefix that the pages are under.
    response.set_cookie(
        _COOKIE, its_pass, _COOKIE_SECONDS, path=None, secure=secure, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out", dependencies=_forms)
async def sign_out() -> Response:
    response = RedirectResponse("./", HTTPStatus.SEE_OTHER)
    response.set_cookie(_COOKIE, max_age=0, path=None)
    return response
