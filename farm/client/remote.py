"""A farm across the network. Its artifacts are kept in FARM_HOME under their digests, and fetched once."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from farm.cache.limits import size_limit
from farm.client import folders
from farm.client.transport import Transport
from farm.errors import FarmError
from farm.home import write_whole
from farm.ir.document import digest
from farm.protocol.explanations import Explanation, KernelDetails, View
from farm.protocol.messages import (
    ANY_CPU,
    MAX_KEYS,
    Artifact,
    Key,
    Listing,
    Lookup,
    Manifest,
    Progress,
    Report,
    Request,
    Watch,
)
from farm.runtime.keys import ArtifactKey

_POLL_SECONDS, _SHORTEST_POLL_SECONDS = 20, 1
_BYTES_PER_REQUEST = 64 << 20
_log = logging.getLogger(__name__)


class RemoteFarm:
    def __init__(self, url: str, token: str, home: Path) -> None:
        self._transport = Transport(url, token)
        self._store, self._limit = home / folders.ARTIFACTS, size_limit()

    def close(self) -> None:
        self._transport.close()

    def submit(self, batch: str, request: Request, *, detached: bool = False) -> None:
        self._transport.call("PUT", f"/batches/{batch}", Progress, request)

    def wait(self, batch: str, watch: Watch | None = None, timeout: float = math.inf) -> Progress:
        deadline = time.monotonic() + timeout
        seconds = max(watch.seconds, _SHORTEST_POLL_SECONDS) if watch else _POLL_SECONDS
        while True:
            held = max(0, min(seconds, deadline - time.monotonic()))
            path = f"/batches/{batch}?wait={held:.3f}"
            progress = self._transport.call("GET", path, Progress, held=held, deadline=deadline)
            if progress.has_ended or time.monotonic() >= deadline:
                return progress
            if watch:
                watch.show(progress)

    def cancel(self, batch: str) -> Progress:
        return self._transport.call("POST", f"/batches/{batch}/cancel", Progress)

    def release(self, batch: str) -> None:
        self._transport.call("POST", f"/batches/{batch}/release", Progress, deadline=0)

    def status(self, batch: str | None) -> list[Progress]:
        if batch is None:
            return self._transport.call("GET", "/batches", list[Progress])
        return [self._transport.call("GET", f"/batches/{batch}", Progress)]

    def manifest(self, batch: str) -> Manifest:
        return self._transport.call("GET", f"/batches/{batch}/manifest", Manifest)

    def report(self, batch: str) -> Report:
        return self._transport.call("GET", f"/batches/{batch}/report?cpu_variants=true", Report)

    def resolve(self, request: Request) -> Report:
        return self._transport.call("POST", "/resolve", Report, request)

    def explain(self, request: Request) -> Explanation:
        return self._transport.call("POST", "/explain", Explanation, request)

    def explain_kernel(
        self, key: str, target: str, cpu: str, view: View | None, against: str | None
    ) -> KernelDetails:
        options = {"cpu": cpu, "view": view, "against": against}
        query = urlencode({name: value for name, value in options.items() if value})
        return self._transport.call("GET", f"/kernels/{key}/{target}?{query}", KernelDetails)

    def find(self, keys: Collection[ArtifactKey], cpu: str = ANY_CPU) -> Listing:
        wanted = [Key(*key) for key in keys]
        found = self._look_up(Lookup(wanted[:MAX_KEYS], cpu=cpu))
        for start in range(MAX_KEYS, len(wanted), MAX_KEYS):
            part = Lookup(wanted[start : start + MAX_KEYS], found.compiler, cpu=cpu)
            found.artifacts.extend(self._look_up(part).artifacts)
        return found

    def download(self, listing: Listing) -> dict[ArtifactKey, bytes]:
        found = {x.key: code for x in listing.artifacts if (code := self._kept(x))}
        lacking = {x.key: x for x in listing.artifacts if x.key not in found}
        for keys in _parts(list(lacking.values())):
            for sent in self._look_up(Lookup(keys, listing.compiler, code=True)).artifacts:
                wanted = lacking.get(sent.key)
                if wanted is None or sent.code is None or digest(sent.code) != wanted.digest:
                    raise FarmError(f"the artifact {sent.kernel} for {sent.target} does not match its digest")
                found[sent.key] = sent.code
                with suppress(OSError):  # on a full or read-only disk, it is only fetched again
                    write_whole(self._store / wanted.digest, sent.code)
        if lacking:
            folders.trim(self._store, self._limit)
        return found

    def _look_up(self, lookup: Lookup) -> Listing:
        return self._transport.call("POST", "/artifacts/lookup", Listing, lookup)

    def _kept(self, artifact: Artifact) -> bytes | None:
        path = self._store / artifact.digest
        try:
            code = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)
        if digest(code) == artifact.digest:
            return code
        _log.warning("FARM_HOME's copy of artifact %s is damaged, and is fetched again", artifact.digest)
        return None


def _parts(artifacts: Sequence[Artifact]) -> Iterator[list[Key]]:
    keys: list[Key] = []
    size = 0
    for artifact in artifacts:
        if len(keys) == MAX_KEYS or size >= _BYTES_PER_REQUEST:
            yield keys
            keys, size = [], 0
        keys.append(Key(*artifact.key, artifact.schedule))
        size += artifact.size
    if keys:
        yield keys
