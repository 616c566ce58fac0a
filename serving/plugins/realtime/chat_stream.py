"""Sends a session's chat requests to the engine's own app."""

import asyncio
import json
import re
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Scope

from serving.plugins.apis.fields import Json, RequestError
from serving.plugins.apis.forwarding import forward
from serving.plugins.metering.request import current_request

_DATA = b"data: "
_OVERLONG = re.compile("maximum (context|model) length|exceeds the max_model_len")


def _request_error(document: Json, status: int) -> RequestError:
    error = document["error"]
    message, code = error["message"], "server_error" if status >= 500 else "invalid_request_error"
    if (metered := current_request.get()) and metered.meter.limit_error:
        message, code, status = metered.meter.limit_error, "budget_exceeded", 429
    elif _OVERLONG.search(message):
        code = "context_length_exceeded"
    return RequestError(error.get("param") or "", message, code, status)


class ChatStream:
    def __init__(self, app: ASGIApp, session: Scope) -> None:
        self._app = app
        self._headers = [field for field in session["headers"] if field[0] in (b"host", b"authorization")]
        path = session["path"].removesuffix("realtime") + "chat/completions"
        self._scope = {**session, "type": "http", "scheme": "http", "method": "POST", "path": path, "query_string": b""}

    async def __call__(self, body: Json, on_chunk: Callable[[Json], None]) -> None:
        """Raises `RequestError` for the engine's error, before or in the stream."""
        status, pending, errors = 0, bytearray(), []

        async def send(message: Message) -> None:
            nonlocal status, pending
            status = message.get("status", status)
            pending += message.get("body", b"")
            if status != 200:
                return
            *events, pending = pending.split(b"\n\n")
            for chunk in (json.loads(event[len(_DATA) :]) for event in events if event.startswith(_DATA + b"{")):
                if "error" in chunk:
                    errors.append(chunk)
                else:
                    on_chunk(chunk)

        scope = self._scope | {"headers": [*self._headers, (b"content-type", b"application/json")]}
        try:
            await forward(self._app, json.dumps(body).encode(), scope, asyncio.Future, send)
        finally:
            if metered := current_request.get():
                await asyncio.shield(metered.abort_running())
        if status != 200:
            raise _request_error(json.loads(pending), status)
        if errors:
            code = errors[0]["error"].get("code")
            raise _request_error(errors[0], code if isinstance(code, int) else 500)
