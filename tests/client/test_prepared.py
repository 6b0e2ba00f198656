"""A warm start is a load, and is never stale."""

import gzip
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
import xxhash

import farm
from farm import formats
from farm.cache import gc
from farm.client import folders, prepared, submission
from farm.client.remote import RemoteFarm
from farm.home import file_digest
from farm.models import cache
from farm.models.storage.database import Database
from farm.runtime.keys import RUNNER
from farm.workers import fingerprints
from tests.ageing import DAY, age
from tests.batch_inputs import dense_model
from tests.cli.conftest import cli, remote  # noqa: F401
from tests.tuning_inputs import HOST, assert_multiplies, matmul, store_winner

X = np.random.default_rng(0).normal(size=(5, 6)).astype("f")


@pytest.fixture(params=["embedded", "remote"])
def database(request, home, tmp_path, monkeypatch):
    """That of the farm which compiles."""
    monkeypatch.chdir(tmp_path)
    if request.param == "remote":
        service = request.getfixturevalue("remote")
        service.keep_building()
        yield service.database
    else:
        with closing(Database.in_folder(home)) as database:
            yield database


@pytest.fixture
def reads(monkeypatch):
    """The inputs that have been parsed."""
    seen, read = [], formats.read
    monkeypatch.setattr(formats, "read", lambda input, *rest: seen.append(input) or read(input, *rest))
    return seen


def save(path="m.onnx", seed=0, **options):
    model, expected = dense_model(seed)
    onnx.save(model, path, **options)
    return expected


def assert_computes(program, expected):
    np.testing.assert_allclose(program.run({"x": X})["y"], expected(X), atol=1e-4)


def kernels_of(program):
    return program._bundle.code[HOST].kernels


def bundles(home):
    return sorted(folders.prepared(home).glob("*.farm"))


@pytest.mark.parametrize("in_memory", [False, True])
def test_an_unchanged_model_is_neither_parsed_nor_packed(database, reads, monkeypatch, in_memory):
    expected = save()
    farm.compile(onnx.load("m.onnx") if in_memory else "m.onnx").save("cold.farm")
    monkeypatch.delattr(submission, "initialise")
    program = farm.compile(onnx.load("m.onnx") if in_memory else shutil.copy("m.onnx", "renamed.onnx"))
    assert_computes(program, expected)
    program.save("warm.farm")
    assert (len(reads), Path("warm.farm").read_bytes()) == (1, Path("cold.farm").read_bytes())


def test_a_warm_start_imports_no_reader_database_or_compiler(database):
    save()
    farm.compile("m.onnx")
    script = "import farm, sys; farm.compile('m.onnx'); print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "farm.runtime.program" in imported
    assert not imported & {"onnx", "farm.ops", "sqlalchemy", "llvmlite.binding"}


