"""Warming and trimming on a real farm."""

from contextlib import closing

from farm.models.storage import space
from farm.models.storage.database import Database
from farm.scheduler import batches
from tests.ageing import HOUR, age
from tests.database.test_batches import create, drive
from tests.database.test_gc import assert_fetchable, store
from tests.farm.cluster import eventually, upgraded_code

LIMIT = 3_000_000


def test_an_upgraded_farm_is_warmed_and_keeps_its_limit_unasked(cluster, tmp_path, monkeypatch):
    code = upgraded_code(tmp_path / "new")
    with (code / "farm/scheduler/daemon.py").open("a") as source:
        source.write("COLLECT_SECONDS = 0.2\n")
    monkeypatch.setenv("FARM_CACHE_SIZE", str(LIMIT))

    def size():
        with database.reading() as db:
            return space.on_disk(db)

    with closing(Database.from_url(cluster.database_url)) as database:
        database.upgrade()
        store(database, map(str, range(200)), size=30_000)
        age(database, HOUR)
        create(database, "before", [1, 2])
        drive(database, "before")
        assert size() > 2 * LIMIT

        cluster.start("scheduler", code=code)
        cluster.start("worker", "--concurrency", 1, code=code)
        assert cluster.run("cache", "warm") == "warmed 2 graphs, and built 2 kernels\n"
        create(database, "after", [1, 2])
        [ended] = eventually(lambda: [x for x in batches.status(database, "after") if x.has_ended])
        assert (ended.state, ended.jobs) == ("done", 0)
        eventually(lambda: size() <= LIMIT)
        assert_fetchable(database, "after")
