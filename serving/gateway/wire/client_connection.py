"""A client's connection, with what ASGI lacks: timeouts, and disconnect callbacks that need no extra task."""

import asyncio
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, Protocol, cast
from urllib.parse import unquote

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from serving.gateway.api.errors import CLIENT_LEFT, ApiError, client_left
from serving.gateway.wire.cycle import RequestCycle, header_lines
from serving.gateway.wire.deadline import Deadline
from serving.gateway.wire.pacing import MAX_UNPACED_CHUNKS, PacedFlow
from serving.gateway.wire.runner import RequestRunner
from serving.gateway.wire.sse import EventStream
from serving.gateway.wire.sse_passthrough import SsePassthrough
from serving.gateway.wire.unauthenticated import UnauthenticatedConnections
from serving.gateway.wire.upstream_connection import UpstreamConnection

# Longer than the 60 s after which common load balancers drop an idle connection, so that they close first.
KEEP_ALIVE_SECONDS = 75
_MAX_HEAD_BYTES = 64 * 1024
_MAX_FIELDS = 256
_MAX_PIPELINED = 64
_FRAMING_BYTES = 128  # for each piece of a body: its size line and chunk extensions
_BUFFERING_BYTES = 4096
_TOO_LONG = "The request's headers are too long."


class ClientTimeouts(Protocol):
    """How many seconds a client may go without sending, and without reading."""

    @property
    def upload_stall(self) -> float: ...
    @property
    def slow_reader(self) -> float: ...


class ClientConnection:
    """Enforces a client's timeouts and backpressure.

    It ends a request by cancelling its task, and stores the reason in `interruption`.
    """

    def __init__(self, transport: asyncio.Transport, timeouts: Callable[[], ClientTimeouts]) -> None:
        self._transport = transport
        self._timeouts = timeouts
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[Any] | None = None
        self._upstream: UpstreamConnection | None = None
        self._write_paused = False
        self._write_deadline = Deadline(self._drop_slow_reader)
        self.read_deadline = Deadline(self._end_stalled_upload)
        self.interruption: ApiError | None = None
        self.expect_headers()

    def begin_request(self) -> None:
        if self._transport.is_closing():
            raise client_left()
        self._task, self.interruption = asyncio.current_task(self._loop), None
        self.read_deadline.clear()

    def end_request(self) -> None:
        """Stop interrupting the request's task, and start the keep-alive timeout."""
        self._task = self._upstream = None
        if not self._transport.is_closing():
            self.read_deadline.set(KEEP_ALIVE_SECONDS)

    def expect_headers(self) -> None:
        if self._task is None:
            self.read_deadline.set(self._timeouts().upload_stall)

    def _interrupt(self, reason: ApiError) -> None:
        if self._task and not self.interruption:
            self.interruption = reason
            self._task.cancel()

    def _end_stalled_upload(self) -> None:
        if self._task:
            self._interrupt(ApiError(408, "upload_stalled", "The request's body stopped arriving, or came too slowly."))
        else:
            self.close_gracefully()

    def _drop_slow_reader(self) -> None:
        self._interrupt(ApiError(CLIENT_LEFT, "slow_reader", "The client stopped reading."))
        self._transport.abort()

    def close_gracefully(self) -> None:
        """Close after the write buffer has drained, or abort at the slow-reader timeout."""
        if not self._transport.is_closing():
            self._write_deadline.set(self._timeouts().slow_reader)
            self._transport.close()

    def drop(self) -> None:
        """Close now, without waiting for a client that does not read."""
        if self._transport.get_write_buffer_size():
            self._transport.abort()
        else:
            self._transport.close()

    def detach(self) -> None:
        """The connection is closed, or has become a WebSocket."""
        self.read_deadline.close()
        self._write_deadline.close()
        self._interrupt(client_left())

    def attach_upstream(self, upstream: UpstreamConnection) -> None:
        """Apply backpressure: read from the engine only as fast as the client reads from the gateway."""
        self._upstream = upstream
        if self._write_paused:
            upstream.pause()
        else:
            upstream.resume()

    def set_write_paused(self, paused: bool) -> None:
        self._write_paused = paused
        if paused:
            self._write_deadline.set(self._timeouts().slow_reader)
        else:
            self._write_deadline.clear()
        if self._upstream:
            self.attach_upstream(self._upstream)

    def detach_upstream(self) -> None:
        self._upstream = None

    def passthrough(self, events: EventStream) -> SsePassthrough:
        return SsePassthrough(events, self._transport)

    def write_chunk(self, data: bytes) -> None:
        """Write one chunk of a response that ASGI's `send` will end."""
        if data and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class _LimitError(Exception):
    """Stops the parser in the middle of a read."""


