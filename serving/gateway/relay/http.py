"""The client's side of an HTTP request, on ASGI."""

import asyncio
import logging
from collections.abc import Awaitable

from starlette.types import Receive, Scope, Send

from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.api.errors import CLIENT_LEFT, ApiError, shutting_down
from serving.gateway.api.routes import find_route
from serving.gateway.config.schema import GatewayConfig
from serving.gateway.relay.buffers import BufferBudget, Upload
from serving.gateway.relay.dispatch import Dispatcher
from serving.gateway.relay.request import Request
from serving.gateway.relay.sinks import ReplySink
from serving.gateway.wire.client_connection import Link
from serving.gateway.wire.cycle import cycle_behind, header_lines, header_pairs
from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import Shortcut
from serving.gateway.wire.upstream_connection import UpstreamConnection


def request_from(scope: Scope) -> Request:
    return Request(scope["path"], scope["query_string"], scope["headers"])


class HttpRelay:
    """The ASGI application for engines' routes."""

    def __init__(self, dispatcher: Dispatcher, keyring: Keyring, buffers: BufferBudget) -> None:
        self._dispatcher = dispatcher
        self._keyring = keyring
        self._buffers = buffers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, link, dispatcher = request_from(scope), scope["state"]["link"], self._dispatcher
        client = _Client(request, link, send)
        try:
            try:
                link.begin_request()
                route, request.response_id = find_route(scope["method"], request.path)
                request.route = route
                request.caller = caller = self._keyring.authenticate(request.headers)
                if route.body:
                    request.body = _Body(self._buffers, caller, request, link, receive, dispatcher.fleet.config)
                await dispatcher.dispatch(request, client)
            finally:
                request.body = None
                link.end_request()
        except ApiError as refusal:
            client.refuse(refusal)
        except asyncio.CancelledError:
            # Besides the link, only the server cancels a request, when the time to drain is up.
            client.refuse(link.interruption or shutting_down())
        except Exception:
            logging.exception("Request %s failed", request.id.decode())
            client.refuse(ApiError(500, "internal_error", "The gateway failed. Its log has the cause."))
        link.interruption = None
        dispatcher.record(request)
        await client.finish()


class _Body(Upload):
    __slots__ = ("_source",)

    def __init__(
        self,
        buffers: BufferBudget,
        caller: Caller,
        request: Request,
        link: Link,
        receive: Receive,
        config: GatewayConfig,
    ) -> None:
        super().__init__(buffers, caller)
        self._source = request.headers, link, receive, config

    def fetch(self) -> Awaitable[bytearray]:
        return self.read(*self._source)


class _Client(ReplySink):
    """A whole reply waits for `finish`. That may wait for the client, so the request has given up its place by then."""

    __slots__ = ("_events", "_link", "_request", "_send", "_streaming", "_whole")

    def __init__(self, request: Request, link: Link, send: Send) -> None:
        self._request = request
        self._link = link
        self._send = send
        self._whole: tuple[int, bytes, bytes] | None = None
        self._events: EventStream | None = None
        self._streaming = False

    def send(self, status: int, lines: bytes, body: bytes) -> None:
        self._whole = status, lines, body
        if not self._request.error:
            self._request.status = status

    async def begin(self, status: int, lines: bytes, first: bytes, events: EventStream | None) -> None:
        lines += self._request.reply_lines()
        if not ((cycle := cycle_behind(self._send)) and cycle.begin_chunks(status, lines, first)):
            await self._send({"type": "http.response.start", "status": status, "headers": header_pairs(lines)})
            self._link.write_chunk(first)
        self._request.status, self._events, self._streaming = status, events, True

    def write(self, data: bytes) -> None:
        if self._streaming:
            self._link.write_chunk(data)

    def attach(self, upstream: UpstreamConnection | None) -> None:
        if upstream:
            self._link.draw_from(upstream)
        else:
            self._link.stop_drawing()

    def shortcut(self, events: EventStream) -> Shortcut:
        return self._link.shortcut(events)

    def refuse(self, refusal: ApiError) -> None:
        request, events = self._request, self._events
        last_event = request.route and request.route.last_event
        # The reply is complete. Clients hang up as soon as they have read a stream's last event.
        if self._whole or (events and last_event and events.has_ended(last_event)):
            return
        if refusal.status == CLIENT_LEFT or (self._streaming and not events):
            # Audio has no way to carry an error. A connection that breaks off is how the client can tell.
            self._link.hang_up()
            self._streaming = False
        elif self._streaming:
            self.write(refusal.event(request.dialect))
        else:
            self._whole = refusal.status, header_lines(refusal.headers()), refusal.body(request.dialect)
        request.status, request.error = refusal.status, refusal.code

    async def finish(self) -> None:
        if self._streaming:
            await self._send({"type": "http.response.body"})
        elif self._whole:
            status, lines, body = self._whole
            lines += self._request.reply_lines()
            if status != 200 or (cycle := cycle_behind(self._send)) is None or not cycle.post_reply(200, lines, body):
                headers = [*header_pairs(lines), (b"content-length", b"%d" % len(body))]
                await self._send({"type": "http.response.start", "status": status, "headers": headers})
                await self._send({"type": "http.response.body", "body": body})
