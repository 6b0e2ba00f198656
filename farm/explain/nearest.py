"""Finds the cached kernel that is nearest to one that missed.

For example, a MatMul of float32[8, 64] misses. The cache has that MatMul for float32[16, 64] on this target,
and for float16[16, 64] on another. The first is nearest: it has one difference, and the second has three.

The first candidates are the kernel's own artifacts for other targets and compilers, and the kernels of its
family, which have the same computing ops. If none is related, the most recently used kernels are tried. The
candidate with the fewest differences wins, and one with the same structure beats any with another.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from farm.explain.differences import differences
from farm.ir.document import decode
from farm.models import cache, compilers
from farm.models.cache import provenance
from farm.models.cache.summaries import summarise
from farm.models.queue.batches import Record
from farm.protocol.explanations import Difference, Finding

MAX_SEARCHED = 1000  # rows read, of a family's kernels and of the whole cache's last used artifacts
MAX_CANDIDATES = 200  # the last used of those, which a kernel is compared with


class Candidate(NamedTuple):
    kernel: str
    target: str
    compiler: str
    document: bytes


class Comparer:
    def __init__(self, db: Connection, compiler: str, siblings: Collection[str] = ()) -> None:
        """`siblings` are the kernels of one graph, which are never offered as each other's nearest."""
        self._db, self._compiler, self._siblings = db, compiler, siblings
        self._graph = lru_cache(4 * MAX_CANDIDATES)(lambda document: decode(document)[0])
        self._uses = lru_cache(self._read_uses)
        self._candidates = lru_cache(self._read_candidates)
        self._differences = lru_cache(2 * MAX_CANDIDATES)(differences)  # a kernel may have many artifacts

    def in_cache(self, finding: Finding, document: bytes | None, names: Sequence[str] = ()) -> Finding:
        """Add the nearest kernel that was cached at the time of the miss. The runner has no `document`."""
        if finding.state not in ("cached", "absent", "queued"):
            return finding  # which says why it is a miss
        builds = provenance.read_builds(self._db, finding.kernel)
        ours = finding.target, compilers.fingerprint(self._compiler, finding.target)
        own = (x.built_at for x in builds if (x.target, x.compiler) == ours)
        job = provenance.read_build_job(self._db, self._compiler, finding.kernel, finding.target)
        before = min([*own, job.created_at if job and job.created_at else math.inf])
        earlier = [x for x in builds if x.built_at < before and x.passed is not False]
        candidates = [Candidate(x.kernel, x.target, x.compiler, b"") for x in earlier]
        if document is None:
            return self.among(candidates, finding, b"")
        candidates += self._candidates(summarise(document).family, before)
        found = self.among(candidates, finding, document, names)
        return (
            found if found.nearest else self.among(self._candidates(None, before), finding, document, names)
        )

    def _read_uses(self, family: str | None) -> list[Record]:
        """The artifacts to search, of one family or of any, without failed ones. The last used come first."""
        if family is None:
            rows = provenance.read_last_used(self._db, MAX_SEARCHED)
        else:
            rows = provenance.read_family(self._db, family, MAX_SEARCHED)
            # In a large family, that limit may leave out the recently used kernels.
            rows += (x for x in self._uses(None) if x.family == family)
        sound = (x for x in rows if x.passed is not False)
        return sorted(sound, key=attrgetter("used_at", "kernel", "target", "compiler"), reverse=True)

    def _read_candidates(self, family: str | None, before: float) -> list[Candidate]:
        earlier = dict.fromkeys(
            (x.kernel, x.target, x.compiler) for x in self._uses(family) if x.built_at < before
        )
        keys = list(islice(earlier, MAX_CANDIDATES))
        documents = cache.read_kernels(self._db, (kernel for kernel, _, _ in keys))
        return [Candidate(*key, documents[key[0]]) for key in keys if key[0] in documents]

    def in_graph(
        self,
        families: Mapping[str, Sequence[Candidate]],
        finding: Finding,
        document: bytes,
        names: Sequence[str],
    ) -> Finding:
        """Add the nearest of another graph's kernels, which are searched in the same way as the cache."""
        relatives = families.get(summarise(document).family, ())
        same = [x for x in relatives if x.kernel == finding.kernel]
        found = self.among(same or relatives[:MAX_CANDIDATES], finding, document, names)
        everything = islice(chain.from_iterable(families.values()), MAX_CANDIDATES)
        return found if found.nearest else self.among(everything, finding, document, names)

    def among(
        self, candidates: Iterable[Candidate], finding: Finding, document: bytes, names: Sequence[str] = ()
    ) -> Finding:
        """Add the nearest candidate to the finding. The first wins a tie."""
        compared = []
        for other in dict.fromkeys(candidates):
            found: list[Difference] | None = []
            if other.kernel != finding.kernel:
                if other.kernel in self._siblings:
                    continue
                found = self._differences(self._graph(document), self._graph(other.document), tuple(names))
            if found is not None:
                theirs = compilers.reported(self._compiler, other.compiler, other.target)
                setting = (
                    Difference("target", finding.target, other.target),
                    Difference("compiler", self._compiler, theirs),
                )
                compared.append((other.kernel, found + [x for x in setting if x.here != x.there]))
        if not compared:
            return finding
        nearest, fewest = min(compared, key=lambda each: _distance(each[1]))
        return replace(finding, nearest=nearest, differences=fewest)


def _distance(found: Sequence[Difference]) -> tuple[bool, int]:
    return any(x.aspect == "structure" for x in found), len(found)
