import gzip
import hashlib
import random
import shutil
import struct
import time
from contextlib import closing
from pathlib import Path

import onnx
import pytest

import farm
from farm.cache import exports, gc
from farm.errors import FarmError
from farm.models import cache, compilers, tables
from farm.models.cache import records, schedules
from farm.models.storage.database import Database
from farm.models.tables import artifacts
from farm.workers import fingerprints
from tests.batch_inputs import dense_model
from tests.tuning_inputs import HOST, assert_multiplies, matmul, store_winner

COMPILER = compilers.fingerprint(fingerprints.current().compiler, "x86-64-v3")


@pytest.fixture
def key(cli):
    """Of the one kernel that is cached."""
    onnx.save(matmul(), "m.onnx")
    return cli("submit", "m.onnx", "--json").json["results"][0]["kernels"][0]


@pytest.fixture
def move(monkeypatch, tmp_path):
    """Switches to another FARM_HOME, and gives its database."""

    def to(name):
        monkeypatch.setenv("FARM_HOME", str(tmp_path / name))
        return closing(Database.in_folder(tmp_path / name))

    return to


@pytest.mark.parametrize("through_postgresql", [False, True])
def test_everything_hits_after_a_move(cli, key, home, move, request, monkeypatch, through_postgresql):
    model, _ = dense_model()
    onnx.save(model, "d.onnx")
    with move("home") as database:
        winner = store_winner(database, key)
    cli("submit", "m.onnx", "d.onnx", "--verify", "-o", "before")
    token = cli("token", "create", "its-holder", "--role", "read").out.strip()
    assert cli("cache", "export", "first").code == 0
    shutil.rmtree(home)
    contents = gzip.decompress(Path("first").read_bytes()[44:])
    for private in (token.encode(), b"its-holder", model.graph.initializer[0].raw_data[:16]):
        assert private not in contents

    if through_postgresql:
        with monkeypatch.context() as farm_side:
            farm_side.setenv("FARM_DATABASE_URL", request.getfixturevalue("database_url"))
            for command in ("db upgrade", "cache import first", "cache verify", "cache export first"):
                assert cli(*command.split()).code == 0
    with move("else where"):
        assert "; 0 new" not in cli("cache", "import", "first").out
    assert "; 0 new artifacts" in cli("cache", "import", "first").out

    after = cli(
        "submit", "m.onnx", "d.onnx", "--verify", "--tune-seconds", 0.01, "-o", "after", "--json"
    ).json
    assert (after["built"], after["tuning"]["improved"] >= 1) == (0, True)
    assert winner in Path("after/m.farm").read_bytes()
    assert Path("after/m.farm").read_bytes() == Path("before/m.farm").read_bytes()
    assert_multiplies(farm.load("after/m.farm"))


def test_an_import_loses_nothing_and_leaves_no_work(cli, key, move):
    with move("home") as database:
        store_winner(database, key)
    cli("submit", "m.onnx", "--verify")
    cli("cache", "export", "first")
    with move("other"):
        cli("cache", "import", "first")
    cli("cache", "export", "second")
    batch = cli("submit", "m.onnx", "--verify", "--json").json["batch"]
    assert cli("status", batch, "--json").out.count('"jobs": 0') == 1
    assert Path("first").read_bytes() == Path("second").read_bytes()


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        (False, True, False),
        (True, False, False),
        (None, False, False),
        (None, True, True),
        (True, None, True),
    ],
)
def test_verdicts_merge_and_a_failure_stands(cli, move, ours, theirs, merged):
    key = "0" * 64, HOST
    for name, passed in (("theirs", theirs), ("ours", ours)):
        with move(name) as database, database.writing() as db:
            cache.add_artifacts(db, COMPILER, name, {key: cache.Built(b"code", 1)})
            cache.add_verdicts(db, COMPILER, {} if passed is None else {key: None if passed else "wrong"})
        assert cli("cache", "export" if name == "theirs" else "import", "file").code == 0
    with move("ours") as database, database.reading() as db:
        assert cache.read_verdicts(db, COMPILER, [key])[key].passed is merged


@pytest.mark.parametrize(("ours", "theirs", "merged"), [("", "b", "b"), ("a", "b", "a"), ("a", "", "a")])
def test_a_tuned_schedule_is_gained_and_never_lost(cli, move, ours, theirs, merged):
    key = "0" * 64, HOST
    for name, schedule in (("theirs", theirs), ("ours", ours)):
        with move(name) as database, database.writing() as db:
            standing = schedules.Standing(schedule, COMPILER, 1, 2, 3, False)
            schedules.save(db, "cpu", key, standing, schedules.Kinship("", [1]), name.encode())
        assert cli("cache", "export" if name == "theirs" else "import", "file").code == 0
    with move("ours") as database, database.reading() as db:
        assert schedules.read(db, COMPILER, "cpu", [key])[key].schedule == merged


@pytest.mark.parametrize(
    ("ours", "theirs", "kept"), [(None, 1, True), (None, 9, False), (9, 1, True), (1, 9, True), (9, 9, False)]
)
def test_gc_after_an_import_goes_by_the_later_use(cli, move, ours, theirs, kept):
    key, day = ("0" * 64, HOST), 86_400
    for name, days in (("theirs", theirs), ("ours", ours)):
        with move(name) as database, database.writing() as db:
            if days:
                cache.add_artifacts(db, COMPILER, name, {key: cache.Built(b"code", 1)})
                db.execute(artifacts.update().values(built_at=1, used_at=time.time() - days * day))
        assert cli("cache", "export" if name == "theirs" else "import", "file").code == 0
    with move("ours") as database:
        gc.collect(database, 1 << 30, max_age=5 * day)
        with database.reading() as db:
            assert bool(cache.read_code(db, COMPILER, [key])) is kept


