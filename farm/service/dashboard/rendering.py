"""Templates into responses, and figures into words."""

from __future__ import annotations

from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from farm.errors import FarmError, printable
from farm.ir.document import digest
from farm.models import compilers
from farm.scheduler.batches import label

STATIC = Path(__file__).with_name("static")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_UNITS = (("days", 86_400), ("h", 3600), ("min", 60), ("s", 1))


def _duration(seconds: float, decimals: int = 1) -> str:
    for unit, length in _UNITS:
        if (count := seconds / length) >= (2 if length > 1 else 1):
            return f"{count:,.{decimals * (count < 10)}f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def _utc(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _ago(seconds: float) -> str:
    return "just now" if seconds < 120 else f"{_duration(seconds, decimals=0)} ago"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
# In the addresses of static files, so that a browser keeps none past an upgrade.
_templates.globals["version"] = digest(b"".join(map(Path.read_bytes, sorted(STATIC.iterdir()))))[:8]
_templates.globals["label"] = label
_templates.filters |= {
    "ago": _ago,
    "duration": _duration,
    "fingerprints": compilers.fingerprints,
    "number": "{:,.0f}".format,
    "printable": printable,
    "utc": _utc,
}


def render(request: Request, template: str, status: int = HTTPStatus.OK, **values: object) -> HTMLResponse:
    def link(**changes: object) -> str:
        """This page with other parameters. `None` leaves one out."""
        url = request.url.include_query_params(**changes)
        return "?" + url.remove_query_params([name for name, x in changes.items() if x is None]).query

    signed_in_as = getattr(request.state, "signed_in_as", None)
    page = _templates.get_template(f"{template}.html").render(
        values,
        link=link,
        # Links are relative, so that the pages work under any prefix that a proxy strips.
        root="../" * (request.scope["raw_path"].count(b"/") - 1) or "./",
        parameters=request.query_params,
        signed_in_as=signed_in_as,
        is_shared=not request.app.state.database.is_sqlite,
    )
    return HTMLResponse(page, status, _HEADERS)


def render_error(request: Request, status: int, error: FarmError) -> HTMLResponse:
    if status == HTTPStatus.UNAUTHORIZED:
        here = f"{quote(request.url.path)}?{request.url.query}".removesuffix("?")
        return render(request, "sign_in", status, error=error, destination=here)
    return render(request, "error", status, error=error, title=HTTPStatus(status).phrase)
