"""Variants on a real farm, where only some workers have the extension."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

import farm
from farm.models.queue import workers
from farm.models.storage.database import Database
from farm.models.tables import jobs
from farm.runtime.targets import target_named, variants_of
from tests.farm.cluster import client, eventually
from tests.integer_model import integer_model

HOST = target_named("host").name
# The host's variant becomes ordinary code, which needs a feature that an environment variable grants.
STAND_IN = """
_row = variants_of({host!r})[0]
VARIANTS[_row.name] = replace(TARGETS[{host!r}], name=_row.name, baseline={host!r}, needs=("STAND_IN",))
def _has_feature(flag, real=_has_feature):
    return flag in os.environ or real(flag)
"""


@pytest.mark.skipif(not variants_of(HOST), reason="this machine's target has no variant")
def test_only_workers_with_the_extension_verify_and_tune_a_variant(cluster, tmp_path, monkeypatch):
    def submit(*options):
        return json.loads(client(cluster, "submit", tmp_path / "m.onnx", "--json", *options).stdout)

    def serving(kind):
        with database.reading() as db:
            return any(x.startswith(kind) and variant in x for x in workers.staffing(db))

    variant, code = variants_of(HOST)[0].name, tmp_path / "code"
    with (shutil.copytree(Path(farm.__file__).parent, code / "farm") / "runtime/targets.py").open(
        "a"
    ) as file:
        file.write(STAND_IN.format(host=HOST))
    integer_model(tmp_path / "m.onnx")
    with closing(Database.from_url(cluster.database_url)) as database:
        database.upgrade()
        cluster.start("scheduler", code=code)
        cluster.start("worker", "--concurrency", 1, code=code)
        cluster.serve(code)
        first = submit("--verify")
        assert (first["state"], first["unverified_by_target"]) == ("done", {variant: 1})

        monkeypatch.setenv("STAND_IN", "1")
        cluster.start("worker", "--concurrency", 1, code=code)
        cluster.start("worker", "--tune", code=code)
        eventually(lambda: serving("verify") and serving("tune"))
        second = submit("--verify", "--tune-seconds", "0.6")
        assert (second["built"], second["unverified"]) == (0, 0)
        assert second["tuning"]["default_seconds"] > 0
        with database.reading() as db:
            assert db.scalars(select(jobs.c.target).where(jobs.c.kind == "tune")).all() == [variant]
