"""The gateway's own errors, formatted for the API that the caller uses."""

import math
from typing import Any, Literal

import msgspec

from serving.errors import PatchbayError

Dialect = Literal["openai", "responses", "anthropic"]
Headers = list[tuple[bytes, bytes]]

CLIENT_LEFT = 499

_SHARED_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _SHARED_TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(PatchbayError):
    """Ends a request with an HTTP error, or with a final error event if its stream has started."""

    def __init__(self, status: int, code: str, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after

    def headers(self) -> Headers:
        headers = [(b"content-type", b"application/json")]
        if self.retry_after is not None:
            headers.append((b"retry-after", b"%d" % max(1, math.ceil(self.retry_after))))
        if self.code == "budget_exceeded":
            headers.append((b"x-should-retry", b"false"))  # The openai and anthropic clients would try twice more.
        if self.status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        if self.status == 408:
            headers.append((b"connection", b"close"))
        return headers

    def body(self, dialect: Dialect) -> bytes:
        return msgspec.json.encode(self._document(dialect))

    def event(self, dialect: Dialect) -> bytes:
        document = self._document(dialect)
        if dialect == "responses":
            # The Responses API defines the flat fields; the openai client raises only on the nested ones.
            document = {**document["error"], "type": "error", **document}
        name = b"" if dialect == "openai" else b"event: error\n"
        return b"%bdata: %b\n\n" % (name, msgspec.json.encode(document))

    def message(self) -> str:
        """Returns the Realtime API's error event, for a WebSocket."""
        return msgspec.json.encode({"type": "error", **self._document("openai")}).decode()

    def _document(self, dialect: Dialect) -> dict[str, Any]:
        if dialect == "anthropic":
            kind = _ANTHROPIC_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        kind = _SHARED_TYPES.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}


class ThreadUnsupportedError(ApiError):
    """Anthropic's SDK recognizes this error, and then sends the whole conversation in each request."""

    def __init__(self) -> None:
        super().__init__(400, "thread_unsupported_request", "'thread' is not supported. Send the whole conversation.")

    def _document(self, dialect: Dialect) -> dict[str, Any]:
        document = super()._document(dialect)
        document["error"]["details"] = {"error_code": self.code}
        return document


def client_left() -> ApiError:
    return ApiError(CLIENT_LEFT, "client_left", "The client closed the connection.")


def out_of_descriptors() -> ApiError:
    return ApiError(503, "overloaded", "The gateway has run out of file descriptors.", retry_after=1)


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The gateway is shutting down. Send the request again.", retry_after=1)
