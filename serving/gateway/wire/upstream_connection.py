"""One connection to an engine: its parser, its back-pressure and its deadline."""

import asyncio
import logging
import math
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Protocol, cast

import httptools

from serving.gateway.api.errors import Headers
from serving.gateway.wire.deadline import Deadline
from serving.gateway.wire.errors import (
    ReadTimeoutError,
    UpstreamError,
)
from serving.gateway.wire.sse_passthrough import Shortcut, ends_between_events

_IDLE_SECONDS = 4  # vLLM closes an idle connection after 5
_SMALL_BYTES = 16384

Pieces = Sequence[bytes | bytearray | memoryview]
"""A request's body, in the parts that editing left, so that it is never copied."""
Sink = Callable[[bytes], bool | None]
"""Takes a part of a body. True says that it holds nothing back, so what comes next may go round it."""


class Owner(Protocol):
    """Counts its connections' reads, knows which are busy, and takes each back after an exchange."""

    loop: asyncio.AbstractEventLoop
    reads: int
    busy: set["UpstreamConnection"]
    unpoured: list[tuple["UpstreamConnection", bytes]]

    def keep(self, connection: "UpstreamConnection") -> None: ...


def _pour_all(owner: Owner) -> None:
    """Python runs several times slower between system calls than in one stretch, so the writes come last."""
    reads, owner.unpoured = owner.unpoured, []
    owner.reads += len(reads)
    writes: list[tuple[asyncio.Transport, bytes]] = []
    now = monotonic()
    for connection, data in reads:
        connection.reads += 1
        connection.poured_at = now
        if (shortcut := connection.open_shortcut) and shortcut.takes(data):
            writes.append((shortcut.client, data))
            continue
        _write_all(writes)  # One may be this stream's.
        try:
            connection.pour_read(data)
        except Exception:  # one stream's fault must not strand the others
            logging.exception("A stream failed")
            connection.fail(UpstreamError("the gateway could not pass it on"))
    _write_all(writes)


def _write_all(writes: list[tuple[asyncio.Transport, bytes]]) -> None:
    for client, data in writes:
        if not client.is_closing():
            client.write(data)
    writes.clear()


