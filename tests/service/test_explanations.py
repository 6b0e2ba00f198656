"""The routes behind `farm explain`, on both databases."""

from farm.cache.gc import collect
from farm.explain import nearest
from tests.ageing import age
from tests.service.running import HOST, request_for


def test_a_miss_is_explained_and_then_its_kernel(service):
    assert service.http.put("/batches/b", json=request_for(8)).status_code == 200
    service.build()
    miss = service.http.post("/explain", json=request_for(9)).json()["findings"][0]
    assert [(x["aspect"], x["here"], x["there"]) for x in miss["differences"]] == [("dimension", "9", "8")]
    kernel = service.http.get(f"/kernels/{miss['nearest'][:8]}/{HOST}").json()
    assert (kernel["finding"]["kernel"], kernel["finding"]["state"]) == (miss["nearest"], "cached")


def test_the_last_used_of_a_family_too_large_to_read_is_found(service, monkeypatch):
    monkeypatch.setattr(nearest, "MAX_SEARCHED", 2)  # a kernel and the runner
    for size in range(4, 8):
        age(service.database, 10**5)
        service.http.put(f"/batches/b{size}", json=request_for(size))
        service.build()
        miss = service.http.post("/explain", json=request_for(9)).json()["findings"][0]
        assert [x["there"] for x in miss["differences"]] == [str(size)]


def test_an_eviction_outlives_its_batch(service):
    service.http.put("/batches/b", json=request_for(8))
    service.build()
    age(service.database, 10**8)
    assert collect(service.database, 0).removed["batches"] == 1
    states = [
        service.http.post("/explain", json=request_for(n)).json()["findings"][0]["state"] for n in (8, 9)
    ]
    assert states == ["evicted", "absent"]


def test_what_cannot_be_explained_is_refused(service):
    assert service.http.post("/explain", json=request_for(1, 2, 3)).status_code == 422
    assert service.http.post("/explain", json=request_for()).status_code == 422
    assert service.http.get("/kernels/abcdef/z80").status_code == 404
    assert service.http.get(f"/kernels/abc/{HOST}").status_code == 400
    assert service.http.get(f"/kernels/abcdef/{HOST}?view=exe").status_code == 400
