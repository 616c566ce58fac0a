"""Meters one HTTP request or WebSocket session, from its headers until its counts are final."""

import asyncio
import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.plugins.metering.errors import error_event, send_error
from serving.plugins.metering.meter import Meter

logger = logging.getLogger("vllm.patchbay")

cache_scope: ContextVar[str] = ContextVar("cache_scope", default="")
current_request: ContextVar["MeteredRequest | None"] = ContextVar("current_exchange", default=None)


class MeteredRequest:
    def __init__(self, scope: Scope, receive: Receive, send: Send, meter: Meter, on_final: Callable[[], None]) -> None:
        self.scope, self.meter = scope, meter
        self.background: asyncio.Task[Any] | None = None
        """The task of a background response, which outlives the connection."""
        self._receive, self._send, self._on_final = receive, send, on_final
        self._disconnect: asyncio.Task[Message] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._started = self._has_length = self._rejected = False

    async def run(self, app: ASGIApp) -> None:
        try:
            if self.scope["type"] == "websocket":
                await app(self.scope, self._receive, self._send)
            else:
                await self._run_http(app)
        finally:
            if self._disconnect:
                self._disconnect.cancel()
            if self.background:
                self.background.add_done_callback(lambda _: self._close())
            else:
                await asyncio.shield(self._close())

    async def _run_http(self, app: ASGIApp) -> None:
        try:
            await app(self.scope, self._receive_watched, self._send_counted)
        except Exception:
            if not self.meter.limit_error:
                raise
            await self._reject(self.meter.limit_error)

    async def _receive_watched(self) -> Message:
        if self._disconnect:
            return await asyncio.shield(self._disconnect)
        message = await self._receive()
        if not message.get("more_body"):
            self._disconnect = asyncio.create_task(self._abort_on_disconnect())
        return message

    async def _abort_on_disconnect(self) -> Message:
        """Abort on disconnect.

        Some routes never check for one, and a stream's own abort can wait for garbage collection.
        """
        message = await self._receive()
        if not self.background:
            self._close()
        return message

    async def _send_counted(self, message: Message) -> None:
        if self._rejected:
            return
        if self.meter.limit_error and not self._has_length:
            # Each of vLLM's routes reports the error in its own way, some as a 500.
            await self._reject(self.meter.limit_error)
        elif self._started:
            await self._send(message)
        else:
            await self._start(message)

    async def _start(self, message: Message) -> None:
        self._started = True
        headers = list(message.get("headers", ()))
        self._has_length = any(name == b"content-length" for name, _ in headers)
        if self._has_length and not self.background:
            await asyncio.shield(self._close())
            counts = self.meter.prompt_tokens, self.meter.output_tokens, self.meter.cached_tokens
            message["headers"] = [*headers, (b"x-patchbay-usage", b"%d,%d,%d" % counts)]
        await self._send(message)

    async def _reject(self, reason: str) -> None:
        if self._rejected or self._has_length:
            return
        self._rejected = True
        await asyncio.shield(self._close())
        if self._started:
            event = error_event(self.scope["path"], 429, "budget_exceeded", reason)
            await self._send({"type": "http.response.body", "body": event})
            return

        async def send(message: Message) -> None:
            await (self._send(message) if self._started else self._start(message))

        await send_error(self.scope, self._receive, send, 429, "budget_exceeded", reason)

    def _close(self) -> asyncio.Task[None]:
        self._closing = self._closing or asyncio.create_task(self._abort())
        return self._closing

    async def _abort(self) -> None:
        self.meter.closed = True
        try:
            await self.abort_running()
        finally:
            self._on_final()

    async def abort_running(self) -> None:
        try:
            if request_ids := self.meter.release():
                await self.scope["app"].state.engine_client.abort(request_ids, internal=True)
        except Exception:
            logger.exception("The rest of a request could not be aborted.")
