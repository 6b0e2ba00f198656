import pytest
from sqlalchemy import event

from farm import FarmError
from farm.models import cache
from farm.models.queue import batches, jobs, workers
from farm.models.queue.jobs import Backlog, Job, Kind
from farm.models.queue.workers import Worker

BUILDS = [Job(Kind.BUILD, "new", f"k{n}", "t") for n in range(3)]
WORKER = Worker("w", ["build.new"])


@pytest.fixture
def db(database):
    with database.writing() as db:
        stamp = dict.fromkeys(("host", "cpu", "planner", "expander", "compiler"), "new")
        entries = [{"name": "", "dims": {}, "graph": "g", "one_scope": True, "target": "t"}] * 3
        for batch in ("first", "second"):
            batches.create(db, {"id": batch, "verify": False, "tune_seconds": 0, **stamp}, entries)
        jobs.require(db, "first", {n: [job] for n, job in enumerate(BUILDS)})
        workers.register(db, WORKER, 60)
        yield db


def claim(db, offer="first", limit=9, *, retry=False, fingerprint="new"):
    return jobs.claim(db, "w", [f"build.{fingerprint}"], offer, limit, retry=retry)


def test_a_job_is_claimed_once_by_its_own_queue_and_batch(db):
    assert not claim(db, "second")
    assert not claim(db, fingerprint="old")
    assert [len(claim(db, limit=2)) for _ in range(3)] == [2, 1, 0]


def test_a_job_that_ended_after_the_scheduler_looked_is_not_run_again(db):
    jobs.finish(db, claim(db))
    cache.add_artifacts(db, "new", "w", {BUILDS[0].artifact: cache.Built(b"code", 0.0)})
    jobs.require(db, "second", {0: BUILDS[:2]})
    assert list(claim(db, "second").values()) == [BUILDS[1]]  # its product has gone


def test_a_failure_is_final_only_for_the_batches_that_waited_for_it(db):
    [job_id] = claim(db, limit=1)
    jobs.fail(db, "w", job_id, FarmError("no"))
    assert jobs.require(db, "first", {1: BUILDS[:1]}).failed[BUILDS[0]].message == "no"
    assert jobs.require(db, "second", {0: BUILDS[:1]}) == ({}, 1)
    assert list(claim(db, "second")) == [job_id]


def test_an_expired_lease_costs_a_try_and_handing_back_does_not(db):
    claim(db)
    jobs.recover(db)
    assert jobs.count_queued(db, "first") == (0, 0)
    jobs.hand_back(db, "w")
    assert jobs.count_queued(db, "first") == (3, 0)
    workers.register(db, WORKER, -1)
    for attempt in range(jobs.MAX_ATTEMPTS):
        assert len(claim(db, retry=attempt > 0)) == 3
        jobs.recover(db)
    assert jobs.require(db, "first", {0: BUILDS}).failed.keys() == set(BUILDS)


def test_only_entries_in_the_window_whose_jobs_have_ended_are_ready(db):
    def ready():
        return sorted(entry.position for entry in batches.ready_entries(db, "first", window=2))

    assert ready() == []
    jobs.finish(db, claim(db))
    assert ready() == [0, 1]
    batches.finish_entries(db, "first", {0: None}, new_jobs=3)
    assert ready() == [1, 2]
    [progress] = batches.read_progress(db, "first", 1)
    assert (progress.entries, progress.ok, progress.jobs, progress.jobs_left) == (3, 1, 3, 0)


def test_a_message_is_good_once_and_only_while_a_batch_wants_its_jobs(db):
    jobs.require(db, "second", {0: BUILDS[:2]})
    [backlog] = jobs.backlogs(db, 60)
    first, shared, unshared = jobs.mark_sent(db, backlog, 9, 60)
    assert not claim(db, [first], fingerprint="old")
    assert [list(claim(db, [first])) for _ in range(2)] == [[first], []]
    batches.cancel(db, "first")
    assert not claim(db, [unshared])
    jobs.withdraw(db, [])
    assert jobs.count_queued(db, "first") == (1, 0)
    assert list(claim(db, [shared, unshared])) == [shared]


def test_a_job_is_sent_again_only_when_its_message_is_old_and_after_the_unsent(db):
    [backlog] = jobs.backlogs(db, 60)
    sent = jobs.mark_sent(db, backlog, 2, 60)
    assert jobs.backlogs(db, 60) == [Backlog("build.new", "first", due=1, under_way=2)]
    assert jobs.mark_sent(db, backlog, 1, -1)[0] not in sent
    assert jobs.backlogs(db, 60) == [Backlog("build.new", "first", due=0, under_way=3)]
    assert jobs.backlogs(db, -1) == [backlog]
    claim(db, sent)
    assert jobs.recover(db, dead="w") == sent
    assert jobs.mark_sent(db, backlog, 9, 60) == sent


