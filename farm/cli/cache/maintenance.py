"""The work of `farm cache stats`, `gc`, `purge` and `warm`."""

from __future__ import annotations

import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from farm.cache import gc, limits, warming
from farm.cli.output import counted, local_time, show, show_json, show_note, show_table
from farm.cli.results import progress_bar
from farm.client import folders, prepared, submission
from farm.client.embedded import EmbeddedFarm
from farm.client.mindspore.command import remove_ended_runs
from farm.errors import UsageError
from farm.home import home
from farm.models import compilers
from farm.models.cache import garbage, inventory
from farm.models.storage import space
from farm.models.storage.database import Database
from farm.protocol.messages import KERNEL_PATTERN, Progress, Request
from farm.scheduler import accounts, batches
from farm.workers import fingerprints

_POLL_SECONDS = 0.5


def stats(database: Database, *, as_json: bool) -> None:
    limit, compiler = limits.size_limit(), fingerprints.current().compiler
    with database.reading() as db:
        size, rows, groups = space.on_disk(db), inventory.count_rows(db), inventory.by_compiler(db)
    counts = {"artifacts": sum(x.artifacts for x in groups)} | rows
    files = {
        "fetched": folders.size(home() / folders.ARTIFACTS),
        "prepared": folders.size(folders.prepared(home())),
    }
    if as_json:
        sizes = {"bytes": size, **{f"{name}_bytes": x for name, x in files.items()}, "limit": limit}
        named = [
            x._asdict() | {"compiler": compilers.reported(compiler, x.compiler, x.target)} for x in groups
        ]
        show_json(sizes | counts | {"compiler": compiler, "groups": named})
        return
    totals = [
        ("size", f"{_bytes(size)} of {_bytes(limit)}"),
        *((name, _bytes(x)) for name, x in files.items() if x),
    ]
    show_table([*totals, *((name, f"{count:,}") for name, count in counts.items())])
    cells = [
        (
            x.compiler + " (ours)" * (x.compiler in compilers.fingerprints(compiler)),
            x.target,
            *(f"{count:,}" for count in (x.artifacts, x.verified, x.unverified, x.failed, x.tuned)),
            _bytes(x.bytes),
            local_time(x.used_at),
        )
        for x in groups
    ]
    if cells:
        show("")
        tallies = "ARTIFACTS", "VERIFIED", "UNVERIFIED", "FAILED", "TUNED"
        show_table([("COMPILER", "TARGET", *tallies, "CODE", "LAST USED"), *cells])


def collect_garbage(database: Database, max_size: str | None, max_age: str | None, *, dry_run: bool) -> None:
    limit = limits.size_limit() if max_size is None else limits.parse_size(max_size, "--max-size")
    age = math.inf if max_age is None else limits.parse_age(max_age, "--max-age")
    files = {  # first, since on a full disk the database needs room before it can give any
        "fetched artifacts": folders.trim(home() / folders.ARTIFACTS, limit, age, dry_run=dry_run),
        "prepared files": folders.trim_prepared(home(), limit * prepared.is_enabled(), age, dry_run=dry_run),
        "receipts": folders.trim(
            home() / folders.SAVED_SUBMISSIONS, max_age=folders.SUBMISSION_SECONDS, dry_run=dry_run
        ),
        "MindSpore folders": remove_ended_runs(dry_run=dry_run),
    }
    rows, before, after = gc.collect(database, limit, age, dry_run=dry_run)
    removed = rows + Counter(files)
    show(f"{'would remove' if dry_run else 'removed'}{':' if removed else ' nothing'}")
    show_table([(f"  {name.replace('_', ' ')}", f"{count:,}") for name, count in removed.items()])
    show(f"the database had {_bytes(before)}, and {'would have about' if dry_run else 'has'} {_bytes(after)}")
    if after > limit:
        show_note(f"that is over {_bytes(limit)}")
        for reason in _spared(database):
            show_note(reason)


def _spared(database: Database) -> Iterator[str]:
    with database.reading(transaction=True) as db:
        spared = garbage.spared(db)
    holders = f"{spared.batches:,} running or uncollected batch{'es' * (spared.batches != 1)}"
    if spared.batches:
        yield f"spared {holders}, with {counted(spared.held, 'artifact')}: see `farm status`"
    if spared.tuned:
        yield f"spared {counted(spared.tuned, 'artifact')} of tuned kernels"
    if spared.failed:
        yield f"spared {counted(spared.failed, 'artifact')} that failed verification"
    if not any(spared):
        yield "nothing was spared: even empty tables take room"


def purge(database: Database, keys: Sequence[str], workers: Sequence[str]) -> int:
    if not keys and not workers:
        raise UsageError("name a kernel's key, or a --worker", hint="`farm cache gc` removes by size and age")
    for key in keys:
        if not re.fullmatch(KERNEL_PATTERN, key.lower()):
            raise UsageError(f'"{key}" is not a key of 64 hex digits')
    count = gc.purge(database, [key.lower() for key in keys], workers)
    show(f"purged {counted(count, 'artifact')}")
    return int(not count)


def warm(database: Database, since: str) -> int:
    requests = warming.recent_requests(database, limits.parse_age(since, "--since"))
    on_farm = os.environ.get("FARM_DATABASE_URL")
    ended, built = [], 0
    for progress in _leave_to_workers(database, requests) if on_farm else _build_here(requests):
        ended.append(progress)
        built += accounts.report(database, progress.batch).counts.built
        batches.release(database, progress.batch)
    show(f"warmed {counted(sum(x.ok for x in ended), 'graph')}, and built {counted(built, 'kernel')}")
    unfinished = [x.batch for x in ended if x.state != "done"]
    for batch in unfinished:
        show_note(f"some were not built: see `farm status {batch}`")
    return int(bool(unfinished))


def _build_here(requests: Iterable[tuple[str, Request]]) -> Iterator[Progress]:
    with progress_bar() as bar, closing(EmbeddedFarm(home())) as farm:
        for batch, request in requests:
            farm.submit(batch, request)
            yield submission.wait(farm, batch, bar)


def _leave_to_workers(database: Database, requests: Iterable[tuple[str, Request]]) -> Iterator[Progress]:
    said: set[str] = set()
    for batch, request in requests:
        batches.create(database, batch, request, fingerprints.current())
        while not (progress := batches.status(database, batch)[0]).has_ended:
            for reason in sorted(set(progress.waiting) - said):
                show_note(f"batch {batch} is waiting: {reason}")
            said.update(progress.waiting)
            time.sleep(_POLL_SECONDS)
        yield progress


def _bytes(count: float) -> str:
    power = min(4, (len(str(round(count))) - 1) // 3)
    return f"{count / 1000**power:,.{1 if power else 0}f} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
