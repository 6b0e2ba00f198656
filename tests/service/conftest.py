import pytest
from playwright.sync_api import expect, sync_playwright

from farm.models.storage.database import Database
from tests.servers import require
from tests.service.running import Service

expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        yield browser.new_page()
        browser.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def service(request, tmp_path):
    if request.param == "sqlite":
        database = Database.in_folder(tmp_path / "farm")
    else:
        database = Database.from_url(request.getfixturevalue("database_url"))
    with Service(database, tmp_path) as service:
        yield service
