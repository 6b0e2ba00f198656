import pytest
from sqlalchemy import select

from farm.errors import FarmError
from farm.models import tables, tokens
from farm.models.storage.database import Database
from tests.service.running import HOST, Service, request_for

PUBLIC = {"/v1/health", "/v1/ready"}


def every_route(service):
    paths = service.recorder.app.openapi()["paths"]
    names = {"batch": "b", "kernel": "0" * 64, "target": HOST, "digests": "0" * 64}
    routes = [(method, path.format(**names)) for path in paths.keys() - PUBLIC for method in paths[path]]
    assert len(routes) >= 9
    return [(method, service.url + path) for method, path in routes]


def test_loopback_is_open_only_until_the_first_token(service):
    assert service.http.put("/batches/b", json=request_for(1)).status_code == 200
    service.token("ann", "admin")
    with service.database.writing() as db:
        tokens.revoke(db, "ann")
    for headers in ({}, {"Authorization": "Bearer farm_wrong"}, {"Authorization": b"Bearer \xff\xfe"}):
        for method, url in every_route(service):
            response = service.http.request(method, url, headers=headers)
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer"), url
            assert "farm_wrong" not in response.text
    assert [service.http.get(service.url + path).status_code for path in PUBLIC] == [200, 200]


@pytest.mark.parametrize("headers", [{"Host": "farm.example:8750"}, {"X-Forwarded-For": "192.0.2.1"}])
def test_an_open_farm_is_not_open_through_a_proxy(service, headers):
    assert service.http.get("/batches", headers=headers).status_code == 401
    assert service.http.get("/batches", headers=headers | service.headers("ann", "read")).status_code == 200


def test_another_address_serves_only_probes_until_it_has_a_token(tmp_path):
    with Service(Database.in_folder(tmp_path), tmp_path, on_loopback=False) as service:
        for method, url in [*every_route(service), ("GET", "/openapi.json")]:
            response = service.http.request(method, url)
            assert (response.status_code, response.json()["message"]) == (401, "this farm has no tokens yet")
        assert [service.http.get(service.url + path).status_code for path in PUBLIC] == [200, 200]
        assert service.http.get("/batches", headers=service.headers("ann", "read")).json() == []


def test_roles_and_owners(service):
    http = service.http
    reader, ann, bob, admin = map(service.headers, "rabz", ["read", "submit", "submit", "admin"])
    assert http.put("/batches/one", json=request_for(1), headers=reader).status_code == 403
    for batch in ("one", "two"):
        assert http.put(f"/batches/{batch}", json=request_for(1), headers=ann).status_code == 200
    assert http.put("/batches/one", json=request_for(1), headers=bob).status_code == 409
    assert [http.post("/batches/one/cancel", headers=x).status_code for x in (reader, bob)] == [403, 403]
    assert http.get("/batches/one", headers=reader).json()["state"] == "running"
    assert http.post("/batches/one/cancel", headers=ann).json()["state"] == "cancelled"
    assert http.post("/batches/two/cancel", headers=admin).json()["state"] == "cancelled"


def test_tokens_are_hashed_and_revoked_at_once_and_their_names_can_be_reused(service):
    def status(token):
        return service.http.get("/batches", headers={"Authorization": f"Bearer {token}"}).status_code

    first = service.token("ann", "read")
    with pytest.raises(FarmError, match="already"):
        service.token("ann", "admin")
    assert status(first) == 200
    with service.database.writing() as db:
        [row] = db.execute(select(tables.tokens))
        tokens.revoke(db, "ann")
    assert first not in str(row)
    assert [status(first), status(row.digest)] == [401, 401]
    second = service.token("ann", "read")
    assert [status(first), status(second)] == [401, 200]


@pytest.mark.parametrize(("protocol", "age"), [("0.1", "old"), ("1.0", "old"), ("10.1", "new")])
def test_a_client_of_another_protocol_is_told_so(service, protocol, age):
    response = service.http.put("/batches/b", json=request_for(1), headers={"Farm-Protocol": protocol})
    assert (response.status_code, service.http.get("/batches").json()) == (400, [])
    assert f"too {age}" in response.json()["message"]
