from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Barrier

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import inspect

from farm import FarmError
from farm.migrations import migrate
from farm.models.storage.database import Database, DatabaseUnavailable
from farm.models.storage.sql import advisory_lock
from farm.models.tables import REVISION, metadata


def test_the_migrations_give_the_tables(database):
    with database.writing() as db:
        metadata.drop_all(db)
        db.exec_driver_sql("DROP TABLE alembic_version")
        migrate(db)
        context = MigrationContext.configure(db)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []
        for name, table in metadata.tables.items():
            assert inspect(db).get_pk_constraint(name)["constrained_columns"] == table.primary_key.c.keys()


def test_a_new_home_has_the_very_schema_that_the_migrations_give(home):
    """A new home is the one database that skips them."""

    def schema(db):
        found = inspect(db)
        parts = (found.get_columns, found.get_indexes, found.get_foreign_keys, found.get_unique_constraints)
        return {
            name: [found.get_table_options(name), *(sorted(map(describe, part(name))) for part in parts)]
            for name in metadata.tables
        }

    def describe(part):
        return repr(sorted(part.items()))

    with closing(Database.in_folder(home)) as database, database.writing() as db:
        created = schema(db)
        metadata.drop_all(db)
        db.exec_driver_sql("DROP TABLE alembic_version")
        migrate(db)
        assert schema(db) == created


def test_alembic_takes_a_new_database_for_current(database):
    with database.writing() as db:
        migrate(db)
        assert MigrationContext.configure(db).get_current_revision() == REVISION


def test_a_newer_database_is_refused(database):
    with database.writing() as db:
        db.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    for use in (database.check, database.upgrade):
        with pytest.raises(FarmError, match="a newer Kernel Farm"):
            use()


def test_many_may_upgrade_at_once(connect):
    together = Barrier(6)

    def set_up(_):
        together.wait()
        with closing(connect()) as database:
            database.check()

    with ThreadPoolExecutor(together.parties) as threads:
        list(threads.map(set_up, range(together.parties)))


def test_a_database_that_is_not_set_up_or_is_away(database_url, postgres):
    with closing(Database.from_url(f"{database_url}?password={postgres.password}")) as database:
        with pytest.raises(FarmError, match="farm db upgrade"):
            database.check()
        database.upgrade()
        postgres.stop()
        for _ in ("a broken connection", "a refused one"):
            with pytest.raises(DatabaseUnavailable) as raised:
                database.check()
            assert postgres.password not in str(raised.value)
        postgres.start()
        database.check()


def test_a_stalled_writer_loses_its_locks(database_url, monkeypatch):
    monkeypatch.setattr("farm.models.storage.database.STALL_SECONDS", 0.2)
    with (
        closing(Database.from_url(database_url)) as database,
        pytest.raises(DatabaseUnavailable),
        database.writing() as stalled,
    ):
        advisory_lock(stalled, "topic")
        with database.writing() as db:
            advisory_lock(db, "topic")


@pytest.mark.parametrize(
    "url",
    [
        "secret",
        "mysql://u:secret@localhost/d",
        "postgresql://u:secret/d",
        "postgresql://u:a@secret@localhost/d",
    ],
)
def test_a_bad_url_is_not_shown(url):
    with pytest.raises(FarmError, match="not a PostgreSQL URL") as raised:
        Database.from_url(url)
    assert "secret" not in str(raised.value)


def test_a_damaged_database_says_what_to_do(home):
    home.mkdir()
    (home / "farm.db").write_bytes(b"rubbish" * 1000)
    with pytest.raises(FarmError, match=r"(?s)farm\.db: cannot use.*delete it"):
        Database.in_folder(home)


def test_a_home_that_is_a_file(home):
    home.touch()
    with pytest.raises(FarmError, match="set FARM_HOME"):
        Database.in_folder(home)


def test_a_home_with_odd_characters(tmp_path):
    home = tmp_path / "a b?c#d%41"
    Database.in_folder(home).close()
    assert (home / "farm.db").exists()
