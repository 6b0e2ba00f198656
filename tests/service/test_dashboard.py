"""The pages over plain HTTP. `test_browser.py` has what needs a browser."""

import re
from html import unescape
from itertools import chain
from types import SimpleNamespace

import httpx
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import select

from farm.client.inputs import Variant
from farm.models import tables, tokens
from farm.models.reports import browsing
from farm.models.storage.database import Database
from farm.service import dashboard
from farm.service.dashboard.timeline import lay_out
from tests.batch_inputs import dense_model
from tests.service.running import HOST, Service, request_for

PAGES = ["/", "/batches/b", "/batches/b/inputs/0", "/kernels", "/kernels?q=sub", f"/kernels/{'0' * 64}"]


@pytest.fixture
def site(service):
    with httpx.Client(base_url=service.url, verify=False) as client:
        yield client


def kernels_of(service):
    with service.database.reading() as db:
        return sorted(db.scalars(select(tables.kernels.c.hash)))


def walk(site, url, pattern):
    """What matches on each page, following the links to the next."""
    while True:
        response = site.get(url)
        assert response.status_code == 200
        yield re.findall(pattern, response.text)
        if not (link := re.search(r'rel="next" href="([^"]*)"', response.text)):
            return
        url = response.url.join(unescape(link[1]))


def test_a_cookie_opens_the_pages_alone_and_only_while_its_token_lasts(service, site):
    service.http.put("/batches/b", json=request_for(1, name="secret.json"))
    assert "secret.json" in site.get("/").text  # an open farm
    assert site.get("/", headers={"Host": "farm.example"}).status_code == 401
    token = service.token("ann", "admin")
    for page in PAGES:
        assert (site.get(page).status_code, "secret" in site.get(page).text) == (401, False)
    assert site.post("/sign-in", data={"token": "farm_wrong"}).status_code == 401
    elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert site.post("/sign-in", data={"token": token}, headers=elsewhere).status_code == 403
    assert not site.cookies

    answer = site.post("/sign-in", data={"token": token}, headers={"Origin": "https://farm.example"})
    assert {"HttpOnly", "SameSite=lax", "Secure"} <= {*answer.headers["Set-Cookie"].split("; ")}
    site.post("/sign-in", data={"token": token})
    [(name, cookie)] = site.cookies.items()
    assert "secret.json" in site.get("/").text
    for headers in ({}, {"Authorization": f"Bearer {cookie}"}):
        assert site.post("/v1/batches/b/cancel", headers=headers).status_code == 401
    with service.database.reading() as db:
        stored = db.scalar(select(tables.tokens.c.digest))
    assert site.get("/", headers={"Cookie": f"{name}={stored}"}).status_code == 401
    with service.database.writing() as db:
        tokens.revoke(db, "ann")
    assert {site.get(page).status_code for page in PAGES} == {401}


def test_signing_in_leads_only_to_our_own_pages(tmp_path):
    with Service(Database.in_folder(tmp_path), tmp_path) as service:
        token = service.token("ann", "read")
        for asked in ("/kernels?q=Sub", "//farm.example", "/\\farm.example", "https://farm.example", "/\t/x"):
            answer = service.http.post(f"{service.url}/sign-in", data={"token": token, "destination": asked})
            assert answer.headers["Location"] == (f".{asked}" if "Sub" in asked else "./")


def test_every_list_is_paged_without_gaps_or_repeats(service, site):
    count = browsing.ROWS + 2
    service.http.put("/batches/b", json=request_for(*range(2, count + 2)))
    service.build()
    for n in range(count - 1):
        service.http.put(f"/batches/n{n}", json=request_for(2))
    with service.database.writing() as db:
        db.execute(tables.batches.update().values(created_at=1))  # ties must not lose any
    hashes, to_kernel = kernels_of(service), r'href="[./]*kernels/(\w+)"'
    for url, pattern, expected in [
        ("/", r'href="./batches/(\w+)"', sorted(["b", *(f"n{n}" for n in range(count - 1))], reverse=True)),
        ("/batches/b", r'/inputs/(\d+)"', list(map(str, range(count)))),
        ("/kernels", to_kernel, hashes),
        ("/kernels?q=SUB", to_kernel, hashes),
    ]:
        assert list(walk(site, url, pattern)) == [expected[: browsing.ROWS], expected[browsing.ROWS :]]
    for prefix in [*"0123456789abcdef", hashes[0], "Exp", "%", "%00", "'"]:
        assert list(walk(site, f"/kernels?q={prefix}", to_kernel)) == [
            [x for x in hashes if x.startswith(prefix)]
        ]


