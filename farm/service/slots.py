"""Concurrency limits for each costly kind of request, so that none starves the others."""

from collections.abc import AsyncIterator

from fastapi import Depends, Request

# They leave one of the database's ten connections to the short reads that take no slot, such as a token's.
SLOTS = {"submit": 2, "resolve": 2, "lookup": 2, "report": 1, "explain": 1, "overview": 1}


async def _overview_slot(request: Request) -> AsyncIterator[None]:
    async with request.app.state.slots["overview"]:
        yield


# For pages and metrics. It is given back before the response is sent, so a slow reader does not keep it.
in_overview_slot = Depends(_overview_slot, scope="function")
