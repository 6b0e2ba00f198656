"""What a client and a farm say to each other, whether in one process or across a network."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NamedTuple, Protocol

import msgspec

from farm.errors import FarmError
from farm.protocol.explanations import Explanation, KernelDetails, View
from farm.runtime.keys import RUNNER, ArtifactKey
from farm.runtime.plan import Plan

MAX_KEYS = 10_000  # in one lookup
MAX_DIGESTS = 50  # in one URL, which then stays under the 4 kB that every proxy takes
MAX_DETAILS = 20  # lines of an error that a client sends
MAX_TUNE_SECONDS = 86_400
ANY_CPU = "any"  # a CPU model that nothing is tuned for
WORD_PATTERN = "^[0-9A-Za-z_-]{1,64}$"  # a batch's id, a target, a CPU model or a fingerprint
KERNEL_PATTERN = f"^([0-9a-f]{{64}}|{RUNNER})$"
DIGESTS_PATTERN = f"^[0-9a-f]{{64}}(,[0-9a-f]{{64}}){{0,{MAX_DIGESTS - 1}}}$"

_END = r"(?!\n)"  # to Python, "$" also matches before a last newline

Word = Annotated[str, msgspec.Meta(pattern=WORD_PATTERN + _END)]
KernelHash = Annotated[str, msgspec.Meta(pattern=KERNEL_PATTERN + _END)]
Digest = Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$" + _END, description="SHA-256")]
Name = Annotated[str, msgspec.Meta(max_length=8192, pattern=r"^[^\x00]*$")]  # PostgreSQL cannot store a NUL


class Entry(msgspec.Struct, frozen=True):
    """One graph for one target."""

    name: Name  # the input's, for `farm status`
    graph: Annotated[int, msgspec.Meta(ge=0, description="A position in `graphs`")]
    one_scope: bool
    target: Word
    dims: dict[Name, int | tuple[int, int]] = {}  # the sizes and ranges that the input was read with


class Unread(msgspec.Struct, frozen=True):
    """An input that the client could not read, and the parts of its error."""

    name: Name
    message: Name
    place: Name | None = None
    details: Annotated[list[Name], msgspec.Meta(max_length=MAX_DETAILS)] = []
    hint: Name | None = None


class Request(msgspec.Struct, frozen=True):
    """Graph documents, which hold no weights. `host` is the target that the client runs init plans on.

    Where a route allows it, a document's SHA-256, as a string, may stand in its place.
    """

    graphs: list[msgspec.Raw]
    entries: list[Entry]
    host: Word
    verify: bool = False
    cpu: Word = ANY_CPU  # the model whose tuned schedules to use
    tune_seconds: Annotated[float, msgspec.Meta(ge=0, le=MAX_TUNE_SECONDS)] = 0
    cpu_variants: bool = False  # also each target's variants, of the kernels that gain from them
    unread: list[Unread] = []  # each counts as an entry that has failed


class GraphsLacking(FarmError):
    """A request gave only the hashes of graphs that the farm does not have. `details` lists them."""


def is_hash(graph: msgspec.Raw) -> bool:
    return bool(re.fullmatch(b'"[0-9a-f]{64}"', memoryview(graph)))


def hash_of(graph: msgspec.Raw) -> str:
    return bytes(graph)[1:-1].decode() if is_hash(graph) else hashlib.sha256(memoryview(graph)).hexdigest()


def by_hash(request: Request, whole: Collection[str] = ()) -> Request:
    """The request with hashes in place of its graphs, apart from those whose hashes are in `whole`."""
    pairs = ((hash_of(graph), graph) for graph in request.graphs)
    graphs = [graph if key in whole else msgspec.Raw(f'"{key}"') for key, graph in pairs]
    return msgspec.structs.replace(request, graphs=graphs)


class Submitted(msgspec.Struct, frozen=True):
    """An entry, with its graph's hash."""

    name: str
    graph: str
    one_scope: bool
    target: str
    dims: dict[str, int | tuple[int, int]]


class Manifest(msgspec.Struct, frozen=True):
    """A request without its graphs."""

    entries: list[Submitted]
    host: str
    verify: bool
    cpu: str
    tune_seconds: float
    cpu_variants: bool = False
    unread: list[Unread] = []


class Key(NamedTuple):
    """Without a schedule, the best for the lookup's CPU model is meant."""

    kernel: KernelHash
    target: Word
    schedule: Annotated[str, msgspec.Meta(pattern="^[ -~]*$" + _END)] | None = None


class Lookup(msgspec.Struct, frozen=True):
    """Without a `compiler` fingerprint, the service's own is meant."""

    keys: list[Key]
    compiler: Word | None = None
    code: bool = False
    cpu: Word = ANY_CPU


class Artifact(msgspec.Struct, frozen=True, omit_defaults=True):
    kernel: str
    target: str
    digest: Digest
    size: int
    schedule: str = ""  # empty for the default
    verified: bool = False  # it has been run, and matched the reference
    code: bytes | None = None

    @property
    def key(self) -> ArtifactKey:
        return self.kernel, self.target


