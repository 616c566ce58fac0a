"""The one blocking HTTP client, for engines and gateways. It uses no proxy and follows no redirect."""

import contextlib
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from serving.errors import EngineError


class NoResponseError(EngineError):
    """No HTTP reply came."""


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
    """The status and the body of a GET, or of a POST of `json`. The body is cut at `max_bytes`."""
    method, kind = ("GET", {}) if json is None else ("POST", {"Content-Type": "application/json"})
    with contextlib.closing((HTTPSConnection if tls else HTTPConnection)(host, port, timeout=timeout)) as connection:
        try:
            connection.request(method, path, json, {**kind, **(headers or {})})
            reply = connection.getresponse()
            return reply.status, reply.read(max_bytes)
        except OSError as error:
            raise NoResponseError(str(error)) from None
        except HTTPException as error:
            # It may quote the server's bytes.
            raise NoResponseError(repr(error)[:200]) from None


def try_get(host: str, port: int, path: str, headers: Mapping[str, str] | None = None) -> bytes | None:
    """The body, if it comes soon and with a 200."""
    try:
        status, body = http_request(host, port, path, timeout=2, headers=headers)
    except NoResponseError:
        return None
    return body if status == 200 else None
