"""Carries an engine's reply, or a refusal, to the client."""

from collections.abc import Awaitable, Callable
from time import monotonic

import msgspec
from starlette.types import Send

from serving.gateway.api.refusals import CLIENT_LEFT, Headers, Refusal
from serving.gateway.api.reply import Reply
from serving.gateway.api.unasked import UsageFilter, has_final_usage
from serving.gateway.api.usage import BYTES_PER_TOKEN, Usage, find_usage
from serving.gateway.relay.call import Call
from serving.gateway.wire.connection import Connection
from serving.gateway.wire.cycle import cycle_behind, header_lines, header_pairs
from serving.gateway.wire.events import EventStream, opens_with_server_error
from serving.gateway.wire.failures import UpstreamError
from serving.gateway.wire.link import Link

# A reply up to this size is read whole before the client gets any of it, so it can still be retried if it breaks.
_WHOLE_BYTES = 2**20
_TAIL_BYTES = 8192
# Comments wait for the first event, but not for so long that a proxy drops the connection that they keep alive.
_HELD_COMMENT_SECONDS = 20
_PLAYED_AS_IT_COMES = (b"audio/", b"application/octet-stream")
_RETRY_AFTER = {429: b"1", 503: b"1", 500: b"5", 502: b"5", 504: b"5"}
_WITHHELD = frozenset(
    b"connection keep-alive transfer-encoding content-length trailer upgrade date server x-request-id".split()
)