class GatewayHttpProtocol(HttpToolsProtocol):
    """uvicorn's protocol, with limits on buffered input, and a `ClientConnection` in each `scope["state"]`.

    It overrides the parser callbacks to skip the work for uvicorn options that the gateway does not use.
    """

    flow: PacedFlow

    # Python reads an object's attributes more slowly once its dictionary has more than 30.
    __slots__ = (
        "_authenticated",
        "_cached_scope",
        "_chunks_in_read",
        "_connection",
        "_head_began",
        "_is_authenticated",
        "_max_head_size",
        "_non_body_bytes",
        "_read_size",
        "_receiving",
        "_request_line",
        "_runner",
    )

    def __init__(
        self,
        *args: Any,
        timeouts: Callable[[], ClientTimeouts],
        unauthenticated: UnauthenticatedConnections,
        is_authenticated: Callable[[Mapping[bytes, bytes]], bool],
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._timeouts = timeouts
        self._unauthenticated = unauthenticated
        self._is_authenticated = is_authenticated
        self._authenticated = False
        self._unauthenticated_bytes = 0
        self._non_body_bytes = 0
        self._header_count = 0
        self._head_without_upgrade = b""
        self._receiving: RequestCycle | None = None
        self._head_began = False
        self._read_size = self._max_head_size = 0
        """The size of the latest read, and of all those since the one in which the latest request began."""
        self._request_line: tuple[bytes, bytes] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self.flow = PacedFlow(self.transport)
        self._connection = ClientConnection(self.transport, self._timeouts)
        self._runner = RequestRunner(self.app, self.tasks)
        self.app_state = {"connection": self._connection}
        self._unauthenticated.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # Break the cycles between the protocol and its requests, which would keep its buffers alive after a reset.
        self.pipeline.clear()
        self.cycle = self._receiving = None  # type: ignore[assignment]
        self._unauthenticated.discard(self)
        self._runner.close()
        self._connection.detach()

    def evict(self) -> None:
        if not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            message = "The gateway has too many unauthenticated connections. Connect again."
            error = ApiError(503, "too_many_connections", message, retry_after=1)
            body = error.body("openai")
            headers = [*error.headers(), (b"connection", b"close"), (b"content-length", b"%d" % len(body))]
            self.transport.write(STATUS_LINE[503] + header_lines(headers) + b"\r\n" + body)
        self._connection.drop()

    def data_received(self, data: bytes) -> None:
        self._read_size = size = len(data)
        self._non_body_bytes += size
        self._max_head_size += size
        self._chunks_in_read, started = 0, monotonic()
        try:
            self._parse(data)
        except httptools.HttpParserError as error:
            cause = error.__context__
            self._reject(str(cause) if isinstance(cause, _LimitError) else "Invalid HTTP request received.")
        else:
            # The parser buffers a header, trailer or URL without limit before reporting it.
            if self._non_body_bytes > _MAX_HEAD_BYTES or len(self.headers or ()) > _MAX_FIELDS:
                self._reject(_TOO_LONG)
            elif self._non_body_bytes < 0:
                self._non_body_bytes = 0
        if self._chunks_in_read > MAX_UNPACED_CHUNKS:
            self.flow.pause_after(monotonic() - started)
        if self._head_began:
            self._head_began = False
            self._connection.expect_headers()
        if not self._authenticated:
            self._unauthenticated_bytes += size
            if self._unauthenticated_bytes > _BUFFERING_BYTES or self.pipeline:
                self._unauthenticated.mark_buffering(self)

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._head_without_upgrade:
                    self._switch_protocol()
                    return
                # The parser stops at any Upgrade header. A new parser reads the request again without that header.
                data, self._head_without_upgrade = self._head_without_upgrade + data[upgrade.args[0] :], b""
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def _switch_protocol(self) -> None:
        if self._should_upgrade() and (self.cycle is None or self.cycle.response_complete):
            self._unauthenticated.discard(self)
            self._runner.close()
            self.handle_websocket_upgrade()
        else:
            self._reject("The connection cannot change its protocol here.")

    def _reject(self, problem: str) -> None:
        if self.headers:
            self.headers.clear()
        if not self.transport.is_closing():
            self.send_400_response(problem)

    def _check_fields(self) -> None:
        fields = self.headers
        if len(fields) > _MAX_FIELDS or len(self.url) + len(b"".join(map(b"".join, fields))) > _MAX_HEAD_BYTES:
            raise _LimitError(_TOO_LONG)

    def on_message_begin(self) -> None:
        self.url, self.headers = b"", []
        self._head_began, self._max_head_size = True, self._read_size

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, headers, self._head_began = self.parser, self.headers, False
        if len(headers) > _MAX_FIELDS or self._max_head_size > _MAX_HEAD_BYTES:
            self._check_fields()
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise _LimitError(f"More than {_MAX_PIPELINED} requests are waiting on this connection.")
        if (upgrades := parser.should_upgrade()) and self._decline_upgrade():
            return
        self._non_body_bytes, self._header_count = 0, len(headers)
        if not self._authenticated and self._is_authenticated(dict(headers)):
            self._authenticated = True
            self._unauthenticated.discard(self)
        # A client usually repeats the same request line, so the scope is cached.
        if (line := (parser.get_method(), self.url)) != self._request_line:
            self._cached_scope, self._request_line = self._scope_for(*line, parser.get_http_version()), line
        self.scope = self._cached_scope.copy()
        self.scope["headers"] = headers
        if upgrades and self._should_upgrade():
            return
        earlier = self.cycle
        self.cycle = self._receiving = RequestCycle(
            self, self.scope["http_version"] != "1.0" and parser.should_keep_alive()
        )
        if earlier is None or earlier.response_complete:
            self._connection.read_deadline.clear()
            self._runner.start(self.cycle)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft((self.cycle, self.app))

    def _scope_for(self, method: bytes, url: bytes, version: str) -> Any:
        target = httptools.parse_url(url)
        return {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": version,
            "method": method.decode("ascii"),
            "scheme": self.scheme,
            "root_path": "",
            "path": unquote(target.path.decode("ascii")),
            "raw_path": target.path,
            "query_string": target.query or b"",
            "headers": (),
            "client": self.client,
            "server": self.server,
            "state": self.app_state,
        }

    def _decline_upgrade(self) -> bool:
        method = self.parser.get_method()
        kept = [b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(kept) == len(self.headers) or (method == b"GET" and self._should_upgrade()):
            return False
        version = self.parser.get_http_version().encode()
        self._head_without_upgrade = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self.url, version, b"".join(kept))
        return True

    def on_body(self, body: bytes) -> None:
        self._non_body_bytes -= len(body) + _FRAMING_BYTES
        self._chunks_in_read += 1
        if (cycle := self._receiving) and not cycle.response_complete:
            cycle.body += body
            if len(cycle.body) > HIGH_WATER_LIMIT:
                self.flow.pause_reading()
            if cycle.has_receiver:
                cycle.message_event.set()

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        if len(self.headers) > self._header_count:
            # The parser reports trailers as headers.
            self._check_fields()
            del self.headers[self._header_count :]
        self._non_body_bytes = 0
        if cycle := self._receiving:
            cycle.more_body, self._receiving = False, None
            if cycle.has_receiver:
                cycle.message_event.set()
        # If reading stayed paused after a large body, a disconnect would go unnoticed.
        if self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        """Start the next pipelined request. `ClientConnection` has the keep-alive timer, so uvicorn's is not set."""
        if self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()
        if self.pipeline and not self.transport.is_closing():
            self._runner.start(cast(RequestCycle, self.pipeline.pop()[0]))

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.set_write_paused(True)
        self._unauthenticated.mark_buffering(self)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connection.set_write_paused(False)
