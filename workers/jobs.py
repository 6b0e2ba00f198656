"""Claiming jobs, running them and committing their products, whatever told the worker to look."""

from __future__ import annotations

import faulthandler
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import msgspec

from farm.errors import FarmError, GpuUnavailable, Unverifiable, Unwritable, contained
from farm.ir.document import digest
from farm.models import cache
from farm.models.cache.summaries import summarise
from farm.models.queue import jobs, workers
from farm.models.queue.jobs import Job, Kind, Offer
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import NEWS, PROGRESS, notify
from farm.runtime.keys import RUNNER, ArtifactKey
from farm.runtime.targets import BUILDABLE, Target, best_target
from farm.workers import fingerprints
from farm.workers.verify.gpu import GpuVerifier

CHUNK = 16
LEASE_SECONDS = 20.0
JOB_SECONDS = 300.0
STUCK_SECONDS = 120.0  # without progress, after which a scheduler or the service counts as stuck
_WATCH_SECONDS = 1.5  # between looks at whether running jobs are still wanted
_STDERR = 2


class Results(NamedTuple):
    """What came of a chunk."""

    products: dict[Job, Any]
    done: dict[int, float]  # with the seconds that each took
    errors: dict[int, FarmError]
    unwanted: Collection[int] = ()  # the jobs whose batches have all ended since the claim


def new_name() -> str:
    return f"{os.uname().nodename}-{os.getpid()}-{os.urandom(4).hex()}"


