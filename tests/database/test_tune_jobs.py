"""Tune jobs on both databases. The searches are real, but no clock decides who wins."""

import fcntl
import math
import os
from itertools import count

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from farm import FarmError, compiler
from farm.client.inputs import Variant
from farm.models import compilers, tables
from farm.models.cache import garbage
from farm.models.cache.schedules import Kinship
from farm.models.queue import jobs as job_rows
from farm.models.queue import workers
from farm.models.queue.jobs import BUILDING, Kind
from farm.models.queue.workers import Worker
from farm.protocol.messages import Entry, Request
from farm.runtime.targets import cpu_model
from farm.scheduler import accounts, batches, listings
from farm.scheduler.tuning import LEAST_SECONDS, share
from farm.workers import fingerprints, jobs, tuner
from farm.workers.tuner import judge, tuning
from tests.tuning_inputs import HOST, matmul, store_winner

AMPLE = 10_000  # seconds: the search is exhausted first


class Farm:
    """A scheduler and its workers, a step at a time."""

    def __init__(self, database):
        self.database, self._numbers, self.has_pool = database, count(), True

    @property
    def tuner(self):
        return Worker("tuner", fingerprints.current().queues([Kind.TUNE], [HOST]))

    def submit(self, *rows, cpu=None, seconds=0):
        graphs = [msgspec.Raw(Variant.read(matmul(n), {}).document) for n in rows or [24]]
        entries = [Entry("m", n, False, HOST) for n in range(len(graphs))]
        request = Request(graphs, entries, HOST, cpu=cpu or cpu_model(), tune_seconds=seconds)
        batch = f"batch-{next(self._numbers)}"
        batches.create(self.database, batch, request, fingerprints.current())
        return batch

    def build(self, batch):
        """Until the batch has finished, which it says, or waits for tune jobs."""
        builder = Worker("builder", fingerprints.current().queues(BUILDING, [HOST]))
        while not batches.advance(self.database, batch, [HOST], served=self.tuner.queues * self.has_pool):
            if chunk := jobs.claim(self.database, builder, batch, retries=True):
                jobs.run(self.database, builder, chunk)
            elif batches.status(self.database, batch)[0].jobs_left:
                return False
        return True

    def finish(self, batch):
        while not self.build(batch):
            assert tuning.take_turn(self.database, self.tuner, batch)
        report = accounts.report(self.database, batch)
        assert all(outcome.plan for outcome in report.outcomes)
        return report

    def run(self, *rows, **options):
        return self.finish(self.submit(*rows, **options))

    def rows(self, table, *conditions):
        with self.database.reading() as db:
            return db.execute(select(table).where(*conditions)).all()

    def code(self, report):
        with self.database.reading() as db:
            return listings.read_code(db, report.listing)[report.outcomes[0].kernels[0], HOST]


@pytest.fixture
def farm(database, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "MACHINE_LOCK", tmp_path / "lock")
    monkeypatch.setattr(tuning, "_LOCK_POLL_SECONDS", 0)
    return Farm(database)


@pytest.fixture
def tried(monkeypatch):
    """The candidates in order. Any beats the default and nothing else, and a search ends after three."""
    seen, search = [], tuner.search

    def gain(_, candidate, best):
        seen.append(candidate)
        return None if best else 0.5

    def short_search(*arguments, **options):
        for progress in search(*arguments, **options):
            yield msgspec.structs.replace(progress, exhausted=len(progress.tried) > 3)

    monkeypatch.setattr(judge.Judge, "gain", gain)
    monkeypatch.setattr(judge.Judge, "stands", lambda *_: True)
    monkeypatch.setattr(judge.Judge, "seconds", lambda *_: 1.0)
    monkeypatch.setattr(tuner, "search", short_search)
    return seen


def upgrade(monkeypatch, name="newer", *, same_bytes=False):
    newer, build = fingerprints.current()._replace(compiler=name), compiler.build
    monkeypatch.setattr(fingerprints, "current", lambda: newer)
    if not same_bytes:
        monkeypatch.setattr(compiler, "build", lambda *arguments: build(*arguments) + b"newer")


