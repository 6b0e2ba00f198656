"""Kernels move on one by one, schedulers share a batch, and verdicts follow bytes."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from farm import compiler
from farm.client.inputs import Variant
from farm.models import cache, compilers, tables
from farm.models.queue import batches as rows
from farm.models.queue.batches import SLICE, WHOLE, Share
from farm.models.queue.jobs import Kind
from farm.models.queue.workers import Worker
from farm.models.storage.inserts import insert_missing
from farm.models.storage.sql import among
from farm.protocol.messages import Entry, Request
from farm.scheduler import accounts, batches, retries
from farm.workers import fingerprints, jobs
from tests.batch_inputs import dense_model
from tests.database.test_batches import HOST, create, drive

on_postgresql = pytest.mark.parametrize("connect", ["postgresql"], indirect=True)


def worker(name, kinds=Kind):
    return Worker(name, fingerprints.current().queues(kinds, [HOST]))


def table(database, query):
    with database.reading() as db:
        return db.execute(query).all()


def test_a_model_s_other_kernels_are_verified_while_one_is_still_being_generated(database):
    graph = msgspec.Raw(Variant.read(dense_model()[0], {}).document)
    request = Request([graph], [Entry("m", 0, False, HOST)], HOST, verify=True)
    batches.create(database, "b", request, fingerprints.current())
    batches.advance(database, "b", [HOST])
    slow = jobs.claim(database, worker("slow", [Kind.GENERATE]), "b", retries=False, limit=1)
    while chunk := jobs.claim(database, worker("quick"), "b", retries=False):
        jobs.run(database, worker("quick"), chunk)
        assert not batches.advance(database, "b", [HOST])
    verified = len(table(database, select(tables.artifacts).where(tables.artifacts.c.passed)))
    jobs.run(database, worker("slow"), slow)
    drive(database, "b")
    assert verified == accounts.report(database, "b").counts.kernels - 1 > 0


@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_every_entry_is_in_one_scheduler_s_share(database, count):
    create(database, "b", [1] * (3 * SLICE + 1))
    peers = list("abcde"[:count])
    with database.writing() as db:
        rows.take(db, rows.read(db, "b"), peers[-1])
        assert [retries.share_of(rows.read(db, "b"), x, peers) for x in peers] == [
            *[None] * (count - 1),
            WHOLE,
        ]
        rows.record_attempt(db, "b", None)
        shares = [retries.share_of(rows.read(db, "b"), x, peers) for x in peers]
        ready = [[x.position for x in rows.ready_entries(db, "b", 1000, share)] for share in shares]
    assert sorted(x for each in ready for x in each) == list(range(3 * SLICE + 1))
    assert sum(map(bool, ready)) == min(count, 4)


@on_postgresql
def test_schedulers_that_overlap_count_each_entry_once_and_never_deadlock(database):
    sizes = [n % 40 + 1 for n in range(4 * SLICE)]
    for batch, order in (("a", 1), ("b", -1)):
        create(database, batch, sizes[::order])

    def schedule(name, batch, share):
        while not batches.advance(database, batch, [HOST], share=share):
            jobs.run(database, worker(name), jobs.claim(database, worker(name), batch, retries=True))

    turns = [(batch, share) for batch in "ab" for share in (Share(0, 2), Share(1, 2), WHOLE)]
    with ThreadPoolExecutor(len(turns)) as threads:
        for future in [threads.submit(schedule, str(n), *turn) for n, turn in enumerate(turns)]:
            future.result()
    assert {(x.state, x.ok, x.counts.kernels) for x in batches.status(database, None)} == {
        ("done", len(sizes), 40)
    }
    assert {x.attempts for x in table(database, select(tables.jobs))} == {1}


@on_postgresql
def test_a_step_under_way_holds_up_only_a_cancel_of_its_batch(database):
    create(database, "b", [1] * SLICE + [2])
    create(database, "other", [1])
    with ThreadPoolExecutor() as threads:
        with database.writing() as db:
            cache.exclude_eviction(db)
            assert rows.hold_entries(db, rows.read(db, "b"), [0]) == {0}
            threads.submit(drive, database, "other").result(timeout=10)
            threads.submit(batches.advance, database, "b", [], share=Share(1, 2)).result(timeout=10)
            cancel = threads.submit(batches.cancel, database, "b")
            rows.finish_entries(db, "b", {0: None})
            assert not cancel.done()
        cancel.result()
    assert [(x.state, x.ok) for x in batches.status(database, "b")] == [("cancelled", 1)]


@pytest.mark.parametrize("fault", [None, "it differs"])
@pytest.mark.parametrize("change", ["nothing", "bytes", "verifier"])
def test_a_verdict_lasts_as_long_as_its_bytes_and_its_verifier(database, monkeypatch, fault, change):
    checks, build, old = [], compiler.build, fingerprints.current()
    monkeypatch.setattr("farm.workers.verify.verifier.verify", lambda *_: checks.append(1) or fault)
    create(database, "old", [1])
    drive(database, "old")
    name = "newer" if change == "verifier" else f"newer{compilers.fingerprint(old.compiler, HOST)}"
    monkeypatch.setattr(fingerprints, "current", lambda: old._replace(compiler=name))
    monkeypatch.setattr(compiler, "build", lambda *x: build(*x) + b"more" * (change == "bytes"))
    create(database, "new", [1])
    drive(database, "new")
    [progress] = batches.status(database, "new")
    assert (progress.state, progress.counts.unverified) == ("failed" if fault else "done", 0)
    assert len(checks) == (1 if change == "nothing" else 2)


TEXT = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]))


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.dictionaries(
        st.integers(0, 1 << 30), st.tuples(TEXT, st.text(), st.binary(), st.booleans()), max_size=4
    )
)
def test_a_bulk_insert_stores_its_values_as_they_are(database, values):
    create(database, "b", [])
    entries = [
        {"position": n, "name": name, "dims": {any_text: [n, 0.1]}, "one_scope": flag, "error": None}
        for n, (name, any_text, _, flag) in sorted(values.items())
    ]
    graphs = [{"hash": str(n), "document": data} for n, (_, _, data, _) in sorted(values.items())]
    with database.writing() as db:
        insert_missing(db, tables.entries, entries, batch="b", graph="NULL", target='"\\', state="")
        insert_missing(db, tables.graphs, graphs)
        stored = select(*tables.entries.c["position", "name", "dims", "one_scope", "error"]).order_by(
            "position"
        )
        alike = (
            among(db, tables.entries.c.graph, ["NULL", "a,b"]),
            among(db, tables.entries.c.target, ['"\\']),
        )
        assert [
            x._asdict() for x in db.execute(stored.where(*alike, tables.entries.c.error.is_(None)))
        ] == entries
        assert dict(db.execute(select(tables.graphs)).all()) == {x["hash"]: x["document"] for x in graphs}
        for each in (tables.entries, tables.graphs):
            db.execute(each.delete())
