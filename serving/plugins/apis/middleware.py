"""Routes each request of the three APIs through its checks."""

import json
import re
from collections.abc import Callable
from contextvars import ContextVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.plugins.apis.chat import adapt_chat
from serving.plugins.apis.conversations import Conversations
from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import Json, RequestError
from serving.plugins.apis.forwarding import call, forward
from serving.plugins.apis.messages import adapt_messages
from serving.plugins.metering.access import route_path
from serving.plugins.metering.errors import send_error

context_length: ContextVar[int | None] = ContextVar("context_length", default=None)
"""Set for a request whose prompt must leave room for output."""

# A counted prompt lacks what the template adds for `output_config`.
_UNCOUNTED_TOKENS = 64
_RESPONSES, _MESSAGES, _COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
_STORED = re.compile(r"/v1/responses/([^/]+)")
_ADAPTERS = {
    "/v1/chat/completions": adapt_chat,
    _MESSAGES: adapt_messages,
    _COUNT: adapt_messages,
}


def _parse(raw: bytes) -> Json | None:
    """Returns None for a body that vLLM will reject."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


class ApiMiddleware:
    def __init__(self, app: ASGIApp, features: Callable[[], EngineFeatures], api_servers: int = 1) -> None:
        self.app = app
        self._features = features
        self._conversations = Conversations(app, api_servers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and self._conversations.peers:
            await self._conversations.peers.listen()
        context_length.set(None)
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        method, path = scope["method"], route_path(scope)
        try:
            if method == "POST" and (path == _RESPONSES or path in _ADAPTERS):
                await self._post(path, scope, receive, send)
            elif method == "GET" and (stored := _STORED.fullmatch(path)):
                await self._conversations.retrieve(stored[1], scope, receive, send)
            else:
                await self.app(scope, receive, send)
        except RequestError as error:
            await send_error(scope, receive, send, error.status, error.code, str(error), error.param)

    async def _post(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            raw = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        features = self._features()
        context_length.set(None if path == _COUNT else features.context_length)
        if (body := _parse(raw)) is not None:
            if path == _RESPONSES:
                await self._conversations.create(body, features, scope, receive, send)
                return
            if _ADAPTERS[path](body, features):
                raw = json.dumps(body).encode()
            if path == _MESSAGES and features.reserves_output and await self._fit_output(body, raw, scope):
                raw = json.dumps(body).encode()
        del body
        await forward(self.app, raw, scope, receive, send)

    async def _fit_output(self, body: Json, raw: bytes, scope: Scope) -> bool:
        """Lower `max_tokens` to the room that the prompt leaves. Returns whether the body may have changed."""
        limit, context = body.get("max_tokens"), context_length.get()
        if not context or not isinstance(limit, int) or len(raw) + limit < context // 2:
            return False
        counted = await call(self.app, scope, "POST", _COUNT, raw)
        if "input_tokens" not in counted:
            if "maximum context length" in (message := counted["error"]["message"]):
                raise RequestError("messages", message, "context_length_exceeded")
            return False  # The request itself will report any other error.
        body["max_tokens"] = min(limit, max(context - counted["input_tokens"] - _UNCOUNTED_TOKENS, 1))
        return True
