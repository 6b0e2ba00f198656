"""The time of each page of the dashboard, with a million artifacts and with a thousand."""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from sqlalchemy import select, text

from benchmarks.harness import interleave, print_table
from farm.models import tables
from farm.models.storage.database import Database
from scripts.servers import Postgres
from tests.service.running import Service, request_for

FEW = 1000
ARTIFACTS_PER_BATCH = 20

NUMBERS = """
WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count)
"""
# Keys are spread evenly over all hashes, in order, which fills an index fastest.
KEY = {
    "sqlite": "printf('%08x%056x', n * (4294967295 / :count), n)",
    "postgresql": "lpad(to_hex(n * (4294967295 / :count)), 8, '0') || lpad(to_hex(n), 56, '0')",
}


def multiply(db, table, count, where="TRUE", **changes):
    """Add copies of one real row, with these columns changed. `{key}` differs in each."""
    names = [f'"{column.name}"' for column in table.c if not (table is tables.jobs and column.name == "id")]
    values = ", ".join(changes.get(name.strip('"'), name) for name in names).format(key=KEY[db.dialect.name])
    model = f"(SELECT * FROM {table.name} WHERE {where} LIMIT 1) AS model"
    insert = f"INSERT INTO {table.name} ({', '.join(names)}) SELECT {values} FROM numbers, {model}"
    db.execute(text(NUMBERS + insert), {"count": count})


def fill(database, count):
    """Each artifact has its own kernel and job. Its code is one byte: real sizes would measure the disk."""
    with database.writing() as db:
        byte = {"sqlite": "x'00'", "postgresql": "'0'::bytea"}[db.dialect.name]
        multiply(db, tables.kernels, count, hash="{key}", document=byte)
        multiply(db, tables.kernel_ops, count, kernel="{key}")
        multiply(db, tables.artifacts, count, kernel="{key}", code=byte)
        multiply(db, tables.jobs, count, subject="{key}", batch=f"'old' || (n / {ARTIFACTS_PER_BATCH})")
        batches = count // ARTIFACTS_PER_BATCH
        multiply(db, tables.batches, batches, id="'old' || n", created_at="created_at - n")
        multiply(db, tables.entries, batches, "position = 0", batch="'old' || n")
        if db.dialect.name == "postgresql":  # as autovacuum soon would
            db.execute(text("ANALYZE"))


@contextmanager
def serving(database, folder, count):
    """Yields a function for each page, which times it."""
    with Service(database, folder) as service:
        service.http.put("/batches/real", json=request_for(*range(2, 12)))
        service.build()
        with database.reading() as db:
            kernel = db.scalar(select(tables.kernels.c.hash))
        fill(database, count)

        def timed(path):
            start = time.perf_counter()
            service.http.get(service.url + path).raise_for_status()
            return time.perf_counter() - start

        paths = {
            "Batches": "/",
            "Batches, a late page": f"/?after=old{count // ARTIFACTS_PER_BATCH - 30}",
            "A batch": "/batches/real",
            "An input's scopes": "/batches/real/inputs/0",
            "Kernels": "/kernels",
            "Kernels, a late page": "/kernels?after=e",
            "Search by one digit": "/kernels?q=8",
            "Search by hash": f"/kernels?q={kernel}",
            "Search by an op of every kernel, a late page": "/kernels?q=Sub&after=e",
            "Search by an op of none": "/kernels?q=Exp",
            "A kernel": f"/kernels/{kernel}",
            "A kernel's assembly": f"/kernels/{kernel}?view=assembly",
        }
        yield {name: partial(timed, path) for name, path in paths.items()}


def compare(new_database, many, rounds):
    """For each page, its median times and their ratio."""
    with ExitStack() as stack:
        sides = {}
        for count in (many, FEW):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            sides[count] = stack.enter_context(serving(new_database(folder), folder, count))
        cells = {}
        for name in sides[FEW]:
            times = interleave({count: pages[name] for count, pages in sides.items()}, rounds)
            large, small = (1000 * statistics.median(each) for each in times.values())
            cells[name] = f"{large:.1f} ms, {small:.1f} ms", f"{large / small:.2f}"
        return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--artifacts", type=int, default=1_000_000, help="in the larger database")
    parser.add_argument("--rounds", type=int, default=31, help="requests for each page of each database")
    options = parser.parse_args()
    sizes = options.artifacts, options.rounds
    sqlite = compare(Database.in_folder, *sizes)
    with Postgres.temporary(fsync=False) as server:
        postgresql = compare(lambda _: Database.from_url(server.new_database()), *sizes)
    header = [f"With {options.artifacts:,} artifacts, and {FEW:,}", "SQLite", "Ratio", "PostgreSQL", "Ratio"]
    print_table(header, ([name, *sqlite[name], *postgresql[name]] for name in sqlite))


if __name__ == "__main__":
    main()
