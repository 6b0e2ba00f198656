"""How a graph is split, and what the cache has for each scope. It is planned afresh, in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from farm.errors import FarmError, contained, located
from farm.explain.findings import find
from farm.explain.nearest import Candidate, Comparer
from farm.ir import Pattern
from farm.ir.document import decode, digest
from farm.models.cache.summaries import summarise
from farm.models.storage.database import Database
from farm.planner.planning import plan_graph
from farm.planner.routines import Launched
from farm.planner.scopes import Boundary
from farm.protocol.explanations import Explanation, Scope, Unexplainable
from farm.protocol.messages import Entry, Request
from farm.runtime.keys import ArtifactKey, runners, variant_keys
from farm.runtime.plan import Buffer, Space
from farm.workers.confinement import checkpoint, confined
from farm.workers.generate import generate

_PREPARED = "it depends only on weights, and the plan keeps it"


class _Kernel(NamedTuple):
    position: int
    document: bytes
    operands: list[str]  # the user's names for its inputs, where it is first launched


@dataclass
class _Split:
    scopes: list[Scope] = field(default_factory=list)
    kernels: dict[ArtifactKey, _Kernel] = field(default_factory=dict)


def explain_graph(database: Database, compiler: str, request: Request) -> Explanation:
    """Explain the first entry, against the second if there is one, and otherwise against the cache."""
    if len(request.entries) not in (1, 2):
        raise Unexplainable(f"an explanation takes one or two entries, not {len(request.entries):,}")
    split, *others = (_split(request, entry) for entry in request.entries)
    with database.reading() as db:
        return _compared(db, compiler, request, split, others)


def _compared(
    db: Connection, compiler: str, request: Request, split: _Split, others: list[_Split]
) -> Explanation:
    comparer = Comparer(db, compiler, siblings={kernel for kernel, _ in split.kernels})
    theirs = [Candidate(*key, compiler, x.document) for other in others for key, x in other.kernels.items()]
    families = defaultdict(list)
    for candidate in theirs:
        families[summarise(candidate.document).family].append(candidate)
    findings = []
    for key, kernel in split.kernels.items():
        checkpoint()
        finding = find(db, compiler, request.cpu, *key)
        if others:
            findings.append(comparer.in_graph(families, finding, kernel.document, kernel.operands))
        else:
            findings.append(comparer.in_cache(finding, kernel.document, kernel.operands))
    for key in runners(request.entries[0].target, *(target for _, target in split.kernels)):
        findings.append(comparer.in_cache(find(db, compiler, request.cpu, *key), None))
    only_theirs = [x.kernel for x in theirs if (x.kernel, x.target) not in split.kernels]
    return Explanation(split.scopes, findings, compiler, only_theirs)


def _split(request: Request, entry: Entry) -> _Split:
    try:
        with located(source=entry.name), contained():
            return confined(
                "planning it",
                _planned,
                bytes(request.graphs[entry.graph]),
                entry,
                replace(request, graphs=[]),
            )
    except FarmError as error:
        raise Unexplainable(**error.fields()) from None


def _planned(document: bytes, entry: Entry, request: Request) -> _Split:
    graph, symbols = decode(document)
    launches: list[Launched] = []
    _, documents = plan_graph(graph, symbols, one_scope=entry.one_scope, observe=launches.append)
    generated = {scope: generate(data) for scope, data in documents.items()}
    hashes = {scope: digest(kernel) for scope, (kernel, _) in generated.items()}
    split = _Split()
    for each, reads in zip(launches, _dataflow(launches), strict=True):
        kernel, binding = generated[each.launch.kernel]
        variants = variant_keys(each.launch, entry.target) if request.cpu_variants else []
        targets = [request.host if each.runs_once else entry.target, *(name for _, name in variants)]
        operands = [each.operands[n].name for n in binding.inputs]
        findings = [
            split.kernels.setdefault(key, _Kernel(len(split.kernels), kernel, operands)).position
            for key in ((hashes[each.launch.kernel], target) for target in targets)
        ]
        inputs = [graph.inputs[x.index].name for x in each.launch.inputs if x.space is Space.INPUT]
        split.scopes.append(_described(each, inputs, reads, findings))
    return split


def _described(launched: Launched, inputs: list[str], reads: list[int], findings: list[int]) -> Scope:
    nodes = launched.scope.nodes
    working = [x for x in nodes if x.op.pattern not in (Pattern.VIEW, Pattern.LEAF)] or nodes
    is_prepared = launched.runs_once and launched.reason is Boundary.OUTPUT
    weights = [x.name for x in launched.scope.weights if x.name and launched.runs_once]
    return Scope(
        nodes=list(launched.launch.nodes) or weights,
        ops=[x.op.name for x in working],
        results=[str(x.type) for x in launched.scope.outputs],
        boundary=_PREPARED if is_prepared else launched.reason.value,
        runs_once=launched.runs_once,
        inputs=inputs,
        reads=reads,
        finding=findings[0],
        variants=findings[1:],
    )


def _dataflow(launches: list[Launched]) -> Iterator[list[int]]:
    """For each launch, those that last wrote what it reads."""
    writers: dict[tuple[bool, Buffer], int] = {}
    for position, each in enumerate(launches):
        read = ((each.runs_once, buffer) for buffer in each.launch.inputs)
        yield sorted({writers[place] for place in read if place in writers})
        writers |= {(each.runs_once, buffer): position for buffer in each.launch.outputs}
