"""Each test makes a change such as a later release will, and checks that old data and old readers cope."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import msgspec
import numpy as np
import pytest

import farm
from farm.cache import exports
from farm.ir.dims import FloorDiv
from farm.models.tables import REVISION
from farm.planner import planning
from farm.protocol import handshake
from farm.runtime import abi, bundle, plan
from farm.runtime.assembler import builder
from farm.runtime.bundle import Bundle
from farm.runtime.cuda.abi import Header
from farm.runtime.program import Program
from farm.versions import Format
from tests.batch_inputs import write_kernel
from tests.cli.test_disks import private_mounts
from tests.compat.frozen import FACTS, FROZEN, read_rows
from tests.compat.test_bundles import on_x86, path_of, replay
from tests.runtime.programs import weighted_sum
from tests.service.running import request_for

XY = {"x": np.arange(3), "y": np.arange(3)}


def add_version(monkeypatch, format, feature=None, reader=None):
    """Gives the new version."""
    version = format.newest + 1
    monkeypatch.setitem(format.readers, version, reader or format.readers[format.newest])
    if feature:
        monkeypatch.setitem(format.features, feature, version)
    return version


def test_each_version_has_its_own_reader_and_a_writer_takes_the_oldest_that_will_do():
    format = Format("test format", {1: "one", 2: "two", 3: "three"}, {"a": 2, "b": 3})
    assert [format.version_for(x) for x in ([], ["a"], ["b", "a"])] == [1, 2, 3]
    assert [format.reader(1), format.reader(3, ["a", "b"])] == ["one", "three"]
    with pytest.raises(farm.FarmError, match=r"(?s)version 4 of the test format.*versions 1 to 3.*upgrade"):
        format.reader(4)
    for version, feature in ((3, "c"), (1, "a")):
        with pytest.raises(farm.FarmError, match=f'requires the feature "{feature}"'):
            format.reader(version, [feature])


def test_version_1_can_have_no_feature_since_release_0_1_would_ignore_it():
    with pytest.raises(AssertionError):
        Format("test format", {1: "one"}, {"a": 1})


@pytest.fixture
def new_opcode(monkeypatch):
    """A later assembler, which divides with an opcode that no runner has yet."""
    number = len(abi.Opcode)
    monkeypatch.setitem(builder._OPCODES, FloorDiv, IntEnum("Opcode", {"DIVIDE": number}).DIVIDE)
    return number, add_version(monkeypatch, abi.CONVENTION, reader=range(number + 1))


@on_x86
def test_a_new_opcode_is_never_given_to_the_runner_of_an_old_bundle(new_opcode, tmp_path):
    replay("fixed", farm.load(path_of("fixed")).run)  # which does not need it
    program = farm.load(path_of("dynamic"))
    for use in (lambda: replay("dynamic", program.run), lambda: program.save(tmp_path / "again.farm")):
        with pytest.raises(
            farm.FarmError, match=r"instruction DIVIDE, which the bundle's runner lacks.*version 1"
        ):
            use()


def test_a_runner_traps_an_opcode_that_it_does_not_know(new_opcode):
    number, version = new_opcode
    made = weighted_sum()
    mislabelled = {name: replace(code, abi=version) for name, code in made.code.items()}
    program = Program(replace(made, code=mislabelled))
    with pytest.raises(farm.FarmError, match=f"runner does not know the opcode {number}"):
        program.run(XY)


def test_code_from_a_farm_keeps_the_convention_that_it_was_built_for(cli, old_home, monkeypatch):
    add_version(monkeypatch, abi.CONVENTION)
    assert cli("fetch", FACTS["sqlite"]["batches"]["subtract"], "-o", "old").code == 0
    assert cli("submit", "inputs/new.json", "-o", "new").code == 0
    found = [code.abi for x in ("old/subtract.farm", "new/new.farm") for code in Bundle.read(x).code.values()]
    assert found == [1, abi.CONVENTION.newest]


@on_x86
def test_a_bundle_is_refused_only_by_a_release_that_lacks_its_feature(monkeypatch, tmp_path):
    plain, newer = tmp_path / "plain.farm", tmp_path / "newer.farm"
    with monkeypatch.context() as later:
        version = add_version(later, bundle.FORMAT, "later")
        Bundle.read(path_of("loop")).write(plain)
        replace(weighted_sum(), requires=("later",)).write(newer)
        assert farm.load(newer).run(XY)["z"].tolist() == [0, 5, 10]
        later.delitem(bundle.FORMAT.features, "later")
        with pytest.raises(farm.FarmError, match=r'newer\.farm: it requires the feature "later"'):
            farm.load(newer)
    with pytest.raises(farm.FarmError, match=f"version {version} of the bundle format"):
        farm.load(newer)
    replay("loop", farm.load(plain).run)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 99}, "version 99 of the plan"), ({"requires": ("later",)}, '"later"')],
)
def test_a_bundle_with_a_later_plan_is_refused(tmp_path, change, message):
    made = weighted_sum()
    replace(made, plan=msgspec.structs.replace(made.plan, **change)).write(tmp_path / "a.farm")
    with pytest.raises(farm.FarmError, match=f"(?s){message}.*upgrade"):
        farm.load(tmp_path / "a.farm")


def test_a_later_gpu_header_is_refused():
    line = Header(1, (), 0, ()).line().replace(b'"version":1', b'"version":1,"requires":["later"]')
    with pytest.raises(farm.FarmError, match='requires the feature "later"'):
        Header.of(line)


def test_an_old_export_is_read_by_its_own_reader(cli, monkeypatch):
    add_version(monkeypatch, exports.FORMAT, reader=lambda frame: [])
    assert "14 new artifacts" in cli("cache", "import", FROZEN / "cache.export").out


def test_a_later_farm_answers_each_client_in_its_protocol(remote, monkeypatch):
    later = f"{add_version(monkeypatch, handshake.WIRE)}.{add_version(monkeypatch, abi.CONVENTION)}"
    monkeypatch.setattr(handshake, "PROTOCOL", later)
    token = remote.headers("bob", "read")
    for asked, status, answered in [
        ("1.1", 200, "1.1"),
        (later, 200, later),
        (None, 200, "1.1"),
        ("99.1", 400, later),
    ]:
        reply = remote.http.get("/batches", headers=token | ({"Farm-Protocol": asked} if asked else {}))
        assert (reply.status_code, reply.headers["Farm-Protocol"]) == (status, answered)


def test_a_plan_goes_only_to_a_client_that_understands_it(cli, remote, monkeypatch):
    def plan_graph(*arguments, original=planning.plan_graph, **options):
        made, scopes = original(*arguments, **options)
        return msgspec.structs.replace(made, requires=("later",)), scopes

    monkeypatch.setattr(planning, "plan_graph", plan_graph)
    monkeypatch.setitem(plan.FORMAT.features, "later", 1)  # `Plan.version` admits no version that is not real
    remote.keep_building()
    summary = cli("submit", write_kernel(Path("k.json")), "--json").json
    assert summary["results"][0]["status"] == "ok"

    silent = remote.headers("bob", "read")
    for reply in (
        remote.http.get(f"/batches/{summary['batch']}/report", headers=silent),
        remote.http.post("/resolve", json=request_for(8), headers=silent),
    ):
        [outcome] = reply.json()["outcomes"]
        assert outcome["plan"] is None
        assert outcome["error"]["message"] == "this client is too old for its plan, which needs plan/later"


MIGRATION = f"""
import os

