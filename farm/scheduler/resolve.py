"""Finds what the cache has for a batch's entries, and which jobs would make the rest.

An entry leads from a graph to a plan, from the plan's scopes to kernels, and from those to artifacts. Each
step is read for all entries at once. For a plan with scopes A and B, of which only A has been seen before:

    the cache has                   the entry lacks
    the plan, and A's kernel        generate B, and build A (and the target's runner, if it is new)
    both kernels, and A's artifact  build B, and verify A if the batch asks for that
    every artifact                  verify those with no verdict, if the batch asks for that

An entry that lacks nothing is complete, and has a linked plan, which names kernels instead of scopes.

A target's variants are more artifacts of the entry. One that has failed verification is left out, and the
baseline's artifact runs in its place.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection

from farm.errors import FarmError, contained
from farm.ir.canonical import Binding
from farm.ir.document import digest
from farm.ir.lazy import cached_property
from farm.models import cache, compilers
from farm.models.cache import PlanKey
from farm.models.queue.batches import Cpu, Record
from farm.models.queue.jobs import Job, Kind
from farm.models.storage.database import Database
from farm.planner.link import link
from farm.protocol.messages import Counts, Outcome, Report, Request, Submitted, Tuning
from farm.runtime.abi import CONVENTION
from farm.runtime.keys import RUNNER, ArtifactKey, needed_artifacts, variant_artifacts, variant_keys
from farm.runtime.plan import Plan, read_plan
from farm.runtime.targets import BUILDABLE, VARIANTS
from farm.scheduler.listings import Choice, choose, listing_of, note_use
from farm.scheduler.manifests import unpack
from farm.workers.confinement import confined, confined_each
from farm.workers.fingerprints import Fingerprints

_NODES_SHOWN = 6
# A model's plan is read at each step of its batch and for each client. Smaller ones would only displace it.
_REMEMBERED_BYTES = range(4 << 10, 1 << 20)
_read_plan_again = lru_cache(maxsize=32)(read_plan)


class Wanted(NamedTuple):
    graph: str
    one_scope: bool
    target: str

    @property
    def plan_key(self) -> PlanKey:
        return self.graph, self.one_scope


def stamp(batch: Record) -> Fingerprints:
    return Fingerprints(batch.planner, batch.expander, batch.compiler)


def wanted_by(entries: Iterable[Record | Submitted]) -> list[Wanted]:
    return [Wanted(entry.graph, entry.one_scope, entry.target) for entry in entries]


@dataclass(eq=False)
class Resolution:
    """How far one entry has got. Entries of one graph and target share theirs."""

    target: str
    scopes: Collection[str] = ()
    plan: Plan | None = None  # which launches scopes
    generated: Mapping[str, tuple[str, Binding]] = field(default_factory=dict)  # kernels, by scope
    artifacts: Collection[ArtifactKey] = ()  # of the scopes that are generated
    missing: dict[Job, tuple[str, ...]] = field(default_factory=dict)  # with the nodes that need each
    error: FarmError | None = None
    rejected: Collection[ArtifactKey] = ()  # variants that failed verification, and are not in `artifacts`

    @property
    def is_complete(self) -> bool:
        return self.plan is not None and not self.missing and self.error is None

    @cached_property
    def linked(self) -> Plan | None:
        """The plan that launches kernels, if the entry is complete."""
        return link(self.plan, self.generated) if self.plan and self.is_complete else None

    @cached_property
    def kernels(self) -> list[ArtifactKey]:
        ours = (key for key in self.artifacts if key[1] == self.target or key[1] in VARIANTS)
        return [*(key for key in ours if key[0] != RUNNER), *self.rejected]


class Resolver:
    """Resolves entries without writing to the database.

    `plan` and `generate` make missing results in memory, and later calls to `resolve` treat those as found.
    """

    def __init__(
        self,
        fingerprints: Fingerprints,
        host: str,
        cpu: Cpu,
        verifiable: Collection[str] = (),
        *,
        verify: bool = False,
    ) -> None:
        """On `verifiable` targets, tuned artifacts are always verified, and the others if `verify`."""
        self._fingerprints = fingerprints
        self._host = host
        self._cpu = cpu
        self._verifiable = verifiable
        self._verify_on = verifiable if verify else ()
        self._plans: dict[PlanKey, Plan] = {}
        self._unplannable: dict[PlanKey, FarmError] = {}
        self._scopes: dict[str, tuple[str, Binding]] = {}
        self.choice = Choice({}, {}, {})  # of the latest `resolve`

    def read_plans(self, db: Connection, wanted: Sequence[Wanted]) -> list[PlanKey]:
        """Read the entries' stored plans, and give the keys of those that have none."""
        graphs = (graph for graph, _ in self.unplanned(wanted))
        for key, data in cache.read_plans(db, self._fingerprints.planner, graphs).items():
            self._plans[key] = (_read_plan_again if len(data) in _REMEMBERED_BYTES else read_plan)(data)
        return self.unplanned(wanted)

    def resolve(self, db: Connection, wanted: Sequence[Wanted]) -> list[Resolution]:
        _, expander, compiler = self._fingerprints
        self.read_plans(db, wanted)
        scopes = {key: _launched(plan) for key, plan in self._plans.items()}
        unknown = {scope for launched in scopes.values() for scope in launched if scope not in self._scopes}
        for scope, (kernel, binding) in cache.read_scopes(db, expander, unknown).items():
            self._scopes[scope] = kernel, msgspec.json.decode(binding, type=Binding)
        needed = {entry: self._artifacts(entry) for entry in set(wanted)}
        self.choice = choose(db, compiler, self._cpu.model, {key for keys in needed.values() for key in keys})
        rejected = {
            key for key, x in self.choice.verdicts.items() if x.passed is False and key[1] in VARIANTS
        }

        def resolution(entry: Wanted) -> Resolution:
            launched, sought = scopes.get(entry.plan_key, {}), needed.get(entry, {})
            artifacts = {key: nodes for key, nodes in sought.items() if key not in rejected}
            found = Resolution(
                entry.target, launched, self._plans.get(entry.plan_key), self._scopes, artifacts
            )
            found.rejected = sought.keys() & rejected
            found.error = self._unplannable.get(entry.plan_key)
            for scope, nodes in launched.items():
                if scope not in self._scopes:
                    found.missing[Job(Kind.GENERATE, expander, scope)] = nodes
            for (kernel, target), nodes in artifacts.items():
                product = compilers.fingerprint(compiler, target), kernel, target
                if target in self._verifiable and (schedule := self.choice.unchecked.get((kernel, target))):
                    found.missing[Job(Kind.VERIFY, *product, schedule)] = nodes
                verdict = self.choice.verdicts.get((kernel, target))
                if verdict is None:
                    found.missing[Job(Kind.BUILD, *product)] = nodes
                elif verdict.passed is False:
                    error = FarmError(f"its kernel failed verification: {verdict.fault}")
                    found.error = found.error or blame(error, Job(Kind.VERIFY, *product), nodes)
                elif verdict.is_untried and target in self._verify_on and kernel != RUNNER:
                    found.missing[Job(Kind.VERIFY, *product)] = nodes
            return found

        distinct = {entry: resolution(entry) for entry in needed}
        return [distinct[entry] for entry in wanted]

    def _artifacts(self, entry: Wanted) -> dict[ArtifactKey, tuple[str, ...]]:
        """Those that an entry is known to need so far."""
        if (plan := self._plans.get(entry.plan_key)) is None:
            return {}
        variants = variant_artifacts(plan, entry.target) if self._cpu.variants else {}
        known: dict[ArtifactKey, tuple[str, ...]] = {}
        for (scope, target), nodes in (needed_artifacts(plan, entry.target, self._host) | variants).items():
            if scope == RUNNER or scope in self._scopes:
                known.setdefault((RUNNER if scope == RUNNER else self._scopes[scope][0], target), nodes)
        return known

    def unplanned(self, wanted: Iterable[Wanted]) -> list[PlanKey]:
        return list(dict.fromkeys(entry.plan_key for entry in wanted if entry.plan_key not in self._plans))

    def plan(
        self, keys: Collection[PlanKey], graphs: Mapping[str, bytes], seconds: float = math.inf
    ) -> tuple[dict[PlanKey, Plan], dict[str, bytes]]:
        """Split these graphs, and begin no further one after `seconds`.

        Gives the plans that could be made, and their scopes' documents by hash.
        """
        if not keys:
            return {}, {}
        from farm.planner.planning import plan_document

        plans, scopes = {}, {}
        calls = {key: (graphs[key[0]], key[1]) for key in keys if key[0] in graphs}
        for key in set(keys) - calls.keys():
            self._unplannable[key] = FarmError(
                "its graph is damaged or has left the cache", hint="submit it again"
            )
        results = confined_each("planning it", plan_document, calls.values(), seconds)
        for key, result in zip(calls, results, strict=False):
            if isinstance(result, FarmError):
                self._unplannable[key] = result
            else:
                plans[key], its_scopes = result
                scopes.update(its_scopes)
        self._plans |= plans
        return plans, scopes

    def generate(self, scopes: Mapping[str, bytes]) -> None:
        """Generate these scopes' kernels in memory. A scope that fails stays missing."""
        for scope, document in scopes.items():
            from farm.workers.generate import generate

            with suppress(FarmError), contained():
                kernel, binding = confined("generating a kernel", generate, document)
                self._scopes[scope] = digest(kernel), binding

    def counts(
        self, resolutions: Sequence[Resolution], built: Collection[ArtifactKey]
    ) -> tuple[Counts, set[ArtifactKey]]:
        """Also gives the cached kernels. `resolutions` must come from the latest call to `resolve`."""
        resolutions = list(set(resolutions))
        kernels = {key for found in resolutions for key in found.kernels}
        verdicts = self.choice.verdicts
        usable = {key for key in kernels if key in verdicts and verdicts[key].passed is not False}
        unverified = Counter(sorted(key[1] for key in usable if verdicts[key].passed is None))
        counts = Counts(
            scopes=len({scope for found in resolutions for scope in found.scopes}),
            kernels=len(kernels),
            built=len(usable.intersection(built)),
            cached=len(usable.difference(built)),
            failed=len(kernels - usable),
            unverified=unverified.total(),
            unverified_by_target=dict(unverified),
        )
        return counts, usable.difference(built)

    def report(self, resolutions: Sequence[Resolution], built: Collection[ArtifactKey] = ()) -> Report:
        (counts, _), verdicts = self.counts(resolutions, built), self.choice.verdicts
        outcomes = [
            Outcome(
                kernels=[kernel for kernel, target in found.kernels if target == found.target],
                plan=found.linked,
                error=found.error.fields() if found.error else None,
            )
            for found in resolutions
        ]
        needed = {key for found in set(resolutions) if found.is_complete for key in found.artifacts}
        listing = listing_of(self._fingerprints.compiler, {key: verdicts[key] for key in needed})
        return Report(outcomes, counts, listing, self._gain(resolutions), CONVENTION.newest)

    def _gain(self, resolutions: Sequence[Resolution]) -> Tuning:
        verdicts, standings, _ = self.choice
        calls = count_calls(resolutions, runs=standings.__contains__).items() if standings else ()
        timed = [(key, n) for key, n in calls if key in standings]
        improved = {key for key, _ in timed if verdicts[key].schedule}
        before = sum(n * standings[key].default_seconds for key, n in timed)
        saved = sum(
            n * (standings[key].default_seconds - standings[key].seconds)
            for key, n in timed
            if key in improved
        )
        return Tuning(self._cpu.model, len(improved), before, before - saved)