def test_a_winner_is_served_to_its_cpu_model_alone(farm, tried):
    default, tuned = farm.run(), farm.run(seconds=AMPLE)
    assert msgspec.structs.astuple(tuned.tuning) == (cpu_model(), 1, 1.0, 0.5, 1, [])
    assert farm.code(tuned) != farm.code(default)
    for later in (farm.run(), farm.run(seconds=AMPLE)):
        assert (later.tuning.searches, farm.code(later)) == (0, farm.code(tuned))
    assert farm.code(farm.run(cpu="another")) == farm.code(default)


def replace_schedule(farm, schedule):
    [row] = farm.rows(tables.schedules)
    with farm.database.writing() as db:
        db.execute(tables.schedules.delete())
        kept = {name: value for name, value in row._asdict().items() if name != "seal"}
        db.execute(tables.schedules.insert(), kept | {"schedule": schedule})


def test_the_first_candidate_is_the_winner_of_a_similar_kernel(farm, tried):
    farm.run(seconds=AMPLE)
    replace_schedule(farm, tried[2])  # one that a search would not begin with
    farm.run(48, seconds=AMPLE)
    assert tried[3] == tried[2] != tried[0]


def test_the_first_candidate_is_the_winner_of_the_kernel_that_this_one_replaced(farm, tried):
    farm.run(seconds=AMPLE)
    [row] = farm.rows(tables.schedules)
    # As an earlier release stored it: for a kernel of other ops, which had one more stage.
    stages = msgspec.json.decode(tried[2])["stages"]
    former = msgspec.json.encode({"version": 1, "stages": [{}, *stages]}).decode()
    [setting] = filter(None, stages)
    kept = {name: x for name, x in row._asdict().items() if name != "seal"}
    with farm.database.writing() as db:
        db.execute(tables.schedules.delete())
        changes = {"kernel": "0" * 64, "family": "former", "compiler": "former", "schedule": former}
        db.execute(tables.schedules.insert(), kept | changes | {"saved_at": 0})
        garbage.evict(db, until=math.inf)
    farm.run(seconds=AMPLE)
    assert msgspec.json.decode(tried[3])["stages"] == [setting] * len(stages)
    assert tried[3] != tried[0]


def test_seeds_come_nearest_first_after_those_of_other_families_with_the_same_sizes():
    relatives = [([1024, 64], "far"), ([100, 64], "near"), ([100, 64], "near"), ([64, 32], "middle")]
    winners = [(Kinship("ours", sizes), schedule) for sizes, schedule in relatives]
    winners += [(Kinship("other", [64, 128]), "former"), (Kinship("other", [128, 32]), "unrelated")]
    assert tuner.seeds_for(Kinship("ours", [128, 64]), winners) == ["former", "near", "middle", "far"]


def test_that_the_default_won_is_kept_until_the_budget_grows(farm, tried, monkeypatch):
    monkeypatch.setattr(judge.Judge, "gain", lambda *_: None)
    runs = [farm.run(seconds=seconds).tuning for seconds in (1e-6, 1e-6, AMPLE, AMPLE)]
    assert [(x.searches, x.improved) for x in runs] == [(1, 0), (0, 0), (1, 0), (0, 0)]


def test_an_interrupted_search_resumes(farm, tried):
    batch = farm.submit(seconds=AMPLE)
    assert not farm.build(batch)
    tuning.take_turn(farm.database, farm.tuner, batch, lambda: True)
    assert (len(tried), farm.build(batch)) == (1, False)
    assert farm.run().tuning.improved == 1  # what it has found is served already
    assert farm.finish(batch).tuning.searches == 1
    assert len(tried) == len(set(tried)) == 3


def test_cancelling_stops_a_search(farm, tried):
    batch = farm.submit(seconds=AMPLE)
    farm.build(batch)
    tuning.take_turn(farm.database, farm.tuner, batch, lambda: batches.cancel(farm.database, batch))
    assert len(tried) == 1


