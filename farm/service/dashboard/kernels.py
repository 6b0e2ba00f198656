"""The search for kernels, and the page of each."""

import re
from http import HTTPStatus
from itertools import islice
from typing import Annotated, Literal, NamedTuple

import msgspec
from fastapi import APIRouter, Path, Query, Request, Response
from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from sqlalchemy import select

from farm.errors import FarmError
from farm.explain.formula import formula
from farm.ir.document import decode
from farm.ir.node import Op
from farm.models import cache, compilers
from farm.models.cache.summaries import summarise
from farm.models.queue.batches import Record
from farm.models.reports import browsing, node_names
from farm.models.storage.sql import now
from farm.protocol.explanations import View
from farm.runtime.targets import BUILDABLE
from farm.service.access import Db
from farm.service.dashboard.rendering import render
from farm.service.dashboard.sessions import may_view
from farm.service.slots import in_overview_slot, in_slot
from farm.service.wire import Refusal
from farm.workers import fingerprints
from farm.workers.confinement import confined

_USES = 100  # that a search shows
_LINES = 2000  # of a listing, on one page
_PREFIX = "^[0-9a-f]{0,64}$"

Shown = Literal["formula"] | View


class Tab(NamedTuple):
    title: str
    lexer: str
    compiles: bool


_TABS: dict[Shown, Tab] = {
    "formula": Tab("Formula", "python", compiles=False),
    "json": Tab("JSON", "json", compiles=False),
    "schedule": Tab("Schedule", "text", compiles=True),
    "ir": Tab("LLVM IR", "llvm", compiles=True),
    "assembly": Tab("Assembly", "gas", compiles=True),
}

router = APIRouter(prefix="/kernels", dependencies=[may_view])


@router.get("", dependencies=[in_overview_slot])
def search(
    request: Request, database: Db, q: str = "", after: Annotated[str, Query(pattern=_PREFIX)] = ""
) -> Response:
    """Search by op name, or else by hash prefix; and by node name. A query such as "add" could be any."""
    query = q.strip().lower()
    op = next((name for name in Op.registry if name.lower() == query), None)
    with database.reading() as db:
        found = browsing.Page([], more=False)
        if op:
            found = browsing.kernels_by_op(db, op, after)
        elif re.fullmatch(_PREFIX, query):
            found = browsing.kernels_by_prefix(db, query, after)
        artifacts = browsing.artifacts_of(db, (kernel.hash for kernel in found.rows))
        uses = list(islice(node_names.search(db, query), _USES)) if query and not after else []
    names = {"uses": uses, "searched": node_names.GRAPHS_SEARCHED}
    return render(
        request, "kernels", HTTPStatus.OK, query=q, op=op, kernels=found, artifacts=artifacts, **names
    )


@router.get("/{kernel}")
async def kernel_page(
    request: Request,
    database: Db,
    kernel: Annotated[str, Path(pattern="^[0-9a-fA-F]{0,64}$")],
    view: Shown = "formula",
    target: str = "",
    schedule: str = "",
    line: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    kernel = kernel.lower()

    def page() -> Response:
        with database.reading() as db:
            document = cache.read_kernels(db, [kernel]).get(kernel)
            artifacts, clock = browsing.artifacts_of(db, [kernel])[kernel], db.scalar(select(now(db)))
            uses = node_names.uses_of(db, kernel)
        if document is None:
            raise Refusal(HTTPStatus.NOT_FOUND, f"there is no kernel {kernel}")
        current = compilers.fingerprints(fingerprints.current().compiler)
        # LLVM can abort its process, so it only gets code that a worker has already built.
        ours = (x for x in artifacts if x.compiler in current and x.schedule == schedule)
        chosen = next((x for x in ours if target in ("", x.target)), None)
        if _TABS[view].compiles and chosen is None:
            raise Refusal(HTTPStatus.NOT_FOUND, "the farm's compiler has built no such artifact")
        try:
            lines = _lines(document, view, chosen)
        except FarmError as error:
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, error) from None
        is_ptx = view == "assembly" and chosen and BUILDABLE[chosen.target].is_gpu
        lexer = get_lexer_by_name("ptx" if is_ptx else _TABS[view].lexer)
        return render(
            request,
            "kernel",
            now=clock,
            hash=kernel,
            ops=summarise(document).ops,
            artifacts=artifacts,
            uses=uses,
            current=current,
            chosen=chosen,
            tabs=_TABS,
            view=view,
            listing=Markup(highlight("\n".join(lines[line:][:_LINES]), lexer, HtmlFormatter(nowrap=True))),
            next_line=line + _LINES if line + _LINES < len(lines) else None,
        )

    return await in_slot(request, "overview", page)


def _lines(document: bytes, view: Shown, artifact: Record | None) -> list[str]:
    if view == "formula":
        return formula(decode(document)[0])
    if view == "json":
        return msgspec.json.format(document).decode().splitlines()
    from farm.explain import views

    assert artifact
    target = BUILDABLE[artifact.target]
    return confined("compiling it", views.render, document, view, target, artifact.schedule).splitlines()