class Delivery:
    """`open` reads as far as it can without committing to a replica. `send` and `stream` commit, and `finish` ends."""

    def __init__(self, call: Call, link: Link, send: Send) -> None:
        self._call = call
        self._link = link
        self._send = send
        self._events: EventStream | None = None
        self._write: Callable[[bytes], None] = link.write_chunk
        self._tail = self._last = b""
        self._usage: Usage | None = None
        self._filter: UsageFilter | None = None
        self.held: bytes | None = None
        """The header lines of a whole reply that is left for `finish` to send."""
        self.hides_usage = False
        self.begun = False

    @property
    def is_event_stream(self) -> bool:
        return self._events is not None

    def tail(self) -> bytes:
        """The end of what the client got."""
        return self._events.tail() if self._events else self._tail

    def reported_usage(self, tail: bytes) -> Usage | None:
        return find_usage(tail) or self._usage

    def was_cut_short(self, tail: bytes) -> bool:
        """Whether a stream ended before its engine's last count."""
        if not self._events or (self.has_ended and not self.ended_in_error):
            return False
        return self.ended_in_error or not has_final_usage(tail)

    def estimate_output(self, tail: bytes) -> int:
        """vLLM sends an event for each token, unless it drafts or falls behind."""
        return self._events.count if self._events else len(tail) // BYTES_PER_TOKEN

    def take(self, connection: Connection) -> Reply | None:
        """A reply that has all come. None if it has to be opened."""
        self._events = None
        if connection.complete:
            for name, _ in connection.headers:
                if name == b"content-length":
                    return Reply(connection.status, connection.headers, connection.take())
        return None

    async def open(self, connection: Connection, stall: float) -> tuple[Reply, bool]:
        """The reply so far, and whether that is all of it."""
        if reply := self.take(connection):
            return reply, True
        status, headers = connection.status, connection.headers
        fields = dict(headers)
        kind, length = fields.get(b"content-type", b""), fields.get(b"content-length")
        connection.set_patience(stall)
        if status >= 400 or (length and int(length) <= _WHOLE_BYTES):
            return Reply(status, headers, await connection.read_whole(64 * _WHOLE_BYTES)), True
        if kind.startswith(b"text/event-stream"):
            return Reply(status, headers, await self._first_events(connection)), False
        if length or kind.startswith(_PLAYED_AS_IT_COMES):
            return Reply(status, headers, await connection.read()), False
        body = bytearray()
        while data := await connection.read():
            body += data
            if len(body) > _WHOLE_BYTES:
                return Reply(status, headers, bytes(body)), False
        if b"transfer-encoding" not in fields and kind.startswith(b"application/json"):
            _check_whole_json(body)
        return Reply(status, headers, bytes(body)), True

    async def _first_events(self, connection: Connection) -> bytes:
        events = self._events = EventStream()
        held, patience_ends = bytearray(), monotonic() + _HELD_COMMENT_SECONDS
        while data := await connection.read():
            held += events.feed(data)
            if events.has_begun or len(held) > _WHOLE_BYTES or (held and monotonic() >= patience_ends):
                return bytes(held)
        raise UpstreamError("the engine ended its stream before the first event")

    def is_server_error(self, reply: Reply) -> bool:
        return self._events is not None and opens_with_server_error(reply.body)

    def post(self, reply: Reply) -> bool:
        """Commit to a whole reply that goes on unchanged. False if it has to go through `send`."""
        if reply.status != 200 or self._events or self.hides_usage:
            return False
        lines = _passed_on(reply.headers) + self._call.reply_lines()
        self._tail, self._call.status, self.begun = reply.body, 200, True
        if (cycle := cycle_behind(self._send)) is None or not cycle.post_reply(200, lines, reply.body):
            self.held = lines
        return True

    async def send(self, reply: Reply) -> None:
        if self.post(reply):
            return
        lines = _passed_on(reply.headers)
        if reply.status in _RETRY_AFTER and b"retry-after" not in dict(reply.headers):
            lines += b"retry-after: %b\r\n" % _RETRY_AFTER[reply.status]
        failed = self.is_server_error(reply)
        body = reply.body
        if self.hides_usage and body.startswith(b"data"):
            body = (hide := UsageFilter())(body) + hide.flush()
        await self._send_whole(reply.status, lines, body)
        if failed:
            self._note_error_event()

    async def finish(self) -> None:
        """Send a reply that was held. It may wait for the client, so the request has given up its place by now."""
        if self.held is not None:
            headers = [*header_pairs(self.held), (b"content-length", b"%d" % len(self._tail))]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
            await self._send({"type": "http.response.body", "body": self._tail})

    @property
    def ended_in_error(self) -> bool:
        return self.begun and self._events is not None and self._events.reports_error()

    def _note_error_event(self) -> None:
        self._call.status, self._call.error = 502, "engine_error_event"

    async def _send_whole(self, status: int, lines: bytes, body: bytes) -> None:
        self._events, self._tail = None, body
        await self._start(status, lines + b"content-length: %d\r\n" % len(body))
        await self._send({"type": "http.response.body", "body": body})

    async def stream(
        self, opening: Reply, connection: Connection, before_end: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """With `before_end`, the client gets the last event only once that has returned."""
        await self._begin_stream(opening, holds_last=before_end is not None)
        self._link.draw_from(connection)
        try:
            if self._events:
                await connection.pour(self._write_events, self._link.shortcut(self._events))
            else:
                await connection.pour(self._write_bytes)
        except UpstreamError:
            if not self.has_ended:
                raise
            if self._events and self._events.reports_error():
                self._note_error_event()
        else:
            self._finish_events()
            if before_end:
                await before_end()
        finally:
            self._link.stop_drawing()
            self._write = self._link.write_chunk
            self._write(self._last + self._filter.flush() if self._filter else self._last)
        await self._send({"type": "http.response.body"})

    async def _begin_stream(self, opening: Reply, *, holds_last: bool) -> None:
        call, lines, first = self._call, _passed_on(opening.headers), opening.body
        if self._events:
            self._note_first_token(first)
            lines += b"x-accel-buffering: no\r\n"
            if call.dialect == "anthropic":  # which gives the prompt's tokens first
                self._usage = find_usage(first)
            if self.hides_usage:
                self._filter = UsageFilter()
                first = self._filter(first)
            if holds_last:
                self._write = self._write_all_but_last
                if self.has_ended:
                    self._last, first = first, b""
        else:
            self._note_bytes(first)
        if (cycle := cycle_behind(self._send)) and cycle.begin_chunks(
            opening.status, lines + call.reply_lines(), first
        ):
            call.status, self.begun = opening.status, True
        else:
            await self._start(opening.status, lines)
            self._link.write_chunk(first)

    def _write_events(self, data: bytes) -> bool:
        """Returns whether plain events may now go round this."""
        assert self._events
        events, hide = self._events.feed(data), self._filter
        self._write(hide(events) if hide else events)
        if self._call.first_token is None:
            self._note_first_token(events)
            return False
        return not self._last and not (hide and hide.finishing)

    def _write_all_but_last(self, events: bytes) -> None:
        if self._last or self.has_ended:
            self._last += events
        else:
            self._link.write_chunk(events)

    def _note_first_token(self, events: bytes) -> None:
        # Only the Responses API sends events before the prompt has been processed.
        if (b".delta" if self._call.dialect == "responses" else b"data") in events:
            self._call.first_token = monotonic() - self._call.started

    def _write_bytes(self, data: bytes) -> None:
        self._note_bytes(data)
        self._link.write_chunk(data)

    def _note_bytes(self, data: bytes) -> None:
        # Megabytes of log-probabilities or scores can follow the usage.
        seen = self._tail + data
        self._usage, self._tail = find_usage(seen) or self._usage, seen[-_TAIL_BYTES:]

    @property
    def has_ended(self) -> bool:
        route = self._call.route
        return bool(self._events and route and route.last_event and self._events.has_ended(route.last_event))

    def _finish_events(self) -> None:
        """The engine ended its reply in good order, which does not yet mean that the stream is whole."""
        if (events := self._events) is None:
            return
        last_event = self._call.route and self._call.route.last_event
        if last_event and not self.has_ended and not last_event.search(events.remainder):
            raise UpstreamError("the engine ended its stream early")
        self._write(self._filter(events.remainder) if self._filter else events.remainder)
        if events.reports_error():
            self._note_error_event()

    async def _start(self, status: int, lines: bytes) -> None:
        headers = header_pairs(lines + self._call.reply_lines())
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._call.status, self.begun = status, True

    async def refuse(self, refusal: Refusal) -> None:
        call = self._call
        # Clients hang up as soon as they have read the last event.
        if refusal.status == CLIENT_LEFT and self.begun and self.has_ended:
            return
        if refusal.status == CLIENT_LEFT or (self.begun and not self._events):
            # Audio has no way to carry an error. A connection that breaks off is how the client can tell.
            self._link.hang_up()
        elif self.begun:
            await self._send({"type": "http.response.body", "body": refusal.event(call.dialect)})
        else:
            await self._send_whole(refusal.status, header_lines(refusal.headers()), refusal.body(call.dialect))
        call.status, call.error = refusal.status, refusal.code


def _check_whole_json(body: bytearray) -> None:
    """A reply that ends only by the closing of its connection does not show whether it was cut short."""
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        raise UpstreamError("the engine closed the connection") from None


def _passed_on(headers: Headers) -> bytes:
    lines = b""
    for header in headers:
        if header[0] not in _WITHHELD:
            lines += b"%b: %b\r\n" % header
    return lines
