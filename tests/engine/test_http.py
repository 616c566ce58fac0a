import contextlib
import gzip
import shutil
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serving.engine.health import is_healthy
from serving.engine.http import NoResponseError, http_request, http_stream
from serving.engine.ports import LOOPBACK, reserved_port
from testkit.tools import skip_or_fail

OK = b"HTTP/1.0 200 OK\r\n\r\n"


class Handler(BaseHTTPRequestHandler):
    """Sends the server's `response`, and keeps the connection open while `hold` is set."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        self.server.requests.append((self.command, self.path, self.headers["content-type"], body))
        self.wfile.write(self.server.response)
        if self.server.hold:
            self.server.done.wait()

    do_POST = do_GET


@contextlib.contextmanager
def serving(response, *, hold=False, tls=None):
    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        server.response, server.hold, server.requests, server.done = response, hold, [], threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.done.set()
            server.shutdown()


def test_a_post_keeps_its_query_and_body():
    with serving(OK + b"done") as server:
        assert http_request(LOOPBACK, server.server_port, "/a%2Fb?c=d", timeout=30, json=b"{}") == (200, b"done")
    assert server.requests == [("POST", "/a%2Fb?c=d", "application/json", b"{}")]


def test_proxy_variables_are_ignored(monkeypatch):
    with serving(OK) as proxy, serving(OK) as server:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, f"http://{LOOPBACK}:{proxy.server_port}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert is_healthy(LOOPBACK, server.server_port)
    assert (len(server.requests), proxy.requests) == (1, [])


def test_a_redirect_is_not_followed():
    with serving(b"HTTP/1.0 307 Moved\r\nLocation: /other\r\n\r\n") as server:
        assert not is_healthy(LOOPBACK, server.server_port)
    assert len(server.requests) == 1


def test_reading_stops_at_the_limit_and_nothing_is_decompressed():
    body = gzip.compress(bytes(2**20))
    with serving(b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + body, hold=True) as server:
        assert http_request(LOOPBACK, server.server_port, "/", timeout=5, max_bytes=20) == (200, body[:20])


def test_a_stream_yields_lines_before_it_ends_and_then_times_out():
    lines = []
    with (
        serving(OK + b"data: 1\n", hold=True) as server,
        pytest.raises(NoResponseError, match="timed out"),
        http_stream(LOOPBACK, server.server_port, "/", timeout=1) as response,
    ):
        for line in response.iter_lines():
            lines.append(line)
    assert lines == ["data: 1"]


@pytest.mark.parametrize("response", [b"", b"\x1b[2J" * 999 + b"\r\n\r\n"], ids=["empty", "not HTTP"])
def test_an_invalid_response_gives_a_short_printable_error(response):
    with serving(response) as server, pytest.raises(NoResponseError) as error:
        http_request(LOOPBACK, server.server_port, "/", timeout=30)
    assert str(error.value).isprintable() and len(str(error.value)) <= 200


def test_a_closed_port_is_not_healthy():
    with reserved_port() as port:
        assert not is_healthy(LOOPBACK, port)


def test_an_invalid_header_is_not_quoted():
    with socket.create_server((LOOPBACK, 0)) as listener, pytest.raises(NoResponseError) as error:
        http_request(LOOPBACK, listener.getsockname()[1], "/", timeout=5, headers={"Authorization": "sk-secret\n"})
    assert "sk-secret" not in str(error.value)


def test_tls_is_verified_against_ssl_cert_file(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        skip_or_fail("needs openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, "-subj", "/CN=test", "-addext", f"subjectAltName=IP:{LOOPBACK}"], check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with serving(OK, tls=context) as server:
        with pytest.raises(NoResponseError, match="CERTIFICATE_VERIFY_FAILED"):
            http_request(LOOPBACK, server.server_port, "/", timeout=30, tls=True)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert http_request(LOOPBACK, server.server_port, "/", timeout=30, tls=True) == (200, b"")