def count_calls(
    resolutions: Iterable[Resolution], runs: Callable[[ArtifactKey], bool]
) -> Counter[ArtifactKey]:
    """How often the complete plans launch each artifact on one CPU model, counting the body of a loop once.

    `runs` says whether that model runs a variant, which then takes the place of its baseline.
    """
    calls = Counter[ArtifactKey]()
    for found in resolutions:
        for launch in plan.main.launches if (plan := found.linked) else ():
            variants = (x for x in variant_keys(launch, found.target) if x in found.artifacts and runs(x))
            calls[next(variants, (launch.kernel, found.target))] += 1
    return calls


def resolve_stored(
    db: Connection, fingerprints: Fingerprints, request: Request
) -> tuple[Resolver, list[Resolution]]:
    """Resolve a request from stored plans alone. An entry is complete if a batch would do nothing for it."""
    cpu = Cpu(request.cpu, request.cpu_variants)
    resolver = Resolver(fingerprints, request.host, cpu, BUILDABLE, verify=request.verify)
    return resolver, resolver.resolve(db, wanted_by(unpack(request)[1].entries))


def look_up_cached(database: Database, fingerprints: Fingerprints, request: Request) -> Report:
    with database.reading() as db:
        resolver, resolutions = resolve_stored(db, fingerprints, request)
    report = resolver.report(resolutions)
    note_use(database, report.listing)
    return report


