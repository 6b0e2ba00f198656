"""Proxies and certificates, on loopback."""

import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from farm.client.transport import Transport
from farm.errors import FarmError, OutOfReach, UsageError
from farm.protocol.handshake import PROTOCOL, PROTOCOL_HEADER

ELSEWHERE = "http://farm.invalid"  # only ever sent to a proxy of ours


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy", "ssl_cert_file", "ssl_cert_dir"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


class Echo(BaseHTTPRequestHandler):
    """Answers as a farm would, with the path that it was asked for. A proxy is asked for a whole URL."""

    def do_GET(self):
        self.send_response(200)
        self.send_header(PROTOCOL_HEADER, PROTOCOL)
        self.end_headers()
        self.wfile.write(f'"{self.path}"'.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(authority=None):
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http{'s' * bool(authority)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def asked(url):
    transport = Transport(url, "token")
    try:
        return transport.call("GET", "/x", str, deadline=0)
    finally:
        transport.close()


def test_a_proxy_is_used_but_not_for_loopback(monkeypatch):
    with serving() as url:
        monkeypatch.setenv("HTTP_PROXY", url)
        monkeypatch.setenv("NO_PROXY", "::1/128,[::2],10.0.0.0/8")
        assert asked(ELSEWHERE) == f"{ELSEWHERE}/v1/x"
        assert asked(url) == "/v1/x"


def test_a_socks_proxy_is_spoken_to(monkeypatch):
    greetings = []

    def refuse():
        with listener.accept()[0] as connection:
            greetings.append(connection.recv(1))
            connection.sendall(b"\5\xff")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("ALL_PROXY", f"socks5h://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=refuse, daemon=True).start()
        with pytest.raises(OutOfReach):
            asked(ELSEWHERE)
    assert greetings == [b"\5"]


@pytest.mark.parametrize(
    ("name", "value", "url"),
    [
        ("ALL_PROXY", "socks4://u:secret@127.0.0.1", ELSEWHERE),
        ("SSL_CERT_FILE", "/none", "https://127.0.0.1"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, name, value, url):
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=name) as raised:
        Transport(url, "")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("is_system", [False, True])
def test_a_private_authority_is_trusted_once_it_is_named(monkeypatch, tmp_path, is_system):
    authority = trustme.CA()
    with serving(authority) as url:
        with pytest.raises(FarmError, match="certificate is not trusted") as raised:
            asked(url)
        assert not isinstance(raised.value, OutOfReach)
        authority.cert_pem.write_to_path(path := tmp_path / "authority.pem")
        if is_system:  # where truststore looks if OpenSSL's own store is empty, as in a relocated Python
            monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: ssl.DefaultVerifyPaths(*[None] * 6))
            monkeypatch.setattr("truststore._openssl._CA_FILE_CANDIDATES", [str(path)])
        else:
            monkeypatch.setenv("SSL_CERT_FILE", str(path))
        assert asked(url) == "/v1/x"
