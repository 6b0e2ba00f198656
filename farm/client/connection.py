"""Chooses the remote or the embedded farm, and imports only the chosen one."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from farm.errors import OutOfReach
from farm.home import home
from farm.protocol.messages import Farm

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


def is_remote() -> bool:
    return bool(os.environ.get("FARM_URL", "").strip())


def connect() -> closing[Farm]:
    if not is_remote():
        return _embedded()
    from farm.client.remote import RemoteFarm

    url, token = (os.environ.get(name, "").strip() for name in ("FARM_URL", "FARM_TOKEN"))
    return closing(RemoteFarm(url, token, home()))


def on_farm(work: Callable[[Farm], Result], *, local_fallback: bool) -> Result:
    try:
        with connect() as farm:
            return work(farm)
    except OutOfReach as error:
        if not local_fallback:
            error.hint = "check FARM_URL; --local-fallback, or local_fallback=True, builds on this machine"
            raise
        _log.warning("%s; building locally", error)
    with _embedded() as farm:
        return work(farm)


def _embedded() -> closing[Farm]:
    from farm.client.embedded import EmbeddedFarm

    return closing(EmbeddedFarm(home()))
