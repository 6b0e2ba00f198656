"""Which artifact a kernel is served as: the one tuned for the CPU model, or else the default."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from farm.errors import FarmError
from farm.models import cache
from farm.models.cache import Verdict, schedules
from farm.models.cache.schedules import Standing
from farm.models.storage.database import Database
from farm.protocol.messages import Artifact, Key, Listing
from farm.runtime.keys import RUNNER, ArtifactKey


class Choice(NamedTuple):
    verdicts: dict[ArtifactKey, Verdict]  # of the artifacts that exist
    standings: dict[ArtifactKey, Standing]
    unchecked: dict[ArtifactKey, str]  # stored schedules that this compiler has yet to build and verify

    @property
    def schedules(self) -> cache.Chosen:
        return {key: verdict.schedule for key, verdict in self.verdicts.items()}


def choose(db: Connection, compiler: str, cpu: str, keys: Collection[ArtifactKey]) -> Choice:
    standings = schedules.read(db, compiler, cpu, {key for key in keys if key[0] != RUNNER})
    winners = {key: standing.schedule for key, standing in standings.items() if standing.schedule}
    checked = cache.read_verdicts(db, compiler, winners, winners)
    tuned = {key: verdict for key, verdict in checked.items() if verdict.passed}
    unchecked = {key: schedule for key, schedule in winners.items() if key not in checked}
    return Choice(cache.read_verdicts(db, compiler, keys) | tuned, standings, unchecked)


def list_artifacts(db: Connection, compiler: str, cpu: str, keys: Collection[Key]) -> Listing:
    named = {(x.kernel, x.target): x.schedule for x in keys if x.schedule is not None}
    best = choose(db, compiler, cpu, {(x.kernel, x.target) for x in keys if x.schedule is None})
    return listing_of(compiler, best.verdicts | cache.read_verdicts(db, compiler, named, named))


def note_use(database: Database, listing: Listing) -> None:
    """Update the last-use time of a lookup's hits, unless the cache is read-only."""
    with database.reading() as db:
        stale = cache.unused_lately(db, listing.compiler, listing.schedules)
    if stale:
        with suppress(FarmError), database.writing() as db:
            cache.mark_used(db, listing.compiler, stale, listing.schedules)


def listing_of(compiler: str, verdicts: Mapping[ArtifactKey, Verdict]) -> Listing:
    usable = ((key, verdicts[key]) for key in sorted(verdicts) if verdicts[key].passed is not False)
    return Listing(
        compiler, [Artifact(*key, x.digest, x.size, x.schedule, bool(x.passed)) for key, x in usable]
    )


def read_code(db: Connection, listing: Listing) -> dict[ArtifactKey, bytes]:
    """The code of a listing's artifacts, leaving out any that is damaged."""
    chosen = listing.schedules
    return cache.read_code(db, listing.compiler, chosen.keys(), chosen)


def with_code(db: Connection, listing: Listing) -> Listing:
    code = read_code(db, listing)
    return Listing(
        listing.compiler, [replace(x, code=code[x.key]) for x in listing.artifacts if x.key in code]
    )
