from contextlib import closing

import pytest

from farm.models.storage.database import Database


@pytest.fixture(params=["sqlite", "postgresql"])
def connect(request, home):
    """Opens one more handle on the test's database, and sets the database up."""
    if request.param == "sqlite":
        return lambda: Database.in_folder(home)
    url = request.getfixturevalue("database_url")

    def connect():
        database = Database.from_url(url)
        database.upgrade()
        return database

    return connect


@pytest.fixture
def database(connect):
    with closing(connect()) as database:
        yield database