@pytest.mark.parametrize("external", [False, True])
def test_changed_weights_are_noticed_though_size_and_time_are_the_same(database, external):
    options = {"save_as_external_data": external, "location": "m.data", "size_threshold": 0}
    save(**options)
    for _ in range(2):
        farm.compile("m.onnx")
    before = (changed := Path("m.data" if external else "m.onnx")).stat()
    changed.unlink()
    expected = save(seed=1, **options)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert changed.stat().st_size == before.st_size
    for _ in range(2):
        assert_computes(farm.compile("m.onnx"), expected)
    if external:
        changed.unlink()
        with pytest.raises(farm.FarmError, match="is missing"):
            farm.compile("m.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_a_file_that_changes_while_it_is_compiled_is_not_kept(database, home, monkeypatch, external):
    options = {"save_as_external_data": external, "location": "m.data", "size_threshold": 0}
    save(**options)
    initialise = submission.initialise

    def interrupted(*arguments):
        weights = initialise(*arguments)
        Path("m.data").unlink(missing_ok=True)
        save(seed=1, **options)
        return weights

    monkeypatch.setattr(submission, "initialise", interrupted)
    farm.compile("m.onnx")
    assert not bundles(home)


def test_fine_tunes_that_differ_only_in_their_data_each_keep_their_own(database, reads, monkeypatch):
    expected = {}
    for seed, name in enumerate(("v1", "v2")):
        Path(name).mkdir()
        expected[name] = save(
            f"{name}/m.onnx", seed, save_as_external_data=True, location="w", size_threshold=0
        )
    Path("current").symlink_to("v1")
    initialise = submission.initialise

    def switched(*arguments):
        Path("current").unlink()
        Path("current").symlink_to("v2")
        return initialise(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(submission, "initialise", switched)
        farm.compile("current/m.onnx")
    for name in ("v2", "v1") * 2:
        assert_computes(farm.compile(f"{name}/m.onnx"), expected[name])
    assert len(reads) == 3


def test_none_is_kept_while_a_batch_would_have_more_to_do(database, home):
    farm.compile(matmul(), target=["host", "cuda-sm80"], verify=True)
    assert not bundles(home)


@pytest.mark.parametrize("size", [0, 5, 1 << 20, (1 << 20) + 1, (33 << 20) + 7])
def test_every_byte_of_a_file_is_hashed(tmp_path, size):
    (path := tmp_path / "file").write_bytes(data := np.random.default_rng(0).bytes(size))
    assert file_digest(path) == xxhash.xxh3_128_hexdigest(data)


def test_each_option_has_its_own_bundle(database, reads):
    save()
    choices = [{}, {"dims": {"rows": 5}}, {"dims": {"rows": (1, 5)}}, {"exact": True}, {"outputs": ["y"]}]
    choices += [{"target": ["host", "aarch64"]}, {"verify": True}]
    for options in (*choices, *choices, {"threads": 1, "seed": 3}):
        farm.compile("m.onnx", **options)
    assert len(reads) == len(choices)


def test_another_release_does_not_use_the_bundle(database, reads, monkeypatch):
    save()
    farm.compile("m.onnx")
    monkeypatch.setattr(prepared, "code_digest", lambda: "newer")
    farm.compile("m.onnx")
    assert len(reads) == 2


@pytest.mark.parametrize("file", ["formats/onnx/reader.py", "workers/generate.py", "compiler/cpu/runner.ll"])
def test_any_edit_makes_another_release(tmp_path, monkeypatch, file):
    copy = shutil.copytree(Path(farm.__file__).parent, tmp_path / "farm")
    before = prepared.code_digest()
    monkeypatch.setattr(prepared, "__file__", str(copy / "client/prepared.py"))
    assert prepared.code_digest.__wrapped__() == before
    (copy / file).write_bytes((copy / file).read_bytes()[::-1])
    assert prepared.code_digest.__wrapped__() != before


@pytest.mark.parametrize("database", ["remote"], indirect=True)
def test_the_farm_s_new_compiler_is_noticed(database, monkeypatch):
    before = kernels_of(farm.compile(matmul()))
    newer, build = fingerprints.current()._replace(compiler="newer"), farm.compiler.build
    monkeypatch.setattr(fingerprints, "current", lambda: newer)
    monkeypatch.setattr(farm.compiler, "build", lambda *arguments: build(*arguments) + b"newer")
    assert kernels_of(farm.compile(matmul())) == {key: code + b"newer" for key, code in before.items()}


def test_a_tuned_schedule_is_taken_up(database):
    [key] = kernels_of(farm.compile(matmul()))
    tuned = store_winner(database, key)
    for _ in range(2):
        program = farm.compile(matmul())
        assert kernels_of(program) == {key: tuned}
        assert_multiplies(program)


def test_a_failed_verdict_is_noticed_and_a_passed_one_costs_nothing(database, reads):
    [key] = kernels_of(farm.compile(matmul()))
    with database.writing() as db:
        cache.add_verdicts(db, fingerprints.current().compiler, {(key, HOST): None})
    assert_multiplies(farm.compile(matmul()))
    assert len(reads) == 1
    with database.writing() as db:
        cache.add_verdicts(db, fingerprints.current().compiler, {(key, HOST): "it differs"})
    with pytest.raises(farm.FarmError, match="failed verification: it differs"):
        farm.compile(matmul())


def test_a_purged_artifact_is_built_again_and_one_in_use_is_not_evicted(database, reads):
    farm.compile(matmul())
    assert gc.purge(database, [RUNNER], []) == 1
    assert_multiplies(farm.compile(matmul()))
    assert len(reads) == 2
    age(database, 10 * DAY)
    farm.compile(matmul())
    assert "artifacts" not in gc.collect(database, 10**9, max_age=DAY).removed


@pytest.mark.parametrize("database", ["remote"], indirect=True)
def test_an_absent_farm_cannot_vouch_for_a_bundle(database, monkeypatch, caplog):
    farm.compile(matmul())

    def absent(*_):
        raise farm.errors.OutOfReach("the farm is out of reach")

    monkeypatch.setattr(RemoteFarm, "cached", absent)
    with pytest.raises(farm.FarmError, match="out of reach"):
        farm.compile(matmul())
    assert_multiplies(farm.compile(matmul(), local_fallback=True))
    assert caplog.text.count("building locally") == 1


@pytest.mark.parametrize("suffix", [".farm", ".json"])
@pytest.mark.parametrize("harm", [lambda x: b"", lambda x: x[:-9], lambda x: x[:-70] + bytes(70 * [7])])
def test_damage_is_only_a_miss(home, tmp_path, reads, suffix, harm):
    expected = save(model := tmp_path / "m.onnx")
    farm.compile(model)
    [path] = folders.prepared(home).glob(f"*{suffix}")
    path.write_bytes(harm(path.read_bytes()))
    for _ in range(2):
        assert_computes(farm.compile(model), expected)
    assert len(reads) == 2


def test_weights_are_private_and_stay_out_of_exports(cli, home):  # noqa: F811
    model, _ = dense_model()
    model.graph.initializer[0].raw_data = np.full(6 * 20, 1234.5, "f").tobytes()
    mark, umask = np.float32([1234.5] * 4).tobytes(), os.umask(0)
    try:
        farm.compile(model)
    finally:
        os.umask(umask)
    assert [x for x in home.rglob("*") if x.is_file() and mark in x.read_bytes()] == bundles(home) != []
    assert {
        x.stat().st_mode & 0o077 for x in (folders.prepared(home), *folders.prepared(home).iterdir())
    } == {0}
    assert cli("cache", "export", "file").code == 0
    exported = Path("file").read_bytes()
    assert mark not in gzip.decompress(exported[exported.index(b"\x1f\x8b\x08") :])
    assert cli("cache", "stats", "--json").json["prepared_bytes"] > 0


def test_it_can_be_turned_off_and_gc_then_removes_the_weights(cli, home, reads, monkeypatch):  # noqa: F811
    farm.compile(matmul())
    monkeypatch.setenv("FARM_KEEP_WEIGHTS", "0")
    farm.compile(matmul())
    farm.compile(matmul(7))
    assert (len(reads), len(bundles(home))) == (3, 1)
    assert "prepared files" in cli("cache", "gc").out
    assert not list(folders.prepared(home).iterdir())
    monkeypatch.setenv("FARM_KEEP_WEIGHTS", "no")
    with pytest.raises(farm.FarmError, match="takes 0 or 1"):
        farm.compile(matmul())


def with_ballast(seed, megabytes):
    """`y = x + w`."""
    weight = np.random.default_rng(seed).random(250_000 * megabytes, "f")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, weight.shape) for name in "xy")
    nodes, weights = (
        [onnx.helper.make_node("Add", ["x", "w"], ["y"])],
        [onnx.numpy_helper.from_array(weight, "w")],
    )
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "ballast", [x], [y], weights))


def test_the_limit_evicts_the_least_recently_used(database, home, reads, monkeypatch):
    monkeypatch.setenv("FARM_CACHE_SIZE", "20M")
    for seed in range(1, 7):
        for model in (with_ballast(0, 4), with_ballast(seed, 4)):
            farm.compile(model)
        assert sum(x.stat().st_size for x in home.rglob("*")) <= 20_000_000
    kept = bundles(home)
    farm.compile(with_ballast(0, 21))
    assert (len(reads), bundles(home)) == (8, kept)
