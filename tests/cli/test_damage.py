import hashlib
import random
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import xxhash

import farm
from farm.errors import FarmError
from farm.models import cache
from farm.models.storage.database import Database
from farm.workers import fingerprints
from tests.batch_inputs import dense_model
from tests.tuning_inputs import HOST, assert_multiplies, matmul, store_winner

CONTENTS = {
    "artifacts": "code",
    "plans": "plan",
    "scopes": "binding",
    "graphs": "document",
    "kernels": "document",
    "schedules": "progress",
}


@pytest.fixture(autouse=True)
def no_prepared_bundles(monkeypatch):
    """One would be served without a look at the damage."""
    monkeypatch.setenv("FARM_KEEP_WEIGHTS", "0")


@pytest.fixture
def key(cli):
    onnx.save(matmul(), "m.onnx")
    return cli("submit", "m.onnx", "--json").json["results"][0]["kernels"][0]


def sql(home, statement, *values):
    with closing(sqlite3.connect(home / "farm.db")) as db, db:
        return db.execute(statement, values).fetchall()


def flipped(data, rng):
    changed = bytearray(data or b"\0")
    changed[rng.randrange(len(changed))] ^= 1 << rng.randrange(8)
    return bytes(changed)


def damage(home, table):
    rng, column = random.Random(table), CONTENTS[table]
    rows = sql(home, f"SELECT rowid, {column} FROM {table}")
    for rowid, data in rows:
        sql(home, f"UPDATE {table} SET {column} = ? WHERE rowid = ?", flipped(data, rng), rowid)
    return len(rows)


@pytest.mark.parametrize(
    ("table", "removed"),
    [
        ("artifacts", ""),
        ("plans", ""),
        ("scopes", ""),
        ("kernels", "artifacts"),  # so that the kernels are read
        ("graphs", "scopes"),
        ("graphs", "plans"),
    ],
)
def test_what_is_damaged_is_reported_and_made_again(cli, home, caplog, table, removed):
    model, expected = dense_model()
    farm.compile(model).save("before.farm")
    damage(home, table)
    if removed:
        sql(home, f"DELETE FROM {removed}")
    program = farm.compile(model)
    x = np.random.default_rng(0).normal(size=(5, 6)).astype("f")
    np.testing.assert_allclose(program.run({"x": x})["y"], expected(x), atol=1e-4)
    program.save("after.farm")
    assert Path("after.farm").read_bytes() == Path("before.farm").read_bytes()
    assert f"the cache's {table[:-1]} " in caplog.text
    assert cli("cache", "verify").code == 0


def test_a_binding_that_is_still_valid_json_is_not_believed(key, home):
    [(binding,)] = sql(home, "SELECT binding FROM scopes")
    swapped = binding.replace(b"[0,1]", b"[x]").replace(b"[1,0]", b"[0,1]").replace(b"[x]", b"[1,0]")
    assert swapped != binding
    sql(home, "UPDATE scopes SET binding = ?", swapped)
    assert_multiplies(farm.compile("m.onnx"))


def test_whole_code_under_the_wrong_key_is_not_served(cli, key, home):
    sql(home, "UPDATE artifacts SET kernel = ? WHERE kernel = ?", "0" * 64, key)
    assert cli("lookup", "0" * 64).code == 1


@pytest.mark.parametrize("change", ["passed = 0", "passed = 1", "fault = 'x'"])
def test_a_changed_verdict_is_not_believed(cli, key, home, change):
    sql(home, f"UPDATE artifacts SET {change} WHERE kernel = ?", key)
    assert "left out 1 damaged row" in cli("cache", "export", "file").err
    done = cli("submit", "m.onnx", "--verify", "--json")
    assert (done.code, done.json["built"]) == (0, 1)
    assert cli("cache", "verify").code == 0


def test_a_new_verdict_does_not_hide_damage(cli, key, home):
    sql(home, "UPDATE artifacts SET digest = 'x' WHERE kernel = ?", key)
    with closing(Database.in_folder(home)) as database, database.writing() as db:
        cache.add_verdicts(db, fingerprints.current().compiler, {(key, HOST): "wrong"})
    assert not sql(home, "SELECT 1 FROM artifacts WHERE kernel = ?", key)


def test_a_row_under_another_fingerprint_is_damaged(cli, key, home):
    with closing(Database.in_folder(home)) as database:
        store_winner(database, key)
    columns = {"artifacts": "compiler", "schedules": "compiler", "plans": "planner", "scopes": "expander"}
    changed = [row for t, c in columns.items() for row in sql(home, f"UPDATE {t} SET {c} = 'x' RETURNING 1")]
    assert len(cli("cache", "verify", "--json").json["damaged"]) == len(changed) == 6


