"""The blocking HTTP client for engines and gateways. It ignores proxy variables and follows no redirects."""

import contextlib
import ssl
from collections.abc import Iterator, Mapping

import httpx2

from serving.errors import EngineError

_PROBE_TIMEOUT_SECONDS = 2


class NoResponseError(EngineError):
    """The connection failed or timed out, or the response was not valid HTTP."""


@contextlib.contextmanager
def http_stream(
    host: str,
    port: int,
    path: str,
    *,
    timeout: float,
    headers: Mapping[str, str] | None = None,
    json: bytes | None = None,
    tls: bool = False,
) -> Iterator[httpx2.Response]:
    """Send a GET, or a POST of `json`, and yield the response before its body is read.

    `timeout` applies to each read. A failure while the caller reads the body also raises NoResponseError.
    """
    method, content_type = ("GET", {}) if json is None else ("POST", {"Content-Type": "application/json"})
    all_headers = httpx2.Headers({"Accept-Encoding": "identity", **content_type, **(headers or {})}, encoding="latin-1")
    # Loading the CA certificates takes longer than a health check, so plain HTTP skips it.
    verify = ssl.create_default_context() if tls else False
    try:
        url = httpx2.URL(scheme="https" if tls else "http", host=host, port=port, raw_path=path.encode())
        with (
            httpx2.Client(trust_env=False, verify=verify, timeout=timeout) as client,
            client.stream(method, url, content=json, headers=all_headers) as response,
        ):
            yield response
    except httpx2.LocalProtocolError:
        # Its message would quote the header, which may hold an API key.
        raise NoResponseError("a request header has a character that HTTP does not allow") from None
    except httpx2.RemoteProtocolError as error:
        # Its message may quote the server's bytes.
        raise NoResponseError(repr(error)[:200]) from None
    except (httpx2.RequestError, httpx2.InvalidURL) as error:
        raise NoResponseError(str(error)) from None


def http_request(
    host: str,
    port: int,
    path: str,
    *,
    timeout: float,
    headers: Mapping[str, str] | None = None,
    json: bytes | None = None,
    tls: bool = False,
    max_bytes: int | None = None,
) -> tuple[int, bytes]:
    """Return the status and body of a GET, or of a POST of `json`. The body is truncated at `max_bytes`."""
    with http_stream(host, port, path, timeout=timeout, headers=headers, json=json, tls=tls) as response:
        body = bytearray()
        # Raw, so that a compressed body cannot expand past the limit.
        for chunk in response.iter_raw():
            body += chunk
            if max_bytes is not None and len(body) >= max_bytes:
                break
        return response.status_code, bytes(body[:max_bytes])


def try_get(host: str, port: int, path: str, headers: Mapping[str, str] | None = None) -> bytes | None:
    """Return the body of a 200 response, or None for any other status, a failure or a short timeout."""
    try:
        status, body = http_request(host, port, path, timeout=_PROBE_TIMEOUT_SECONDS, headers=headers)
    except NoResponseError:
        return None
    return body if status == 200 else None
