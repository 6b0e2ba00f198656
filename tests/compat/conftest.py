import shutil
import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.cli.conftest import cli, remote  # noqa: F401
from tests.compat.frozen import FACTS, FROZEN, make_recent
from tests.gpu.conftest import stand_in_driver, stand_in_folder  # noqa: F401


@pytest.fixture
def old_home(home, tmp_path):
    """FARM_HOME is a copy of the frozen home, and the test's folder has the inputs of its batches."""
    shutil.copytree(FROZEN / "home", home)
    shutil.copytree(FROZEN / "inputs", tmp_path / "inputs")
    with closing(sqlite3.connect(home / "farm.db")) as db, db:
        make_recent(db)
    return home


@pytest.fixture
def old_postgresql(database_url, old_home, monkeypatch):
    """FARM_DATABASE_URL names the restored dump. The frozen home has the receipts of its batches."""
    with psycopg.connect(database_url) as db:
        db.execute((FROZEN / "postgresql.sql").read_bytes())
    with psycopg.connect(database_url) as db:
        make_recent(db)
    monkeypatch.setenv("FARM_DATABASE_URL", database_url)
    return database_url


@pytest.fixture(params=["sqlite", "postgresql"])
def old_database(request, old_home):
    """What is known of the database that `farm cache` opens, and a function that connects to it."""
    if request.param == "sqlite":
        return FACTS["sqlite"], lambda: sqlite3.connect(old_home / "farm.db")
    url = request.getfixturevalue("old_postgresql")
    return FACTS["postgresql"], lambda: psycopg.connect(url)
