"""An attempt over HTTP: reads one replica's response and passes it to a sink."""

import re
from time import monotonic

import msgspec

from serving.gateway.api.context_overflow import OVERFLOW_CODE, find_overflow
from serving.gateway.api.errors import Headers
from serving.gateway.api.response import EngineResponse
from serving.gateway.api.routes import RESPONSE_ID, Route
from serving.gateway.api.stream_usage import UsageFilter, has_final_usage
from serving.gateway.api.usage import Usage, find_usage
from serving.gateway.config.schema import Timeouts
from serving.gateway.fleet.destination import Destination
from serving.gateway.relay.attempt import Attempt
from serving.gateway.relay.metering import ENGINE_HEADER, USAGE_HEADER, parse_usage_header
from serving.gateway.relay.request import RequestContext
from serving.gateway.relay.sinks import ResponseSink
from serving.gateway.wire.errors import UpstreamError
from serving.gateway.wire.sse import EventStream, starts_with_server_error
from serving.gateway.wire.upstream_connection import Pieces, UpstreamConnection

# A response up to this size is buffered before the client gets any of it, so that a truncated one can be retried.
_MAX_BUFFERED_BYTES = 2**20
_TAIL_BYTES = 8192
# SSE comments are held until the first event, but not so long that a proxy drops the connection that they keep alive.
_HELD_COMMENT_SECONDS = 20
_STREAMED_CONTENT_TYPES = (b"audio/", b"application/octet-stream")
_RETRY_AFTER = {429: b"1", 503: b"1", 500: b"5", 502: b"5", 504: b"5"}
_OVER_BUDGET = re.compile(rb'"code": ?"budget_exceeded"')
_FIRST_ID = re.compile(rb'"id": ?"(%b)"' % RESPONSE_ID.pattern.encode())
_STRIPPED_HEADERS = frozenset(
    b"connection keep-alive transfer-encoding content-length trailer upgrade date server x-request-id".split()
) | {USAGE_HEADER, ENGINE_HEADER}


