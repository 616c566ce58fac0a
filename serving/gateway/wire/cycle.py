"""One request-response cycle, with the ASGI interface and a faster direct one for the relay.

Through ASGI a body is copied three times, and a response is validated header by header and sent in two packets.
"""

import asyncio
import functools
import logging

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from serving.gateway.api.errors import Headers

_CHUNKED = b"transfer-encoding: chunked\r\n"


def header_lines(headers: Headers) -> bytes:
    lines = b""
    for header in headers:
        lines += b"%b: %b\r\n" % header
    return lines


def header_pairs(lines: bytes) -> Headers:
    return [line.partition(b": ")[::2] for line in lines.split(b"\r\n")[:-1]]


class RequestCycle(RequestResponseCycle):
    """uvicorn's cycle, except that the state that only `receive` and `send` need is created lazily.

    Header lines are not validated: they come from a parser or from the gateway itself.
    """

    logger = logging.getLogger("uvicorn.error")
    access_log = False
    chunked_encoding = None
    expected_content_length = 0

    def __init__(self, protocol: HttpToolsProtocol, keep_alive: bool) -> None:
        self._protocol = protocol
        self.scope = protocol.scope
        self.transport = protocol.transport
        self.flow = protocol.flow
        self.keep_alive = keep_alive
        self.body = bytearray()
        self.more_body = True
        self.disconnected = self.response_started = self.response_complete = self.has_receiver = (
            self.response_scheduled
        ) = False

    @functools.cached_property
    def message_event(self) -> asyncio.Event:  # type: ignore[override]
        event, self.has_receiver = asyncio.Event(), True
        if self.body or not self.more_body:
            event.set()
        return event

    @functools.cached_property
    def waiting_for_100_continue(self) -> bool:  # type: ignore[override]
        return any(name == b"expect" and value.lower() == b"100-continue" for name, value in self.scope["headers"])

    @property
    def default_headers(self) -> Headers:  # type: ignore[override]
        return self._protocol.server_state.default_headers

    def on_response(self) -> None:
        self._protocol.on_response_complete()

    def take_complete_body(self) -> bytearray | None:
        if self.more_body or self.disconnected:
            return None
        body, self.body = self.body, bytearray()
        return body

    def schedule_response(self, status: int, lines: bytes, body: bytes) -> bool:
        """Schedule a complete response. Returns False if the caller must use ASGI's `send` instead.

        The write is deferred because it wakes the client, and other ready requests should run first.
        """
        if self.flow.write_paused:
            return False
        self.response_started = self.response_scheduled = True
        self._protocol.loop.call_soon(self._write_response, status, lines + b"content-length: %d\r\n" % len(body), body)
        return True

    def _write_response(self, status: int, lines: bytes, body: bytes) -> None:
        self._write(status, lines, body)
        self.response_complete = True
        if not self.keep_alive:
            self.transport.close()
        self._protocol.on_response_complete()

    def begin_chunks(self, status: int, lines: bytes, first: bytes) -> bool:
        """Start a chunked response that `send` will end. Returns False if the caller must start it with `send` too."""
        if self.flow.write_paused or status in (204, 304):
            return False
        self.response_started = self.chunked_encoding = True
        self._write(status, lines + _CHUNKED, first and b"%x\r\n%b\r\n" % (len(first), first))
        return True

    def _write(self, status: int, lines: bytes, body: bytes) -> None:
        if not self.keep_alive:
            lines += b"connection: close\r\n"
        if not self.transport.is_closing():
            default_lines = header_lines(self._protocol.server_state.default_headers)
            self.transport.write(b"".join((STATUS_LINE[status], default_lines, lines, b"\r\n", body)))


def cycle_of(channel: object) -> RequestCycle | None:
    """Returns the cycle that this `receive` or `send` is bound to, or None if a middleware has wrapped it."""
    cycle = getattr(channel, "__self__", None)
    return cycle if type(cycle) is RequestCycle else None
