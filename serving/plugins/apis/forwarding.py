"""Calls vLLM's ASGI app on behalf of a request whose body has been read."""

import asyncio
import json

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.plugins.apis.fields import Json
from serving.plugins.metering.request import current_request


async def forward(app: ASGIApp, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    MutableHeaders(scope=scope)["content-length"] = str(len(body))
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    await app(scope, replay, send)


async def call(app: ASGIApp, scope: Scope, method: str, path: str, body: bytes = b"") -> Json:
    """Call another route with this request's headers, outside its token count. Returns the response's body."""
    response = bytearray()

    async def collect(message: Message) -> None:
        response.extend(message.get("body", b""))

    inner = {**scope, "method": method, "path": path, "query_string": b""}
    token = current_request.set(None)
    try:
        await forward(app, body, inner, asyncio.Future, collect)  # It never reports a disconnect.
    finally:
        current_request.reset(token)
    document: Json = json.loads(response)
    return document
