import pytest

from farm.models.storage.database import Database
from tests.service.running import Service


@pytest.fixture(params=["sqlite", "postgresql"])
def service(request, tmp_path):
    if request.param == "sqlite":
        database = Database.in_folder(tmp_path / "farm")
    else:
        database = Database.from_url(request.getfixturevalue("database_url"))
    with Service(database, tmp_path) as service:
        yield service