def test_a_verification_is_only_for_workers_that_run_its_target(db):
    jobs.require(db, "second", {n: [Job(Kind.VERIFY, "new", "k", x)] for n, x in enumerate(("t", "u", "v"))})
    [job] = jobs.claim(db, "w", ["verify.new.t"], "second", 9, retry=False).values()
    assert job.target == "t"
    jobs.withdraw(db, ["verify.new.u"])
    assert jobs.awaited_queues(db, "second") == ["verify.new.t", "verify.new.u"]
    assert [entry.position for entry in batches.ready_entries(db, "second", 9)] == [2]


def test_only_living_workers_count(db):
    workers.register(db, Worker("late", ["build.new", "generate.new"]), -1)
    workers.extend_leases(db, 10)  # another could renew its lease, so this one is dead
    assert workers.staffing(db) == {"build.new": 1}
    workers.register(db, WORKER, -1)
    workers.extend_leases(db, 10)
    assert workers.staffing(db) == {"build.new": 2, "generate.new": 1}
    workers.register(db, WORKER, -1)
    assert workers.remove_expired(db) == ["w"]
    assert workers.list_ids(db) == ["late"]
    workers.remove(db, "late")
    assert not workers.staffing(db)


def test_one_scheduler_has_a_batch_while_its_lease_lasts(db):
    def first():
        return next(batch for batch in batches.read_live(db) if batch.id == "first")

    free = first()
    assert [batches.take(db, free, scheduler) for scheduler in ("w", "other")] == [True, False]
    assert first().is_taken
    workers.register(db, WORKER, -1)
    assert not first().is_taken
    assert batches.take(db, first(), "other")


def test_a_batch_is_due_when_it_is_taken_or_has_a_ready_entry_in_its_window(db):
    def due(window):
        return {batch.id for batch in batches.read_due(db, ["first", "second"], window)}

    for batch in batches.read_live(db):
        batches.take(db, batch, "w")
    assert due(3) == {"first", "second"}
    for batch in due(3):
        batches.record_attempt(db, batch, None)
    assert due(3) == {"second"}
    jobs.finish(db, [n for n, job in claim(db).items() if job == BUILDS[2]])
    assert (due(2), due(3)) == ({"second"}, {"first", "second"})


def test_a_restamped_batch_begins_again_and_refuses_work_done_under_the_old_stamp(db):
    batches.finish_entries(db, "first", {0: None, 1: FarmError("no")})
    assert (batches.count_pending(db), len(batches.read_failures(db, "first"))) == (4, 1)
    before = batches.read(db, "first")
    batches.restamp(db, before, {"compiler": "newer"})
    assert not batches.hold(db, before)
    assert batches.hold_entries(db, before, [2]) is None
    assert (batches.count_pending(db), len(batches.ready_entries(db, "first", 9))) == (6, 3)


def test_a_failed_verdict_is_neither_overturned_nor_dropped(db):
    key = BUILDS[0].artifact
    cache.add_artifacts(db, "new", "w", {key: cache.Built(b"code", 0.0)})
    cache.mark_used(db, "new", [key])
    assert cache.read_code(db, "new", [key]) == {key: b"code"}
    cache.add_verdicts(db, "new", {key: "wrong"})
    cache.add_verdicts(db, "new", {key: None})
    cache.drop_artifacts(db, "new", [key])
    assert cache.read_verdicts(db, "new", [key])[key][:2] == (False, "wrong")
    assert cache.read_code(db, "new", [key]) == {}


def test_more_keys_than_one_statement_takes(db):
    cache.add_graphs(db, {cache.digest(b"one"): b"one"})
    keys = [cache.digest(b"one"), *map(str, range(70_000))]
    assert list(cache.read_graphs(db, keys).values()) == [b"one"]


@pytest.mark.parametrize("connect", ["sqlite"], indirect=True)
def test_claiming_does_not_scan_a_batch_for_each_job(db):
    steps = []

    @event.listens_for(db, "before_cursor_execute")
    def explain(_db, cursor, statement, parameters, *_):
        steps.extend(row[-1] for row in cursor.execute(f"EXPLAIN QUERY PLAN {statement}", parameters))

    jobs.count_queued(db, "first")
    claim(db)
    assert ["job=?" in step for step in steps if "needs" in step] == [True, True]