def look_up(database: Database, fingerprints: Fingerprints, request: Request) -> Report:
    """Report what the cache has for a request, without building anything.

    Plans and kernels that the database lacks are made in memory, so that a renamed graph still hits.
    """
    documents, manifest = unpack(request)
    wanted = wanted_by(manifest.entries)
    resolver = Resolver(fingerprints, request.host, Cpu(request.cpu, request.cpu_variants))
    with database.reading() as db:
        unplanned = resolver.read_plans(db, wanted)
    _, scopes = resolver.plan(unplanned, documents)
    with database.reading() as db:
        missing = (job for found in resolver.resolve(db, wanted) for job in found.missing)
        new = {job.subject for job in missing if job.kind is Kind.GENERATE}
        scopes = {scope: scopes[scope] for scope in new & scopes.keys()} | cache.read_graphs(db, new)
    resolver.generate(scopes)
    with database.reading() as db:
        report = resolver.report(resolver.resolve(db, wanted))
    note_use(database, report.listing)
    return report


def blame(error: FarmError, job: Job, nodes: Sequence[str]) -> FarmError:
    """Add one entry's node names to a job's error. Jobs are shared, so they know no user's names."""
    names = [f'"{name}"' for name in nodes[:_NODES_SHOWN]]
    more = f" and {len(nodes) - len(names)} more" if len(nodes) > len(names) else ""
    place = f"node{'s' * (len(nodes) > 1)} {', '.join(names)}{more}" if names else None
    what = f"scope {job.subject}" if job.kind is Kind.GENERATE else f"kernel {job.subject} for {job.target}"
    details = [*error.details, f"in the {job.kind} job of {what}"]
    return FarmError(error.message, place=place, details=details, hint=error.hint)


def _launched(plan: Plan) -> dict[str, tuple[str, ...]]:
    launches = (*plan.main.launches, *plan.init.launches)
    return {launch.kernel: launch.nodes for launch in reversed(launches)}
