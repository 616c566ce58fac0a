"""POST /v1/realtime/client_secrets, which the gateway answers itself."""

from time import time
from typing import Annotated, Any, Literal

import msgspec

from serving.gateway.accounts.callers import Keyring
from serving.gateway.accounts.client_secrets import ClientSecrets
from serving.gateway.api.errors import ApiError
from serving.gateway.fleet.registry import Fleet
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.sinks import ResponseSink

_MAX_BODY_BYTES = 64 * 1024
# A browser sends the token in a header, and proxies commonly allow 8 KiB for one.
_MAX_TOKEN_LENGTH = 8000
_HEADER_LINES = b"content-type: application/json\r\ncache-control: no-store\r\n"


class _Expiry(msgspec.Struct, forbid_unknown_fields=True):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, msgspec.Meta(ge=10, le=7200)] = 600


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    expires_after: _Expiry | None = None
    session: dict[str, Any] | None = None


def _too_large() -> ApiError:
    message = "The session's settings do not fit in a client secret. Send the longest with session.update instead."
    return ApiError(413, "request_too_large", message)


def _parse(raw: bytearray) -> _Body:
    if len(raw) > _MAX_BODY_BYTES:
        raise _too_large()
    try:
        return msgspec.json.decode(raw or b"{}", type=_Body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_request", f"The body is not valid: {str(error)[:200]}.") from None


class ClientSecretRoute:
    def __init__(self, secrets: ClientSecrets, keyring: Keyring, fleet: Fleet) -> None:
        self._secrets, self._keyring, self._fleet = secrets, keyring, fleet

    async def serve(self, request: RequestContext, sink: ResponseSink) -> None:
        assert request.body
        assert request.caller
        digest = self._keyring.digest_in(request.headers)
        try:
            raw = await request.body.fetch()
            try:
                body = _parse(raw)
            finally:
                request.body.parsed()
        finally:
            request.body.discard()
        session = {"type": "realtime"} | (body.session or {})
        if session["type"] != "realtime":
            raise ApiError(400, "unsupported_value", "'session.type' must be 'realtime'.")
        if (model := session.get("model")) is not None:
            if not isinstance(model, str):
                raise ApiError(400, "invalid_request", "'session.model' must be a string.")
            request.model = self._fleet.find(model, request.caller).name
        expires_at = int(time()) + (body.expires_after or _Expiry()).seconds
        if len(token := self._secrets.issue(digest, expires_at, session)) > _MAX_TOKEN_LENGTH:
            raise _too_large()
        shown = session | {"object": "realtime.session"}
        sink.send(200, _HEADER_LINES, msgspec.json.encode({"value": token, "expires_at": expires_at, "session": shown}))
