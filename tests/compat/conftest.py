import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.cli.conftest import cli, remote  # noqa: F401
from tests.compat.frozen import FROZEN, make_recent
from tests.gpu.conftest import stand_in_driver, stand_in_folder  # noqa: F401


@pytest.fixture
def old_home(home, tmp_path):
    """FARM_HOME is a copy of the frozen home, and the test's folder has the inputs of its batches."""
    shutil.copytree(FROZEN / "home", home)
    shutil.copytree(FROZEN / "inputs", tmp_path / "inputs")
    with closing(sqlite3.connect(home / "farm.db")) as db, db:
        make_recent(db)
    return home
