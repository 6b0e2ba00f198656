import os
import shutil

import pytest

from tests.c.client import serving
from tests.c.twins import SANITIZED, Twins, server


def require(*programs):
    if (missing := [x for x in programs if not shutil.which(x)]) and not os.environ.get("CI"):
        pytest.skip(f"{missing[0]} is not installed")


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """A folder that all of pytest's workers share."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture
def runtime(builds):
    """Under AddressSanitizer, LeakSanitizer and UndefinedBehaviorSanitizer."""
    require("gcc")
    with serving(server(builds, SANITIZED)) as served:
        yield served


@pytest.fixture
def twins(runtime, tmp_path):
    """Saves a program or a bundle, and loads it on both sides."""

    def load(made, **options):
        path = tmp_path / "m.farm"
        made.save(path) if hasattr(made, "save") else made.write(path)
        return Twins.load(runtime, path, **options)

    return load
