"""Adapts ASGI HTTP requests to the dispatcher."""

import asyncio
import logging
from collections.abc import Awaitable

from starlette.types import Receive, Scope, Send

from serving.gateway.accounts.callers import Caller, Keyring
from serving.gateway.api.errors import CLIENT_LEFT, ApiError, shutting_down
from serving.gateway.api.routes import CLIENT_SECRETS, find_route
from serving.gateway.config.schema import GatewayConfig
from serving.gateway.relay.buffers import BufferBudget, BufferedBody
from serving.gateway.relay.dispatch import Dispatcher
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.sessions.client_secret_route import ClientSecretRoute
from serving.gateway.relay.sinks import ResponseSink
from serving.gateway.wire.client_connection import ClientConnection
from serving.gateway.wire.cycle import cycle_of, header_lines, header_pairs
from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import SsePassthrough
from serving.gateway.wire.upstream_connection import UpstreamConnection


def request_from(scope: Scope) -> RequestContext:
    return RequestContext(scope["path"], scope["query_string"], scope["headers"])


class HttpRelay:
    """The ASGI application for the routes that are proxied to engines."""

    def __init__(
        self, dispatcher: Dispatcher, keyring: Keyring, buffers: BufferBudget, client_secrets: ClientSecretRoute
    ) -> None:
        self._client_secrets = client_secrets
        self._dispatcher = dispatcher
        self._keyring = keyring
        self._buffers = buffers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, connection, dispatcher = request_from(scope), scope["state"]["connection"], self._dispatcher
        client = _AsgiResponseSink(request, connection, send)
        try:
            try:
                connection.begin_request()
                route, request.response_id = find_route(scope["method"], request.path)
                request.route = route
                request.caller = caller = self._keyring.authenticate(request.headers)
                if route.body:
                    request.body = _AsgiBody(
                        self._buffers, caller, request, connection, receive, dispatcher.fleet.config
                    )
                if route is CLIENT_SECRETS:
                    await self._client_secrets.serve(request, client)
                else:
                    await dispatcher.dispatch(request, client)
            finally:
                request.body = None
                connection.end_request()
        except ApiError as error:
            client.send_error(error)
        except asyncio.CancelledError:
            # If the connection did not cancel the request, the server did, because the drain timeout expired.
            client.send_error(connection.interruption or shutting_down())
        except Exception:
            logging.exception("Request %s failed", request.id.decode())
            client.send_error(ApiError(500, "internal_error", "The gateway failed. Its log has the cause."))
        connection.interruption = None
        dispatcher.record(request)
        await client.finish()


class _AsgiBody(BufferedBody):
    __slots__ = ("_source",)

    def __init__(
        self,
        buffers: BufferBudget,
        caller: Caller,
        request: RequestContext,
        connection: ClientConnection,
        receive: Receive,
        config: GatewayConfig,
    ) -> None:
        super().__init__(buffers, caller)
        self._source = request.headers, connection, receive, config

    def fetch(self) -> Awaitable[bytearray]:
        return self.read(*self._source)


class _AsgiResponseSink(ResponseSink):
    """Writes a response to an ASGI client.

    A buffered response is sent by `finish`, after the request has released its slots, because sending can block on a
    slow client.
    """

    __slots__ = ("_buffered", "_connection", "_events", "_request", "_send", "_streaming")

    def __init__(self, request: RequestContext, connection: ClientConnection, send: Send) -> None:
        self._request = request
        self._connection = connection
        self._send = send
        self._buffered: tuple[int, bytes, bytes] | None = None
        self._events: EventStream | None = None
        self._streaming = False

    def send(self, status: int, lines: bytes, body: bytes) -> None:
        self._buffered = status, lines, body
        if not self._request.error:
            self._request.status = status

    async def begin(self, status: int, lines: bytes, first: bytes, events: EventStream | None) -> None:
        lines += self._request.response_header_lines()
        if not ((cycle := cycle_of(self._send)) and cycle.begin_chunks(status, lines, first)):
            await self._send({"type": "http.response.start", "status": status, "headers": header_pairs(lines)})
            self._connection.write_chunk(first)
        self._request.status, self._events, self._streaming = status, events, True

    def write(self, data: bytes) -> None:
        if self._streaming:
            self._connection.write_chunk(data)

    def attach(self, upstream: UpstreamConnection | None) -> None:
        if upstream:
            self._connection.attach_upstream(upstream)
        else:
            self._connection.detach_upstream()

    def passthrough(self, events: EventStream) -> SsePassthrough:
        return self._connection.passthrough(events)

    def send_error(self, error: ApiError) -> None:
        request, events = self._request, self._events
        last_event = request.route and request.route.last_event
        # The response is complete. Clients often disconnect as soon as they have read a stream's last event.
        if self._buffered or (events and last_event and events.has_ended(last_event)):
            return
        if error.status == CLIENT_LEFT or (self._streaming and not events):
            # An audio stream cannot carry an error, so a truncated connection is the only way to signal one.
            self._connection.close_gracefully()
            self._streaming = False
        elif self._streaming:
            self.write(error.event(request.dialect))
        else:
            self._buffered = error.status, header_lines(error.headers()), error.body(request.dialect)
        request.status, request.error = error.status, error.code

    async def finish(self) -> None:
        if self._streaming:
            await self._send({"type": "http.response.body"})
        elif self._buffered:
            status, lines, body = self._buffered
            lines += self._request.response_header_lines()
            if (
                status != 200
                or (cycle := cycle_of(self._send)) is None
                or not cycle.schedule_response(200, lines, body)
            ):
                headers = [*header_pairs(lines), (b"content-length", b"%d" % len(body))]
                await self._send({"type": "http.response.start", "status": status, "headers": headers})
                await self._send({"type": "http.response.body", "body": body})