import sqlalchemy as sa
from alembic import op

revision, down_revision = "9000", "{REVISION}"


def upgrade():
    key = sa.inspect(op.get_bind()).get_pk_constraint("artifacts")
    with op.batch_alter_table("artifacts") as table:
        table.add_column(sa.Column("later", sa.Text, nullable=False, server_default="yes"))
        if key["name"]:
            table.drop_constraint(key["name"])
        table.create_primary_key("artifacts_pkey", [*key["constrained_columns"], "later"])
    with op.batch_alter_table("batches") as table:  # SQLite copies and drops it, and other tables refer to it
        table.alter_column("cpu", nullable=True)
    assert not os.environ.get("FAIL_TO_MIGRATE")
"""
COLUMN = 'artifacts.append_column(Column("later", Text, primary_key=True, server_default="yes"))'


@pytest.fixture(scope="module")
def later_release(tmp_path_factory):
    """A folder with a copy of the package, whose schema has one more column in the key of `artifacts`."""
    package = shutil.copytree(Path(farm.__file__).parent, tmp_path_factory.mktemp("later") / "farm")
    (package / "migrations/versions/9000_later.py").write_text(MIGRATION)
    with (package / "models/tables.py").open("a") as tables:
        tables.write(f'REVISION = "9000"\n{COLUMN}\n')
    return package.parent


def run_later(folder, *arguments, within=(), **settings):
    command = [*within, sys.executable, "-m", "farm", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)


def assert_is_whole(audit, facts):
    assert audit.returncode == 0, audit.stdout + audit.stderr
    assert json.loads(audit.stdout)["checked"].items() >= facts["checked"].items()


def test_a_migration_that_adds_a_key_column_loses_no_row(later_release, old_database):
    facts, connect = old_database
    before = read_rows(connect)
    failed = run_later(later_release, "db", "upgrade", FAIL_TO_MIGRATE="1")
    assert "AssertionError" in failed.stderr  # and nothing of it stays, or the next attempt would fail
    upgraded = run_later(later_release, "db", "upgrade")
    assert upgraded.returncode == 0, upgraded.stderr
    assert_is_whole(run_later(later_release, "cache", "verify", "--json"), facts)
    assert read_rows(connect) == before


def test_a_read_only_home_of_an_old_schema_is_readable(later_release, old_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    read_only = [
        *private_mounts(),
        "sh",
        "-c",
        'mount --bind -o ro "$FARM_HOME" "$FARM_HOME" && exec "$@"',
        "sh",
    ]
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    assert_is_whole(run_later(later_release, "cache", "verify", "--json", within=read_only), FACTS["sqlite"])
    refused = run_later(later_release, "cache", "gc", within=read_only)
    assert refused.returncode == 1 and str(old_home) in refused.stderr
    assert list(temporary.iterdir()) == []
