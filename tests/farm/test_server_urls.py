"""PostgreSQL and Redis as others set them up."""

from contextlib import closing

import psycopg
import pytest
import trustme
from sqlalchemy import text

from farm.models.storage.database import Database
from farm.workers.broker import BrokerUnavailable, Publisher
from scripts.processes import Process, free_port
from tests.servers import require


def echoed(url):
    with closing(Database.from_url(url)) as database:
        database.upgrade()
        with database.reading() as db:
            return db.scalar(text("SELECT CAST(:word AS text)"), {"word": "größe"})


def test_a_database_made_in_the_c_locale_works(postgres, database_url):
    name = database_url.rpartition("/")[2]
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}_c ENCODING 'SQL_ASCII' TEMPLATE template0")
    assert echoed(f"{database_url}_c") == "größe"


def test_a_url_may_name_several_hosts(database_url):
    assert echoed(database_url.replace("@", f"@127.0.0.1:{free_port()},")) == "größe"


@pytest.mark.parametrize("name", ["127.0.0.1", "other.invalid"])
def test_a_brokers_certificate_is_checked(tmp_path, name):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(trusted := tmp_path / "authority.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "own.pem")
    settings = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no".split()
    files = "--tls-cert-file", own, "--tls-key-file", own
    server = Process([require("redis-server"), *settings, *files], log := tmp_path / "log", cwd=tmp_path)
    try:
        server.wait_until(lambda: "Ready to accept" in log.read_text())
        url = f"rediss://127.0.0.1:{port}/0"
        with pytest.raises(BrokerUnavailable, match="certificate"):
            Publisher(url).length("queue")
        assert Publisher(f"{url}?ssl_cert_reqs=none").length("queue") == 0
        if name == "127.0.0.1":
            assert Publisher(f"{url}?ssl_ca_certs={trusted}").length("queue") == 0
        else:
            with pytest.raises(BrokerUnavailable, match="mismatch"):
                Publisher(f"{url}?ssl_ca_certs={trusted}").length("queue")
    finally:
        server.kill()
