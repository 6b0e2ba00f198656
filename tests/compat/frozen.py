"""Reading the files that release 0.1 made. `0.1/README.md` describes them."""

import json
import re
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np

FROZEN = Path(__file__).with_name("0.1")


def read_json(name):
    return json.loads((FROZEN / name).read_text())


FACTS = read_json("databases.json")
# The tables of schema 0001, with their columns.
COLUMNS = {
    table: re.findall(r'^    "?(\w+)', body, re.MULTILINE)
    for table, body in re.findall(
        r"CREATE TABLE public\.(\w+) \((.*?)\n\);", (FROZEN / "postgresql.sql").read_text(), re.DOTALL
    )
    if table != "alembic_version"
}


def make_recent(db):
    """Shift a database's times so that it was last used an hour ago, and gc finds nothing old."""
    shift = round(time.time()) - 3600 - FACTS["made_at"]
    for table, columns in COLUMNS.items():
        for column in columns:
            if column.endswith(("_at", "_until")):
                db.execute(f"UPDATE {table} SET {column} = {column} + {shift}")


def read_rows(connect, tables=COLUMNS, without=()):
    """The columns that schema 0001 has. A migration may compute the checksums again."""
    with closing(connect()) as db:
        return {
            table: Counter(map(repr, db.execute(f"SELECT {names} FROM {table}")))
            for table in tables
            if (names := ", ".join(f'"{x}"' for x in COLUMNS[table] if x not in ("seal", *without)))
        }


def recorded_runs(bundle):
    """The inputs and the outputs of each run."""
    runs = {}
    with np.load(FROZEN / f"bundles/{bundle}.npz") as arrays:
        for key, array in arrays.items():
            run, side, name = key.split("/")
            runs.setdefault(run, {"input": {}, "output": {}})[side][name] = array
    return [(run["input"], run["output"]) for run in runs.values()]