def test_a_busy_machine_leaves_the_job_to_others_and_at_last_gives_up(farm, tried, monkeypatch):
    batch = farm.submit(seconds=AMPLE)
    farm.build(batch)
    tuning.MACHINE_LOCK.mkdir()
    holder = os.open(tuning.MACHINE_LOCK, os.O_RDONLY)
    fcntl.flock(holder, fcntl.LOCK_EX)
    assert not tuning.take_turn(farm.database, farm.tuner, batch, lambda: True)
    assert [x.state for x in farm.rows(tables.jobs, tables.jobs.c.kind == Kind.TUNE)] == ["queued"]
    monkeypatch.setattr(tuning, "LOCK_SECONDS", 0)
    reasons = farm.run(30, 31, seconds=AMPLE).tuning.untuned
    assert ["it was busy" in reason for reason in reasons] == [True, True]
    os.close(holder)
    assert farm.finish(batch).tuning.improved == 1


def test_what_cannot_be_tuned_is_built_and_the_reason_given(farm, monkeypatch, tmp_path):
    def refuse(*_, **__):
        raise FarmError("it cannot be timed")

    monkeypatch.setattr(tuner, "search", refuse)
    [reason] = farm.run(seconds=5).tuning.untuned
    assert reason.endswith("it cannot be timed")

    monkeypatch.setattr(tuning, "MACHINE_LOCK", tmp_path / "missing/lock")
    [reason] = farm.run(seconds=5).tuning.untuned
    assert "cannot lock" in reason

    batch = farm.submit(seconds=5)
    assert not farm.build(batch)
    farm.has_pool = False
    with farm.database.writing() as db:
        job_rows.withdraw(db, [])
    assert farm.finish(batch).tuning.untuned == [
        f"no tune worker has the CPU model {cpu_model()} and runs {HOST}"
    ]


def test_an_upgrade_checks_a_schedule_again_and_a_pool_times_it(farm, tried, monkeypatch):
    before = farm.run(seconds=AMPLE)
    upgrade(monkeypatch)
    farm.has_pool = False
    after = farm.run()
    assert (after.listing.compiler, farm.code(after)) == ("newer", farm.code(before) + b"newer")
    assert [x.passed for x in farm.rows(tables.artifacts, tables.artifacts.c.schedule != "")] == [True] * 2

    farm.has_pool = True
    with farm.database.writing() as db:
        workers.register(db, farm.tuner._replace(id="newer"), 60)
    assert farm.build(farm.submit())  # without waiting for the pool
    with farm.database.writing() as db:
        job_rows.withdraw(db, farm.tuner.queues)
    [job] = farm.rows(tables.jobs, tables.jobs.c.state == "queued")
    assert tuning.take_turn(farm.database, farm.tuner, [job.id])
    assert len(tried) == 3
    [timed] = farm.rows(tables.schedules, tables.schedules.c.compiler == "newer")
    assert timed.schedule == tried[0]


def test_an_upgrade_that_gives_the_same_bytes_neither_checks_nor_times_them(farm, tried, monkeypatch):
    before = farm.run(seconds=AMPLE)
    [ours, _] = compilers.fingerprints(fingerprints.current().compiler)
    upgrade(monkeypatch, f"newer{ours}", same_bytes=True)
    monkeypatch.setattr("farm.workers.verify.verifier.verify", lambda *_: "it was verified again")
    tried.clear()
    after = farm.run(seconds=AMPLE)
    assert (farm.code(after), after.counts.built, tried) == (farm.code(before), 1, [])
    assert after.tuning == msgspec.structs.replace(before.tuning, searches=0)
    old, new = farm.rows(tables.schedules)
    assert (new.compiler, new.progress, new.spent) == (f"newer{ours}", old.progress, old.spent)
    assert new.saved_at > old.saved_at  # so that the next upgrade looks at this one


def test_a_winner_that_a_new_verifier_fails_is_not_inherited(farm, tried, monkeypatch):
    farm.run(seconds=AMPLE)
    upgrade(monkeypatch, same_bytes=True)
    monkeypatch.setattr("farm.workers.verify.verifier.verify", lambda *_: "it differs")
    assert farm.run().tuning.improved == 0
    assert not farm.rows(tables.schedules, tables.schedules.c.compiler == "newer")


