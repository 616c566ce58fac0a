"""Routes each request of the three APIs through its checks."""

import contextlib
import json
import re
from collections.abc import Callable
from contextvars import ContextVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.plugins.apis import speech_scoring
from serving.plugins.apis.chat import adapt_chat
from serving.plugins.apis.conversations import Conversations
from serving.plugins.apis.features import EngineFeatures
from serving.plugins.apis.fields import Json, RequestError
from serving.plugins.apis.forwarding import forward
from serving.plugins.apis.messages import adapt_messages
from serving.plugins.apis.speech import adapt_speech
from serving.plugins.apis.speech_editor import SpeechEditor
from serving.plugins.metering.access import route_path
from serving.plugins.metering.errors import send_error

context_length: ContextVar[int | None] = ContextVar("context_length", default=None)
"""Set for a request whose prompt must leave room for output."""

_RESPONSES, _MESSAGES, _COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
_STORED = re.compile(r"/v1/responses/([^/]+)")
_CHAT = "/v1/chat/completions"
_ADAPTERS = {
    _CHAT: adapt_chat,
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
        async with contextlib.AsyncExitStack() as stack:
            if (body := _parse(raw)) is not None:
                if path == _RESPONSES:
                    await self._conversations.create(body, features, scope, receive, send)
                    return
                speaks = path == _CHAT and features.voices is not None
                if speaks and (speech := adapt_speech(body, features.voices or ())):
                    send = editor = SpeechEditor(send, speech)
                    if speech_scoring.FIELD in body:
                        forcing = speech_scoring.forcing_speech(body, scope["app"].state.engine_client)
                        editor.extra_audio_fields = await stack.enter_async_context(forcing)
                if _ADAPTERS[path](body, features) or speaks:
                    raw = json.dumps(body).encode()
            del body
            await forward(self.app, raw, scope, receive, send)
