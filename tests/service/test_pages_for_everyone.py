"""The dashboard in Chromium, by keyboard, on a phone, under a prefix, and on a real farm in trouble."""

import json
import re
import signal
from pathlib import Path

import onnx
from playwright.sync_api import expect
from starlette.responses import PlainTextResponse

from farm.models import cache, tables
from farm.models.reports import browsing
from farm.models.storage.database import Database
from scripts.cluster import Cluster
from tests.batch_inputs import farm_process
from tests.farm.cluster import client, write_kernels
from tests.formats.evaluation import model
from tests.service.running import Service, listening, request_for

MODEL = (
    """(float[4,8] x) => (float[] y) { [first] a = Neg(x) [the_middle] b = Softmax(a) [last] y = Abs(b) }"""
)


def under_prefix(app):
    """As a proxy serves it, with nothing outside the prefix."""

    async def proxy(scope, receive, send):
        if not scope["path"].startswith("/team/farm/"):
            return await PlainTextResponse("elsewhere", 404)(scope, receive, send)
        return await app(
            scope | {"path": scope["path"][10:], "raw_path": scope["raw_path"][10:]}, receive, send
        )

    return proxy


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def test_a_phone_under_a_prefix_reaches_everything(page, home, tmp_path):
    onnx.save(model(MODEL), path := tmp_path / "m.onnx")
    command = farm_process("submit", path, "--target=aarch64", "--target=cuda-sm90", "--json")
    [kernel] = json.loads(command.communicate()[0])["results"][0]["kernels"]
    page.set_viewport_size({"width": 360, "height": 700})
    answers = []
    page.on("response", answers.append)

    def assert_whole():
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.locator("td:not(:visible)", has_text=re.compile(r"\S")).count() == 0
        assert page.locator(".card").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")

    with Service(Database.in_folder(home), home) as service, listening(under_prefix(service.recorder)) as url:
        token = service.token("ann", "read")
        page.goto(f"{url}/team/farm/sign-in")
        sign_in(page, token)
        for link in (
            "#batches td a",
            "#inputs tr:has-text('cuda') a",
            "#scopes a.hash",
            ".tabs a:text('Assembly')",
        ):
            expect(page.locator(link)).to_be_visible()
            assert_whole()
            if "scopes" in link:
                expect(page.get_by_text("the_middle")).to_be_visible()
            page.locator(link).click()
        expect(page.locator("#listing pre")).to_contain_text(".target sm_90")
        expect(page.locator("#uses")).to_contain_text("the_middle")
        page.locator("#targets").get_by_role("link", name="aarch64").click()
        expect(page.locator("#listing pre")).to_contain_text("fneg")
        assert_whole()
        for query in ("Softmax", "MIDDLE"):
            page.get_by_role("searchbox").fill(query)
            page.keyboard.press("Enter")
            expect(page.locator("h2:visible").first).to_contain_text(query)
            expect(page.get_by_role("link", name=kernel[:12])).to_be_visible()
        page.goto(f"{url}/team/farm/kernels/{kernel.upper()}")
        expect(page.locator("#hash")).to_have_text(kernel)
        page.get_by_role("link", name="API").click()
        expect(page.locator("#routes")).to_contain_text("PUT /v1/batches/{batch}")
        assert_whole()
        assert [x["path"] for x in page.context.cookies()] == ["/team/farm"]
        page.get_by_role("link", name="Kernel Farm").click()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
    assert all(x.url.startswith(f"{url}/team/farm/") and (x.status < 400 or x.status == 401) for x in answers)


def test_a_refresh_keeps_the_focus(page, home):
    with Service(Database.in_folder(home), home) as service:
        service.http.put("/batches/a", json=request_for(1, name="older"))
        page.goto(service.url)
        link = page.get_by_role("link", name="older")
        for _ in range(7):
            page.keyboard.press("Tab")
        expect(link).to_be_focused()
        service.http.put("/batches/b", json=request_for(2, name="newer"))
        service.build()
        expect(page.locator("#batches .badge")).to_have_text(["done", "done"])
        expect(page.locator("#batches td a")).to_have_text(["newer", "older"])
        expect(link).to_be_focused()


def test_a_real_farm_in_trouble(page, database_url, broker_url, postgres, tmp_path):
    with Cluster(tmp_path / "cluster", database_url, broker_url) as cluster:
        cluster.up(workers=0)
        page.goto(cluster.url)
        sign_in(page, cluster.token)
        expect(page.locator("#batches")).to_contain_text("FARM_URL")

        kernels = write_kernels(tmp_path / "kernels", browsing.ROWS + 1)
        client(cluster, "submit", kernels, "--no-wait")
        page.locator("#batches td a").click()
        expect(page.locator("main .notice").first).to_contain_text("no worker for this queue")
        cluster.start("worker", "--concurrency", 1)
        expect(page.locator("#state")).to_have_text("done")
        expect(page.locator(".tiles")).to_contain_text(f"{browsing.ROWS + 1} built, 0 cached")
        page.locator("#inputs").get_by_role("link", name="Next page").click()
        expect(page.locator("#inputs td a")).to_have_count(1)

        database = Database.from_url(database_url)
        with database.writing() as db:
            for row in db.execute(
                tables.artifacts.select().where(tables.artifacts.c.kernel != "runner")
            ).all():
                cache.add_verdicts(db, row.compiler, {(row.kernel, row.target): "element 3 is wrong"})
        database.close()
        assert client(cluster, "submit", next(Path(kernels).iterdir())).returncode == 1
        page.get_by_role("link", name="Batches").first.click()
        page.locator("#batches tr:has(.badge.failed) a").click()
        expect(page.locator("#failures")).to_contain_text("element 3 is wrong")

        page.get_by_role("link", name="Batches").first.click()
        [service] = cluster.running("serve")
        for harm, heal in (
            (lambda: service.signal(signal.SIGSTOP), lambda: service.signal(signal.SIGCONT)),
            (postgres.kill, postgres.start),
        ):
            harm()
            expect(page.locator("#stale")).to_be_visible()
            heal()
            expect(page.locator("#stale")).to_be_hidden()