def test_gc_during_an_import_leaves_no_artifact_without_its_kernel(cli, key, move, monkeypatch):
    cli("cache", "export", "file")
    with move("other") as database:
        writing = database.writing

        def after_a_gc():
            assert cli("cache", "gc").code == 0
            return writing()

        monkeypatch.setattr(database, "writing", after_a_gc)
        exports.merge(database, Path("file"), fingerprints.current())
    found = cli("cache", "verify", "--rebuild", "--json")
    assert (found.code, found.json["rebuilt"]) == (0, 2)


def test_version_1_is_read_and_written_as_it_was_released(cli, move):
    """Never make this file again: a change to the format needs a new version."""
    released = Path(__file__).with_name("version-1.cache")
    with move("home") as database:
        done = exports.merge(database, released, fingerprints.Fingerprints("planner", "expander", "compiler"))
        assert set(done.counts) == {table.name for table in records.TABLES.values()}
        with database.reading() as db:
            artifact, tuned, scope = (
                db.execute(x.select()).one() for x in (artifacts, tables.schedules, tables.scopes)
            )
            assert cache.read_kernels(db, [artifact.kernel]).keys() == {scope.kernel} == {tuned.kernel}
            assert cache.read_graphs(db, [scope.scope])
    assert (artifact.target, artifact.compiler, artifact.builder) == ("x86-64-v3", "compiler", "worker")
    assert (artifact.passed, artifact.build_seconds, artifact.built_at, artifact.used_at) == (True, 1, 2, 3)
    assert (tuned.cpu, tuned.seconds, tuned.default_seconds, tuned.spent) == ("cpu", 1, 2, 3)
    cli("cache", "export", "again")
    assert gzip.decompress(Path("again").read_bytes()[44:]) == gzip.decompress(released.read_bytes()[44:])


def test_another_compiler_is_named(cli, key, move):
    with move("home") as database, database.writing() as db:
        cache.add_artifacts(db, "older", "worker", {(key, HOST): cache.Built(b"code", 1)})
        cache.delete_artifacts(db, artifacts.c.compiler == COMPILER)
    cli("cache", "export", "file")
    with move("other"):
        assert "will not use 1 artifact from another" in cli("cache", "import", "file").err
    assert cli("lookup", "m.onnx").code == 1


def test_a_flipped_byte_or_a_cut_imports_nothing(cli, key, move):
    cli("cache", "export", "file")
    data, rng = Path("file").read_bytes(), random.Random(0)
    places = [*range(64), *rng.sample(range(len(data)), 100), len(data) - 1]
    flipped = [data[:n] + bytes([data[n] ^ 1 << rng.randrange(8)]) + data[n + 1 :] for n in places]
    with move("other") as database:
        for spoilt in (*flipped, *(data[:n] for n in places), data + b"\0"):
            Path("bad").write_bytes(spoilt)
            with pytest.raises(FarmError, match=r"(?s)^bad: .*hint: "):
                exports.merge(database, Path("bad"), fingerprints.current())
    assert "nothing" in cli("cache", "export", "empty").out


def checksummed(stream, version=1):
    return b"\x89FARMX\r\n" + struct.pack("<I", version) + hashlib.sha256(stream).digest() + stream


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"{}", "not an export"),
        (checksummed(b"", 2), "upgrade kernel-farm"),
        (checksummed(b"no gzip"), "not understood"),
        (checksummed(gzip.compress(b"\xff\xff\xff\xff", mtime=0)), "a frame has 4,294,967,295 bytes"),
        (checksummed(gzip.compress(b"\x02\0\0\0\x91\x01", mtime=0)), "not understood"),
    ],
)
def test_other_files_are_explained(cli, contents, message):
    Path("file").write_bytes(contents)
    result = cli("cache", "import", "file")
    assert (result.code, message in result.err) == (1, True)


def test_an_export_does_not_replace_its_source(cli, key, home):
    assert cli("cache", "export", home / "farm.db").code == 2
    assert cli("lookup", key).code == 0


def test_odd_names_stay_text(cli, tmp_path):
    names = ["<script>", "[red]x[bold]", 'it\'s "q"', "\x1b[31m", "$(x) {0} %s"]
    Path("in").mkdir()
    for name in names:
        onnx.save(matmul(), f"in/{name}.onnx")
        shown = name.replace("\x1b", r"\x1b")
        assert f"wrote out/{shown}.farm" in cli("submit", f"in/../in/{name}.onnx", "-o", "out").out
        assert f"wrote {shown}:" in cli("cache", "export", name).out
        assert cli("cache", "import", name).code == 0
        assert f"error: {shown}.gone: " in cli("cache", "import", f"{name}.gone").err
    assert sorted(tmp_path.rglob("*.farm")) == sorted(tmp_path / "out" / f"{name}.farm" for name in names)


def test_an_empty_cache_does_not_replace_an_export(cli):
    Path("old.cache").write_bytes(b"kept")
    assert cli("cache", "export", "old.cache").code == 1
    assert Path("old.cache").read_bytes() == b"kept"


@pytest.mark.parametrize("command", ["explain --svg", "lookup -o", "run -o"])
def test_no_output_replaces_its_input(cli, key, command):
    name, option = command.split()
    result = cli(name, "m.onnx", option, "./m.onnx")
    assert (result.code, "one of the inputs" in result.err) == (2, True)
    assert onnx.load("m.onnx") == matmul()