class Listing(msgspec.Struct, frozen=True):
    """Artifacts that one compiler built. Any that is missing or has failed verification is left out."""

    compiler: str
    artifacts: list[Artifact]

    @property
    def by_key(self) -> dict[ArtifactKey, Artifact]:
        return {x.key: x for x in self.artifacts}

    @property
    def schedules(self) -> dict[ArtifactKey, str]:
        return {x.key: x.schedule for x in self.artifacts}


class Outcome(msgspec.Struct, frozen=True):
    """What there is for an entry: a linked plan whose artifacts all exist, an error, or neither on a miss."""

    kernels: list[str]
    plan: Plan | None = None
    error: dict[str, Any] | None = None  # `FarmError.fields`


class Counts(msgspec.Struct, frozen=True):
    scopes: int
    kernels: int  # distinct pairs of kernel and target or variant: the sum of the next three
    built: int
    cached: int
    failed: int
    unverified: int  # of the built and the cached
    unverified_by_target: dict[str, int]


class Tuning(msgspec.Struct, frozen=True):
    """The times are for one run of each plan, over those of its kernels that have been timed."""

    cpu: str
    improved: int  # kernels that are served with a tuned schedule
    default_seconds: float
    seconds: float
    searches: int = 0  # tune jobs that the batch ran
    untuned: list[str] = []  # why some kernels could not be searched


class Report(msgspec.Struct, frozen=True):
    """An outcome for each entry, in order, and the artifacts that their plans need."""

    outcomes: list[Outcome]
    counts: Counts
    listing: Listing
    tuning: Tuning
    abi: int = 1  # the version of the artifacts' calling convention, which a farm of release 0.1 leaves out

    @property
    def is_complete(self) -> bool:
        return all(outcome.plan for outcome in self.outcomes)


class Progress(msgspec.Struct, frozen=True):
    batch: str
    state: Literal["running", "interrupted", "done", "failed", "cancelled"]
    created_at: float
    first: str | None  # the first entry's name
    entries: int
    ok: int
    failed: int
    jobs: int  # so far: a scope's kernel is known only once it is generated
    jobs_left: int
    errors: list[dict[str, Any]] = []
    waiting: list[str] = []  # why it cannot go on, if it cannot
    inputs: int | None = None  # the entries' distinct names
    failed_inputs: int | None = None
    counts: Counts | None = None  # once it has ended

    @property
    def has_ended(self) -> bool:
        return self.state not in ("running", "interrupted")


class Accepted(Progress, frozen=True):
    """The reply to a submission. If that was wholly cached, it has ended, and has its report if asked."""

    report: Report | None = None


class Failure(msgspec.Struct, frozen=True):
    """What went wrong, in which input (`source`) and where in it (`place`), and what to do (`hint`)."""

    message: str
    source: str | None = None
    place: str | None = None
    details: list[str] = []
    hint: str | None = None


class Watch(NamedTuple):
    show: Callable[[Progress], None]
    seconds: float  # between calls, at least


class Farm(Protocol):
    def submit(self, batch: str, request: Request, *, detached: bool = False) -> None:
        """The client names the batch, so that repeating a submission is harmless.

        A `detached` batch goes on though nobody waits for it.
        """

    def wait(self, batch: str, watch: Watch | None = None, timeout: float = math.inf) -> Progress:
        """Return once the batch has ended, or the time is up."""

    def cancel(self, batch: str) -> Progress:
        """Cancel a batch. One that has ended stays as it is."""

    def release(self, batch: str) -> None:
        """Say that a finished batch's result has been fetched, so that its artifacts may be evicted."""

    def status(self, batch: str | None) -> list[Progress]:
        """One batch with its errors, or the latest batches."""

    def manifest(self, batch: str) -> Manifest:
        """What was submitted."""

    def report(self, batch: str) -> Report:
        """What there is for a batch, under its own fingerprints."""

    def cached(self, request: Request) -> Report | None:
        """The report of a request for which a batch would have nothing to do. Only hashes are needed."""

    def resolve(self, request: Request) -> Report:
        """Report what the cache already has for a request, without building anything."""

    def explain(self, request: Request) -> Explanation:
        """Explain the first entry, against the second if there is one, and otherwise against the cache."""

    def explain_kernel(
        self, key: str, target: str, cpu: str, view: View | None, against: str | None
    ) -> KernelDetails:
        """Explain one kernel. `key` and `against` are hashes, or prefixes of hashes."""

    def find(self, keys: Collection[ArtifactKey], cpu: str = ANY_CPU) -> Listing:
        """List the best artifacts for a CPU model, under the farm's present compiler."""

    def download(self, listing: Listing) -> dict[ArtifactKey, bytes]:
        """Code that matches its digest. Leaves out any that the farm has since lost, or found damaged."""

    def close(self) -> None: ...