def test_scopes_jobs_and_listings_are_paged(service, site, monkeypatch):
    graph = msgspec.json.decode(Variant.read(dense_model()[0], {"rows": 4}).document)
    request = request_for(1) | {"graphs": [graph]}
    request["entries"][0]["one_scope"] = False
    service.http.put("/batches/b", json=request)
    service.build()
    for module, size, url, pattern in [
        (dashboard.batches, "_SCOPES", "/batches/b/inputs/0", r'href="[./]*kernels/(\w+)'),
        (dashboard.kernels, "_LINES", f"/kernels/{kernels_of(service)[0]}", r'class="n">(\w+)'),
    ]:
        [whole] = walk(site, url, pattern)
        monkeypatch.setattr(module, size, 1)
        pages = list(walk(site, url, pattern))
        assert len(pages) > 1
        assert list(chain(*pages)) == whole
    monkeypatch.setattr(browsing, "JOBS", 1)
    jobs = service.http.get("/batches/b").json()["jobs"]
    assert list(walk(site, "/batches/b", r"<title>(\d+) ")) == [["1"]] * jobs


def test_a_kernel_shows_its_verdict_and_each_step_to_machine_code(service, site):
    service.http.put("/batches/b", json=request_for(64))
    service.build()
    [kernel] = kernels_of(service)

    def text(**parameters):
        return unescape(re.sub("<[^>]*>", "", site.get(f"/kernels/{kernel}", params=parameters).text))

    assert kernel in site.get("/batches/b/inputs/0").text
    assert "unverified" in text()
    views = {"formula": "x0 - x1", "json": '"Sub"', "schedule": "lanes", "ir": "fsub", "assembly": "subps"}
    for view, expected in views.items():
        assert expected in text(view=view, target=HOST)
    with service.database.writing() as db:
        db.execute(tables.artifacts.update().values(passed=False, fault="element 3 is wrong", compiler="old"))
    assert "element 3 is wrong" in text()
    assert "no such artifact" in text(view="assembly")


def test_a_gpu_kernel_shows_its_ptx_and_that_it_has_never_run(service, site):
    request = request_for(64) | {"verify": True}
    request["entries"][0]["target"] = "cuda-sm80"
    service.http.put("/batches/b", json=request)
    service.build()
    [kernel] = kernels_of(service)
    assert all("unverified" in site.get(x).text for x in ("/batches/b/inputs/0", "/kernels"))
    for view, expected in {"schedule": "threads", "ir": "ptx_kernel", "assembly": ".target sm_80"}.items():
        page = site.get(f"/kernels/{kernel}", params={"view": view}).text
        assert expected in re.sub("<[^>]*>", "", page)


def test_a_wrong_address_gets_a_page_that_says_so(service, site):
    service.http.put("/batches/b", json=request_for(1))
    assert "not been split" in site.get("/batches/b/inputs/0").text
    missing = ["/nothing", "/batches/c", "/?after=c", "/batches/b/inputs/1", "/kernels/abc"]
    malformed = [
        "/batches/%00",
        f"/batches/b?jobs={2**70}",
        f"/batches/b/inputs/{2**40}",
        "/kernels?after=%00",
    ]
    for status, urls in ((404, missing), (400, malformed)):
        for response in map(site.get, urls):
            assert (response.status_code, response.headers["Content-Type"][:9]) == (status, "text/html")
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 1e5), st.floats(0, 1e3)), min_size=1))
def test_a_timeline_holds_every_job_once_and_no_bars_overlap(spans):
    jobs = [
        SimpleNamespace(
            worker=worker, kind="build", state="done", started_at=1 + at, ended_at=1 + at + length
        )
        for worker, at, length in spans
    ]
    lanes, ticks = lay_out(jobs, submitted_at=1, now=2e5)
    assert sum(bar.chunk.kinds.total() for lane in lanes.values() for bar in lane) == len(jobs)
    assert 1 <= len(ticks) <= 7
    for lane in lanes.values():
        edges = [0, *(edge for bar in lane for edge in (bar.left, bar.left + bar.width)), 100]
        assert edges == pytest.approx(sorted(edges), abs=1e-6)