def heartbeat_seconds() -> float:
    return LEASE_SECONDS / 5


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` on a thread. The caller's own next query reports a database that stays out of order."""
    stopped, acting = threading.Event(), threading.Lock()

    def repeat() -> None:
        while not stopped.wait(seconds):
            with acting, suppress(FarmError):
                if not stopped.is_set():
                    action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        with acting:
            stopped.set()


@contextmanager
def leased(database: Database, worker: Worker) -> Iterator[None]:
    """Keep a worker's lease alive, and hand its jobs back when it stops."""

    def renew() -> None:
        with database.writing(durable=False) as db:
            workers.register(db, worker, LEASE_SECONDS)

    with database.writing() as db:
        workers.register(db, worker, LEASE_SECONDS)
        notify(db)
    try:
        with repeating(renew, heartbeat_seconds()):
            yield
    finally:
        # If this fails, the lease runs out instead.
        with suppress(DatabaseUnavailable, Unwritable), database.writing() as db:
            workers.remove(db, worker.id)
            jobs.hand_back(db, worker.id)
            notify(db)


def claim(
    database: Database, worker: Worker, offer: Offer, *, retries: bool, limit: int = CHUNK
) -> dict[int, Job]:
    """Claim a chunk of the offered jobs. A job that may have crashed a worker is claimed alone."""
    with database.writing(durable=False) as db:
        workers.register(db, worker, LEASE_SECONDS)
        chunk = jobs.claim(db, worker.id, worker.queues, offer, limit, retry=False)
        if retries and not chunk:
            return jobs.claim(db, worker.id, worker.queues, offer, 1, retry=True)
        return chunk


def run(database: Database, worker: Worker, chunk: Mapping[int, Job], *, expendable: bool = False) -> None:
    commit(database, worker, produce(database, worker, chunk, expendable=expendable))


def produce(database: Database, worker: Worker, chunk: Mapping[int, Job], *, expendable: bool) -> Results:
    """Run the claimed jobs that are still wanted.

    An `expendable` process ends itself if a job hangs, or runs on after it was cancelled.
    """
    compiler = fingerprints.current().compiler
    of_kind = {kind: [job for job in chunk.values() if job.kind is kind] for kind in Kind}
    with database.reading() as db:
        documents = cache.read_graphs(db, (job.subject for job in of_kind[Kind.GENERATE]))
        documents |= cache.read_kernels(
            db, (job.subject for job in of_kind[Kind.BUILD] + of_kind[Kind.VERIFY])
        )
        code = cache.read_code(db, compiler, (job.artifact for job in of_kind[Kind.VERIFY]))
        verdicts = cache.verdicts_by_digest(db, compiler, {job.artifact for job in of_kind[Kind.VERIFY]})

    unwanted: set[int] = set()
    products, done, errors, _ = results = Results({}, {}, {}, unwanted)
    running = None
    watched = next(iter(chunk), None)  # the job that was running at the last look

    def watch() -> None:
        nonlocal watched
        with database.reading() as db:
            unwanted.update(jobs.unwanted(db, chunk))
        is_long, watched = running == watched, running
        if expendable and is_long and running in unwanted:  # nothing else stops LLVM, NumPy or a kernel
            commit(database, worker, Results(dict(products), dict(done), dict(errors), unwanted))
            os._exit(0)

    gpu = GpuVerifier(0.9 * JOB_SECONDS)  # a hung kernel ends its child before us
    # Only an expendable process can stop a running job, so no other need watch a chunk of one.
    watching = repeating(watch, _WATCH_SECONDS) if expendable or len(chunk) > 1 else nullcontext()
    with closing(gpu), watching:
        for job_id, job in chunk.items():
            if job_id in unwanted:
                continue
            running = job_id
            if job.kind is Kind.VERIFY and not job.schedule and job.artifact not in code:
                done[job_id] = 0  # it has been purged, or found damaged: its batch will have it built again
                continue
            start = time.perf_counter()
            try:
                with contained(), _protection(job, expendable):
                    products[job] = _produce(job, documents, code, verdicts.get(job.artifact, {}), gpu)
                done[job_id] = time.perf_counter() - start
            except FarmError as error:
                errors[job_id] = error
    return results


def commit(database: Database, worker: Worker, results: Results) -> None:
    """Commit a chunk's results in one transaction. This is idempotent."""
    _, expander, compiler = fingerprints.current()
    products, done, errors, unwanted = results

    def made(kind: Kind) -> dict[ArtifactKey, Any]:
        return {job.artifact: x for job, x in products.items() if job.kind is kind and not job.schedule}

    with database.writing() as db:
        cache.add_scopes(db, expander, {scope: x for (scope, _), x in made(Kind.GENERATE).items()})
        cache.add_artifacts(db, compiler, worker.id, made(Kind.BUILD))
        cache.add_verdicts(db, compiler, made(Kind.VERIFY))
        for job in sorted(job for job in products if job.schedule):
            cache.add_tuned(db, compiler, worker.id, job.artifact, products[job])
        jobs.finish(db, list(done), seconds=done)
        for job_id, failure in errors.items():
            settle = jobs.retry if isinstance(failure, GpuUnavailable) else jobs.fail
            settle(db, worker.id, job_id, failure)
        if unwanted:
            jobs.hand_back(db, worker.id)
        notify(db, NEWS, PROGRESS)


def _protection(job: Job, expendable: bool) -> AbstractContextManager[None]:
    """A process that may be lost ends itself if the job hangs. Any other is kept safe from LLVM's aborts."""
    if expendable:
        return time_limit()
    if job.kind is Kind.BUILD or job.schedule:
        from farm.workers.llvm_process import isolated

        return isolated()
    return nullcontext()


def exit_unless_called_again(seconds: float) -> None:
    """The watchdog is a C thread, so it works inside LLVM and without the GIL. It prints the stacks."""
    faulthandler.dump_traceback_later(max(seconds, 0.01), exit=True, file=_STDERR)


@contextmanager
def time_limit() -> Iterator[None]:
    exit_unless_called_again(JOB_SECONDS)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _produce(
    job: Job,
    documents: Mapping[str, bytes],
    code: Mapping[ArtifactKey, bytes],
    verdicts: Mapping[str, cache.Verdict],
    gpu: GpuVerifier,
) -> object:
    """`verdicts` has those of the job's kernel and target, by the digest of the code."""
    # Each import waits for the first job that needs it: a cached batch loads no LLVM.
    document = b"" if job.subject == RUNNER else documents[job.subject]
    if job.kind is Kind.GENERATE:
        from farm.workers.generate import generate

        kernel, binding = generate(document)
        return cache.Generated(kernel, msgspec.json.encode(binding), summarise(document).ops)
    if job.kind is Kind.BUILD:
        return timed_build(job, document, job.schedule)

    target = BUILDABLE[job.target]
    if not target.is_gpu:
        best_target([target.name])  # a CPU that cannot run the code must give no verdict on it
    if not job.schedule:
        try:
            return _fault(document, code[job.artifact], target, verdicts, gpu)
        except Unverifiable as reason:  # stored, so that nobody tries again
            return reason
    try:
        built = timed_build(job, document, job.schedule)
        return cache.Tuned(job.schedule, built, _fault(document, built.code, target, verdicts, gpu))
    except FarmError as error:  # the schedule no longer fits, which is stored so that nobody tries again
        return cache.Tuned(job.schedule, cache.Built(b"", 0), error.message)


def _fault(
    kernel: bytes, code: bytes, target: Target, verdicts: Mapping[str, cache.Verdict], gpu: GpuVerifier
) -> str | None:
    from farm.workers.verify.verifier import verify

    if (known := verdicts.get(digest(code))) and known.passed is not None:
        return known.fault
    return (gpu.verify if target.is_gpu else verify)(kernel, code, target)


def timed_build(job: Job, kernel: bytes, schedule: str) -> cache.Built:
    from farm.compiler import build
    from farm.compiler.cpu.runner import build_runner

    target, start = BUILDABLE[job.target], time.perf_counter()
    built = build_runner(target) if job.subject == RUNNER else build(kernel, target, schedule)
    return cache.Built(built, time.perf_counter() - start)