class UpstreamConnection(asyncio.Protocol):
    """Carries one exchange at a time. Read its reply with `read`, or have it pushed with `pour`."""

    __slots__ = (
        "_busy",
        "_chunks",
        "_client",
        "_error",
        "_parser",
        "_patience",
        "_paused",
        "_reusable",
        "_shortcut",
        "_silence",
        "_sink",
        "_transport",
        "_waiter",
        "complete",
        "headers",
        "open_shortcut",
        "poured_at",
        "reads",
        "status",
    )

    def __init__(self, client: Owner) -> None:
        self._client = client
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._silence = Deadline(self._give_up)
        self._waiter: asyncio.Future[None] | None = None
        self._sink: Sink | None = None
        self._shortcut: Shortcut | None = None
        self.open_shortcut: Shortcut | None = None
        self.poured_at = -math.inf
        self._chunks: list[bytes] = []
        self._error: UpstreamError | None = None
        self._busy = self._paused = self._reusable = False
        self._patience = 0.0
        self.reads = 0
        self.status = 0
        self.headers: Headers = []
        self.complete = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._silence.close()
        self._parser = None
        framed = any(name in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        if self.status and not framed and exc is None and not self._error:
            self.complete = True
        self.fail(UpstreamError("the engine closed the connection"))

    def data_received(self, data: bytes) -> None:
        client = self._client
        if self._sink:
            # An engine's step gives each of its streams an event. All are read before the first is written.
            if not client.unpoured:
                client.loop.call_soon(_pour_all, client)
            client.unpoured.append((self, data))
            if len(data) > _SMALL_BYTES:
                _pour_all(client)  # so that a slow reader holds the engine back before the next read
        elif self._busy:
            self.reads += 1
            client.reads += 1
            self._parse(data)
            awaited = self._wake()
            if not self.complete:
                self._silence.set(self._patience)
                if not awaited:
                    self.pause()
        else:
            self._transport.abort()

    def _parse(self, data: bytes) -> None:
        try:
            if self._parser:
                self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(UpstreamError("the engine's reply is not HTTP"))

    def pour_read(self, data: bytes) -> None:
        self.open_shortcut = None
        if self._sink is None:  # The exchange has ended since this was read.
            self._transport.abort()
            return
        self._parse(data)
        if chunks := self._chunks:
            last = chunks[-1]
            try:
                clear = self._sink(chunks.pop() if len(chunks) == 1 else self.take())
            except UpstreamError as error:
                self.fail(error)
            else:
                if clear and not self.complete and not self._error and ends_between_events(data, last):
                    self.open_shortcut = self._shortcut
        if self.complete:
            self._wake()

    def on_message_begin(self) -> None:
        if self.complete:
            raise UpstreamError("a second reply")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        assert self._parser
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._reusable = status, self._parser.should_keep_alive()
        else:
            self.headers = []

    def on_body(self, body: bytes) -> None:
        self._chunks.append(body)

    def on_message_complete(self) -> None:
        self.complete = self.status != 0

    @property
    def closed(self) -> bool:
        return self._error is not None

    def fail(self, error: UpstreamError) -> None:
        self._error = self._error or error
        self._transport.abort()
        self._wake()

    def _give_up(self) -> None:
        if (left := self.poured_at + self._patience - monotonic()) > 0:
            self._silence.set(left)
        else:
            self.fail(ReadTimeoutError(f"the engine sent nothing for {self._patience:g} s"))

    def _wake(self) -> bool:
        if self._waiter is None or self._waiter.done():
            return False
        self._waiter.set_result(None)
        return True

    def _wait(self) -> asyncio.Future[None]:
        if self._error:
            raise type(self._error)(*self._error.args)
        self._waiter = self._client.loop.create_future()
        return self._waiter

    def take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def set_patience(self, seconds: float) -> None:
        """How long the engine may stay silent."""
        self._patience = seconds
        if not self._paused and not self._error:
            self._silence.set(seconds)

    def pause(self) -> None:
        if not self._paused and not self._transport.is_closing():
            self._paused = True
            self._silence.clear()
            self._transport.pause_reading()

    def resume(self) -> None:
        if self._paused and not self._transport.is_closing():
            self._paused = False
            self._silence.set(self._patience)
            self._transport.resume_reading()

    async def exchange(self, head: bytes, body: Pieces, timeout: float) -> None:
        """Send a request and wait for the reply's status and headers."""
        self._busy, self.complete, self.status, self.headers = True, False, 0, []
        self._client.busy.add(self)
        try:
            self.set_patience(timeout)
            # A write wakes its reader, which may take this core. So requests that are ready are all prepared first.
            self._client.loop.call_soon(self._write, head, body)
            await self._wait()
            while not self.status:
                self.resume()
                await self._wait()
        except BaseException:
            self.release()
            raise

    def _write(self, head: bytes, body: Pieces) -> None:
        if self._transport.is_closing():
            return
        if sum(map(len, body)) <= _SMALL_BYTES:  # A copy costs less than a vectored write.
            self._transport.write(b"".join((head, *body)))
        else:
            self._transport.writelines((head, *body))

    async def read(self) -> bytes:
        """The next bytes of the body; none at its end."""
        while not self._chunks and not self.complete:
            self.resume()
            await self._wait()
        return self.take()

    async def read_whole(self, limit: int) -> bytes:
        parts, size = [], 0
        while self._chunks or not self.complete:
            parts.append(await self.read())
            if (size := size + len(parts[-1])) > limit:
                raise UpstreamError(f"the engine's reply is longer than {limit} bytes")
        return b"".join(parts)

    async def pour(self, sink: Sink, shortcut: Shortcut | None = None) -> None:
        """Hand over the rest of the body as it arrives. No task wakes for a chunk."""
        self._sink, self._shortcut = sink, shortcut
        if self._chunks:
            sink(self.take())
        while not self.complete:
            await self._wait()

    def release(self) -> None:
        """End the exchange. Closing an unfinished one is what makes vLLM abort its generation."""
        self._busy = False
        if self._sink:
            self._sink = self._shortcut = self.open_shortcut = None
            self.poured_at = -math.inf
        self._chunks.clear()
        self._client.busy.discard(self)
        if self.complete and self._reusable and not self._error and not self._transport.get_write_buffer_size():
            if self._paused:
                self.resume()
            self._silence.set(_IDLE_SECONDS)
            self._client.keep(self)
        else:
            self.close()

    def close(self) -> None:
        self._transport.abort()
