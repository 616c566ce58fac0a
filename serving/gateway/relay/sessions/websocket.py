"""Adapts ASGI WebSocket sessions to the dispatcher."""

import asyncio
import contextlib
import json
from urllib.parse import urlencode

from starlette.types import Message, Receive, Scope, Send
from websockets.frames import CloseCode

from serving.gateway.accounts.callers import Caller, Keyring, offered_secrets
from serving.gateway.accounts.client_secrets import ClientSecrets, Grant
from serving.gateway.api.errors import ApiError, shutting_down
from serving.gateway.api.routes import REALTIME, WEBSOCKETS, unknown_route
from serving.gateway.config.schema import Limits
from serving.gateway.relay.buffers import BufferBudget
from serving.gateway.relay.dispatch import Dispatcher
from serving.gateway.relay.http import request_from
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.sinks import WebSocketSink

# A browser cannot set a WebSocket's headers, so OpenAI's clients offer the key as a subprotocol.
_KEY_PROTOCOL = "openai-insecure-api-key."
_CLOSE_CODES = {"shutting_down": CloseCode.SERVICE_RESTART, "engine_failed": CloseCode.INTERNAL_ERROR}


class WebSocketRelay:
    """The ASGI application for WebSocket routes."""

    def __init__(self, dispatcher: Dispatcher, keyring: Keyring, buffers: BufferBudget, secrets: ClientSecrets) -> None:
        self._secrets = secrets
        self._dispatcher = dispatcher
        self._keyring = keyring
        self._buffers = buffers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["connection"].detach()
        request = request_from(scope)
        client = _AsgiWebSocketSink(request, scope["subprotocols"], receive, send, self._keyring, self._secrets)
        await receive()
        try:
            with contextlib.suppress(OSError):  # uvicorn raises it when the client has disconnected
                await self._serve(request, client, scope)
        finally:
            if not client.accepted and not request.attempts:
                scope["state"]["connection"].drop()
            self._dispatcher.record(request)

    async def _serve(self, request: RequestContext, client: "_AsgiWebSocketSink", scope: Scope) -> None:
        try:
            if (route := WEBSOCKETS.get(request.path)) is None:
                raise unknown_route(request.path)
            request.route = route
            if route is REALTIME:
                client.redeem_client_secret()
            request.caller = caller = client.identify()
            client.buffered = _SessionBuffer(self._buffers, caller, self._dispatcher.fleet.config.limits)
            scope["state"]["charge"] = client.buffered.charge
            try:
                await self._dispatcher.dispatch(request, client)
            finally:
                del scope["state"]["charge"]
                client.buffered.release(client.buffered.size)
        except ApiError as error:
            await client.send_error(error)
        except asyncio.CancelledError:
            await client.send_error(shutting_down())
        else:
            await client.finish()


class _SessionBuffer:
    """The bytes that a session has read and not yet passed to its engine."""

    def __init__(self, buffers: BufferBudget, caller: Caller, limits: Limits) -> None:
        self._buffers, self._caller, self._limits = buffers, caller, limits
        self.size = 0

    def charge(self, size: int) -> None:
        self._buffers.charge(self._caller, size, self._limits, received=self.size)
        self.size += size

    def release(self, size: int) -> None:
        self._buffers.release(self._caller, size)
        self.size -= size


class _AsgiWebSocketSink(WebSocketSink):
    buffered: _SessionBuffer

    def __init__(
        self,
        request: RequestContext,
        protocols: list[str],
        receive: Receive,
        send: Send,
        keyring: Keyring,
        secrets: ClientSecrets,
    ) -> None:
        self._request = request
        self._protocols = protocols
        self._receive = receive
        self._send = send
        self._keyring = keyring
        self._secrets = secrets
        self._offered = [
            each.removeprefix(_KEY_PROTOCOL).encode() for each in protocols if each.startswith(_KEY_PROTOCOL)
        ]
        self._grant: Grant | None = None
        self._first_message: str | None = None
        self._forwarded_bytes = 0
        self._close_message: Message = {"type": "websocket.close"}
        self.accepted = False

    def identify(self) -> Caller:
        if self._grant:
            return self._secrets.caller_of(self._grant)
        return self._keyring.authenticate(self._request.headers, self._offered)

    def redeem_client_secret(self) -> None:
        """If the client has one, it gives the session its model and first settings. A session may outlive it."""
        tokens = (*offered_secrets(self._request.headers), *self._offered[:1])
        if grant := next(filter(None, map(self._secrets.redeem, tokens)), None):
            self._grant, settings = grant, dict(grant.session)
            if model := settings.pop("model", None):
                self._request.query = urlencode({"model": model}).encode()
            if settings.keys() != {"type"}:
                self._first_message = json.dumps({"type": "session.update", "session": settings})

    async def accept(self) -> None:
        self._request.status, self.accepted = 101, True
        protocol = next((offer for offer in self._protocols if not offer.startswith(_KEY_PROTOCOL)), None)
        await self._send(
            {"type": "websocket.accept", "subprotocol": protocol, "headers": self._request.response_headers()}
        )

    async def send(self, message: str | bytes) -> None:
        await self._send({"type": "websocket.send", "text" if isinstance(message, str) else "bytes": message})

    async def receive(self) -> str | bytes | int:
        if first := self._first_message:
            self._first_message = None
            return first
        self.buffered.release(self._forwarded_bytes)
        message = await self._receive()
        self._forwarded_bytes = self.buffered.size
        if message["type"] != "websocket.receive":
            return int(message.get("code", 0))
        # A session can carry new requests indefinitely, so its key is checked again for each message.
        caller, model = self.identify(), self._request.model
        if not caller.may_use(model):
            raise ApiError(404, "model_not_found", f"This key may no longer use the model '{model}'.")
        caller.check_tokens()
        content: str | bytes = message["bytes"] if message.get("text") is None else message["text"]
        return content

    def close(self, code: int, reason: str) -> None:
        self._close_message.update(code=code, reason=reason)

    async def finish(self) -> None:
        await self._send(self._close_message)

    async def send_error(self, error: ApiError) -> None:
        request, send = self._request, self._send
        if self.accepted:
            await self.send(error.message())
            request.status, request.error = error.status, error.code
            await send({"type": "websocket.close", "code": _CLOSE_CODES.get(error.code, CloseCode.POLICY_VIOLATION)})
        else:
            request.status, request.error = error.status, error.code
            headers = error.headers() + request.response_headers()
            await send({"type": "websocket.http.response.start", "status": error.status, "headers": headers})
            await send({"type": "websocket.http.response.body", "body": error.body("openai")})
