"""A farm across the network. Its artifacts are kept in FARM_HOME under their digests, and fetched once."""

from __future__ import annotations

import io
import logging
import math
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import urlencode

from farm.cache.limits import size_limit
from farm.chunks import chunks
from farm.client import folders
from farm.client.transport import Refused, Transport
from farm.errors import FarmError, OutOfReach
from farm.home import write_whole
from farm.ir.document import digest
from farm.protocol.explanations import Explanation, KernelDetails, View
from farm.protocol.messages import (
    ANY_CPU,
    MAX_DIGESTS,
    MAX_KEYS,
    Accepted,
    Artifact,
    Key,
    Listing,
    Lookup,
    Manifest,
    Progress,
    Report,
    Request,
    Watch,
    by_hash,
    hash_of,
)
from farm.runtime.keys import ArtifactKey

_POLL_SECONDS, _SHORTEST_POLL_SECONDS = 20, 1
_BYTES_PER_REQUEST = 64 << 20
_log = logging.getLogger(__name__)


class RemoteFarm:
    def __init__(self, url: str, token: str, home: Path) -> None:
        self._transport = Transport(url, token)
        self._store, self._limit = home / folders.ARTIFACTS, size_limit()
        self._cached: dict[str, Accepted] = {}  # the latest batch, if it was wholly cached

    def close(self) -> None:
        self._transport.close()

    def submit(self, batch: str, request: Request, *, detached: bool = False) -> None:
        """Graphs are named by their hashes at first, and only those that the farm lacks are sent."""
        path, whole = f"/batches/{batch}" + "?report=true" * (not detached), set[str]()
        while True:
            try:
                accepted = self._transport.call("PUT", path, Accepted, by_hash(request, whole))
                break
            except Refused as refusal:
                unsent = set(map(hash_of, request.graphs)) - whole
                if refusal.status == HTTPStatus.FAILED_DEPENDENCY and unsent.intersection(refusal.details):
                    whole.update(refusal.details)
                elif refusal.status == HTTPStatus.UNPROCESSABLE_ENTITY and not whole and unsent:
                    whole = unsent  # a farm of release 0.1 takes a hash for a malformed graph
                else:
                    raise
        self._cached = {batch: accepted} if accepted.report else {}

    def wait(self, batch: str, watch: Watch | None = None, timeout: float = math.inf) -> Progress:
        if batch in self._cached:
            return self._cached[batch]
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
        if not self._cached.pop(batch, None):  # which holds only artifacts that are in demand anyway
            self._transport.call("POST", f"/batches/{batch}/release", Progress, deadline=0)

    def status(self, batch: str | None) -> list[Progress]:
        if batch is None:
            return self._transport.call("GET", "/batches", list[Progress])
        return [self._transport.call("GET", f"/batches/{batch}", Progress)]

    def manifest(self, batch: str) -> Manifest:
        return self._transport.call("GET", f"/batches/{batch}/manifest", Manifest)

    def report(self, batch: str) -> Report:
        if batch in self._cached and (report := self._cached[batch].report):
            return report
        return self._transport.call("GET", f"/batches/{batch}/report?cpu_variants=true", Report)

    def cached(self, request: Request) -> Report | None:
        try:
            report = self._transport.call("POST", "/cached", Report, by_hash(request))
        except Refused as refusal:
            if refusal.status == HTTPStatus.NOT_FOUND:  # 0.1 has no such route
                return None
            raise
        return report if report.is_complete else None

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
        lacking = [x for x in listing.artifacts if x.key not in found]
        for part in chunks(lacking, lambda x: x.size, _BYTES_PER_REQUEST, MAX_DIGESTS):
            sent = self._fetch_by_digest(part) or self._fetch_by_key(listing.compiler, part)
            for artifact in (x for x in part if x.key in sent):
                with suppress(OSError):  # on a full or read-only disk, it is only fetched again
                    write_whole(self._store / artifact.digest, sent[artifact.key])
            found |= sent
        if lacking:
            folders.trim(self._store, self._limit)
            folders.trim_prepared(self._store.parent, self._limit)
        return found

    def _fetch_by_digest(self, part: Sequence[Artifact]) -> dict[ArtifactKey, bytes]:
        """All or none, by a request that a proxy can cache."""
        try:
            body = io.BytesIO(self._transport.call("GET", f"/code/{','.join(x.digest for x in part)}", bytes))
        except OutOfReach:
            raise
        except FarmError:  # one has left the cache, the farm is of release 0.1, or a proxy refuses the URL
            return {}
        sent = {x.key: body.read(x.size) for x in part}
        return sent if all(digest(sent[x.key]) == x.digest for x in part) else {}

    def _fetch_by_key(self, compiler: str, part: Sequence[Artifact]) -> dict[ArtifactKey, bytes]:
        digests, found = {x.key: x.digest for x in part}, {}
        for sent in self._look_up(Lookup([Key(*x.key, x.schedule) for x in part], compiler, True)).artifacts:
            if sent.code is None or digest(sent.code) != digests.get(sent.key):
                raise FarmError(f"the artifact {sent.kernel} for {sent.target} does not match its digest")
            found[sent.key] = sent.code
        return found

    def _look_up(self, lookup: Lookup) -> Listing:
        return self._transport.call("POST", "/artifacts/lookup", Listing, lookup)

    def _kept(self, artifact: Artifact) -> bytes | None:
        path = self._store / artifact.digest
        try:
            code = path.read_bytes()
        except OSError:
            return None
        folders.mark_used(path)
        if digest(code) == artifact.digest:
            return code
        _log.warning("FARM_HOME's copy of artifact %s is damaged, and is fetched again", artifact.digest)
        return None
