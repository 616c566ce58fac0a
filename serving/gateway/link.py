"""A client's connection, with what ASGI does not offer: timeouts, and callbacks in place of a task per request."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serving.gateway.config import Timeouts
from serving.gateway.deadline import Deadline
from serving.gateway.refusals import CLIENT_LEFT, Refusal, client_left
from serving.gateway.upstream import Connection

# Longer than the 60 s after which common load balancers drop an idle connection, so that they close first.
KEEP_ALIVE_SECONDS = 75
_MAX_HEAD_BYTES = 64 * 1024


class Link:
    """Ends the request in progress by cancelling its task, and leaves the reason in `interruption`."""

    def __init__(self, transport: asyncio.Transport, timeouts: Callable[[], Timeouts]) -> None:
        self._transport = transport
        self._timeouts = timeouts
        self._task: asyncio.Task[Any] | None = None
        self._source: Connection | None = None
        self._blocked = False
        self._writing = Deadline(self._drop_slow_reader)
        self.reading = Deadline(self._end_stalled_upload)
        self.interruption: Refusal | None = None
        self.reading.set(KEEP_ALIVE_SECONDS)

    def begin_request(self) -> None:
        if self._transport.is_closing():
            raise client_left()
        self._task, self.interruption = asyncio.current_task(), None
        self.reading.clear()

    def end_request(self) -> None:
        """From here on nothing interrupts the task."""
        self._task = self._source = None
        if not self._transport.is_closing():
            self.reading.set(KEEP_ALIVE_SECONDS)

    def expect_headers(self) -> None:
        if self._task is None:
            self.reading.set(self._timeouts().upload_stall)

    def _interrupt(self, reason: Refusal) -> None:
        if self._task and not self.interruption:
            self.interruption = reason
            self._task.cancel()

    def _end_stalled_upload(self) -> None:
        if self._task:
            self._interrupt(Refusal(408, "upload_stalled", "The request's body stopped arriving, or came too slowly."))
        else:
            self.hang_up()

    def _drop_slow_reader(self) -> None:
        self._interrupt(Refusal(CLIENT_LEFT, "slow_reader", "The client stopped reading."))
        self._transport.abort()

    def hang_up(self) -> None:
        """Close once what has been written is sent, if the client takes it in time."""
        if not self._transport.is_closing():
            self._writing.set(self._timeouts().slow_reader)
            self._transport.close()

    def detach(self) -> None:
        """The connection is closed, or has become a WebSocket."""
        self.reading.close()
        self._writing.close()
        self._interrupt(client_left())

    def draw_from(self, source: Connection) -> None:
        """Read from the engine only as fast as the client reads from us."""
        self._source = source
        if self._blocked:
            source.pause()
        else:
            source.resume()

    def set_blocked(self, blocked: bool) -> None:
        self._blocked = blocked
        if blocked:
            self._writing.set(self._timeouts().slow_reader)
        else:
            self._writing.clear()
        if self._source:
            self.draw_from(self._source)

    def stop_drawing(self) -> None:
        self._source = None

    def write_chunk(self, data: bytes) -> None:
        """Continue a chunked reply that ASGI began and will end."""
        if data and not self._transport.is_closing():
            self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))


class LinkedProtocol(HttpToolsProtocol):
    """uvicorn's protocol, which puts a Link in each request's `scope["state"]`."""

    def __init__(self, *args: Any, timeouts: Callable[[], Timeouts], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._timeouts = timeouts
        self._head_bytes: int | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(cast(asyncio.Transport, transport))
        self._link = Link(self.transport, self._timeouts)
        self.app_state = {"link": self._link}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._link.detach()

    def data_received(self, data: bytes) -> None:
        # uvicorn sets no limit on a request's headers.
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes is not None and self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too long.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._link.expect_headers()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        # After a large body uvicorn leaves reading paused, and would not notice the client leave.
        if not self.pipeline:
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._link.set_blocked(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._link.set_blocked(False)
