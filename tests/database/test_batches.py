"""Whole batches on each database, with threads for schedulers and workers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pytest
from sqlalchemy import select

from farm import FarmError
from farm.client.embedded import EmbeddedFarm
from farm.client.inputs import Variant
from farm.models.queue import batches as rows
from farm.models.queue.batches import count_pending
from farm.models.queue.jobs import Kind, backlogs
from farm.models.queue.workers import Worker
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.tables import jobs as job_table
from farm.protocol.messages import Entry, Request
from farm.runtime.targets import target_named
from farm.scheduler import accounts, batches, retries, steps
from farm.scheduler.dispatch import choose
from farm.workers import celery, fingerprints, jobs
from tests.batch_inputs import kernel

HOST = target_named("host").name


def request_for(sizes):
    graphs = [msgspec.Raw(Variant.read(kernel(size), {}).document) for size in sizes]
    entries = [Entry(str(n), n, True, HOST, {"n": n, "m": (1, 9)}) for n in range(len(graphs))]
    return Request(graphs, entries, HOST, verify=True)


def create(database, batch, sizes, **options):
    batches.create(database, batch, request_for(sizes), fingerprints.current(), **options)


def drive(database, batch):
    worker = Worker(batch, fingerprints.current().queues(Kind, [HOST]))
    while not batches.advance(database, batch, [HOST]):
        jobs.run(database, worker, jobs.claim(database, worker, batch, retries=True))


def test_racing_batches_run_each_job_once(database):
    names = list("abcd")
    for n, batch in enumerate(names):
        create(database, batch, range(1, 13)[:: (-1) ** n])
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(lambda batch: drive(database, batch), names))
    with database.reading() as db:
        assert db.scalars(select(job_table.c.attempts)).all() == [1] * (3 * 12 + 1)
    counts = [accounts.report(database, batch).counts for batch in names]
    assert sum(x.built for x in counts) == 12
    assert {(x.kernels, x.failed, x.unverified) for x in counts} == {(12, 0, 0)}
    assert {(x.state, x.ok, x.jobs_left) for x in batches.status(database, None)} == {("done", 12, 0)}


def test_racing_retries_make_one_batch_and_a_later_one_changes_nothing(database):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: create(database, "b", [1, 2], owner="ann"), range(4)))
    create(database, "b", [3, 4, 5], owner="bob")
    assert (batches.owner(database, "b"), pending_entries(database)) == ("ann", 2)
    assert len(accounts.report(database, "b").outcomes) == 2


def test_only_an_unfinished_batch_is_cancelled(database):
    create(database, "empty", [])
    create(database, "b", [1])
    assert [batches.advance(database, batch, []) for batch in ("empty", "b")] == [True, False]
    build, _, generate = fingerprints.current().queues([Kind.BUILD, Kind.GENERATE])
    [progress] = batches.status(database, "b")
    assert progress.waiting == [
        "no scheduler is running",
        *(f"no worker for this queue: {x}" for x in (build, generate)),
    ]
    for batch in ("empty", "b"):
        batches.cancel(database, batch)
    states = {x.batch: (x.state, x.waiting) for x in batches.status(database, None)}
    assert states == {"empty": ("done", []), "b": ("cancelled", [])}
    assert batches.advance(database, "b", [])
    assert pending_entries(database) == 0
    with pytest.raises(FarmError, match="no batch"):
        batches.cancel(database, "other")


def generating(waiting):
    return [x for x in waiting if x.queue.startswith(Kind.GENERATE)]


def test_a_new_batch_is_sent_first_and_spread_over_the_workers(database):
    def send(room):
        with database.reading() as db:
            waiting = generating(backlogs(db, 60))
        return [(message.batch, len(message.ids)) for message in choose(database, waiting, 2, room, 60)]

    create(database, "large", range(1, 81))
    batches.advance(database, "large", [])
    assert send(room=1) == [("large", 16)]
    create(database, "small", range(101, 103))
    batches.advance(database, "small", [])
    assert send(room=-1) == []
    assert send(room=3) == [("small", 1), ("small", 1), ("large", 16)]


def test_a_batch_that_needs_no_work_waits_for_no_scheduler(database):
    create(database, "first", [1, 2])
    drive(database, "first")
    new, cached = (
        batches.create_if_cached(database, batch, request_for(sizes), fingerprints.current(), "ann")
        for batch, sizes in (("new", [1, 3]), ("cached", [2, 1]))
    )
    assert (new, cached()) == (None, accounts.report(database, "cached"))
    progress, _ = batches.status(database, None)
    assert (progress.batch, progress.state, progress.ok, progress.counts.cached) == ("cached", "done", 2, 2)


def test_an_account_that_a_crash_missed_is_drawn_up_later(database, monkeypatch):
    create(database, "b", [1, 2])
    with monkeypatch.context() as patch:
        patch.setattr(accounts, "draw_up", lambda *_: None)
        drive(database, "b")
    assert batches.status(database, "b")[0].counts is None
    accounts.settle_overdue(database)
    assert batches.status(database, "b")[0].counts.built == 2


def test_graphs_that_are_slow_to_plan_are_planned_over_several_turns(database, monkeypatch):
    monkeypatch.setattr(steps, "PLANNING_SECONDS", 0)
    create(database, "b", [1, 2, 3])
    batches.advance(database, "b", [])
    assert [(x.ok, x.jobs) for x in batches.status(database, "b")] == [(0, 2)]  # and the runner
    drive(database, "b")
    assert accounts.report(database, "b").counts.built == 3


def test_a_lone_service_takes_owners_in_turn(home):
    with closing(EmbeddedFarm(home)) as farm, closing(Database.in_folder(home)) as database:
        for n, owner in enumerate(["flood"] * 3 + ["other"]):
            create(database, f"{owner}{n}", [1], owner=owner)
        for _ in range(2):
            farm.drive_next_served()
        assert {x.batch for x in farm.status(None) if x.state == "done"} == {"flood0", "other3"}


def test_owners_take_turns(database):
    for n, owner in enumerate(["flood"] * 6 + ["other"]):
        create(database, f"{owner}{n}", range(10 * n + 1, 10 * n + 2 + (owner == "other")), owner=owner)
        batches.advance(database, f"{owner}{n}", [])
    with database.reading() as db:
        live, waiting = rows.read_live(db), generating(backlogs(db, 60))
    assert [x.id for x in live[:3]] == ["flood0", "other6", "flood1"]
    assert [message.batch for message in choose(database, waiting, 2, 4, 60)] == [
        "flood0",
        "other6",
        "flood1",
        "other6",
    ]


def take(database, scheduler):
    """As a new scheduler would, once all others are dead. Gives the batches to advance."""
    with database.writing() as db:
        for batch in retries.to_take(rows.read_live(db), scheduler):
            rows.take(db, batch, scheduler)
        return rows.read_due(
            db, [x.id for x in rows.read_live(db) if x.scheduler == scheduler], batches.WINDOW
        )


def test_a_batch_that_breaks_its_scheduler_says_why_and_then_fails(database, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    monkeypatch.setattr(batches, "advance", lambda *_: 1 / 0)
    create(database, "b", [1, 2])
    for _ in range(retries.MAX_BATCH_ATTEMPTS):
        retries.try_advancing(database, *take(database, "s"), [], 9)
        assert "ZeroDivisionError" in batches.status(database, "b")[0].waiting[-1]
    retries.try_advancing(database, *take(database, "s"), [], 9)
    [progress] = batches.status(database, "b")
    assert (progress.state, progress.failed) == ("failed", 2)
    assert [error["source"] for error in progress.errors] == ["0 [n=0 m=1:9]", "1 [n=1 m=1:9]"]
    assert "ZeroDivisionError" in progress.errors[0]["message"]


def test_a_batch_that_kills_its_schedulers_fails_alone_and_restarts_fail_none(database):
    create(database, "deadly", [1])
    create(database, "innocent", [2, 3])
    for scheduler in range(3 * retries.MAX_BATCH_ATTEMPTS):
        due = take(database, str(scheduler))
        if not any(batch.id == "deadly" and batch.tries <= retries.MAX_BATCH_ATTEMPTS for batch in due):
            for batch in due:
                retries.try_advancing(database, batch, [], 9)
    states = {x.batch: (x.state, x.jobs) for x in batches.status(database, None)}
    assert states == {"deadly": ("failed", 0), "innocent": ("running", 3)}
    assert "died or hung" in batches.status(database, "deadly")[0].errors[0]["message"]


def test_a_transaction_that_is_always_refused_is_given_up(database, monkeypatch):
    monkeypatch.setattr(celery, "RETRY_SECONDS", 0)

    def commit_after(refusals):
        left = iter(range(refusals, 0, -1))

        def commit():
            if next(left, 0):
                raise DatabaseUnavailable("the disk is full")
            return "committed"

        return celery.insistently(database, commit)

    assert commit_after(celery.MAX_REFUSALS - 1) == "committed"
    with pytest.raises(FarmError, match="refused"):
        commit_after(celery.MAX_REFUSALS)


def pending_entries(database):
    with database.reading() as db:
        return count_pending(db)