class HttpAttempt(Attempt):
    _response_start: EngineResponse
    _lines: bytes

    def __init__(
        self,
        request: RequestContext,
        route: Route,
        replica: Destination,
        sink: ResponseSink,
        timeouts: Timeouts,
        streamed: bool,
        hides_usage: bool,
    ) -> None:
        super().__init__(request, replica)
        self._route = route
        self._sink = sink
        self._streamed = streamed
        self._stall_timeout = timeouts.stream_stall
        self._timeout = timeouts.stream_stall if streamed else timeouts.reply
        self._connection: UpstreamConnection | None = None
        self._filter = UsageFilter() if hides_usage else None
        self._usage: Usage | None = None
        self._tail = self._held = b""
        self._hold_end = self._complete = False
        self._size = 0
        self._last_read = self.started
        self.events: EventStream | None = None
        self.buffered = False

    async def open(self, lines: bytes, body: Pieces) -> EngineResponse | None:
        request = self.request
        self._connection = connection = await self.replica.send(
            self._route.method.encode(), request.target(), lines, body, self._timeout, reuse=request.attempts == 1
        )
        if self._read_headers(connection.headers) and connection.complete:
            first, self.buffered = connection.take(), True
        else:
            first, self.buffered = await self._read_start(connection)
        self._response_start = response = EngineResponse(connection.status, connection.headers, first)
        if response.status in _RETRY_AFTER:
            return None if response.status == 429 and _OVER_BUDGET.search(first) else response
        return response if self.events and starts_with_server_error(first) else None

    def _read_headers(self, headers: Headers) -> bool:
        """Collect the header lines to forward. Returns whether there is a Content-Length."""
        lines, has_length = b"", False
        for name, value in headers:
            if name not in _STRIPPED_HEADERS:
                lines += name + b": " + value + b"\r\n"
            elif name == USAGE_HEADER:
                self.metered_usage = parse_usage_header(value)
            elif name == b"content-length":
                has_length = True
        self._lines = lines
        return has_length

    async def _read_start(self, connection: UpstreamConnection) -> tuple[bytes, bool]:
        """Read as much of the body as is needed to decide on a retry. Returns it, and whether it is complete."""
        fields = dict(connection.headers)
        content_type, length = fields.get(b"content-type", b""), fields.get(b"content-length")
        connection.set_read_timeout(self._stall_timeout)
        if connection.status >= 400 or (length and int(length) <= _MAX_BUFFERED_BYTES):
            return await connection.read_all(64 * _MAX_BUFFERED_BYTES), True
        if content_type.startswith(b"text/event-stream"):
            return await self._read_first_events(connection), False
        if length or content_type.startswith(_STREAMED_CONTENT_TYPES):
            return await connection.read(), False
        body = bytearray()
        while data := await connection.read():
            body += data
            if len(body) > _MAX_BUFFERED_BYTES:
                return bytes(body), False
        if b"transfer-encoding" not in fields and content_type.startswith(b"application/json"):
            _check_complete_json(body)
        return bytes(body), True

    async def _read_first_events(self, connection: UpstreamConnection) -> bytes:
        events = self.events = EventStream()
        held, deadline = bytearray(), monotonic() + _HELD_COMMENT_SECONDS
        while data := await connection.read():
            held += events.feed(data)
            if events.has_started or len(held) > _MAX_BUFFERED_BYTES or (held and monotonic() >= deadline):
                return bytes(held)
        raise UpstreamError("the engine ended its stream before the first event")

    def response_id(self) -> str | None:
        """Returns the id at the start of a /v1/responses body or of its first event."""
        found = _FIRST_ID.search(self._response_start.body, 0, _TAIL_BYTES)
        return found[1].decode() if found else None

    async def relay(self, *, hold_end: bool) -> None:
        connection, sink, events = self._connection, self._sink, self.events
        self.status, first = self._response_start.status, self._response_start.body
        if self.buffered:
            self._tail, self._size = first, len(first)
            return
        assert connection
        self._response_start = msgspec.structs.replace(self._response_start, body=first[:_TAIL_BYTES])
        self._hold_end, self._last_read = hold_end, monotonic()
        if events:
            if self._route.dialect == "anthropic":  # its first event has the prompt's token count
                self._usage = find_usage(first)
            await sink.begin(
                self.status, self._lines + b"x-accel-buffering: no\r\n", self._filter_events(first), events
            )
        else:
            self._record_bytes(first)
            await sink.begin(self.status, self._lines, first, None)
        del first
        sink.attach(connection)
        try:
            if events:
                await connection.stream_to(self._write_events, sink.passthrough(events))
            else:
                await connection.stream_to(self._write_bytes)
        except UpstreamError:
            if not self.has_ended:
                raise
        else:
            self._check_last_event()
            self._complete = True
        finally:
            sink.attach(None)

    def _filter_events(self, events: bytes) -> bytes:
        """Record the TTFT, and return the part of these events that can be sent now."""
        request = self.request
        # Only the Responses API sends events before prefill has finished.
        if request.ttft is None and (b".delta" if self._route.dialect == "responses" else b"data") in events:
            request.ttft = monotonic() - request.started
        if self._filter:
            events = self._filter(events)
        if self._hold_end and (self._held or self.has_ended):
            self._held += events
            return b""
        return events

    def _write_events(self, data: bytes) -> bool:
        """Returns True once later events can skip parsing and go straight to the client."""
        assert self.events
        self._sink.write(self._filter_events(self.events.feed(data)))
        return not (self.request.ttft is None or self._held or (self._filter and self._filter.held_chunk))

    def _write_bytes(self, data: bytes) -> None:
        self._record_bytes(data)
        self._sink.write(data)

    def _record_bytes(self, data: bytes) -> None:
        # Megabytes of log-probabilities or scores can follow the usage.
        seen, self._size = self._tail + data, self._size + len(data)
        self._usage, self._tail = find_usage(seen) or self._usage, seen[-_TAIL_BYTES:]

    def _check_last_event(self) -> None:
        """Raise if the HTTP response ended cleanly but the stream lacks its terminating event."""
        if events := self.events:
            last_event = self._route.last_event
            if last_event and not self.has_ended and not last_event.search(events.remainder):
                raise UpstreamError("the engine ended its stream early")
            self._held += self._filter(events.remainder) if self._filter else events.remainder

    def close(self) -> None:
        if connection := self._connection:
            self._connection, self._last_read = None, max(self._last_read, connection.last_streamed_at)
            connection.release()

    def finish(self) -> None:
        if not self.status:
            return
        if not self.buffered:
            self._sink.write(self._held + self._filter.flush() if self._filter else self._held)
        elif self.status == 200 and not self._filter:
            self._sink.send(200, self._lines, self._tail)
        else:
            self.forward(self._response_start)

    def forward(self, error: EngineResponse) -> None:
        lines, body = self._lines, error.body
        if error.status == 400 and self._route.generates and (overflow := find_overflow(body)):
            self.request.status, self.request.error = 400, OVERFLOW_CODE
            self._sink.send(*overflow.response(self._route.dialect, self.request.model, streamed=self._streamed))
            return
        if error.status == 429 and _OVER_BUDGET.search(body):
            lines += b"x-should-retry: false\r\n"
        if error.status in _RETRY_AFTER and b"retry-after" not in dict(error.headers):
            lines += b"retry-after: %b\r\n" % _RETRY_AFTER[error.status]
        if logged := self.error_event():
            self.request.status, self.request.error = logged
        if self._filter and body.startswith(b"data"):
            body = self._filter(body) + self._filter.flush()
        self._sink.send(error.status, lines, body)

    @property
    def has_ended(self) -> bool:
        if self.buffered or self._complete:
            return True
        return bool(self.events and self._route.last_event and self.events.has_ended(self._route.last_event))

    def error_event(self) -> tuple[int, str] | None:
        if self.events is None or not self.events.reports_error():
            return None
        return (429, "budget_exceeded") if _OVER_BUDGET.search(self.tail()) else (502, "engine_error_event")

    @property
    def is_event_stream(self) -> bool:
        return self.events is not None

    def tail(self) -> bytes:
        return self.events.tail() if self.events else self._tail

    def reported_usage(self) -> tuple[Usage | None, bool]:
        tail = self.tail()
        usage = find_usage(tail) or self._usage
        if not self.events:
            return usage, True
        return usage, not self.events.reports_error() and (self.has_ended or has_final_usage(tail))

    def progress(self) -> tuple[int, float]:
        return self.events.max_tokens() if self.events else self._size, self._last_read


def _check_complete_json(body: bytearray) -> None:
    """Detect truncation in a response that has no framing and ends only when its connection closes."""
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        raise UpstreamError("the engine closed the connection") from None