def test_a_row_checksum_is_as_it_was_released(home):
    with closing(Database.in_folder(home)) as database, database.writing() as db:
        cache.add_tuned(db, "c", "worker", ("k", "t"), cache.Tuned("s", cache.Built(b"code", 1), "f"))
    packed = b"\x97\xa1k\xa1t\xa1c\xa1s\xd9\x40%b\xc2\xa1f" % hashlib.sha256(b"code").hexdigest().encode()
    assert (
        sql(home, "SELECT seal FROM artifacts")
        == [(xxhash.xxh3_64_hexdigest(packed),)]
        == [("1d6ab68816823415",)]
    )


def test_a_rebuild_reports_an_artifact_whose_kernel_is_gone(cli, key, home):
    sql(home, "DELETE FROM kernels")
    found = cli("cache", "verify", "--rebuild")
    assert (found.code, f"unchecked  artifact {key} {HOST}" in found.out) == (1, True)


def test_verify_removes_all_that_is_damaged(cli, key, home):
    with closing(Database.in_folder(home)) as database:
        store_winner(database, key)
    assert cli("cache", "verify", "--rebuild", "--json").json["rebuilt"] == 3
    (home / "artifacts").mkdir()
    (home / "artifacts" / ("0" * 64)).write_bytes(b"a download")
    count = sum(damage(home, table) for table in CONTENTS)
    assert f"left out {count} damaged rows" in cli("cache", "export", "file").err
    found = cli("cache", "verify", "--json")
    assert (found.code, len(found.json["damaged"])) == (1, count + 1)
    assert cli("cache", "verify").out == "checked nothing: 0 damaged\n"
    assert_multiplies(farm.compile("m.onnx"))


def test_only_a_rebuild_finds_code_that_was_stored_wrong(cli, key, home):
    compiler = fingerprints.current().compiler
    with closing(Database.in_folder(home)) as database, database.writing() as db:
        cache.drop_artifacts(db, compiler, [(key, HOST)])
        cache.add_artifacts(db, compiler, "faulty", {(key, HOST): cache.Built(b"wrong", 0)})
    assert cli("cache", "verify").code == 0
    assert f"different  artifact {key} {HOST}" in cli("cache", "verify", "--rebuild").out
    assert_multiplies(farm.compile("m.onnx"))


def test_a_damaged_download_is_fetched_again(cli, remote, home, caplog):
    remote.keep_building()
    farm.compile(matmul())
    for path in (home / "artifacts").iterdir():
        path.write_bytes(flipped(path.read_bytes(), random.Random(0)))
    assert_multiplies(farm.compile(matmul()))
    assert "is damaged, and is fetched again" in caplog.text
    assert cli("cache", "verify").code == 0


def test_a_flip_anywhere_in_the_file_gives_the_right_program_or_an_error(cli, key, home):
    data, rng = (home / "farm.db").read_bytes(), random.Random(0)
    cli("lookup", "m.onnx", "-o", "right.farm")
    for n in rng.sample([n for n, byte in enumerate(data) if byte], 20):
        shutil.rmtree(home)
        home.mkdir()
        (home / "farm.db").write_bytes(data[:n] + flipped(data[n : n + 1], rng) + data[n + 1 :])
        for command in ("cache export file", "lookup m.onnx -o found.farm"):
            result = cli(*command.split())
            assert "internal error" not in result.err, n
        assert result.code or Path("found.farm").read_bytes() == Path("right.farm").read_bytes(), n


@pytest.mark.parametrize("fault", ["page", "cut"])
def test_export_rescues_what_is_whole(cli, home, fault):
    made = {(f"{n:064x}", HOST): cache.Built(b"code %03d " % n * 100, 0) for n in range(200)}
    with closing(Database.in_folder(home)) as database, database.writing() as db:
        cache.add_artifacts(db, "compiler", "worker", made)
    data = (home / "farm.db").read_bytes()
    page = data.index(b"code 100 ") // 4096 * 4096
    data = data[:page] + (bytes(4096) + data[page + 4096 :]) * (fault == "page")
    (home / "farm.db").write_bytes(data)

    assert "`farm cache export FILE` saves whatever is whole" in cli("cache", "verify").err
    assert "the database is damaged" in cli("cache", "export", "file").err
    shutil.rmtree(home)
    cli("cache", "import", "file")
    with closing(Database.in_folder(home)) as database, database.reading() as db:
        rescued = cache.read_code(db, "compiler", made)
    assert rescued == {key: built.code for key, built in made.items() if built.code in data}
    assert 90 < len(rescued) < 200


def test_a_newer_database_is_left_alone(key, home):
    sql(home, "UPDATE alembic_version SET version_num = '9999'")
    before = (home / "farm.db").read_bytes()
    with pytest.raises(FarmError, match=r"(?s)a newer Kernel Farm.*upgrade kernel-farm"):
        farm.compile("m.onnx")
    assert (home / "farm.db").read_bytes() == before
    shutil.rmtree(home)
    assert_multiplies(farm.compile("m.onnx"))
