import json
import sys
from types import SimpleNamespace

import pytest

from farm.cli import main
from farm.models.storage.database import Database
from tests.service.running import Service


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Runs `farm` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["farm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        answer = json.loads(out) if out and "--json" in arguments else None
        return SimpleNamespace(code=stopped.value.code, out=out, err=err, json=answer)

    return run


@pytest.fixture
def remote(tmp_path_factory, monkeypatch):
    """A farm that FARM_URL names. It builds only when it is told to."""
    folder = tmp_path_factory.mktemp("farm")
    with Service(Database.in_folder(folder), folder) as service:
        monkeypatch.setenv("FARM_URL", service.url)
        monkeypatch.setenv("FARM_TOKEN", service.token("ann", "submit"))
        yield service


@pytest.fixture(params=["embedded", "remote"])
def either_farm(request):
    if request.param == "remote":
        request.getfixturevalue("remote").keep_building()