def test_two_versions_keep_their_own_progress(farm, tried, monkeypatch):
    batch = farm.submit(seconds=AMPLE)
    farm.build(batch)
    tuning.take_turn(farm.database, farm.tuner, batch, lambda: True)
    with monkeypatch.context() as patch:
        upgrade(patch)
        farm.run(seconds=AMPLE)
    tried.clear()
    assert farm.finish(batch).tuning.seconds == 0.5
    assert len(tried) == 2
    with monkeypatch.context() as patch:
        upgrade(patch)
        assert farm.run(seconds=AMPLE).tuning.searches == 0


def test_a_candidate_that_kills_its_worker_is_not_tried_again(farm, tried, monkeypatch):
    def die(_, candidate, best):
        tried.append(candidate)
        raise SystemExit

    batch = farm.submit(seconds=AMPLE)
    farm.build(batch)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(judge.Judge, "gain", die)
        tuning.take_turn(farm.database, farm.tuner, batch)
    with farm.database.writing() as db:
        job_rows.recover(db, farm.tuner.id)
    assert farm.finish(batch).tuning.improved == 1
    assert len(tried) == len(set(tried)) == 3


def test_a_shared_search_has_the_largest_allowance_that_is_still_wanted(farm):
    def allowance_after(batch):
        farm.build(batch)
        return farm.rows(tables.jobs, tables.jobs.c.kind == Kind.TUNE)[0].allowance

    large = farm.submit(seconds=50)
    assert allowance_after(large) == 50
    batches.cancel(farm.database, large)
    assert [allowance_after(farm.submit(seconds=x)) for x in (10, 30, 20)] == pytest.approx([10, 30, 30])


@pytest.mark.parametrize("fault", ["stale", "wrong"])
def test_a_schedule_that_an_upgrade_breaks_gives_way_to_the_default(farm, monkeypatch, fault):
    farm.has_pool, default = False, farm.run()
    store_winner(farm.database, default.outcomes[0].kernels[0])
    upgrade(monkeypatch)
    if fault == "wrong":
        monkeypatch.setattr("farm.workers.verify.verifier.verify", lambda *_: "it differs")
    else:
        replace_schedule(farm, '{"version":0}')
    assert farm.code(farm.run()) == farm.code(default) + b"newer"
    farm.finish(batch := farm.submit())
    assert batches.status(farm.database, batch)[0].jobs == 0
    assert len(farm.rows(tables.schedules)) == 1


def test_a_damaged_winner_is_built_again(farm):
    winner = store_winner(farm.database, farm.run().outcomes[0].kernels[0])
    with farm.database.writing() as db:
        db.execute(tables.artifacts.update().where(tables.artifacts.c.schedule != "").values(code=b"x"))
    assert farm.code(farm.run()) == winner


def test_the_budget_follows_the_calls_in_the_plans(farm):
    farm.build(farm.submit(24, 24, 24, 25, seconds=40))
    allowances = sorted(x.allowance for x in farm.rows(tables.jobs, tables.jobs.c.kind == Kind.TUNE))
    assert allowances == pytest.approx([10, 30], abs=0.5)


def test_an_exhausted_search_leaves_its_share_to_the_others():
    costs = {"a": 60, "b": 30, "c": 10, "d": 1}
    assert share(10, costs, {}) == {"a": 6, "b": 3, "c": 1}
    assert share(10, costs, {"a": 2}) == {"b": 6, "c": 2}
    assert share(10, costs, {"a": 600}) == {"b": 3, "c": 1}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(0.01, 1000), st.lists(st.tuples(st.integers(1, 10**6), st.floats(0.1, 50)), min_size=1))
def test_rounds_of_searches_keep_to_the_budget(budget, kernels):
    """Each kernel has a cost, and the seconds after which its search is exhausted."""
    costs, spent = {n: cost for n, (cost, _) in enumerate(kernels)}, {}
    first = share(budget, costs, {})
    assert math.isclose(sum(first.values()), budget)
    assert len(first) == 1 or min(first.values()) >= LEAST_SECONDS
    assert min(costs[n] for n in first) >= max((costs[n] for n in costs.keys() - first.keys()), default=0)
    for _ in range(len(kernels) + 1):
        exhausted = {n: x for n, x in spent.items() if x == kernels[n][1]}
        for n, seconds in share(budget, costs, exhausted).items():
            spent[n] = max(spent.get(n, 0), min(seconds, kernels[n][1]))
    assert sum(spent.values()) <= budget + LEAST_SECONDS
