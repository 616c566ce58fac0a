"""Authenticates requests to an engine. vLLM itself checks its API key only under /v1 and a few other prefixes."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.plugins.metering.errors import send_error

_PUBLIC_PATHS = ("/health", "/ping", "/metrics")
_ENGINE_HEADER = (b"x-patchbay-engine", b"1")


def route_path(scope: Scope) -> str:
    path: str = scope["path"]
    return path.removeprefix((scope.get("root_path") or "").rstrip("/"))


class AccessMiddleware:
    """Requires the API key, or rejects cross-origin requests if there is none.

    Adds `x-patchbay-engine` to responses.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], origins: Sequence[str]) -> None:
        self.app = app
        self._keys = [key.encode() for key in keys]
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
            return

        async def send_with_header(message: Message) -> None:
            if message["type"] in ("http.response.start", "websocket.accept", "websocket.http.response.start"):
                message["headers"] = [*(message.get("headers") or ()), _ENGINE_HEADER]
            await send(message)

        headers = Headers(scope=scope)
        if self._keys and not self._has_key(headers) and not self._needs_no_key(scope, headers):
            await send_error(scope, receive, send_with_header, 401, "invalid_api_key", "This engine needs its API key.")
        elif not self._keys and self._is_disallowed_origin(headers):
            message = "This engine takes no requests from other sites. --allowed-origins lists exceptions."
            await send_error(scope, receive, send_with_header, 403, "origin_not_allowed", message)
        else:
            await self.app(scope, receive, send_with_header)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, given = headers.get("authorization", "").encode("latin-1").partition(b" ")
        return scheme.lower() == b"bearer" and any(hmac.compare_digest(given, key) for key in self._keys)

    def _needs_no_key(self, scope: Scope, headers: Headers) -> bool:
        if scope.get("method") == "OPTIONS":
            # A browser sends no key with a preflight, which vLLM's CORS middleware answers before any route.
            return (
                "origin" in headers
                and "access-control-request-method" in headers
                and not self._is_disallowed_origin(headers)
            )
        return scope.get("method") == "GET" and route_path(scope) in _PUBLIC_PATHS

    def _is_disallowed_origin(self, headers: Headers) -> bool:
        origin = headers.get("origin")
        if origin is None or origin in self._origins or "*" in self._origins:
            return False
        return origin.partition("://")[2].lower() != headers.get("host", "").lower()
