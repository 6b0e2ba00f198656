"""gc on each database. Time passes by making every stored time earlier."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import func, select

from farm.cache import gc
from farm.models import cache, tables
from farm.models.cache import schedules
from farm.models.queue.jobs import Kind
from farm.models.queue.workers import Worker
from farm.models.reports import counters
from farm.models.storage import space
from farm.protocol.messages import ANY_CPU, Key
from farm.scheduler import accounts, batches, listings
from farm.workers import fingerprints, jobs
from tests.ageing import DAY, HOUR, age
from tests.database.test_batches import HOST, create, drive


def store(database, names, size=100, compiler="c", builder="host-1-ab"):
    with database.writing() as db:
        made = {(name, HOST): cache.Built(random.Random(name).randbytes(size), 1.0) for name in names}
        cache.add_artifacts(db, compiler, builder, made)


def stored(database, *columns):
    with database.reading() as db:
        rows = db.execute(select(*tables.artifacts.c[columns or ("kernel",)])).all()
        totals, size = counters.read(db), db.scalar(select(func.sum(tables.artifacts.c.size))) or 0
    assert (totals[counters.ARTIFACTS], totals[counters.ARTIFACT_BYTES]) == (len(rows), size)
    return {tuple(row) if columns else row.kernel for row in rows}


def counts(database):
    with database.reading() as db:
        found = {
            x.name: db.scalar(select(func.count()).select_from(x)) for x in tables.metadata.sorted_tables
        }
    return {name: count for name, count in found.items() if count and name not in ("counters", "evictions")}


def assert_fetchable(database, batch):
    report = accounts.report(database, batch)
    assert all(x.plan and not x.error for x in report.outcomes)
    with database.reading() as db:
        assert len(listings.read_code(db, report.listing)) == report.counts.kernels + 1


def test_gc_looping_beside_batches_fails_none(database):
    create(database, "old", range(1, 9))
    drive(database, "old")
    age(database, HOUR)
    ended = threading.Event()

    def loop():
        while not ended.wait(0.02):
            gc.collect(database, 0)

    def submit(n):
        create(database, f"b{n}", range(1 + 2 * n, 7 + 2 * n))
        drive(database, f"b{n}")
        assert_fetchable(database, f"b{n}")

    with ThreadPoolExecutor(4) as threads:
        looping = threads.submit(loop)
        try:
            list(threads.map(submit, range(3)))
        finally:
            ended.set()
        looping.result()
    gc.collect(database, 0)
    assert {x.batch for x in batches.status(database, None)} == {"b0", "b1", "b2"}
    assert_fetchable(database, "b0")


def test_gc_between_any_two_transactions_of_a_batch(connect, database, monkeypatch):
    """However long the batch takes, and even as it is about to be promised an old artifact."""
    create(database, "old", [1, 2])
    drive(database, "old")
    age(database, HOUR)
    create(database, "b", [2, 3])
    other, writing = connect(), database.writing
    monkeypatch.setattr(space, "give_back", lambda *_: None)

    def interrupted(**options):
        if not batches.has_ended(other, "b"):  # or its result would have gone uncollected for too long
            age(other, HOUR)
        gc.collect(other, 0)
        return writing(**options)

    monkeypatch.setattr(database, "writing", interrupted)
    drive(database, "b")
    gc.collect(other, 0)
    other.close()
    assert_fetchable(database, "b")
    assert accounts.report(database, "b").counts.built == 1
    assert len(stored(database)) == 3


def test_a_batch_may_be_collected_before_its_account_is_stored(connect, database, monkeypatch):
    monkeypatch.setattr("farm.scheduler.steps.MAX_ENTRIES", 1)  # or its last step would store the account
    create(database, "b", [1, 2])
    other, writing = connect(), database.writing

    def interrupted(**options):
        if batches.has_ended(other, "b"):
            age(other, DAY)
            gc.collect(other, 0)
        return writing(**options)

    monkeypatch.setattr(database, "writing", interrupted)
    drive(database, "b")
    other.close()
    assert batches.status(database, None) == []


def test_only_a_batch_that_has_ended_is_released(database):
    create(database, "b", [1])
    batches.release(database, "b")
    drive(database, "b")
    gc.collect(database, 0)
    assert_fetchable(database, "b")
    batches.release(database, "b")
    gc.collect(database, 0)
    assert stored(database) == set()


def test_an_overfilled_cache_shrinks_and_keeps_what_is_hot(database, home):
    limit, hot = 4_600_000, {f"0-{n}" for n in range(10)}
    for wave in range(6):
        store(database, (f"{wave}-{n}" for n in range(50)), size=30_000)
        age(database, HOUR)
        with database.reading() as db:
            listing = listings.list_artifacts(db, "c", ANY_CPU, [Key(x, HOST) for x in hot])
        listings.note_use(database, listing)
        gc.enforce(database, limit)
        with database.reading() as db:
            assert space.on_disk(db) <= limit
        assert sum(file.stat().st_size for file in home.glob("farm.db*")) <= limit
    kept = stored(database)
    assert hot | {f"5-{n}" for n in range(50)} <= kept
    assert not any(name.startswith(("1-", "2-", "3-")) for name in kept)


def test_everything_goes_in_the_end_but_not_in_a_dry_run(database):
    create(database, "done", [1, 2])
    drive(database, "done")
    create(database, "abandoned", [3], driver="dead")
    batches.advance(database, "abandoned", [])
    age(database, 2 * DAY)
    before = counts(database)
    foreseen = gc.collect(database, 0, dry_run=True).removed
    assert counts(database) == before
    assert gc.collect(database, 0).removed == foreseen
    assert foreseen["artifacts"] == 3
    assert (counts(database), stored(database)) == ({}, set())


def test_winners_and_failed_verdicts_are_spared(database):
    store(database, ["tuned", "failed", "plain"])
    key, code = ("tuned", HOST), cache.Built(b"code", 0)
    with database.writing() as db:
        cache.add_verdicts(db, "c", {("failed", HOST): "wrong"})
        for schedule in ("beaten", "best"):
            cache.add_tuned(db, "c", "w", key, cache.Tuned(schedule, code))
            standing = schedules.Standing(schedule, "c", 1, 2, 3, False)
            schedules.save(db, "cpu", key, standing, schedules.Kinship("f", []), b"")
    age(database, 90 * DAY)
    assert gc.collect(database, 10**9).removed == {"artifacts": 1}
    gc.collect(database, 0)
    assert stored(database, "kernel", "schedule") == {("tuned", ""), ("tuned", "best"), ("failed", "")}
    assert counts(database)["schedules"] == 1


def test_by_age_and_an_old_compiler_lasts_until_it_is_replaced(database):
    store(database, ["rebuilt", "not yet"], compiler="old")
    age(database, 10 * DAY)
    store(database, ["rebuilt"], compiler="new")
    age(database, DAY)
    gc.collect(database, 10**9)
    assert stored(database, "kernel", "compiler") == {("rebuilt", "new"), ("not yet", "old")}
    gc.collect(database, 10**9, max_age=2 * DAY)
    assert stored(database) == {"rebuilt"}


@pytest.mark.parametrize(
    ("kernels", "workers", "left"),
    [
        (["a"], [], "bc"),
        ([], ["box"], "c"),
        ([], ["box-1-aa"], "bc"),
        (["b"], ["box-2"], "a"),
        ([], ["%"], "abc"),
    ],
)
def test_purging(database, kernels, workers, left):
    for name, builder in zip("abc", ("box-1-aa", "box-2-bb", "box-2-7-cc"), strict=True):
        store(database, [name], builder=builder)
    assert gc.purge(database, kernels, workers) == 3 - len(left)
    assert stored(database) == set(left)


def test_an_artifact_that_is_purged_before_it_is_verified_is_built_again(database):
    create(database, "b", [1])
    worker = Worker("w", fingerprints.current().queues([Kind.GENERATE, Kind.BUILD]))
    for _ in range(3):
        batches.advance(database, "b", [HOST])
        jobs.run(database, worker, jobs.claim(database, worker, "b", retries=True))
    assert gc.purge(database, [], ["w"]) == 2
    drive(database, "b")
    assert_fetchable(database, "b")
    assert accounts.report(database, "b").counts.unverified == 0


def test_counters_add_up_across_connections_and_folds(database):
    def add(_):
        with database.writing() as db:
            counters.add(db, {("jobs", "build", "done"): 1, ("seconds",): 0.5})
        gc.fold_counters(database)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(20)))
    with database.reading() as db:
        assert counters.read(db) == {("jobs", "build", "done"): 20, ("seconds",): 10}
