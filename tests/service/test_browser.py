"""The dashboard in headless Chromium."""

import json

from playwright.sync_api import expect

from farm.models import cache, tables, tokens
from farm.models.storage.database import Database
from farm.runtime.keys import RUNNER
from tests.batch_inputs import farm_process, write_kernel
from tests.service.running import Service, request_for

NAME = """<script>document.title = "run"</script><img src=x> 'a' "b" &amp; ../x"""


def test_a_visitor_signs_in_watches_a_batch_and_finds_its_kernel(page, home, tmp_path):
    requested, complaints = [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))

    def sign_in():
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()

    with Service(Database.in_folder(home), home) as service:
        service.http.put("/batches/earlier", json=request_for(9))
        service.build()
        with service.database.writing() as db:
            of_kernel = tables.artifacts.select().where(tables.artifacts.c.kernel != RUNNER)
            for row in db.execute(of_kernel).all():
                cache.add_verdicts(db, row.compiler, {(row.kernel, row.target): "<b>Nonsense</b>"})
        service.http.put("/batches/first", json=request_for(8, 9, name=NAME))
        token = service.token("ann", "read")

        page.goto(f"{service.url}/batches/first")
        expect(page.get_by_label("Token")).to_be_visible()
        assert "document.title" not in page.content()
        sign_in()
        expect(page.locator("#state")).to_have_text("running")
        assert page.evaluate("document.cookie") == ""

        page.evaluate("window.neverReloaded = true")
        service.build()
        expect(page.locator("#state")).to_have_text("failed")
        assert page.evaluate("window.neverReloaded")
        expect(page.locator("#failures")).to_contain_text("<b>Nonsense</b>")
        expect(page.locator("#timeline rect.build").first).to_be_visible()
        expect(page.locator("h1")).to_contain_text(NAME)
        assert page.locator("main script, main img").count() == 0

        page.locator("#inputs").get_by_role("link", name=NAME).first.click()
        page.locator("#scopes a.hash").click()
        expect(page.locator("#listing")).to_contain_text("x0 - x1")
        expect(page.locator("#artifacts")).to_contain_text("unverified")

        # What the command line runs on the same FARM_HOME appears too.
        page.get_by_role("link", name="Batches").click()
        command = farm_process("submit", write_kernel(tmp_path / "mul.json", op="Mul"), "--verify", "--json")
        [kernel] = json.loads(command.communicate()[0])["results"][0]["kernels"]
        expect(page.get_by_role("row").filter(has_text="mul.json")).to_contain_text("done")
        page.get_by_role("searchbox").fill(kernel[:8])
        page.keyboard.press("Enter")
        page.get_by_role("link", name=kernel[:12]).click()
        expect(page.locator("#hash")).to_have_text(kernel)
        expect(page.locator("#artifacts .badge")).to_have_text("verified")

        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        sign_in()
        expect(page.locator("#batches")).to_contain_text("mul.json")
        with service.database.writing() as db:
            tokens.revoke(db, "ann")
        expect(page.get_by_label("Token")).to_be_visible()
        assert "mul.json" not in page.content()

    assert [x for x in complaints if "status of 401" not in str(x)] == []
    assert all(url.startswith(service.url) for url in requested)
